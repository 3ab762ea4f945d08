# shellcheck shell=bash
# Shared by the test scripts beside it. Sourcing it moves to the top of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

update_package_lists() {
    as_root apt-get update --quiet=2 || echo "Some package lists are out of date; trying with those at hand." >&2
}

# Installs those of the named Debian packages that are missing.
need_packages() {
    local package missing=()
    for package; do
        [ "$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    update_package_lists
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install --quiet=2 --no-install-recommends "${missing[@]}"
}

need_nginx() {
    if ! command -v nginx >/dev/null; then
        # Only unpacked too, so that the system's service never starts. The tests run their own, on loopback.
        need_packages libcrypt1 libpcre2-8-0 libssl3 zlib1g
        if [ ! -x .cache/nginx/usr/sbin/nginx ]; then
            mkdir -p .cache/nginx
            update_package_lists
            (cd .cache/nginx && apt-get download nginx && dpkg-deb --extract nginx_*.deb . && rm ./*.deb)
        fi
        PATH=$PATH:$PWD/.cache/nginx/usr/sbin
    fi
}

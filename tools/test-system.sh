#!/usr/bin/env bash
# Installs edged in a virtual machine with a real systemd, and tests it there. Arguments go to pytest.
# Needs an x86-64 Debian or Ubuntu host, and root (or sudo) the first time, to build the machine's image.
set -euo pipefail
# shellcheck source=tools/common.sh
source "$(dirname "$0")/common.sh"

cache=.cache/system
need_packages qemu-system-x86 mmdebstrap debian-archive-keyring e2fsprogs

if [ ! "$cache/wheels/.ready" -nt pyproject.toml ] || [ ! "$cache/wheels/.ready" -nt tools/test-system.sh ]; then
    rm -rf "$cache/wheels"
    # Two of TensorRT-RTX's packages come as source archives, and pip takes only wheels for another platform.
    python -m pip wheel --quiet --wheel-dir "$cache/built" tensorrt-rtx-cu12
    python -m pip download --quiet --dest "$cache/wheels" --find-links "$cache/built" --only-binary :all: \
        --python-version 3.11 --platform=manylinux{2014,_2_{17..36}}_x86_64 \
        '.[rtx,grpc,frigate]' hatchling
    rm -r "$cache/built"
    touch "$cache/wheels/.ready"
fi
if [ ! "$cache/root.img" -nt tests/system/build-image.sh ] || [ ! "$cache/root.img" -nt tests/system/agent.py ]; then
    as_root tests/system/build-image.sh "$cache" "$cache/wheels"
fi
exec pytest -m system -v -x tests/system "$@"

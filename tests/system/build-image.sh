#!/usr/bin/env bash
# Builds root.img, vmlinuz and initrd.img in the given folder: Debian 12 with systemd, and without edged. Needs root.
# As on a Jetson, TensorRT and the large libraries belong to the system's Python before the installer runs.
set -euo pipefail
out=$1 wheels=$2
root=$(mktemp -d "$out/root.XXXXXX")
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

mmdebstrap --variant=essential --dpkgopt='path-exclude=/usr/share/doc/*' \
    --include=systemd,systemd-sysv,udev,dbus,kmod,procps,passwd,curl,libstdc++6,nginx,openssl \
    --include=python3,python3-venv,linux-image-cloud-amd64,initramfs-tools,zstd bookworm "$root"

# A chroot runs at full speed; under emulation, compiling these to bytecode alone would take many minutes.
cp -r "$wheels" "$root/wheels"
pip=$(basename "$root"/usr/share/python-wheels/pip-*.whl)
env -i PATH=/usr/sbin:/usr/bin chroot "$root" python3 "/usr/share/python-wheels/$pip/pip" install --quiet \
    --no-warn-script-location --break-system-packages --root-user-action=ignore --no-index --find-links /wheels \
    numpy onnx onnxruntime tensorrt-rtx-cu12
rm -r "$root/wheels"
systemd-machine-id-setup --root "$root"

cp "$(dirname "$0")/agent.py" "$root/usr/local/sbin/agent.py"
cat >"$root/etc/systemd/system/agent.service" <<UNIT
[Service]
ExecStart=/usr/bin/python3 /usr/local/sbin/agent.py
[Install]
WantedBy=multi-user.target
UNIT
systemctl --quiet --root "$root" enable agent.service
# Nothing here needs them, and under emulation they double the time to boot.
systemctl --quiet --root "$root" mask systemd-udevd.service systemd-udev-trigger.service serial-getty@.service \
    getty.target
systemctl --quiet --root "$root" disable nginx.service
printf '127.0.0.1 localhost board\n' >"$root/etc/hosts"
echo board >"$root/etc/hostname"

install -m 644 "$root"/boot/vmlinuz-* "$out/vmlinuz"
install -m 644 "$root"/boot/initrd.img-* "$out/initrd.img"
rm -f "$out/root.partial"
mke2fs -q -t ext4 -d "$root" "$out/root.partial" 4G
mv "$out/root.partial" "$out/root.img"

#!/usr/bin/env bash
# Runs the tests that need a real second provider: WebGPU on Mesa's software Vulkan. Arguments go to pytest.
set -euo pipefail
# shellcheck source=tools/common.sh
source "$(dirname "$0")/common.sh"

mesa=$PWD/.cache/lavapipe
plugin=$PWD/.cache/webgpu
driver=$mesa/share/vulkan/icd.d/lvp_icd.$(uname -m).json

if [ ! -f "$driver" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is not on PATH. It is needed to install a recent lavapipe from conda-forge:" >&2
        echo "the one in Debian 12 is too old for WebGPU. Install micromamba and run this again." >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$mesa" --override-channels --channel conda-forge \
        'mesa-lavapipe>=26' libvulkan-loader
fi
# Kept out of the virtual environment, where other tests would find it. One test relies on a fault of this version.
if [ ! -d "$plugin/onnxruntime_ep_webgpu" ]; then
    python -m pip install --quiet --no-deps --target "$plugin" onnxruntime-ep-webgpu==0.4.0
fi

export ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 VK_DRIVER_FILES=$driver
export LD_LIBRARY_PATH=$mesa/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export PYTHONPATH=$plugin${PYTHONPATH:+:$PYTHONPATH}
exec python -m pytest -m providers tests/providers "$@"

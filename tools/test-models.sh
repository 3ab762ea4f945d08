#!/usr/bin/env bash
# Real models through a real daemon. The first run downloads and exports about 9 GB into .cache/.
set -euo pipefail
# shellcheck source=tools/common.sh
source "$(dirname "$0")/common.sh"

need_packages curl flite openssl
need_nginx
python -m tools.real_models >/dev/null
python -m tools.vision_references >/dev/null
SIMULATED_PYCUDA=$(tools/build-pycuda.sh)
export SIMULATED_PYCUDA
results=.cache/models/results.md
printf '| Model | Engines | Work in engines | Peak memory |\n|---|---|---|---|\n' >"$results"
pytest -m models tests/models tests/docs "$@"
cat "$results"

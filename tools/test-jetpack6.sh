#!/usr/bin/env bash
# Runs the test suite on the oldest versions that edged meets on JetPack 6. Arguments go to pytest.
set -euo pipefail
# shellcheck source=tools/common.sh
source "$(dirname "$0")/common.sh"

venv=$PWD/.cache/jetpack6

find_python() {
    local python conda=$PWD/.cache/python3.10
    # A pyenv shim is on PATH even when its version is not selected, so each candidate has to prove that it runs.
    for python in python3.10 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.10.*/bin/python "$conda/bin/python"; do
        if "$python" -c 'import ensurepip, sqlite3, ssl' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    if ! command -v micromamba >/dev/null; then
        echo "No Python 3.10 on PATH or in pyenv. Install one, or micromamba, which can fetch it." >&2
        return 1
    fi
    micromamba create --yes --quiet --prefix "$conda" --channel conda-forge python=3.10 pip >&2 || return
    echo "$conda/bin/python"
}

if [ ! "$venv/.ready" -nt pyproject.toml ] || [ ! "$venv/.ready" -nt tools/test-jetpack6.sh ]; then
    if [ ! -x "$venv/bin/python" ]; then
        python=$(find_python)
        "$python" -m venv "$venv"
    fi
    "$venv/bin/python" -m pip install --quiet -e '.[rtx,test]' 'numpy==1.26.*' onnxruntime==1.19.2
    touch "$venv/.ready"
fi
PATH=$venv/bin:$PATH exec pytest -n auto --maxprocesses 4 "$@"

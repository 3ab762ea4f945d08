#!/bin/sh
# Installs, upgrades or removes edged. See `tools/install.sh --help` and docs/install.md.
set -eu

# JetPack's TensorRT belongs to the system's Python, and the service cannot see one in a home folder.
python=${PYTHON:-/usr/bin/python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 8))'; then
    echo "install.sh: $python is missing or too old. edged needs Python 3.10 or newer, as in JetPack 6 and 7." >&2
    exit 1
fi
umask 022
exec "$python" -I -B -c '
import sys
sys.path.insert(0, sys.argv.pop(1))
from tools.installer.main import main
sys.exit(main())' "$(dirname "$(readlink -f "$0")")/.." "$@"

"""The project's files, as a user gets them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def output(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_checkout(target):
    """Includes changes that are not committed yet, and nothing that git ignores."""
    names = output("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0")
    for name in names:
        if (CHECKOUT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, target / name)
    return target


def build_wheel(source, folder):
    output(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source)
    [wheel] = folder.glob("edged-*.whl")
    return wheel


def dockerfile(instruction):
    """The arguments of each such instruction in Dockerfile.l4t, without its flags: a script, or a list of words."""
    text = (CHECKOUT / "Dockerfile.l4t").read_text().replace("\\\n", " ")
    found = re.findall(rf"^{instruction}(?: +--\S+| +CMD)* +(.*)", text, re.MULTILINE)
    return [json.loads(arguments) if arguments.startswith("[") else arguments for arguments in found]

"""Makes docs/plan.png from the plan of Piper, a real speech model. It needs Chromium.

Usage: python -m tools.plan_picture
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from tools.browser import chromium
from tools.real_models import ROOT, model_file

PICTURE = ROOT / "docs" / "plan.png"
WIDTH, HEIGHT = 1180, 654


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        page, shot = Path(folder, "plan.html"), Path(folder, "plan.png")
        edgectl = Path(sys.executable).with_name("edgectl")
        subprocess.run([edgectl, "plan", model_file("piper"), "--html", page], check=True)
        chromium(page, WIDTH, HEIGHT, f"--screenshot={shot}")
        Image.open(shot).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()

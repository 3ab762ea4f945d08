"""A request's outputs, to a file and to the terminal."""

from __future__ import annotations

from pathlib import Path

import click

from edged.cli.common import FILE, print_json, replacing, say
from edged.client.client import Outputs
from edged.tensorfile import save_tensors
from edged.text import shape_text

output_option = click.option("-o", "--output", type=FILE, metavar="F.npz", help="Save the outputs, by name.")


def report_outputs(outputs: Outputs, file: Path | None, as_json: bool) -> None:
    if file:
        with replacing(file) as partial:
            save_tensors(partial, outputs)
    summary = {name: {"dtype": array.dtype.name, "shape": array.shape} for name, array in outputs.items()}
    if as_json:
        print_json({"backend": outputs.backend, "backend_reason": outputs.backend_reason, "outputs": summary})
    else:
        for name, array in outputs.items():
            say(f"{name}: {array.dtype.name}{shape_text(array.shape)}")

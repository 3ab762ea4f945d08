"""A request's inputs, from files."""

from __future__ import annotations

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from edged.cli.common import Command, say
from edged.client.admin import Status
from edged.client.transport import Transport, model_route
from edged.tensorfile import Tensors, load_tensors


@dataclass(frozen=True)
class InputFiles:
    files: tuple[str, ...]


def input_options(command: Command) -> Command:
    """Gives the command `inputs`."""

    @click.option("-i", "--input", "files", multiple=True, metavar="FILE", help="Arrays by input name, as .npz.")
    @functools.wraps(command)
    def with_inputs(files: tuple[str, ...], **given: Any) -> Any:
        return command(inputs=InputFiles(files), **given)

    return with_inputs


def read_inputs(transport: Transport, model: Status, inputs: InputFiles) -> Tensors:
    if not inputs.files:
        return _example(transport, model)
    return {name: array for file in inputs.files for name, array in load_tensors(Path(file)).items()}


def _example(transport: Transport, model: Status) -> Tensors:
    with transport.request("GET", model_route(model["name"], "/example")) as response:
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(response.read())
            say("no --input: using the inputs that the model was checked with", err=True)
            return load_tensors(Path(file.name))

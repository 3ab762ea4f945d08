"""Commands that send one request."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from edged.cli import views
from edged.cli.common import json_option, model_options, name_argument, set_option, socket_option, socket_path
from edged.cli.inputs import InputFiles, input_options, read_inputs
from edged.cli.models import wait_for_build
from edged.cli.outputs import output_option, report_outputs
from edged.cli.private import answers, private_daemon
from edged.client import admin
from edged.client.admin import Status
from edged.client.client import Client
from edged.client.files import gather_files
from edged.client.transport import Transport, model_route
from edged.config import places
from edged.errors import EdgedError
from edged.plan import LoadOptions


@click.command()
@name_argument
@input_options
@output_option
@json_option
@socket_option
def infer(name: str, inputs: InputFiles, output: Path | None, as_json: bool) -> None:
    """Send one request to a loaded model.

    \b
    Examples:
      edgectl infer detector --input street.jpg
      edgectl infer bert --input tokens.npz --output result.npz
    """
    transport = Transport(socket_path())
    _ask(transport, admin.settled_status(transport, name), inputs, output, as_json)


@click.command()
@model_options
@input_options
@output_option
@set_option
@json_option
@socket_option
def run(
    file: Path,
    samples: list[Path],
    options: LoadOptions,
    inputs: InputFiles,
    output: Path | None,
    overrides: list[str],
    as_json: bool,
) -> None:
    """Load a model, wait for its engines, and run it once.

    If no daemon runs, or with --set, a private one does the work. The engines stay cached; the model is unloaded.

    \b
    Examples:
      edgectl run model.onnx
      edgectl run resnet50.onnx --input cat.jpg
    """
    files = gather_files(file, samples)
    # Not the file's bare name, which might replace a model that is being served.
    name = f"{file.stem[:100]}-{os.getpid()}"
    with _any_daemon(overrides) as transport:
        try:
            model = wait_for_build(transport, admin.upload(transport, name, files, options), outlives_us=False)
            admin.check_ready(model)
            if not as_json:
                views.show_loaded(model | {"name": file.stem})
            _ask(transport, model, inputs, output, as_json)
        finally:
            with contextlib.suppress(EdgedError):
                Transport(transport.path).json("DELETE", model_route(name))


def _ask(transport: Transport, model: Status, inputs: InputFiles, output: Path | None, as_json: bool) -> None:
    admin.check_ready(model)
    with Client(transport.path) as client:
        report_outputs(client.infer(model["name"], read_inputs(transport, model, inputs)), output, as_json)


@contextlib.contextmanager
def _any_daemon(overrides: Sequence[str]) -> Iterator[Transport]:
    if not overrides and answers(socket_path()):
        yield Transport(socket_path())
        return
    with private_daemon(places.private_state(), overrides) as socket:
        transport = Transport(socket)
        for leftover in transport.json("GET", "/v1/models"):  # of a run that was killed
            transport.json("DELETE", model_route(leftover["name"]))
        yield transport

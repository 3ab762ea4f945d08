"""Starts the commands `edged` and `edgectl`, and explains a library that a client-only install lacks."""

import importlib
import sys

_PACKAGES = {"PIL": "pillow", "prometheus_client": "prometheus-client", "yaml": "pyyaml"}


def edged() -> None:
    _start("edged", "edged.daemon.main", "the daemon")


def edgectl() -> None:
    _start("edgectl", "edged.cli.main", "this command")


def _start(command: str, module: str, what: str) -> None:
    try:
        importlib.import_module(module).main()
    except ModuleNotFoundError as error:
        library = (error.name or "edged").partition(".")[0]
        if library == "edged":
            raise
        sys.exit(
            f"{command}: {what} needs the package {_PACKAGES.get(library, library)}, which is not installed. "
            "If this is a client-only install, add that package, or install edged without --no-deps to get them all"
        )

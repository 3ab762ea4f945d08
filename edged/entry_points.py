"""Starts the commands `edged` and `edgectl`, and explains a library that a client-only install lacks."""

import importlib
import sys

from edged.packages import explain_missing


def edged() -> None:
    _start("edged", "edged.daemon.main", "the daemon")


def edgectl() -> None:
    _start("edgectl", "edged.cli.main", "this command")


def _start(command: str, module: str, what: str) -> None:
    try:
        importlib.import_module(module).main()
    except ModuleNotFoundError as error:
        if explanation := explain_missing(error, what):
            sys.exit(f"{command}: {explanation}")
        raise


if __name__ == "__main__":
    edged()

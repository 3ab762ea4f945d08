"""The command `edged`."""

import argparse
import functools
import importlib.util
import os
import resource
import signal
import sys
from pathlib import Path
from typing import NoReturn

from edged.config import paths
from edged.config.reading import read_settings
from edged.config.settings import Settings
from edged.daemon.runners.spawn import spawn_runner
from edged.errors import EdgedError, InvalidSettings
from edged.limits.cgroup import claim_cgroup
from edged.store.layout import Store
from edged.text import printable
from edged.version import __version__


def main() -> None:
    arguments = _parser().parse_args()
    try:
        _run(arguments)
    except EdgedError as error:
        sys.exit(f"edged: {printable(str(error))}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="edged", description="Serves ONNX models; `edgectl` talks to it.")
    parser.add_argument("--config", metavar="FILE", type=Path, help=f"settings (the service's: {paths.SYSTEM_CONFIG})")
    parser.add_argument("--socket", metavar="PATH", type=Path, help="the Unix socket to listen on")
    parser.add_argument("--state-dir", metavar="DIR", type=Path, help="where models and engines are kept")
    parser.add_argument(
        "--set", metavar="KEY=VALUE", action="append", default=[], help="overrides a setting: build.memory_limit=2GiB"
    )
    parser.add_argument("--check-config", action="store_true", help="check the settings and exit")
    parser.add_argument("--version", action="version", version=f"edged {__version__}")
    return parser


def _run(arguments: argparse.Namespace) -> None:
    reread = functools.partial(_usable_settings, arguments.config or paths.default_config(), arguments.set)
    if arguments.check_config:
        from edged.pipeline.local_files import check_declared

        check_declared(reread())
        print("the settings are valid")
        return
    try:
        settings = reread()
    except InvalidSettings as error:
        _stop_for_settings(printable(str(error)))
    # These handlers apply until the server installs its own.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    # A connection costs a runner up to four descriptors.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Store(arguments.state_dir or paths.default_state()).owned() as store:
        delegation, runner = claim_cgroup(), spawn_runner()
        # Imported only now, so that the runner loads its libraries meanwhile.
        import asyncio

        from edged.daemon import sockets, systemd

        systemd.set_up_logging()
        with sockets.unix_socket(arguments.socket or paths.daemon_socket()) as sock:
            from edged.daemon.server import Server

            async def serve() -> None:
                await Server(settings, reread, store, delegation, runner).run(sock)

            asyncio.run(serve())


def _usable_settings(path: Path | None, overrides: list[str]) -> Settings:
    settings = read_settings(path, overrides)
    if settings.frigate.listen and importlib.util.find_spec("zmq") is None:
        raise InvalidSettings(f"frigate.listen needs edged[frigate]; run {sys.executable} -m pip install pyzmq")
    if settings.grpc.listen and importlib.util.find_spec("hpack") is None:
        raise InvalidSettings(f"grpc.listen needs edged[grpc]; run {sys.executable} -m pip install hpack")
    return settings


def _stop_for_settings(cause: str) -> NoReturn:
    """Exits with the status after which systemd does not restart edged, since only a person can fix the settings."""
    from edged.daemon import sockets, systemd

    print(f"edged: {cause}", file=sys.stderr)
    systemd.notify(f"STATUS=The settings are wrong: {cause}")
    sockets.refuse_waiting_clients(f"edged cannot start, because its settings are wrong: {cause}")
    sys.exit(os.EX_CONFIG)


if __name__ == "__main__":
    main()

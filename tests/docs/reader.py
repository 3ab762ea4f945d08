"""Follows a guide as docs/guides/README.md tells a reader with a daemon of their own to, in real shells.

A `console` block has commands, each with the output that it must give. Any other block is a file, named in
its first line.
"""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml

from tests.support.checkout import CHECKOUT
from tests.support.daemon import BIN, TIMEOUT, is_alive, wait_until

GUIDES = CHECKOUT / "docs/guides"
SETTINGS = "/etc/edged/edged.yaml"
# Commands that need the host's services, accounts or devices, or PyTorch. None is ever run unless a test replaces it.
NOT_RUNNABLE = re.compile(r"\b(systemctl|docker|apt|chown|www-data|exporter)\b|/dev/video|PATH=/opt")
# A reader repeats these until the daemon has caught up.
_LOOKS = re.compile(r"edgectl (ps|status)|(sudo )?ls ")


class Command(NamedTuple):
    machine: str
    line: str
    shown: str


class File(NamedTuple):
    name: str
    text: str


def blocks_of(page):
    """Each block, as a list of steps."""
    blocks = []
    for language, text in re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "console":
            before, *parts = re.split(r"^(\w*)\$ (.*)\n", text, flags=re.MULTILINE)
            assert not before, f"{page.name} has output with no command: {before}"
            blocks.append([Command(*parts[at : at + 3]) for at in range(0, len(parts), 3)])
        else:
            name = re.match(r"# (\S+)\n", text)
            assert name, f"{page.name} has a block that no test can use: {text}"
            blocks.append([File(name[1], text)])
    return blocks


def steps_of(page):
    return [step for block in blocks_of(page) for step in block]


def matches(shown, printed):
    """Spacing, hashes and dates may differ, and `...` is any text."""

    def plain(text):
        return " ".join(re.sub(r"\b[0-9a-f]{12}\b|\d{4}-\d\d-\d\d [\d:]{8}", "#", text).split())

    return bool(re.fullmatch(".*".join(re.escape(part.strip()) for part in plain(shown).split("...")), plain(printed)))


class Machine:
    """A shell in an empty folder, which also holds what a guide puts in /etc, /opt, /run and /srv."""

    def __init__(self):
        # A socket's path holds about a hundred bytes, and pytest's folders can be longer.
        self._temporary = tempfile.TemporaryDirectory(prefix="guide-")
        self.folder = Path(self._temporary.name)
        for name in ("etc/edged", "etc/nginx/conf.d", "srv/edged-cache"):
            (self.folder / name).mkdir(parents=True)
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables |= {"PATH": f"{BIN}:{os.environ['PATH']}", "EDGED_SOCKET": str(self.folder / "none.sock")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self._shell = subprocess.Popen(["bash"], cwd=self.folder, env=variables, start_new_session=True, **pipes)

    def local(self, text):
        text = re.sub(r"/run/edged(?![\w.-])", "/run", text.replace(SETTINGS, "/etc/../edged.yaml"))
        return re.sub(r"(?<!\w)(?=/(etc|opt|run|srv)\b)", str(self.folder), text)

    def attempt(self, line):
        """Returns the exit status, and what a terminal would have shown."""
        self._shell.stdin.write(f"{{ {line}\n}} </dev/null >{self.folder}/.printed 2>&1; echo $?\n")
        return int(self._shell.stdout.readline()), (self.folder / ".printed").read_text()

    def run(self, line):
        status, printed = self.attempt(line)
        assert status == 0, f"$ {line}\n{printed}"
        return printed

    def close(self):
        children = psutil.Process(self._shell.pid).children(recursive=True)
        # The group is this shell's own, and holds its daemon.
        os.killpg(self._shell.pid, signal.SIGTERM)
        self._shell.communicate()
        wait_until(lambda: not any(map(is_alive, children)), "the shell's daemon to end")
        with contextlib.suppress(FileNotFoundError):
            print((self.folder / "edged.log").read_text())
        self._temporary.cleanup()


class Reader:
    """`machines` are by prompt. `words` has what the reader writes for a guide's placeholders."""

    def __init__(self, machines, words=None):
        self.machines, self.words = machines, dict(words or {})
        self.printed = {}

    def follow(self, steps, instead=None):
        """`instead` has, by command, another command or a function that returns its output. None leaves it out."""
        instead = instead or {}
        assert instead.keys() <= {step.line for step in steps if isinstance(step, Command)}
        for step in steps:
            if isinstance(step, File):
                self._write(step)
            elif step.line not in instead:
                assert not NOT_RUNNABLE.search(step.line), f"a test must say what it does in place of: {step.line}"
                self._run(step, step.line.removeprefix("sudo "))
            elif callable(other := instead[step.line]):
                printed = other()
                assert not step.shown or matches(step.shown, printed), f"$ {step.line}\n{printed}"
            elif other:
                self._run(step, other)

    def filled(self, text):
        for word, value in self.words.items():
            if word in text:
                text = text.replace(word, value() if callable(value) else value)
        return text

    def _boards(self):
        return {name: machine for name, machine in self.machines.items() if name != "server"}

    def _run(self, step, line):
        for machine in self._boards().values() if step.machine == "both" else [self.machines[step.machine]]:
            began, typed = time.monotonic(), self.filled(machine.local(line))
            while not matches(step.shown or "...", printed := machine.run(typed)):
                assert _LOOKS.match(step.line) and time.monotonic() < began + TIMEOUT, f"$ {step.line}\n{printed}"
                time.sleep(0.5)
            self.printed[step.line] = printed
            print(f"{step.machine}$ {step.line}    # {time.monotonic() - began:.1f} s\n{printed}", end="")

    def _write(self, file):
        if file.name != SETTINGS:
            machine = self.machines.get("server") or self.machines[""]
            (machine.folder / machine.local(file.name)).write_text(self.filled(machine.local(file.text)))
            return
        for name, machine in self._boards().items():
            text = file.text if name == "builder" else re.sub(".*# only on the builder", "", file.text)
            settings = machine.folder / "edged.yaml"
            given = yaml.safe_load(self.filled(machine.local(text)))
            settings.write_text(yaml.safe_dump((yaml.safe_load(settings.read_text()) or {}) | given))

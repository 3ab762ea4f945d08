"""docs/commands.md and the examples in the help, held against the commands themselves."""

import re
import shlex

import click
import pytest

from edged.cli.main import edgectl
from tests.support.checkout import CHECKOUT, output
from tests.support.daemon import BIN

PAGE = (CHECKOUT / "docs/commands.md").read_text()
OPTION = re.compile(r"--[a-z][a-z-]*")


def commands_of(group, prefix=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands_of(command, f"{name} ")
        else:
            yield prefix + name, command


COMMANDS = dict(commands_of(edgectl))


def rows_under(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return dict(re.findall(r"^\| `(.+?)` \| (.+) \|$", section, re.MULTILINE))


def options_in(*texts):
    return set(OPTION.findall(" ".join(texts)))


def test_each_command_is_listed_with_exactly_its_options():
    documented = {}
    for usage, meaning in rows_under("edgectl").items():
        if name := re.match(r"[a-z]+( [a-z]+\b)?", usage):
            kinds = (kind for kind in ("Model options", "Input options") if kind.lower() in meaning)
            documented[name[0]] = options_in(usage, meaning, *(row for kind in kinds for row in rows_under(kind)))
    everywhere = options_in(*(usage for usage in rows_under("edgectl") if usage.startswith("--")))
    assert documented == {
        name: options_in(*(flag for parameter in command.params for flag in parameter.opts)) - everywhere
        for name, command in COMMANDS.items()
    }


def test_the_daemon_is_listed_with_exactly_its_options():
    assert options_in(*rows_under("edged"), "--help --version") == options_in(output(BIN / "edged", "--help"))


@pytest.mark.parametrize("name", sorted({name.split()[0] for name in COMMANDS} - {"reload"}))
def test_the_help_has_examples_and_they_parse(name):
    text = edgectl.get_command(click.Context(edgectl), name).help
    examples = re.findall(r"(?:^ +|Example: )edgectl (.+?)(?:  | >|$)", text, re.MULTILINE)
    assert examples
    for example in examples:
        [called] = (each for each in COMMANDS if f"{example} ".startswith(f"{each} "))
        assert called.startswith(name)
        COMMANDS[called].make_context(called, shlex.split(example.removeprefix(called)))

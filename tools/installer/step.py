"""The installer first decides on all its steps, then prints or runs them, so a dry run shows the very commands."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[2]


class Refusal(Exception):
    """Why nothing was done."""


class Step(NamedTuple):
    purpose: str
    commands: list[str]  # for sh


def command(*words: str | Path) -> str:
    return shlex.join(map(str, words))

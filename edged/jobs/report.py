"""How a job talks to its supervisor."""

from __future__ import annotations

from collections.abc import Callable

from edged.tasks import Event

Report = Callable[[Event], None]

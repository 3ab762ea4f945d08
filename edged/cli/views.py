"""Statuses and plans as text."""

from __future__ import annotations

from edged.cli.common import say
from edged.client.admin import Status


def show_loaded(model: Status) -> None:
    say(f"{model['name']} answers on {model['backend']}: {model['backend_reason']}")


def show_status(model: Status) -> None:
    show_loaded(model)
    show_report(model)


def show_models(models: list[Status]) -> None:
    for model in models:
        show_loaded(model)


def show_report(report: Status) -> None:
    show_repairs(report["repairs"])
    for segment in report["plan"]["segments"] if report["plan"] else ():
        say(f"{segment['target']}: {len(segment['nodes'])} nodes, {segment['work_share']:.1%} {segment['reasons']}")


def show_repairs(repairs: list[Status]) -> None:
    for repair in repairs:
        say(f"{repair['rule']}: {repair['detail']}")


def show_cache(items: list[Status]) -> None:
    for item in items:
        say(f"{item['key'][:12]} {item['kind']} {item['size_bytes']}")

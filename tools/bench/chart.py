"""Median latencies as an SVG: a panel of bars for each model, each panel on a linear scale of its own."""

from __future__ import annotations

from html import escape

from tools.bench.results import EDGED, IN_PROCESS, Field, time_text

_WIDTH, _LABELS, _BARS, _ROW, _TITLE = 860, 370, 410, 19, 34
_COLOURS = {IN_PROCESS: "#24292f", EDGED: "#0969da"}
_PEER_COLOUR = "#afb8c1"


def svg(latency: dict[str, Field]) -> str:
    shapes, y = [], 0
    for model, field in latency.items():
        bars = [(server, way, score.p50) for server, ways in field.items() for way, score in ways.items()]
        longest = max(seconds for _, _, seconds in bars)
        y += _TITLE
        shapes.append(f'<text x="12" y="{y - 8}" font-weight="bold">{escape(model)}: p50, shorter is better</text>')
        for server, way, seconds in bars:
            length, colour = max(1.0, _BARS * seconds / longest), _COLOURS.get(server, _PEER_COLOUR)
            shapes += [
                f'<text x="{_LABELS - 8}" y="{y + 12}" text-anchor="end">{escape(f"{server}: {way}")}</text>',
                f'<rect x="{_LABELS}" y="{y + 1}" width="{length:.1f}" height="14" fill="{colour}"/>',
                f'<text x="{_LABELS + length + 6:.1f}" y="{y + 12}">{time_text(seconds)}</text>',
            ]
            y += _ROW
    size = f'width="{_WIDTH}" height="{y + 12}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#24292f">'
    return "\n".join([head, f'<rect {size} fill="#ffffff"/>', *shapes, "</svg>", ""])

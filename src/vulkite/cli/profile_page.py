"""A profile as a self-contained web page, and as a trace."""

import math
from html import escape
from itertools import accumulate
from typing import Any, NamedTuple

HEADINGS = ["op", "type", "us", "GB/s", "GFLOP/s", "nodes"]
_WIDTH, _HEIGHT, _MARGIN = 900, 380, 55
_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.3em } h2 { font-size: 1.1em; margin-top: 1.6em } svg { width: 100% }
svg text { font-size: 12px } table { border-collapse: collapse; width: 100% }
td, th { padding: .2em .6em; text-align: left; border-bottom: 1px solid #ddd }
td:last-child { overflow-wrap: anywhere } span { white-space: nowrap; margin-right: 1em }
"""


class Measured(NamedTuple):
    nodes: str
    op: str
    dtype: str
    microseconds: float
    gigabytes_per_second: float
    gigaflops: float

    def cells(self) -> list[str]:
        return [self.op, self.dtype, *(f"{number:.1f}" for number in self[3:]), self.nodes]


def _starts(steps: list[Measured]) -> list[float]:
    return list(accumulate((step.microseconds for step in steps), initial=0.0))


def trace_events(steps: list[Measured]) -> dict[str, Any]:
    common = {"ph": "X", "pid": 1, "tid": 1}
    events = [
        {
            "name": s.nodes,
            "cat": s.op,
            "ts": start,
            "dur": s.microseconds,
            "args": s._asdict(),
            **common,
        }
        for s, start in zip(steps, _starts(steps))
    ]
    return {"traceEvents": events}


def page(title: str, steps: list[Measured]) -> str:
    colours = {
        op: f"hsl({210 + 137 * n} 60% 50%)"
        for n, op in enumerate(dict.fromkeys(s.op for s in steps))
    }
    legend = "".join(
        f'<span><b style="color: {c}">&#9632;</b> {escape(op)}</span> ' for op, c in colours.items()
    )
    rows = "".join(
        f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in s.cells())}</tr>" for s in steps
    )
    return f"""<!doctype html><html lang="en"><meta charset="utf-8">
<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1><p>{legend}</p>
<h2>Timeline</h2><p>Each step is timed alone, so together they take longer than a call does.</p>
{_timeline(steps, colours)}
<h2>Roofline</h2><p>The roof is the best bandwidth and rate that any step here reached.</p>
{_roofline(steps, colours)}
<h2>Steps</h2><table><tr>{"".join(f"<th>{h}</th>" for h in HEADINGS)}</tr>{rows}</table></html>"""


def _tip(step: Measured) -> str:
    return f"<title>{escape(step.nodes)}: {step.microseconds:.1f} us</title>"


def _timeline(steps: list[Measured], colours: dict[str, str]) -> str:
    *starts, total = _starts(steps)
    bars = "".join(
        f'<rect x="{_WIDTH * start / total:.2f}" width="{_WIDTH * s.microseconds / total:.2f}" '
        f'height="40" fill="{colours[s.op]}" stroke="white" stroke-width=".5">{_tip(s)}</rect>'
        for s, start in zip(steps, starts)
    )
    ends = f'<text y="56">0</text><text x="{_WIDTH}" y="56" text-anchor="end">{total:.0f} us</text>'
    return f'<svg id="timeline" viewBox="0 0 {_WIDTH} 60">{bars}{ends}</svg>'


def _roofline(steps: list[Measured], colours: dict[str, str]) -> str:
    """Both axes are powers of ten."""
    rates = [math.log10(max(s.gigaflops, 1e-3)) for s in steps]
    speeds = [math.log10(max(s.gigabytes_per_second, 1e-3)) for s in steps]
    intensities = [rate - speed for rate, speed in zip(rates, speeds)]
    across, up = (range(math.floor(min(v)), math.floor(max(v)) + 2) for v in (intensities, rates))

    def x(power: float) -> float:
        return _MARGIN + (power - across[0]) / (len(across) - 1) * (_WIDTH - 2 * _MARGIN)

    def y(power: float) -> float:
        return _HEIGHT - _MARGIN - (power - up[0]) / (len(up) - 1) * (_HEIGHT - _MARGIN - 25)

    grid = [
        f'<path d="M{x(p)} {y(up[0])}V{y(up[-1])}" stroke="#ddd"/>'
        f'<text x="{x(p)}" y="{y(up[0]) + 16}" text-anchor="middle">{10.0**p:g}</text>'
        for p in across
    ] + [
        f'<path d="M{_MARGIN} {y(p)}H{x(across[-1])}" stroke="#ddd"/>'
        f'<text x="{_MARGIN - 6}" y="{y(p) + 4}" text-anchor="end">{10.0**p:g}</text>'
        for p in up
    ]
    start = max(across[0], up[0] - max(speeds))
    roof = f"M{x(start)} {y(start + max(speeds))}"
    roof += f"L{x(max(rates) - max(speeds))} {y(max(rates))}H{x(across[-1])}"
    dots = "".join(
        f'<circle cx="{x(i):.1f}" cy="{y(r):.1f}" r="5" opacity=".75" fill="{colours[s.op]}">'
        f"{_tip(s)}</circle>"
        for s, i, r in zip(steps, intensities, rates)
    )
    labels = '<text y="12">GFLOP/s</text>'
    labels += f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 15}">FLOP a byte</text>'
    line = f'<path d="{roof}" fill="none" stroke="#333"/>'
    content = "".join([*grid, line, dots, labels])
    return f'<svg id="roofline" viewBox="0 0 {_WIDTH} {_HEIGHT}">{content}</svg>'

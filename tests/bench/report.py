"""The table and the chart."""

import math
from html import escape
from statistics import median

from places import ROOT
from rows import Row

PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/performance.svg"
START, END = "<!-- written by tests/bench/compare -->\n", "<!-- end of what it writes -->\n"
BETTER, WORSE = "#2a7ab0", "#d9822b"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(samples: list[float]) -> str:
    middle, least, most = (number(pick(samples)) for pick in (median, min, max))
    return middle if least == most else f"{middle} ({least} to {most})"


def ratio(value: float) -> str:
    return f"1/{1 / value:.0f}" if 0 < value < 0.1 else f"{value:.2f}×"


def line(row: Row) -> str:
    peer = [row.against, spread(row.theirs), ratio(row.figure)] if row.theirs else ["", "", ""]
    return " | ".join(["", row.measure, row.unit, spread(row.ours), *peer, ""]).strip()


def table(rows: list[Row]) -> str:
    head = ["| Measure | Unit | ibcm | Against | Theirs | Ratio |", "|---" * 6 + "|"]
    return "\n".join(head + [line(row) for row in rows])


def missed_goals(rows: list[Row]) -> str:
    missed = [row for row in rows if row.is_met is False]
    return "".join(f"\n{row.measure}: {row.figure:.3g} misses the goal of {row.goal:g}" for row in missed)


def chart(rows: list[Row]) -> str:
    """Bars from 1×, on a log scale, turned so that to the right is better."""
    rows = [row for row in rows if row.theirs]
    one, per_doubling, pitch = 640, 36, 18
    height = pitch * (len(rows) + 3)

    def place(row: Row, value: float) -> float:
        doublings = math.log2(value) * (1 if row.more_is_better else -1)
        return one + per_doubling * max(-3, min(doublings, 9))

    marks = [f'<rect width="1040" height="{height}" fill="#fff"/>']
    for power in range(-2, 9, 2):
        x = one + per_doubling * power
        marks.append(f'<path d="M{x} {pitch + 4}V{height - pitch}" stroke="#ddd"/>')
        marks.append(f'<text x="{x}" y="{pitch}" text-anchor="middle">{2**power:g}×</text>')
    for position, row in enumerate(rows):
        y, end = pitch * (position + 2), place(row, row.figure)
        label = escape(f"{row.measure}, against {row.against}")
        marks.append(f'<text x="{one - 3 * per_doubling - 8}" y="{y}" text-anchor="end">{label}</text>')
        bar = f'x="{min(one, end):.0f}" y="{y - 11}" width="{max(abs(end - one), 2):.0f}" height="13"'
        marks.append(f'<rect {bar} fill="{BETTER if end >= one else WORSE}"/>')
    key = "How many times better than the peer ibcm is. Left of 1× it is worse."
    marks.append(f'<text x="{one}" y="{height - 4}" text-anchor="middle">{key}</text>')
    frame = f'viewBox="0 0 1040 {height}" font-family="sans-serif" font-size="11"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *marks, "</svg>\n"])


def write(rows: list[Row]) -> None:
    before, rest = PAGE.read_text().split(START)
    PAGE.write_text(f"{before}{START}{table(rows)}\n{END}{rest.split(END)[1]}")
    CHART.write_text(chart(rows))

"""One SVG bar chart: a panel for each path, a group for each workload."""

from collections.abc import Iterator

from contenders import MEMORY, TCP
from results import Results, figure

SERIES = [
    ("kvferry", "kvferry", "#1f6feb"),
    ("nixl", "NIXL, best setting", "#e08a1e"),
    ("mooncake", "Mooncake, best setting", "#8f5bb5"),
    ("bare", "bare system calls", "#aab2bb"),
]
PANELS = [(MEMORY, "Same host, caller's memory"), (TCP, "TCP on loopback")]
WIDTH, MARGIN, LEGEND_HEIGHT, PANEL_HEIGHT, TALLEST_BAR, BAR_WIDTH = 860, 20, 40, 220, 145, 34


def svg(results: Results) -> str:
    height = LEGEND_HEIGHT + PANEL_HEIGHT * len(PANELS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" role="img" '
        'font-family="sans-serif" font-size="12">',
        "<title>Throughput of kvferry, NIXL, Mooncake and bare system calls</title>",
        rectangle(0, 0, WIDTH, height, "white"),
    ]
    for index, (_, label, colour) in enumerate(SERIES):
        x = MARGIN + index * (WIDTH - 2 * MARGIN) / len(SERIES)
        parts += [rectangle(x, 14, 12, 12, colour), text(x + 18, 24, label, "start")]
    for index, (path, title) in enumerate(PANELS):
        parts += panel(results, path, title, LEGEND_HEIGHT + index * PANEL_HEIGHT)
    return "\n".join([*parts, "</svg>\n"])


def panel(results: Results, path: str, title: str, top: float) -> Iterator[str]:
    speeds = {
        (workload, system): results.median(best, workload)
        for workload in results.workloads
        for system, _, _ in SERIES
        if (best := results.best((system,), path, workload))
    }
    floor, fastest = top + PANEL_HEIGHT - 35, max(speeds.values(), default=1.0)
    yield f'<g font-weight="bold">{text(MARGIN, top + 14, f"{title}, GB/s", "start")}</g>'
    yield rectangle(MARGIN, floor, WIDTH - 2 * MARGIN, 1, "#444")
    for index, workload in enumerate(results.workloads):
        middle = MARGIN + (index + 0.5) * (WIDTH - 2 * MARGIN) / len(results.workloads)
        yield text(middle, floor + 18, workload)
        for place, (system, _, colour) in enumerate(SERIES):
            if speed := speeds.get((workload, system)):
                x, bar = (
                    middle + (place - len(SERIES) / 2) * BAR_WIDTH,
                    TALLEST_BAR * speed / fastest,
                )
                yield rectangle(x + 1, floor - bar, BAR_WIDTH - 2, bar, colour)
                label = text(x + BAR_WIDTH / 2, floor - bar - 4, figure(speed))
                yield f'<g font-size="10">{label}</g>'


def rectangle(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{colour}"/>'


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{words}</text>'

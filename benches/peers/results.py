"""What was measured, and the tables that say it."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from contenders import CONTENDERS, MEMORY, SHARED, TCP, Contender
from workloads import WORKLOADS

SHARED_GOAL = {"chat": 0.85, "long": 0.85}


@dataclass
class Results:
    workloads: list[str]
    speeds: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    """GB/s of each round, by contender and workload."""

    def rounds(self, contender: Contender, workload: str) -> list[float]:
        return self.speeds.get((contender.name, workload), [])

    def median(self, contender: Contender, workload: str) -> float:
        return statistics.median(self.rounds(contender, workload) or [0.0])

    def best(self, systems: tuple[str, ...], path: str, workload: str) -> Contender | None:
        """The fastest setting of these systems. Within one host a peer may use TCP as well."""

        def competes(contender: Contender) -> bool:
            by_tcp = path == MEMORY and contender.path == TCP and contender.is_peer
            return contender.system in systems and (contender.path == path or by_tcp)

        timed = [c for c in CONTENDERS.values() if competes(c) and self.rounds(c, workload)]
        return max(timed, key=lambda contender: self.median(contender, workload), default=None)

    def speed_table(self) -> str:
        def cell(contender: Contender, workload: str) -> str:
            rounds = self.rounds(contender, workload)
            if not rounds:
                return "-"
            low, median, high = map(figure, (min(rounds), statistics.median(rounds), max(rounds)))
            return f"{median} ({low}-{high})"

        rows = [[c.name, *(cell(c, workload) for workload in self.workloads)] for c in self.timed()]
        return table(["GB/s: median (least-most)", *self.workloads], rows)

    def ratio_table(self) -> str:
        peers = ("nixl", "mooncake")
        same_host = {name: shape.goal_same_host for name, shape in WORKLOADS.items()}
        tcp = {name: shape.goal_tcp for name, shape in WORKLOADS.items()}
        lines: list[tuple[str, str, tuple[str, ...], dict[str, float]]] = [
            ("the best peer, same host", MEMORY, peers, same_host),
            ("the best peer, TCP on loopback", TCP, peers, tcp),
            ("bare process_vm_readv", MEMORY, ("bare",), {}),
            ("bare TCP", TCP, ("bare",), {}),
            ("bare memcpy, from a shared pool", SHARED, ("bare",), SHARED_GOAL),
        ]
        rows = [
            [label, *(self._ratio(path, rivals, w, goals.get(w)) for w in self.workloads)]
            for label, path, rivals, goals in lines
        ]
        return table(["kvferry, in multiples of", *self.workloads], rows)

    def _ratio(self, path: str, rivals: tuple[str, ...], workload: str, goal: float | None) -> str:
        ours, rival = self.best(("kvferry",), path, workload), self.best(rivals, path, workload)
        if ours is None or rival is None:
            return "-"
        ratio = self.median(ours, workload) / self.median(rival, workload)
        if goal is None:
            return figure(ratio)
        return f"{figure(ratio)} ({'goal' if ratio >= goal else 'MISSES'} {goal:g})"

    def settings_table(self) -> str:
        return table(["Contender", "Settings"], [[c.name, c.settings()] for c in self.timed()])

    def timed(self) -> list[Contender]:
        return [c for c in CONTENDERS.values() if any(self.rounds(c, w) for w in self.workloads)]


def figure(value: float) -> str:
    return f"{value:.{1 if value >= 10 else 2 if value >= 0.1 else 3}f}"


def table(header: list[str], rows: list[list[str]]) -> str:
    """Markdown, padded so that it reads in a terminal too."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    padded = (map(str.ljust, line, widths) for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)

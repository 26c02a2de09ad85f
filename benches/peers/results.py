"""What was measured, and the tables that say it."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from contenders import CONTENDERS, ENCRYPTED, MEMORY, PEERS, SHARED, TCP, Contender
from workloads import ALL_WORKLOADS, GOAL_OF_BARE

SHARED_GOAL = {"chat": 0.85, "long": 0.85}
ENCRYPTED_GOAL = {"chat": 0.4}
# A peer's setting stops after this many rounds if none came within this share of the best peer.
FEWEST_ROUNDS, OUTRUN = 2, 0.7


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

    def is_outrun(self, contender: Contender, workload: str) -> bool:
        """Whether it is a peer that is too far behind the best to be worth another round."""
        best, rounds = self.best(PEERS, contender.path, workload), self.rounds(contender, workload)
        if not contender.is_peer or best is None or len(rounds) < FEWEST_ROUNDS:
            return False
        return max(rounds) < OUTRUN * self.median(best, workload)

    def ratio_table(self) -> str:
        def against_peers(path: str, workload: str) -> str:
            shape = ALL_WORKLOADS[workload]
            goal = shape.goal_same_host if path == MEMORY else shape.goal_tcp
            return self._cell(path, workload, PEERS, goal)

        def against_bare(path: str, workload: str) -> str:
            goal = SHARED_GOAL.get(workload) if path == SHARED else GOAL_OF_BARE
            has_goal = not ALL_WORKLOADS[workload].is_sglangs
            return self._cell(path, workload, ("bare",), goal if has_goal else None)

        def against_itself(path: str, workload: str) -> str:
            return self._cell(path, workload, ("kvferry",), ENCRYPTED_GOAL.get(workload))

        def against_plain_peers(path: str, workload: str) -> str:
            return self._cell(path, workload, PEERS, 1 if workload in ENCRYPTED_GOAL else None)

        lines = [
            ("the best peer, same host", against_peers, MEMORY),
            ("or else bare process_vm_readv", against_bare, MEMORY),
            ("the best peer, TCP on loopback", against_peers, TCP),
            ("or else bare TCP", against_bare, TCP),
            ("its own plain TCP, when encrypted", against_itself, ENCRYPTED),
            ("the best peer's plain TCP, when encrypted", against_plain_peers, ENCRYPTED),
            ("bare memcpy, from a shared pool", against_bare, SHARED),
        ]
        rows = [[label, *(cell(path, w) for w in self.workloads)] for label, cell, path in lines]
        return table(["kvferry, in multiples of", *self.workloads], rows)

    def _cell(self, path: str, workload: str, rivals: tuple[str, ...], goal: float | None) -> str:
        ours = self.best(("kvferry",), path, workload)
        rival = self.best(rivals, TCP if path == ENCRYPTED else path, workload)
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

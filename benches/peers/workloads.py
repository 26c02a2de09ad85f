"""The five workloads of `kvferry bench`, as pieces of memory, and the goals for each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """A pool is layer-major. A consumer's page holds only the runs that it reads, side by side."""

    layers: int
    page_bytes: int
    request_blocks: int
    pool_blocks: int
    runs_per_page: int
    run_bytes: int
    pulls: int
    """How many pulls one run times."""
    goal_same_host: float
    """Times the best peer."""
    goal_tcp: float

    @property
    def payload_bytes(self) -> int:
        return self.layers * self.request_blocks * self.runs_per_page * self.run_bytes


WORKLOADS = {
    "chat": Workload(28, 16_384, 128, 2048, 1, 16_384, 30, 2.3, 2.3),
    "short": Workload(28, 16_384, 4, 2048, 1, 16_384, 1000, 1.4, 1.8),
    "split": Workload(28, 16_384, 128, 2048, 1, 8192, 30, 2.5, 2.7),
    "shreds": Workload(28, 16_384, 128, 2048, 16, 256, 30, 15, 40),
    "long": Workload(32, 65_536, 512, 1024, 1, 65_536, 5, 1.25, 1.35),
}

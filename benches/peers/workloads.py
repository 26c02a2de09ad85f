"""The five workloads of `kvferry bench`, as pieces of memory, and the goals for each."""

from dataclasses import dataclass

BLOCK_TOKENS = 16


@dataclass(frozen=True)
class Workload:
    """A pool is layer-major. A consumer's page holds only the runs that it reads, side by side."""

    layers: int
    heads: int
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
    def tokens(self) -> int:
        return self.request_blocks * BLOCK_TOKENS

    @property
    def consumer_ranks(self) -> int:
        """How many share out the producer's heads. The first of them is timed."""
        return self.page_bytes // (self.runs_per_page * self.run_bytes)

    @property
    def is_token_major(self) -> bool:
        return self.runs_per_page == BLOCK_TOKENS

    @property
    def payload_bytes(self) -> int:
        return self.layers * self.request_blocks * self.runs_per_page * self.run_bytes


WORKLOADS = {
    "chat": Workload(28, 4, 16_384, 128, 2048, 1, 16_384, 30, 2.6, 4.5),
    "short": Workload(28, 4, 16_384, 4, 2048, 1, 16_384, 1000, 1.5, 2),
    "split": Workload(28, 4, 16_384, 128, 2048, 1, 8192, 30, 3, 7),
    "shreds": Workload(28, 4, 16_384, 128, 2048, 16, 256, 30, 25, 70),
    "long": Workload(32, 8, 65_536, 512, 1024, 1, 65_536, 5, 1.8, 3),
}
# A goal is met too by this share of the speed of the bare calls.
GOAL_OF_BARE = 0.95

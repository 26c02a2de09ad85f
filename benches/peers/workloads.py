"""The five workloads of `kvferry bench` and SGLang's, as pieces of memory, and their goals."""

from dataclasses import dataclass, replace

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
    goal_same_host: float | None
    """Times the best peer."""
    goal_tcp: float | None
    block_tokens: int = BLOCK_TOKENS
    is_sglangs: bool = False
    """Then a layer is a K or a V buffer, and block 0 belongs to no request."""
    is_shuffled: bool = True
    """Otherwise a request's blocks are consecutive, on both sides."""

    @property
    def tokens(self) -> int:
        return self.request_blocks * self.block_tokens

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


def _chat_in_sglang(page_tokens: int, is_shuffled: bool) -> Workload:
    chat = WORKLOADS["chat"]
    page_bytes = chat.page_bytes // 2 // chat.block_tokens * page_tokens
    return replace(
        chat,
        layers=2 * chat.layers,
        page_bytes=page_bytes,
        run_bytes=page_bytes,
        request_blocks=chat.tokens // page_tokens,
        pool_blocks=chat.pool_blocks * chat.block_tokens // page_tokens + 1,
        pulls=15,
        goal_same_host=2.5 if is_shuffled else None,
        goal_tcp=4 if is_shuffled else None,
        block_tokens=page_tokens,
        is_sglangs=True,
        is_shuffled=is_shuffled,
    )


SGLANG_WORKLOADS = {
    f"sglang-{page_tokens}{suffix}": _chat_in_sglang(page_tokens, is_shuffled=not suffix)
    for suffix in ("", "-contiguous")
    for page_tokens in (1, 16)
}
ALL_WORKLOADS = WORKLOADS | SGLANG_WORKLOADS
# A goal is met too by this share of the speed of the bare calls.
GOAL_OF_BARE = 0.95

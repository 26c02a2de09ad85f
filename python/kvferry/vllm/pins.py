"""Keeps the blocks that decode or a store is reading out of vLLM's free list."""

import time
from collections import Counter
from collections.abc import KeysView

from vllm.v1.core.block_pool import BlockPool

from kvferry.connectors import SchedulerSide

# The ranks let go within milliseconds, unless one hangs.
_PATIENCE_SECONDS = 5


class Pins:
    def __init__(self, side: SchedulerSide, pool: BlockPool) -> None:
        self._side, self._pool = side, pool
        self._counts: Counter[str] = Counter()
        self.aborted: set[str] = set()
        """The requests that have ended unfinished, and whose pins are about to go."""
        self.update()  # A connector pins only once it has been asked.

    @property
    def requests(self) -> KeysView[str]:
        """Those for which a block is pinned. They may have ended, or been preempted."""
        return self._counts.keys()

    def update(self) -> None:
        for change in self._side.take_pins():
            request_id, pins = change.request, change.pinned
            blocks = [self._pool.blocks[number] for table in change.blocks for number in table]
            if pins:
                self._pool.touch(blocks)
            else:
                # As vLLM frees them: a prefix is evicted from its end.
                self._pool.free_blocks(reversed(blocks))
            self._counts[request_id] += len(blocks) if pins else -len(blocks)
            if not self._counts[request_id]:
                del self._counts[request_id]
                self.aborted.discard(request_id)

    def wait_out(self, requests: set[str]) -> None:
        """Blocks until those requests, which have been preempted or aborted, have no pins."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while requests & self.requests and time.monotonic() < deadline:
            time.sleep(0.001)
            self.update()

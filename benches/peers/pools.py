"""The memory that contenders in Python move, and the loop that times and checks their pulls."""

import json
import mmap
import statistics
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

from workloads import Workload

# It exists only in the environment that `benches/compare` installs.
np: Any = import_module("numpy")

WARM_UPS = 2
# A slow peer is timed on fewer pulls.
PATIENCE_S = 1.0
FEWEST_PULLS = 3


class Pool:
    """Word `n` of a producer's pool holds `n`. Unlike numpy's arrays, it starts on a page."""

    def __init__(self, shape: Workload, is_producer: bool) -> None:
        self.shape = shape
        size = shape.layers * shape.pool_blocks * page_bytes(shape, is_producer)
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        self.words = np.frombuffer(memory, np.uint64)
        layers = self.words.reshape(shape.layers, -1)
        first_layer = np.arange(layers.shape[1], dtype=np.uint64)
        for index, layer in enumerate(layers):
            layer[:] = first_layer + index * len(layer) if is_producer else 1
        self.address: int = self.words.ctypes.data
        self.kind, self.device = "DRAM", 0

    def read_back(self) -> None:
        """Brings `words` up to date."""


class TensorPool(Pool):
    """The same in a torch tensor. As in `kvferry bench`, the two sides take the GPUs in turn."""

    def __init__(self, shape: Workload, is_producer: bool, device: str) -> None:
        super().__init__(shape, is_producer)
        torch = import_module("torch")
        if device == "cuda":
            self.kind, self.device = "VRAM", int(not is_producer) % torch.cuda.device_count()
            torch.cuda.set_device(self.device)
        self.tensor = torch.from_numpy(self.words.view(np.int64)).to(device, copy=True)
        self.address = self.tensor.data_ptr()

    def read_back(self) -> None:
        self.words = self.tensor.cpu().numpy().view(np.uint64)


def page_bytes(shape: Workload, is_producer: bool) -> int:
    return shape.page_bytes if is_producer else shape.runs_per_page * shape.run_bytes


def offsets(shape: Workload, blocks: Any, is_producer: bool) -> Any:
    """Where each run of these blocks starts."""
    page = page_bytes(shape, is_producer)
    pages = (np.arange(shape.layers)[:, None] * shape.pool_blocks + blocks).ravel() * page
    return (pages[:, None] + np.arange(shape.runs_per_page) * (page // shape.runs_per_page)).ravel()


def holds(pool: Pool, source: Any, target: Any) -> bool:
    pool.read_back()
    runs = pool.words.reshape(-1, pool.shape.run_bytes // 8)
    places = offsets(pool.shape, target, False).reshape(pool.shape.layers, -1) // runs[0].nbytes
    firsts = offsets(pool.shape, source, True).reshape(pool.shape.layers, -1, 1) // 8
    return all(
        np.array_equal(runs[found], (first + np.arange(runs.shape[1])).view(np.uint64))
        for found, first in zip(places, firsts, strict=True)
    )


def time_pulls(pool: Pool, prepare: Callable[[Any, Any], Callable[[], None]]) -> str:
    """`prepare` turns the source's and the target's blocks into a pull. The result is JSON."""

    def timed(source: Any, target: Any) -> float:
        pull = prepare(source, target)
        began = time.perf_counter()
        pull()
        return time.perf_counter() - began

    return time_transfers(pool, timed)


def draw_blocks(shape: Workload, rng: Any) -> Any:
    first, count = int(shape.is_sglangs), shape.request_blocks
    if shape.is_shuffled:
        return first + rng.permutation(shape.pool_blocks - first)[:count]
    return rng.integers(first, shape.pool_blocks - count) + np.arange(count)


def time_transfers(pool: Pool, transfer: Callable[[Any, Any], float]) -> str:
    """`transfer` moves the source's blocks to the target's, and returns the seconds it took."""
    shape, rng = pool.shape, np.random.default_rng(1)
    times: list[float] = []
    while len(times) < WARM_UPS + (shape.pulls if sum(times) < PATIENCE_S else FEWEST_PULLS):
        source, target = (draw_blocks(shape, rng) for _ in "st")
        times.append(transfer(source, target))
        # Pages of one token take some peers seconds, and two such transfers hardly differ.
        if shape.is_sglangs and len(times) == WARM_UPS and min(times) > PATIENCE_S:
            break

    result = {
        "bytes": shape.payload_bytes,
        "median_ms": statistics.median(times[WARM_UPS:] or [min(times)]) * 1e3,
        "verified": holds(pool, source, target),
    }
    return json.dumps(result)

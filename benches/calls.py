"""Times the calls of a serving loop from Python. Needs numpy and an installed release wheel."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

import kvferry

# The `chat` workload's tables, over pages too small to matter.
LAYERS, POOL_BLOCKS, BLOCKS, TOKENS_PER_BLOCK = 28, 2048, 128, 16
ROUNDS = 2000

T = TypeVar("T")
times_us: dict[str, list[float]] = defaultdict(list)


def timed(name: str, call: Callable[[], T]) -> T:
    started = time.perf_counter_ns()
    result = call()
    times_us[name].append((time.perf_counter_ns() - started) / 1e3)
    return result


def start() -> kvferry.Engine:
    kv = np.ones((LAYERS, POOL_BLOCKS, 1, TOKENS_PER_BLOCK, 8), np.uint8)
    layers = [kvferry.Attention(f"layer{index}", layer) for index, layer in enumerate(kv)]
    engine = kvferry.Engine()
    engine.register(kvferry.Cache("bench", [kvferry.Group(layers, TOKENS_PER_BLOCK)]))
    return engine


def expect(engine: kvferry.Engine, kind: type) -> None:
    if not isinstance(event := engine.wait(30), kind):
        raise SystemExit(f"expected {kind.__name__}, got {event}")


def main() -> None:
    rng, digest, tokens = np.random.default_rng(1), kvferry.digest(b""), BLOCKS * TOKENS_PER_BLOCK
    with start() as producer, start() as consumer:
        for _ in range(ROUNDS):
            source, target = (rng.permutation(POOL_BLOCKS)[:BLOCKS].tolist() for _ in range(2))
            ticket = timed("offer", partial(producer.offer, "request", tokens, digest, [source]))
            claim = consumer.claim("request", ticket, digest)
            expect(consumer, kvferry.Claimed)
            timed("pull", partial(consumer.pull, claim, [kvferry.Wanted(range(tokens), target)]))
            expect(consumer, kvferry.Pulled)
            expect(producer, kvferry.Released)
            timed("empty poll", consumer.poll)
    for name, times in times_us.items():
        print(f"{name}: {statistics.median(times):.2f} µs at the median")


if __name__ == "__main__":
    main()

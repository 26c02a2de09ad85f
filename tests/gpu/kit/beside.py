"""Times a matrix product alone, and beside a steady flow of `chat` pulls: `beside.py DEVICE`."""

import json
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from pair import BLOCK_TOKENS, CELL_BYTES, HEADS, Shape, Side, pair

import kvferry

LAYERS, REQUEST_BLOCKS = 28, 128
PULL_BYTES = LAYERS * REQUEST_BLOCKS * HEADS * BLOCK_TOKENS * CELL_BYTES
BYTES_PER_S = 50e9


def tflops(matrix: torch.Tensor, is_done: Callable[[], bool]) -> float:
    products, start = 0, time.perf_counter()
    while not products or not is_done():
        results = [matrix @ matrix for _ in range(16)]
        # Reading an element waits for them all.
        results[-1][0, 0].item()
        products += len(results)
    return float(products * 2 * len(matrix) ** 3 / (time.perf_counter() - start) / 1e12)


def pull_steadily(consumer: Side, tickets: list[kvferry.Ticket], free: list[list[int]]) -> float:
    """The GB/s that the pulls kept up. Several are under way, since each may wait for a product."""
    under_way: dict[int, list[int]] = {}
    start = time.perf_counter()
    for number, ticket in enumerate(tickets):
        time.sleep(max(0, start + number * PULL_BYTES / BYTES_PER_S - time.perf_counter()))
        blocks = free.pop() if free else under_way.pop(consumer.pulled().pull)
        under_way[consumer.start_pull(ticket, blocks)] = blocks
    for _ in under_way:
        consumer.pulled()
    return len(tickets) * PULL_BYTES / (time.perf_counter() - start) / 1e9


def main() -> None:
    device = sys.argv[1]
    side, pulls, blocks = (8192, 1500, 2048) if device == "cuda" else (64, 2, REQUEST_BLOCKS)
    tables = [random.sample(range(blocks), REQUEST_BLOCKS) for _ in range(pulls)]
    with pair(Shape(LAYERS, blocks), Shape(LAYERS, blocks), device) as (producer, consumer):
        matrix = torch.randn(side, side, dtype=torch.bfloat16, device=device)
        ids = random.sample(range(blocks), blocks)
        free = [ids[at : at + REQUEST_BLOCKS] for at in range(0, blocks, REQUEST_BLOCKS)][:4]
        pull_steadily(consumer, producer.offer(tables[:1]), free[:1])

        def alone() -> float:
            end = time.perf_counter() + 1.5
            return tflops(matrix, lambda: time.perf_counter() > end)

        # A GPU slows as it warms, so the product is timed warm, before and after the pulls.
        _, before = alone(), alone()
        with ThreadPoolExecutor(1) as threads:
            pulling = threads.submit(pull_steadily, consumer, producer.offer(tables), free)
            beside = tflops(matrix, pulling.done)
        result = {"tflops_alone": (before + alone()) / 2, "tflops_beside": beside}
    print(json.dumps(result | {"pull_gb_per_s": pulling.result()}))


if __name__ == "__main__":
    main()

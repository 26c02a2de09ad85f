"""Hands torch tensors between two processes and layouts: `tensors.py DEVICE`."""

import json
import os
import random
import sys

import torch
from pair import Shape, content, pair

LAYERS, BLOCKS, REQUEST_BLOCKS = 6, 40, 24


def main() -> None:
    shapes = Shape(LAYERS, BLOCKS, is_token_major=True), Shape(LAYERS, BLOCKS)
    with pair(*shapes, sys.argv[1]) as (producer, consumer):
        expected = [layer.cpu().clone() for layer in consumer.layers]
        # The first pull connects. The second must wait for the producer's kernels, and the third
        # for the consumer's.
        for turn in range(3):
            source, target = (random.sample(range(BLOCKS), REQUEST_BLOCKS) for _ in range(2))
            seed, after = 100 * min(turn, 1), None
            (ticket,) = producer.offer([source], seed if turn < 2 else None)
            if turn == 2:
                expected = [content(layer, 200 + n) for n, layer in enumerate(consumer.layers)]
                after = consumer.fill_late(200)
            consumer.start_pull(ticket, target, after)
            pulled = consumer.pulled()
            for n, layer in enumerate(consumer.layers):
                expected[n][target] = content(layer, seed + n)[source]
                if not torch.equal(layer.cpu(), expected[n]):
                    sys.exit(f"layer {n} has wrong bytes after pull {turn}")
    # Whether expandable segments have handles depends on PyTorch's version and settings.
    if "staged" in (pulled.path or "") and not os.environ.get("PYTORCH_CUDA_ALLOC_CONF"):
        sys.exit(f"ordinary tensors were not mapped: {pulled.path}")
    print(json.dumps({"transport": pulled.transport, "path": pulled.path}))


if __name__ == "__main__":
    main()

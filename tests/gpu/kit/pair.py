"""A producer in a second process and a consumer in this one, over torch tensors."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

import kvferry

HEADS, BLOCK_TOKENS, CELL_BYTES = 4, 16, 256
DIGEST = kvferry.digest(b"the prompt")


@dataclass(frozen=True)
class Shape:
    layers: int
    blocks: int
    is_token_major: bool = False


class Side:
    """Each layer is a tensor of its own, which PyTorch may place anywhere in an allocation."""

    def __init__(self, shape: Shape, device: str, ordinal: int) -> None:
        self.is_on_gpu = device == "cuda"
        if self.is_on_gpu:
            torch.cuda.set_device(ordinal % torch.cuda.device_count())
        axes = (BLOCK_TOKENS, HEADS) if shape.is_token_major else (HEADS, BLOCK_TOKENS)
        size = (shape.blocks, *axes, CELL_BYTES)
        stored = [torch.ones(size, dtype=torch.uint8, device=device) for _ in range(shape.layers)]
        self.layers = [it.transpose(1, 2) if shape.is_token_major else it for it in stored]
        parts = [kvferry.Attention(f"layer{n}", layer) for n, layer in enumerate(self.layers)]
        transport = "cuda_ipc" if self.is_on_gpu else "tcp"
        # These tensors are never freed, so PyTorch never remaps them.
        config = {"transports": [transport], "allow_fallback": False, "stable_pool": True}
        self.engine = kvferry.Engine(config)
        self.engine.register(kvferry.Cache("kit", [kvferry.Group(parts, BLOCK_TOKENS)]))

    def fill_late(self, seed: int) -> kvferry.CudaEvent | None:
        """Fills the cache behind a slow kernel, so that whoever ignores the event is too early."""
        sources = [content(layer, seed + n).to(layer.device) for n, layer in enumerate(self.layers)]
        if self.is_on_gpu:
            torch.cuda._sleep(500_000_000)
        for layer, source in zip(self.layers, sources, strict=True):
            layer.copy_(source)
        return kvferry.CudaEvent(torch.cuda.current_stream()) if self.is_on_gpu else None

    def start_pull(
        self, ticket: kvferry.Ticket, blocks: list[int], after: kvferry.CudaEvent | None = None
    ) -> int:
        claim = self.engine.claim("decode", ticket, DIGEST)
        return self.engine.pull(claim, [kvferry.Wanted(range(ticket.tokens), blocks)], after=after)

    def pulled(self) -> kvferry.Pulled:
        while True:
            match event := self.engine.wait():
                case kvferry.Pulled():
                    return event
                case kvferry.Failed(error=error) | kvferry.EngineFailed(error=error):
                    raise error


def content(layer: torch.Tensor, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, layer.shape, generator=generator, dtype=torch.uint8)


def produce(shape: Shape, device: str, pipe: Connection) -> None:
    side = Side(shape, device, 0)
    while True:
        seed, tables = pipe.recv()
        after = None if seed is None else side.fill_late(seed)
        tickets = [
            side.engine.offer("prefill", len(blocks) * BLOCK_TOKENS, DIGEST, [blocks], after=after)
            for blocks in tables
        ]
        pipe.send(tickets)


@dataclass(frozen=True)
class Producer:
    pipe: Connection

    def offer(self, tables: list[list[int]], seed: int | None = None) -> list[kvferry.Ticket]:
        """With a seed, layer `n` is first filled with the `content` of `seed + n`."""
        self.pipe.send((seed, tables))
        return list(self.pipe.recv())


@contextmanager
def pair(prefill: Shape, decode: Shape, device: str) -> Iterator[tuple[Producer, Side]]:
    pipe, far_end = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    process = spawn.Process(target=produce, args=(prefill, device, far_end), daemon=True)
    process.start()
    far_end.close()
    consumer = Side(decode, device, 1)
    with consumer.engine:
        yield Producer(pipe), consumer
    process.kill()

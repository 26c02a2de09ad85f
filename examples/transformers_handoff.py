"""Prefill in one process and decode in another, with plain `transformers`.

Run it with a Hugging Face model's name or folder, or with none for DistilGPT2.
"""

import multiprocessing
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import transformers

import kvferry

PROMPT = (
    "The ferry left the harbour at dawn. "
    "Its captain, who had crossed the river for forty years, said that"
)
NEW_TOKENS = 24
BLOCKS, BLOCK_TOKENS = 8, 16
# A real host gives each request blocks of its own, and the two sides' tables differ.
TABLE = list(range(BLOCKS))


class Worker:
    """A model, room for its KV, and an engine that can reach that room."""

    def __init__(self, name: str) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name)
        self.model.requires_grad_(False)
        self.model.generation_config.do_sample = False
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.prompt: list[int] = self.tokenizer.encode(PROMPT)
        # It covers all that the request adds to the KV. Here that is only the tokens.
        self.digest = kvferry.digest(repr(self.prompt).encode())

        # Each layer's keys and values, as `[heads, tokens, content]`.
        self.kv = [
            tensor.new_zeros(tensor.shape[0], BLOCKS * BLOCK_TOKENS, tensor.shape[2])
            for tensor in self.forward(self.prompt[:1])[1]
        ]
        # kvferry wants `[blocks, heads, tokens, content]`. A view will do, so nothing is copied.
        views = (kv.unflatten(1, (BLOCKS, BLOCK_TOKENS)).transpose(0, 1) for kv in self.kv)
        layers = [kvferry.Attention(str(index), view) for index, view in enumerate(views)]
        self.engine = kvferry.Engine()
        self.engine.register(kvferry.Cache("my-model", [kvferry.Group(layers, BLOCK_TOKENS)]))
        folder = Path(transformers.utils.cached_file(name, "config.json")).parent
        self.engine.set_fingerprint({"weights": kvferry.checkpoint_digest(folder)})

    def forward(self, tokens: list[int]) -> tuple[int, list[torch.Tensor]]:
        """The next token, and each layer's keys and values."""
        output = self.model(torch.tensor([tokens]), use_cache=True)
        kv = [each[0] for it in output.cache.layers for each in (it.keys, it.values)]
        return int(output.logits[0, -1].argmax()), kv

    def generate(self, tokens: list[int], cache: transformers.Cache | None = None) -> list[int]:
        ids, end = torch.tensor([tokens]), len(self.prompt) + NEW_TOKENS
        mask = torch.ones_like(ids)
        output = self.model.generate(ids, attention_mask=mask, cache=cache, max_length=end)
        return list(output[0].tolist())


def prefill(name: str, router: Connection) -> None:
    worker = Worker(name)
    tokens = len(worker.prompt)
    first_token, computed = worker.forward(worker.prompt)
    for room, tensor in zip(worker.kv, computed, strict=True):
        room[:, :tokens] = tensor

    with worker.engine as engine:
        attachment = str(first_token).encode()
        ticket = engine.offer("request-1", tokens, worker.digest, [TABLE], attachment=attachment)
        router.send(str(ticket))  # This short string is all that the two sides pass by hand.
        assert isinstance(engine.wait(), kvferry.Released)  # The blocks may now be reused.


def decode(worker: Worker, ticket: kvferry.Ticket) -> list[int]:
    with worker.engine as engine:
        claim = engine.claim("request-1", ticket, worker.digest)
        pulled = engine.pull_and_wait(claim, [kvferry.Wanted(range(ticket.tokens), TABLE)])
    print(f"pulled {ticket.tokens} tokens, {pulled.bytes} bytes, over {pulled.transport}")

    cache, loaded = transformers.DynamicCache(), [kv[None, :, : ticket.tokens] for kv in worker.kv]
    for layer, (keys, values) in enumerate(zip(loaded[::2], loaded[1::2], strict=True)):
        cache.update(keys, values, layer)
    assert pulled.attachment is not None
    return worker.generate([*worker.prompt, int(pulled.attachment)], cache)


def main(name: str = "distilbert/distilgpt2") -> None:
    tickets, router = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(target=prefill, args=(name, router))
    process.start()
    router.close()
    worker = Worker(name)
    tokens = decode(worker, kvferry.Ticket(tickets.recv()))
    process.join()

    print(repr(worker.tokenizer.decode(tokens)))
    assert process.exitcode == 0
    assert tokens == worker.generate(worker.prompt)
    print("one process gives the same tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Times pulls between two instances of kvferry, as vLLM runs them: `instances.py NAME WORKLOAD`.

Each instance is a scheduler and a rank, in a process each. This one is the consumer's rank, and
plays the router too. It is sent each claim once that has been answered, and its clock runs from the
call of `pull` until it has the event.
"""

import multiprocessing
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from contenders import CONTENDERS, ENCRYPTED
from pools import Pool, time_pulls
from workloads import BLOCK_TOKENS, WORKLOADS, Workload

import kvferry

TIMEOUT_S = 60
DIGEST = kvferry.digest(b"a prompt")


@dataclass(frozen=True)
class Deployment:
    shape: Workload
    transport: str
    encrypt: bool
    secret: bytes

    def scheduler(self) -> kvferry.Engine:
        return kvferry.Engine(role="scheduler", secret=self.secret)

    def rank(self, scheduler: str, pool: Pool, is_producer: bool) -> kvferry.Engine:
        config = {"scheduler": scheduler, "transports": [self.transport], "encrypt": self.encrypt}
        engine = kvferry.Engine(config, role="rank", secret=self.secret)
        engine.register(self._cache(pool, tp_size=1 if is_producer else self.shape.consumer_ranks))
        while not engine.inspect(scheduler)["ranks"]:
            time.sleep(0.001)
        return engine

    def _cache(self, pool: Pool, tp_size: int) -> kvferry.Cache:
        shape, heads = self.shape, self.shape.heads // tp_size
        pages = pool.words.view("uint8").reshape(shape.layers, shape.pool_blocks, -1)
        if shape.is_token_major:
            kv = pages.reshape(*pages.shape[:2], BLOCK_TOKENS, heads, -1).swapaxes(2, 3)
        else:
            kv = pages.reshape(*pages.shape[:2], heads, BLOCK_TOKENS, -1)
        layers = [kvferry.Attention(f"layer{index}", layer) for index, layer in enumerate(kv)]
        group = kvferry.Group(layers, BLOCK_TOKENS)
        return kvferry.Cache("bench", [group], tp_rank=0, tp_size=tp_size)


def expect(engine: kvferry.Engine, kind: type) -> Any:
    if not isinstance(event := engine.wait(TIMEOUT_S), kind):
        raise SystemExit(f"expected {kind.__name__}, got {event}")
    return event


def received(pipe: Connection) -> Iterator[Any]:
    with suppress(EOFError):
        while True:
            yield pipe.recv()


def hold(deployment: Deployment, pipe: Connection) -> None:
    """The producer's rank, which has only to be there."""
    pool = Pool(deployment.shape, is_producer=True)
    with deployment.rank(pipe.recv(), pool, is_producer=True):
        pipe.send("joined")
        pipe.poll(None)


def offer(deployment: Deployment, pipe: Connection) -> None:
    """The producer's scheduler."""
    with deployment.scheduler() as engine:
        pipe.send(engine.address)
        for blocks in received(pipe):
            pipe.send(engine.offer("prefill", deployment.shape.tokens, DIGEST, [blocks]))
            expect(engine, kvferry.Released)


def claim(deployment: Deployment, pipe: Connection) -> None:
    """The consumer's scheduler."""
    with deployment.scheduler() as engine:
        pipe.send(engine.address)
        for ticket in received(pipe):
            claimed = engine.claim("decode", ticket, DIGEST)
            expect(engine, kvferry.Claimed)
            pipe.send(claimed)


def start(part: Callable[[Deployment, Connection], None], deployment: Deployment) -> Connection:
    pipe, far_end = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    spawn.Process(target=part, args=(deployment, far_end), daemon=True).start()
    return pipe


def ask(pipe: Connection, question: object) -> Any:
    pipe.send(question)
    return pipe.recv()


def main() -> None:
    contender, shape = CONTENDERS[sys.argv[1]], WORKLOADS[sys.argv[2]]
    transport, encrypt = contender.arguments[0], contender.path == ENCRYPTED
    deployment = Deployment(shape, transport, encrypt, secrets.token_bytes(32))
    holder, producer, consumer = (start(part, deployment) for part in (hold, offer, claim))
    pool = Pool(shape, is_producer=False)
    ask(holder, producer.recv())

    with deployment.rank(consumer.recv(), pool, is_producer=False) as engine:

        def prepare(source: Any, target: Any) -> Callable[[], None]:
            claimed = ask(consumer, ask(producer, source.tolist()))
            wanted = [kvferry.Wanted(range(shape.tokens), target.tolist())]

            def pull() -> None:
                engine.pull(claimed, wanted)
                pulled = expect(engine, kvferry.Pulled)
                if encrypt and pulled.path != "encrypted":
                    raise SystemExit(f"expected an encrypted pull, got {pulled}")

            return pull

        print(time_pulls(pool, prepare))


if __name__ == "__main__":
    main()

"""The calls that SGLang's transfer back ends make for a request that is sent as one chunk.

Prefill's and decode's loops would poll without rest, on cores of their own. Here they sleep.
"""

import os
import select
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, Protocol

from contenders import Contender
from instances import DIGEST, TIMEOUT_S
from peer import expect, set_environment
from pools import Pool, np

import kvferry
from kvferry.lockstep import Consumer, Handoff, Producer, Rank, Receiving, Sending, Stage

FIRST_TOKEN_BYTES = 1600


class Backend(Protocol):
    """Prefill calls `await_decode` and `send`, and decode calls `receive`."""

    def introduction(self) -> Any: ...
    def connect(self, introduction: Any) -> None: ...
    def await_decode(self, room: str, target: Any) -> None: ...
    def send(self, source: Any, first_token: bytes) -> None: ...
    def receive(self, room: str, target: Any) -> bytes:
        """Returns the first token, once the pages have come too."""


class Kvferry:
    def __init__(self, contender: Contender, pool: Pool, is_prefill: bool) -> None:
        config = {"transports": list(contender.arguments), "connectors": []}
        self.shape, self.directory = pool.shape, None
        self.sending: Sending | None = None
        self.rank: Rank
        if is_prefill:
            self.directory = kvferry.Engine({"transports": ["tcp"]})
            self.rank = self.producer = Producer(config, 0, 1, self.directory.address, str)
        else:
            self.rank = self.consumer = Consumer(config, 1)
        if self.rank.leader:
            self.rank.leader.set_fingerprint({"model": "bench"})
        self.rank.engine.register(self._cache(pool))

    def _cache(self, pool: Pool) -> kvferry.Cache:
        shape = self.shape
        dimensions = (shape.layers, shape.pool_blocks, shape.block_tokens, shape.heads, -1)
        buffers = pool.words.view("uint8").reshape(dimensions).swapaxes(2, 3)
        layers = [
            kvferry.Attention(f"layer.{index // 2}.{'kv'[index % 2]}", it, dtype="float8_e4m3fn")
            for index, it in enumerate(buffers)
        ]
        group = kvferry.Group(layers, shape.block_tokens, null_block=0)
        return kvferry.Cache("bench", [group], tp_rank=0, tp_size=1)

    def introduction(self) -> Any:
        return self.directory and self.directory.address

    def connect(self, introduction: Any) -> None:
        if introduction:
            host, _, port = introduction.rpartition(":")
            self.where = (host, int(port))

    def await_decode(self, room: str, target: Any) -> None:
        if self.sending:
            self._await(self.sending, Stage.DONE)
            self.sending.close()
        self.sending = Sending(self.producer, room, room, self.shape.tokens, DIGEST)
        self._await(self.sending, Stage.READY)

    def send(self, source: Any, first_token: bytes) -> None:
        assert self.sending
        self.sending.complete([source.tolist()], lambda: first_token)

    def receive(self, room: str, target: Any) -> bytes:
        receiving = Receiving(self.consumer, room, self.where, room, DIGEST)
        self._await(receiving, Stage.READY)
        receiving.pull([kvferry.Wanted(range(self.shape.tokens), target.tolist())])
        self._await(receiving, Stage.DONE)
        receiving.close()
        return receiving.attachment

    def _await(self, handoff: Handoff, stage: Stage) -> None:
        while handoff.poll() < stage:
            expect("the handoff", handoff.failure, None)
            if not select.select([self.rank.engine], [], [], TIMEOUT_S)[0]:
                raise TimeoutError(f"the handoff has not become {stage.name}")


class Writer:
    """Prefill writes the pages, then the first token, and then tells decode on another socket."""

    def __init__(self, pool: Pool, pipe: Connection) -> None:
        self.shape, self.pipe = pool.shape, pipe
        self.first_token = np.zeros(FIRST_TOKEN_BYTES, np.uint8)
        self.buffer_bytes = pool.words.nbytes // self.shape.layers
        self.buffers = pool.address + np.arange(self.shape.layers) * self.buffer_bytes
        self.regions = [(int(start), self.buffer_bytes) for start in self.buffers]
        self.regions.append((self.first_token.ctypes.data, FIRST_TOKEN_BYTES))

    def await_decode(self, room: str, target: Any) -> None:
        self.target = target

    def send(self, source: Any, first_token: bytes) -> None:
        self.first_token.data[:] = first_token
        self.write(source, self.target)
        self.pipe.send_bytes(b"done")

    def write(self, source: Any, target: Any) -> None:
        raise NotImplementedError

    def receive(self, room: str, target: Any) -> bytes:
        self.pipe.recv_bytes()
        return bytes(self.first_token)


class Nixl(Writer):
    """Each side's pages are described once, and a write names them by their indices."""

    def __init__(
        self, contender: Contender, pool: Pool, is_prefill: bool, pipe: Connection
    ) -> None:
        super().__init__(pool, pipe)
        api = import_module("nixl_cu12._api")
        strict = api.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
        side = "prefill" if is_prefill else "decode"
        has_thread = f"no-{side}-progress-thread" not in contender.arguments
        config = api.nixl_agent_config(has_thread, backends=[], sync_mode=strict)
        self.agent, self.is_prefill = api.nixl_agent(side, config), is_prefill
        # SGLang gives threads to the side that posts.
        settings = {k: v for k, v in contender.backend.items() if is_prefill or k != "num_threads"}
        self.agent.create_backend("UCX", settings)
        self.agent.register_memory([(*region, 0, "") for region in self.regions], "DRAM")

    def introduction(self) -> Any:
        return self.agent.get_agent_metadata(), self.buffers, self.first_token.ctypes.data

    def connect(self, introduction: Any) -> None:
        if self.is_prefill:
            metadata, buffers, self.far_first_token = introduction
            self.agent.add_remote_agent(metadata)
            self.near, self.far = (
                self._describe("", self.buffers),
                self._describe("decode", buffers),
            )

    def _describe(self, agent: str, buffers: Any) -> Any:
        page, pages = self.shape.page_bytes, self.shape.pool_blocks
        strided = np.stack(np.broadcast_arrays(buffers, page, 0, page, pages), 1)
        return self.agent.prep_xfer_dlist(agent, strided.astype(np.uint64), "DRAM")

    def write(self, source: Any, target: Any) -> None:
        agent = self.agent
        firsts = np.arange(self.shape.layers, dtype=np.int32)[:, None] * self.shape.pool_blocks
        near, far = ((firsts + pages.astype(np.int32)).ravel() for pages in (source, target))
        pages = agent.make_prepped_xfer("WRITE", self.near, near, self.far, far)
        agent.transfer(pages)
        rows = (
            agent.get_xfer_descs([(address, FIRST_TOKEN_BYTES, 0)], "DRAM")
            for address in (self.first_token.ctypes.data, self.far_first_token)
        )
        first_token = agent.initialize_xfer("WRITE", *rows, "decode")
        agent.transfer(first_token)
        # They are freed before the next write, off the clock.
        self.handles = [pages, first_token]
        for handle in self.handles:
            while (state := agent.check_xfer_state(handle)) == "PROC":
                os.sched_yield()
            expect("NIXL's write", state, "DONE")

    def await_decode(self, room: str, target: Any) -> None:
        super().await_decode(room, target)
        self.handles = []


class Mooncake(Writer):
    """Pages that follow each other on both sides are one piece in each buffer."""

    def __init__(self, contender: Contender, pool: Pool, pipe: Connection) -> None:
        super().__init__(pool, pipe)
        self.engine = import_module("mooncake.engine").TransferEngine()
        expect("starting", self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""), 0)
        starts, lengths = map(list, zip(*self.regions, strict=True))
        expect("registering", self.engine.batch_register_memory(starts, lengths), 0)
        limit = contender.environment.get("SGLANG_MOONCAKE_MAX_TRANSFER_BATCH_INDICES")
        self.batch_pages = int(limit or self.shape.request_blocks)

    def introduction(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.buffers, self.first_token.ctypes.data

    def connect(self, introduction: Any) -> None:
        self.far, self.far_buffers, self.far_first_token = introduction

    def write(self, source: Any, target: Any) -> None:
        page, step = self.shape.page_bytes, self.batch_pages
        for first in range(0, len(source), step):
            near, far = source[first : first + step], target[first : first + step]
            is_next = (near[1:] == near[:-1] + 1) & (far[1:] == far[:-1] + 1)
            runs = np.flatnonzero(np.r_[True, ~is_next])
            self._write(
                (self.buffers[:, None] + near[runs] * page).ravel().tolist(),
                (self.far_buffers[:, None] + far[runs] * page).ravel().tolist(),
                (np.diff(runs, append=len(near)) * page).tolist() * self.shape.layers,
            )
        self._write([self.first_token.ctypes.data], [self.far_first_token], [FIRST_TOKEN_BYTES])

    def _write(self, *columns: list[int]) -> None:
        expect("Mooncake's write", self.engine.batch_transfer_sync_write(self.far, *columns), 0)


def start(contender: Contender, pool: Pool, is_prefill: bool, pipe: Connection) -> Backend:
    if not contender.is_peer:
        return Kvferry(contender, pool, is_prefill)
    set_environment(contender)
    if contender.system == "nixl":
        return Nixl(contender, pool, is_prefill, pipe)
    return Mooncake(contender, pool, pipe)

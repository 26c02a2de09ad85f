"""Times pulls between two processes with NIXL or Mooncake: `peer.py NAME WORKLOAD [DEVICE]`.

With a torch device, `cuda` or `cpu`, the pools are tensors on it.

Descriptor lists are built outside the timed part, although kvferry's planning is inside its own.
"""

import ctypes
import multiprocessing
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from contenders import CONTENDERS, GPU_PEERS, Contender
from pools import Pool, TensorPool, np, offsets, time_pulls
from workloads import WORKLOADS, Workload


class Nixl:
    def __init__(self, contender: Contender, pool: Pool, is_producer: bool) -> None:
        api = import_module("nixl_cu13._api" if contender.tensors_on else "nixl_cu12._api")
        # The consumer polls, and is faster without a thread that does so too.
        config = api.nixl_agent_config(enable_prog_thread=is_producer, backends=[])
        self.agent = api.nixl_agent("producer" if is_producer else "consumer", config)
        self.agent.create_backend("UCX", contender.backend)
        self.agent.register_memory([(pool.address, pool.words.nbytes, pool.device, "")], pool.kind)
        self.pool = pool

    def name(self) -> Any:
        return self.agent.get_agent_metadata()

    def connect(self, name: Any, address: int) -> None:
        self.agent.add_remote_agent(name)
        self.local = self._describe("", self.pool.address, self.pool.device, is_producer=False)
        self.remote = self._describe("producer", address, 0, is_producer=True)

    def _describe(self, agent: str, address: int, device: int, is_producer: bool) -> Any:
        shape = self.pool.shape
        starts = offsets(shape, np.arange(shape.pool_blocks), is_producer) + address
        rows = np.stack(np.broadcast_arrays(starts, shape.run_bytes, device), 1)
        return self.agent.prep_xfer_dlist(agent, rows.astype(np.uint64), self.pool.kind)

    def prepare(self, source: Any, target: Any) -> Callable[[], None]:
        shape = self.pool.shape
        local, remote = (
            (offsets(shape, blocks, False) // shape.run_bytes).astype(np.int32)
            for blocks in (target, source)
        )

        def pull() -> None:
            make = self.agent.make_prepped_xfer
            handle = make("READ", self.local, local, self.remote, remote, b"done")
            state = self.agent.transfer(handle)
            while state == "PROC":
                state = self.agent.check_xfer_state(handle)
            expect("NIXL's read", state, "DONE")
            handle.release()

        return pull


class Mooncake:
    # A whole request overflows its TCP queue, and fails.
    BATCH_RUNS = 1024

    def __init__(self, pool: Pool) -> None:
        self.engine = import_module("mooncake.engine").TransferEngine()
        expect("starting", self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""), 0)
        expect("registering", self.engine.register_memory(pool.address, pool.words.nbytes), 0)
        self.pool = pool

    def name(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}"

    def connect(self, name: Any, address: int) -> None:
        self.producer, self.producer_address = name, address

    def prepare(self, source: Any, target: Any) -> Callable[[], None]:
        shape, step = self.pool.shape, self.BATCH_RUNS
        local = (offsets(shape, target, False) + self.pool.address).tolist()
        remote = (offsets(shape, source, True) + self.producer_address).tolist()
        lens = [shape.run_bytes] * len(local)
        batches = [
            [column[first : first + step] for column in (local, remote, lens)]
            for first in range(0, len(local), step)
        ]

        def pull() -> None:
            for batch in batches:
                status = self.engine.batch_transfer_sync_read(self.producer, *batch)
                expect("Mooncake's read", status, 0)

        return pull


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise RuntimeError(f"{what} gave {found!r}")


def set_environment(contender: Contender) -> None:
    quiet = {"NIXL_LOG_LEVEL": "ERROR", "MC_LOG_LEVEL": "ERROR"}
    os.environ.update(contender.environment, MC_TCP_BIND_ADDRESS="127.0.0.1", **quiet)


def start(contender: Contender, shape: Workload, is_producer: bool) -> Nixl | Mooncake:
    set_environment(contender)
    device = contender.tensors_on
    pool = TensorPool(shape, is_producer, device) if device else Pool(shape, is_producer)
    return Nixl(contender, pool, is_producer) if contender.system == "nixl" else Mooncake(pool)


def produce(contender: Contender, shape: Workload, pipe: Connection) -> None:
    producer = start(contender, shape, is_producer=True)
    pipe.send((producer.name(), producer.pool.address))
    pipe.poll(None)
    # Neither library's teardown is being measured.
    os._exit(0)


def main() -> None:
    contender, shape = (CONTENDERS | GPU_PEERS)[sys.argv[1]], WORKLOADS[sys.argv[2]]
    contender = replace(contender, tensors_on=sys.argv[3]) if sys.argv[3:] else contender
    pipe, far_end = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    producer = spawn.Process(target=produce, args=(contender, shape, far_end), daemon=True)
    producer.start()
    far_end.close()
    consumer = start(contender, shape, is_producer=False)
    consumer.connect(*pipe.recv())

    result = time_pulls(consumer.pool, consumer.prepare)
    ctypes.CDLL(None).fflush(None)  # What UCX has printed would go with `_exit`.
    print(result, flush=True)
    pipe.close()
    producer.join()
    os._exit(0)


if __name__ == "__main__":
    main()

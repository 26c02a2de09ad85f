"""Times handoffs between a prefill and a decode, as SGLang runs them: `handoffs.py NAME WORKLOAD`.

This process is decode, and plays the router too. The clock starts in prefill, which has only its
page table, and stops here once decode knows that it has the pages and the first token.
"""

import multiprocessing
import os
import secrets
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

from backends import FIRST_TOKEN_BYTES, Backend, start
from contenders import CONTENDERS, Contender
from instances import received
from peer import expect
from pools import Pool, np, time_transfers
from workloads import ALL_WORKLOADS, Workload

# Stands for the forward pass, in which what decode has sent arrives and every thread comes to rest.
COMPUTE_S = 0.005


def meet(contender: Contender, pool: Pool, is_prefill: bool, pipe: Connection) -> Backend:
    backend = start(contender, pool, is_prefill, pipe)
    pipe.send(backend.introduction())
    backend.connect(pipe.recv())
    return backend


def prefill(contender: Contender, shape: Workload, pipe: Connection) -> None:
    pool = Pool(shape, is_producer=True)
    backend = meet(contender, pool, True, pipe)
    for room, source, target, first_token in received(pipe):
        slots = (source[:, None] * shape.block_tokens + np.arange(shape.block_tokens)).ravel()
        backend.await_decode(room, target)
        time.sleep(COMPUTE_S)
        began = time.monotonic()
        backend.send(slots[:: shape.block_tokens] // shape.block_tokens, first_token)
        pipe.send(began)
    # No library's teardown is being measured.
    os._exit(0)


def main() -> None:
    contender, shape = CONTENDERS[sys.argv[1]], ALL_WORKLOADS[sys.argv[2]]
    os.environ["KVFERRY_SECRET"] = secrets.token_hex(32)
    pipe, far_end = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    process = spawn.Process(target=prefill, args=(contender, shape, far_end), daemon=True)
    process.start()
    far_end.close()
    pool = Pool(shape, is_producer=False)
    backend = meet(contender, pool, False, pipe)

    def hand_off(source: Any, target: Any) -> float:
        room, first_token = os.urandom(8).hex(), os.urandom(FIRST_TOKEN_BYTES)
        pipe.send((room, source, target, first_token))
        found = backend.receive(room, target)
        ended = time.monotonic()
        expect("comparing the first token", found == first_token, True)
        return float(ended - pipe.recv())

    print(time_transfers(pool, hand_off), flush=True)
    pipe.close()
    process.join()
    os._exit(0)


if __name__ == "__main__":
    main()

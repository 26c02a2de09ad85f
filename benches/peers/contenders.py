"""Everything that is timed, with its settings."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from workloads import ALL_WORKLOADS, SGLANG_WORKLOADS, WORKLOADS

MEMORY, TCP, ENCRYPTED, SHARED = "same host", "TCP", "encrypted TCP", "shared pool"
PEERS = ("nixl", "mooncake")
CORES = len(os.sched_getaffinity(0))
# As many as kvferry takes by default.
THREADS = min(CORES, 8)


@dataclass(frozen=True)
class Contender:
    name: str
    system: str
    """`kvferry`, `bare`, `nixl` or `mooncake`."""
    path: str
    arguments: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    backend: dict[str, str] = field(default_factory=dict)
    """Parameters of NIXL's UCX back end."""
    tensors_on: str | None = None
    """The torch device of a peer's pools. Otherwise they are numpy arrays."""
    workloads: tuple[str, ...] = tuple(WORKLOADS)

    @property
    def is_peer(self) -> bool:
        return self.system in PEERS

    def settings(self) -> str:
        pairs = [f"{key}={value}" for key, value in (self.environment | self.backend).items()]
        return " ".join([*self.arguments, *pairs]) or "defaults"

    def command(self, workload: str) -> list[str]:
        """Prints one line of JSON that has `bytes`, `median_ms` and `verified`."""
        shape = ALL_WORKLOADS[workload]
        # Python cannot allocate a shared pool, so this times the command's `Solo` engines.
        if self.system == "kvferry" and self.path == SHARED:
            flags = ["--workload", workload, "--rounds", str(shape.pulls), "--json"]
            return [sys.executable, "-m", "kvferry", *self.arguments, *flags]
        if self.system == "bare":
            pool = [shape.layers, shape.page_bytes, shape.request_blocks, shape.pool_blocks]
            numbers = [*pool, shape.runs_per_page, shape.run_bytes, shape.pulls]
            return ["bare", *self.arguments, *map(str, numbers)]
        puller = "peer.py" if self.is_peer else "instances.py"
        script = Path(__file__).with_name("handoffs.py" if shape.is_sglangs else puller)
        return [sys.executable, "-B", str(script), self.name, workload]


_ONLY_TCP = {"UCX_TLS": "tcp"}
_LONG_SEGMENTS = _ONLY_TCP | {"UCX_TCP_TX_SEG_SIZE": "256K", "UCX_TCP_RX_SEG_SIZE": "256K"}
# With error handling on, UCX leaves out process_vm_readv.
_NO_ERROR_HANDLING = {"ucx_error_handling_mode": "none"}
_POSTING_THREADS = {"num_threads": str(THREADS)}
_MOONCAKE = {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1"}
_SHARED_BENCH = ("bench", "--transport", "shm", "--memory", "shared")
_ALL, _SGLANGS = tuple(ALL_WORKLOADS), tuple(SGLANG_WORKLOADS)
_SHUFFLED = tuple(name for name, shape in ALL_WORKLOADS.items() if shape.is_shuffled)

_STOCK_THREADS = {"num_threads": "8"}
# These threads spin, which costs much on few cores. SGLang has no setting that stops them.
_QUIET_PREFILL, _QUIET_DECODE = "no-prefill-progress-thread", "no-decode-progress-thread"
# A whole request of shuffled pages overflows Mooncake's TCP queue, and fails. 1,008 pieces fit.
_SHORT_BATCHES = _MOONCAKE | {"SGLANG_MOONCAKE_MAX_TRANSFER_BATCH_INDICES": "18"}

_SGLANG_PEERS = [
    Contender("sglang-nixl", "nixl", MEMORY, backend=_STOCK_THREADS, workloads=_SGLANGS),
    Contender(
        "sglang-nixl-tuned",
        "nixl",
        MEMORY,
        (_QUIET_PREFILL, _QUIET_DECODE),
        backend=_NO_ERROR_HANDLING | _POSTING_THREADS,
        workloads=_SGLANGS,
    ),
    Contender("sglang-nixl-tcp", "nixl", TCP, (), _ONLY_TCP, _STOCK_THREADS, workloads=_SGLANGS),
    Contender(
        "sglang-nixl-tcp-tuned",
        "nixl",
        TCP,
        (_QUIET_PREFILL,),
        environment=_LONG_SEGMENTS | {"UCX_TCP_PUT_ENABLE": "n"},
        workloads=_SGLANGS,
    ),
    Contender(
        "sglang-mooncake",
        "mooncake",
        TCP,
        environment={"MC_FORCE_TCP": "1"},
        workloads=tuple(name for name in _SGLANGS if name not in _SHUFFLED),
    ),
    Contender(
        "sglang-mooncake-batches",
        "mooncake",
        TCP,
        environment=_SHORT_BATCHES,
        workloads=tuple(name for name in _SGLANGS if name in _SHUFFLED),
    ),
]

CONTENDERS = {
    contender.name: contender
    for contender in [
        Contender("kvferry-shm", "kvferry", MEMORY, ("shm",), workloads=_ALL),
        Contender("nixl", "nixl", MEMORY),
        Contender("nixl-tuned", "nixl", MEMORY, backend=_NO_ERROR_HANDLING),
        Contender("nixl-threads", "nixl", MEMORY, backend=_NO_ERROR_HANDLING | _POSTING_THREADS),
        Contender(
            "bare-readv", "bare", MEMORY, ("process_vm_readv", str(THREADS)), workloads=_SHUFFLED
        ),
        Contender("kvferry-tcp", "kvferry", TCP, ("tcp",), workloads=_ALL),
        Contender("kvferry-tcp-encrypted", "kvferry", ENCRYPTED, ("tcp", "encrypt")),
        Contender("nixl-tcp", "nixl", TCP, environment=_ONLY_TCP),
        Contender("nixl-tcp-tuned", "nixl", TCP, environment=_LONG_SEGMENTS),
        Contender("mooncake", "mooncake", TCP, environment=_MOONCAKE),
        Contender(
            "mooncake-1-lane",
            "mooncake",
            TCP,
            environment=_MOONCAKE | {"MC_TCP_LANES_PER_PEER": "1"},
        ),
        Contender("bare-tcp", "bare", TCP, ("tcp", str(THREADS)), workloads=_SHUFFLED),
        Contender("kvferry-shared", "kvferry", SHARED, _SHARED_BENCH),
        Contender("bare-memcpy", "bare", SHARED, ("memcpy", str(THREADS))),
        *_SGLANG_PEERS,
    ]
}

# UCX leaves gets out of its cuda_ipc where it finds no NVLink. It prints the lanes that it takes.
_IPC_GETS = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on", "UCX_PROTO_INFO": "y"}

GPU_PEERS = {
    name: Contender(name, "nixl", MEMORY, environment=_IPC_GETS, backend=backend)
    for name, backend in [
        ("nixl-gpu", _NO_ERROR_HANDLING),
        ("nixl-gpu-threads", _NO_ERROR_HANDLING | _POSTING_THREADS),
    ]
}

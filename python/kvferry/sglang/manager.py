"""The engines of one rank, and the directory at a prefill's bootstrap port."""

from types import SimpleNamespace
from typing import Any, ClassVar

import msgspec
import torch
from sglang.srt.disaggregation.base.conn import BaseKVBootstrapServer, BaseKVManager
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.runtime_context import get_disagg, get_parallel

from kvferry import CudaEvent, Engine
from kvferry._logs import logger
from kvferry.lockstep import Consumer, Producer, Rank
from kvferry.sglang import identity, settings
from kvferry.sglang.pools import Pools

_DRAFTERS_ROWS = {"output_topk_p", "output_topk_index", "output_hidden_states"}


class Directory(BaseKVBootstrapServer):
    """Has the rooms in which every data-parallel rank lists its offers."""

    def __init__(self, host: str, port: int) -> None:
        self.engine = Engine(settings.of_directory(host, port))


class Manager(BaseKVManager):
    current: ClassVar["Manager | None"] = None
    # The directory knows which rank has a room, so decode need learn nothing of a prefill.
    prefill_info_table = SimpleNamespace(get=lambda _address: SimpleNamespace(dp_size=1))
    rank: Rank

    def __init__(self, args: Any, disaggregation_mode: Any, *_: Any) -> None:
        settings.refuse_what_is_not_carried()
        identity.facets()
        self.kv_args, self.is_prefill = args, disaggregation_mode == DisaggregationMode.PREFILL

    def start(self, queue: Any) -> None:
        self.scheduler, self.pools = queue.scheduler, Pools(queue, self.kv_args.state_types)
        has_drafter = self.scheduler.spec_algorithm.carries_draft_hidden_states()
        self._rows = {
            name: buffer.view(torch.uint8)
            for name, buffer in vars(queue.metadata_buffers).items()
            if isinstance(buffer, torch.Tensor) and (has_drafter or name not in _DRAFTERS_ROWS)
        }
        if (size := len(self.first_token(0))) > 256 << 10:
            raise settings.config_error(f"a first token has {size} bytes; the limit is 256 KiB")
        self._start_engines(get_parallel())
        if leader := self.rank.leader:
            logger.info("kvferry listens at %s", leader.address)
        self.rank.set_fingerprint(identity.facets())
        identity.watch(self.rank.set_fingerprint)
        self.register_buffer_to_engine()
        Manager.current = self

    def _start_engines(self, parallel: Any) -> None:
        # The last stage comes first, since only it knows the first token.
        stage, width = parallel.pp_size - 1 - parallel.pp_rank, parallel.attn_tp_size
        rank, ranks = stage * width + parallel.attn_tp_rank, parallel.pp_size * width
        first = max(parallel.dp_rank or 0, parallel.attn_dp_rank) * ranks
        config = settings.of_rank(self.kv_args.gpu_id, first + (0 if self.is_prefill else rank + 1))
        if not self.is_prefill:
            self.rank = self.consumer = Consumer(config, ranks)
            return
        gather = parallel.world_group.all_gather_object

        def broadcast(own: str | None) -> str:
            return str(next(it for whose, it in gather((first, own)) if it and whose == first))

        # Each node may have been given another port, and the first one's is in use.
        port = gather(get_disagg().disaggregation_bootstrap_port)[0]
        directory = settings.directory_address(port)
        self.rank = self.producer = Producer(config, rank, ranks, directory, broadcast)

    def register_to_bootstrap(self) -> None:
        """Each offer is listed by itself."""

    def register_buffer_to_engine(self) -> None:
        self.rank.engine.register(self.pools.cache())

    def deregister_buffer_to_engine(self) -> None:
        self.rank.engine.deregister()

    def step_event(self) -> CudaEvent | None:
        """Completes with the forward passes that have been launched."""
        is_on_gpu = torch.device(self.pools.kv.device).type == "cuda"
        return CudaEvent(self.scheduler.forward_stream) if is_on_gpu else None

    def first_token(self, slot: int) -> bytes:
        rows = {name: rows[slot].cpu().numpy().tobytes() for name, rows in self._rows.items()}
        return bytes(msgspec.msgpack.encode(rows))

    def take_first_token(self, slot: int, attachment: bytes) -> None:
        given = msgspec.msgpack.decode(attachment, type=dict[str, bytearray])
        for name, rows in self._rows.items():
            if len(row := given.get(name, b"")) != len(rows[slot]):
                raise ValueError(f"prefill's `{name}` has {len(row)} bytes, not {len(rows[slot])}")
            rows[slot] = torch.frombuffer(row, dtype=torch.uint8)

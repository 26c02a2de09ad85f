"""vLLM's real scheduler, cache manager and connector driver in this process, around a mock model.

The model writes into each cell of the cache a number that depends on the tokens so far, the layer
and the head, and checks every cell that it would attend to. Tests choose when each step runs.
A "mamba2" layer is a "mamba" that also keeps its last whole block's state from within a step.
A "draft" and a "draft_window" are whole on every context parallel rank.
`sparse` and `kinds` have more kinds.
"""

import collections
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import kinds
import sparse
import torch
from kinds import HEAD_SIZE, HEADS, WINDOW
from servers import MODELS, PATIENCE_SECONDS, PORTS, SERIAL
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.mamba.checkpoint import compute_mamba_prefill_checkpoints
from vllm.utils.hashing import sha256
from vllm.v1.attention.backends.utils import dcp_local_to_global_index
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    CircularBufferManager,
    DFlashSlidingWindowManager,
    FullAttentionManager,
    MambaManager,
    RSWAManager,
    SlidingWindowManager,
)
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

MAMBA_HEADS, MAMBA_GROUPS, CONV_ROWS = 4, 2, 3


def layer_config(kind, tp, block_size, drafts=0, **spec):
    heads = max(1, HEADS // tp)
    spec |= {"block_size": block_size}
    if kind.startswith("mamba"):
        channels = (MAMBA_HEADS * 2 + 2 * MAMBA_GROUPS * 2) // tp
        state = MambaSpec(
            shapes=((CONV_ROWS, channels), (MAMBA_HEADS // tp, 2, 2)),
            dtypes=(torch.float32,) * 2,
            page_size_padded=block_size * heads * 2 * HEAD_SIZE * 4,
            **spec,
        )
        return MambaManager.layer_config(
            state,
            enable_prefix_caching=True,
            num_speculative_blocks=drafts,
            num_prefill_checkpoint_blocks=int(kind == "mamba2"),
            prefill_checkpoint_alignment=1 if kind == "mamba2" else None,
        )
    if kind in sparse.KINDS:
        return sparse.layer_config(kind, **spec)
    spec |= {"head_size": HEAD_SIZE, "dtype": torch.float32}
    if kind == "mla":
        latent = MLAAttentionSpec(num_kv_heads=1, max_tp_shards=1, **spec)
        return FullAttentionManager.layer_config(latent)
    dense = AttentionSpec(num_kv_heads=heads, dcp_sharded=not kind.startswith("draft"), **spec)
    if kind == "chunked":
        return ChunkedLocalAttentionManager.layer_config(dense, attention_chunk_size=WINDOW)
    if kind.endswith("window"):
        return SlidingWindowManager.layer_config(dense, sliding_window=WINDOW)
    return FullAttentionManager.layer_config(dense)


def make_config(role, options, tp=1, pp=1, blocks=64, block_size=16, layout="LBHNC", **flags):
    options = {"listen": f"127.0.0.1:{next(PORTS)}", "kv_lease_duration": 600} | options
    transfer = KVTransferConfig(
        kv_connector="KvFerryConnector",
        kv_role=role,
        kv_connector_extra_config={key: value for key, value in options.items() if value},
        kv_load_failure_policy=flags.pop("policy", "fail"),
    )
    if flags.pop("as_nixl", False):
        transfer.kv_connector, transfer.kv_connector_module_path = "NixlConnector", "kvferry.vllm"
    if flags.pop("under_multi", False):
        child = {"kv_connector": "KvFerryConnector", "kv_role": role}
        child["kv_connector_extra_config"] = transfer.kv_connector_extra_config
        transfer.kv_connector = "MultiConnector"
        transfer.kv_connector_extra_config = {"connectors": [child]}
    config = EngineArgs(
        model=str(flags.pop("model", MODELS / "llama")),
        skip_tokenizer_init=True,
        enforce_eager=True,
        dtype="float32",
        max_model_len=flags.pop("max_model_len", 160),
        max_num_seqs=16,
        block_size=block_size,
        num_gpu_blocks_override=blocks,
        tensor_parallel_size=tp,
        pipeline_parallel_size=pp,
        kv_transfer_config=transfer,
        **flags,
    ).create_engine_config()
    config.cache_config.kv_cache_layout = layout
    return config


def set_context_parallelism(config, dcp, pcp, interleave):
    """Afterwards, since vLLM would hold the sizes against the checkpoint and not the mock model."""
    parallel = config.parallel_config
    parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size = dcp, pcp
    parallel.world_size *= pcp
    if interleave:
        parallel.cp_kv_cache_interleave_size = interleave
        parallel._allow_auto_resolve_cp_interleave_size = False


class Replicas:
    """A prefill context group, whose members are the threads that call it."""

    def __init__(self, size):
        self._barrier, self._sent = threading.Barrier(size, timeout=PATIENCE_SECONDS), {}

    def member(self, rank):
        def broadcast_object(value, src):
            self._sent[rank] = value
            self._barrier.wait()
            return self._sent[src]

        return SimpleNamespace(rank_in_group=rank, broadcast_object=broadcast_object)


class Rank:
    def __init__(self, config, cache_config, tp_rank, stage, pcp_rank=0):
        parallel = config.parallel_config
        self.tp_rank, self.tp = tp_rank, parallel.tensor_parallel_size
        self.stage, self.pcp_rank = stage, pcp_rank
        dcp = parallel.decode_context_parallel_size
        spans_only_pcp = dcp == parallel.prefill_context_parallel_size
        dcp_rank = pcp_rank if spans_only_pcp else (pcp_rank * self.tp + tp_rank) % dcp
        self.slice = (dcp_rank, dcp, parallel.cp_kv_cache_interleave_size)
        self.cache_config = cache_config
        self.modules = config.compilation_config.static_forward_context
        layout = KVCacheLayout[config.cache_config.kv_cache_layout]
        self.tensors = allocate_kv_cache(cache_config, torch.device("cpu"), layout)
        self.kernel_pages = kinds.bind_pages(self.modules, cache_config, self.tensors)
        with mock.patch.multiple(
            parallel_state,
            get_tensor_model_parallel_rank=lambda: tp_rank,
            get_pp_group=lambda: SimpleNamespace(rank_in_group=stage),
            get_pcp_group=lambda: SimpleNamespace(rank_in_group=pcp_rank),
            get_dcp_group=lambda: SimpleNamespace(rank_in_group=dcp_rank),
        ):
            self.connector = KVConnectorFactory.create_connector(
                config, KVConnectorRole.WORKER, cache_config
            )
        with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector):
            self.driver = ActiveKVConnector(config, self.tensors)

    def mine(self, count):
        """This rank's share of `count` heads or channels."""
        first = self.tp_rank * count // self.tp
        return torch.arange(first, first + max(1, count // self.tp))

    def zero(self, blocks):
        """As vLLM does to new attention blocks, before it calls any connector."""
        for tensor in self.tensors.values():
            tensor[blocks] = 0

    def copy(self, pairs):
        """As vLLM does next, to the blocks that a hit covers in part."""
        for source, target in pairs:
            for tensor in self.tensors.values():
                tensor[target] = tensor[source]

    def run(self, batch):
        """Computes a layer for every request before the next, and tells of those that attend."""
        for index, group in enumerate(self.cache_config.kv_cache_groups):
            for name, spec in group.kv_cache_specs.items():
                for prefixes, start, replayed, tables in batch:
                    self.forward(name, spec, group, prefixes, start, replayed, tables[index])
                if batch and not isinstance(spec, MambaSpec):
                    self.connector.save_kv_layer(name, self.tensors[name], None)

    def forward(self, name, spec, group, prefixes, start, replayed, table):
        values = torch.tensor(prefixes, dtype=torch.float32) + int(name.split(".")[1]) * 1e5
        if isinstance(spec, MambaSpec):
            self.recur(self.tensors[name], group, values, table, start)
        elif group.manager_cls is CircularBufferManager:
            (block,) = table
            page = self.tensors[name][block]
            kinds.turn_ring(page, self.modules[name], self.mine(HEADS), values, start)
        elif spec.dtype == torch.bfloat16:
            kinds.pool(self.tensors[name], values, table, start)
        else:
            self.attend(name, spec, group, values, table, start, replayed)

    def attend(self, name, spec, group, values, table, start, replayed):
        """Tokens `replayed` after a hit keep their cached KV, and see no earlier window."""
        positions = torch.arange(len(values))
        if group.dcp_sharded:
            positions = dcp_local_to_global_index(positions, *self.slice)
            positions = positions[positions < len(values)]
        own, values = torch.arange(len(positions)), values[positions]
        blocks, slots = torch.tensor(table)[own // group.block_size], own % group.block_size
        is_new = positions >= (max(start, replayed.stop) if group.prefix_cacheable else start)
        cache, pages_apart = self.kernel_pages.get(name, (self.tensors[name], None))
        if pages_apart:
            page_tokens = cache.shape[2] * spec.tokens_per_state
            blocks, slots = blocks * pages_apart + slots // page_tokens, slots % page_tokens
        if cache.dtype == torch.uint8 and isinstance(spec, MLAAttentionSpec):
            sparse.attend(cache, spec, values, blocks, slots, is_new)
            return
        is_whole = isinstance(spec, MLAAttentionSpec)
        heads = torch.arange(spec.num_kv_heads) if is_whole else self.mine(HEADS)
        cells = (values[:, None] + heads / 2)[..., None].expand(-1, -1, cache.shape[3])
        chunked = group.manager_cls is ChunkedLocalAttentionManager
        reach = start % WINDOW if chunked else group.sliding_window_reach or start
        read = (positions >= start - reach) & ~is_new
        if not group.prefix_cacheable:
            read &= positions >= replayed.start
        if group.manager_cls in (DFlashSlidingWindowManager, RSWAManager):
            read &= blocks != 0  # These leave gaps in what a plain window would read.
        assert torch.equal(cache[blocks[read], :, slots[read]], cells[read])
        cache[blocks[is_new], :, slots[is_new]] = cells[is_new]

    def recur(self, pages, group, values, table, start):
        groups = self.mine(MAMBA_GROUPS * 2)
        channels = torch.cat([self.mine(MAMBA_HEADS * 2), groups + 10, groups + 20])
        conv = channels + 100 * torch.arange(CONV_ROWS)[:, None]
        cells = torch.cat([conv.flatten(), self.mine(MAMBA_HEADS * 4) + 500])
        states = pages[:, 0, 0].view(torch.float32)[:, : len(cells)]
        size, end, params = group.block_size, len(values), group.manager_config.params
        if start:
            assert torch.equal(states[table[(start - 1) // size]], cells + values[start - 1])
        last, alignment = (end - 1) // size, params.prefill_checkpoint_alignment
        (offset,), (column,) = compute_mamba_prefill_checkpoints(
            [end], [end - start], size, size, alignment, size, 0
        )
        if offset and table[column]:
            states[table[column]] = cells + values[start + offset - 1]
        if params.num_speculative_blocks:
            states[[block for block in table[last + 1 :] if block]] = -1  # Those of the drafts.
            if start < last * size and end - start <= 1 + params.num_speculative_blocks:
                states[table[last - 1]] = cells + values[last * size - 1]
        states[table[last]] = cells + values[-1]


class Instance:
    """`layers` names each layer's kind. `overlap` schedules a step before the last has ended."""

    def __init__(self, role, layers=("full",), overlap=False, options=None, spec=None, **flags):
        dcp, pcp, interleave = flags.pop("dcp", 1), flags.pop("pcp", 1), flags.pop("interleave", 0)
        self.config = config = make_config(role, options or {}, **flags)
        set_context_parallelism(config, dcp, pcp, interleave)
        sparse.name_back_ends(config, layers)
        config.scheduler_config.async_scheduling = overlap
        tp = config.parallel_config.tensor_parallel_size
        pp = config.parallel_config.pipeline_parallel_size
        block_size = config.cache_config.block_size
        self.drafts, self.accepts = config.num_speculative_tokens, 0
        if any(kind.startswith("mamba") for kind in layers):
            config.cache_config.mamba_block_size = block_size
        places = [
            (tp_rank, stage, pcp_rank)
            for stage in range(pp)
            for pcp_rank in range(pcp)
            for tp_rank in range(tp)
        ]
        per_rank = [
            {
                f"layers.{index}.mixer": kinds.layer_config(config, f"layers.{index}.mixer", kind)
                or layer_config(kind, tp, block_size, self.drafts, **spec or {})
                for index, kind in enumerate(layers)
                if index * pp // len(layers) == stage
            }
            for _, stage, _ in places
        ]
        groups = kv_cache_planning.get_global_kv_cache_groups(config, per_rank)
        config.adjust_dcp_kv_cache_interleave_size(groups)
        caches = kv_cache_planning.get_kv_cache_configs(
            config, per_rank, [1 << 30] * len(places), groups
        )
        for_scheduler = kv_cache_utils.generate_scheduler_kv_cache_config(caches)
        sizes = kv_cache_utils.resolve_kv_cache_block_sizes(for_scheduler, config)
        alignment = kv_cache_utils.resolve_cache_hit_alignment_tokens(for_scheduler, config, *sizes)
        scheduler_tokens, hash_tokens = sizes
        for cache in (*caches, for_scheduler):
            cache.hash_block_size, cache.cache_hit_alignment_tokens = hash_tokens, alignment
        config.cache_config.num_gpu_blocks = caches[0].num_blocks
        self.ranks = [
            Rank(config, cache, *place) for cache, place in zip(caches, places, strict=True)
        ]
        self.scheduler = (AsyncScheduler if overlap else Scheduler)(
            config,
            for_scheduler,
            StructuredOutputManager(config),
            scheduler_tokens,
            hash_block_size=hash_tokens,
            collect_stats=True,
        )
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(self.handshakes(dcp, pcp))
        kv_cache_utils.init_none_hash(sha256)
        self.hasher = kv_cache_utils.get_request_block_hasher(hash_tokens, sha256)
        self.aggregator = KVOutputAggregator(len(self.ranks))
        self.in_flight, self.depth = collections.deque(), 2 if overlap else 1
        self.tokens, self.params, self.stats = {}, {}, collections.Counter()
        self.computed, self.sources = collections.Counter(), collections.Counter()

    def handshakes(self, dcp, pcp):
        """The ranks answer at once. As in vLLM, replicas have one key, and the last one's stays."""
        groups = {(rank.stage, rank.tp_rank): Replicas(pcp) for rank in self.ranks}
        local = threading.local()

        def ask(rank):
            local.group = groups[rank.stage, rank.tp_rank].member(rank.pcp_rank)
            key = (rank.stage, rank.tp_rank + (rank.pcp_rank * rank.tp if dcp > 1 else 0))
            return key, rank.connector.get_handshake_metadata()

        with (
            mock.patch.object(parallel_state, "get_pcp_group", lambda: local.group),
            ThreadPoolExecutor(len(self.ranks)) as threads,
        ):
            return dict(threads.map(ask, self.ranks))

    def add(self, prompt, params=None, max_tokens=3, name=None, sampling=None, **fields):
        extra_args = params and {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra_args, **sampling or {})
        name = name or f"request-{next(SERIAL)}"
        request = Request(name, prompt, sampling, None, block_hasher=self.hasher, **fields)
        self.scheduler.add_request(request)
        self.tokens[name] = list(request.all_token_ids)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def step(self, scheduled=None):
        if self.accepts and not scheduled:
            self.propose()
        step = scheduled or self.scheduler.schedule()
        self.in_flight.append((step, self.execute(step)))
        self.take_outputs(self.depth - 1)

    def take_outputs(self, steps_left):
        while len(self.in_flight) > steps_left:
            for outputs in self.scheduler.update_from_output(*self.in_flight.popleft()).values():
                self.params |= {
                    each.request_id: each.kv_transfer_params for each in outputs.outputs
                }
                if stats := outputs.scheduler_stats:
                    counts = stats.kv_connector_stats or {}
                    self.stats.update(counts.get("KvFerryConnector", counts))
                    self.sources.update(stats.connector_prefix_cache_stats.hits_by_source)

    def execute(self, step):
        for rank in self.ranks:
            rank.zero(step.new_block_ids_to_zero or [])
            rank.copy(step.kv_cache_block_copies or [])
            rank.driver.pre_forward(step)
        names = list(step.num_scheduled_tokens)
        batch, outputs = [], []
        sampled = [self.forward(step, name, batch) for name in names]
        for rank in self.ranks:
            rank.run(batch)
            output = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
            output.kv_connector_output = rank.driver.post_forward(step.finished_req_ids)
            if take_results := rank.driver.transfer_results_taker():
                take_results(output)
            outputs.append(output)
        return self.aggregator.aggregate(outputs)

    def forward(self, step, name, batch):
        """Adds the request's work to `batch`, and returns the tokens that it samples."""
        tokens, count = self.tokens[name], step.num_scheduled_tokens[name]
        start = self.scheduler.requests[name].num_computed_tokens - count
        drafts = len(step.scheduled_spec_decode_tokens.get(name, ()))
        end, known = start + count - drafts + min(drafts, self.accepts), len(tokens)
        prefixes = [0]
        for index in range(end):
            prefixes.append((prefixes[-1] * 31 + tokens[index]) % 65521)
            if index + 1 == len(tokens):
                tokens.append(3 + prefixes[-1] % 500)
        first = self.scheduler.requests[name].replay_start
        replayed = range(first, first and first + self.scheduler.prefix_replay_tokens)
        tables = self.scheduler.kv_cache_manager.get_block_ids(name)
        batch.append((prefixes[1:], start, replayed, tables))
        self.computed[name] += end - start
        return tokens[known:]

    def propose(self):
        """Gives each running request its drafts. The model `accepts` some, whatever they are."""
        names = [request.request_id for request in self.scheduler.running]
        drafts = [[3] * self.drafts for _ in names]
        self.scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))

    def stat(self, name, *labels):
        keys = ((key, key.split(",")) for key in self.stats)
        return sum(self.stats[key] for key, parts in keys if {name, *labels} <= set(parts))

    def holds_nothing(self):
        tracked = self.scheduler.requests or self.stat("kvferry_connector_requests")
        return not tracked and self.scheduler.kv_cache_manager.usage == 0

    def prefill(self, prompt, **fields):
        request = self.add(prompt, {"do_remote_decode": True}, max_tokens=1, **fields)
        run([self], request.is_finished)
        return self.params[request.request_id]

    def decode(self, prompt, params=None, **fields):
        """Runs a request to its end, and returns how many tokens of its prompt it computed."""
        request = self.add(prompt, params, **fields)
        run([self], request.is_finished)
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        return self.computed[request.request_id] - (request.num_output_tokens - 1)

    def shutdown(self):
        for connector in [self.scheduler.connector, *(rank.connector for rank in self.ranks)]:
            connector.shutdown()


def core_of(instance, checksum="sum"):
    """vLLM's engine around the instance's scheduler, with ranks that agree to anything."""
    core = EngineCore.__new__(EngineCore)
    core.scheduler, core.model_executor = instance.scheduler, mock.Mock()
    core.model_executor.collective_rpc.return_value = [{"tensor": checksum}]
    return core


def update(instance, version=None, checksum="sum"):
    core = core_of(instance, checksum)
    for method in ("start_weight_update", "update_weights", "finish_weight_update"):
        core.collective_rpc(method)
    if version:
        core.set_weight_version(version)
    return core


def run(instances, done):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not done():
        assert time.monotonic() < deadline
        for instance in instances:
            instance.step()
        time.sleep(0.001)


def schedule_load(decode, prompt, params):
    """Returns the request, and the step that orders its load, which no rank has begun."""
    request = decode.add(prompt, params)
    while True:
        assert not request.is_finished()
        step = decode.scheduler.schedule()
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            return request, step
        decode.step(step)


def drain(*instances):
    run(instances, lambda: all(instance.holds_nothing() for instance in instances))


def flush(instance):
    """Steps until its disk, if it has one, has all that it will get."""
    drain(instance)
    instance.step()
    run([instance], lambda: not instance.stat("kvferry_connector_disk_unsaved_blocks"))

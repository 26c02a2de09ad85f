"""Translates vLLM's connector calls onto the two sides of a kvferry stack."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvferry import _logs
from kvferry._native import Cache, CudaEvent
from kvferry.vllm import hooks, layout, routing
from kvferry.vllm.identity import Identity
from kvferry.vllm.metrics import PromMetrics, Stats
from kvferry.vllm.pins import Pins
from kvferry.vllm.request import Prompt, can_be_cut, cut
from kvferry.vllm.settings import Settings

_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


@dataclass
class Step(KVConnectorMetadata):
    message: bytes = b""


@dataclass
class Reports(KVConnectorWorkerMetadata, KVConnectorHandshakeMetadata):
    messages: list[bytes]

    def aggregate(self, other: "Reports") -> "Reports":
        return Reports(self.messages + other.messages)


@dataclass
class _Live:
    """A request from its arrival until it finishes."""

    request: Request
    prompt: Prompt
    offered: bool
    """Whether a router asked for its KV."""
    is_doomed: bool = False
    preemptions: int = 0
    local_tokens: int = 0
    sources: dict[str, int] = field(default_factory=dict)


class KvFerryConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one in the scheduler and one in each rank, and calls only that side's methods."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm_does()
        self._settings = Settings(self._kv_transfer_config)
        self._instance = layout.Instance(vllm_config, kv_cache_config, self._settings)
        stack = self._settings.stack(vllm_config)
        self._offloaders = set(stack.offloaders)
        if self._offloaders:
            layout.check_offloadable(kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = stack.scheduler(self._instance)
            self._live: dict[str, _Live] = {}
            self._has_kv = self._is_paused = False
            self.reset_connectors: Callable[[], bool] = lambda: True
            """Reaches the other children of vLLM's MultiConnector too, once a step has run."""
            self.doomed: set[str] = set()
            """Requests that vLLM must fail."""
            self.identity = Identity(vllm_config, self._settings, self._scheduler, self._forget_kv)
        else:
            self._tp_rank = parallel_state.get_tensor_model_parallel_rank()
            stage = parallel_state.get_pp_group().rank_in_group
            rank = stage * vllm_config.parallel_config.tensor_parallel_size + self._tp_rank
            self._worker = stack.worker(self._instance, rank)
            self._cache: Cache | None = None
            self._registered = False
            self._cuda_device: torch.device | None = None
            self._step = Step()
            self._reports: list[bytes] = []

    # What vLLM asks of the connector as a whole.

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        return Settings(kv_transfer_config).cache_access()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        return layout.preferred(vllm_config)

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        # A full graph replays a step without calling `save_kv_layer`.
        return bool(extra_config.get("stream_layers"))

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        # A state is loaded whole, whatever the attention hit. A window would need its own hit.
        return all(group.window is None for group in self._instance.groups)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> PromMetrics:
        return PromMetrics(*args)

    def get_kv_connector_stats(self) -> Stats | None:
        side = self._scheduler if self.role == KVConnectorRole.SCHEDULER else self._worker
        return Stats.of(self.role.name.lower(), side.stat_changes())

    def shutdown(self) -> None:
        (self._scheduler if self.role == KVConnectorRole.SCHEDULER else self._worker).shutdown()

    # The scheduler's side.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._pins = Pins(self._scheduler, kv_cache_manager.block_pool)
        hooks.listen(kv_cache_manager, self)

    def _forget_kv(self) -> None:
        """`reset_prefix_cache` would fail for as long as any request runs."""
        # An update can be thousands of calls, with no step between them.
        if self._has_kv:
            self._has_kv = False
            self._kv_cache_manager.evict_blocks(set(range(self._kv_cache_config.num_blocks)))
            for live in self._live.values():
                if live.request.num_computed_tokens:
                    live.prompt.isolate()
            if not self.reset_connectors():
                _logs.logger.error("another connector keeps KV of weights that have changed")

    def set_paused(self, paused: bool) -> None:
        self._is_paused = paused
        self._scheduler.set_paused(paused)
        if not paused and any(live.offered for live in self._live.values()):
            self.identity.resolve()

    def on_new_request(self, request: Request) -> None:
        params = routing.params_of(request)
        offered = routing.asks_for_offer(params)
        if (offered or routing.leads_to_kv(params)) and not self._is_paused:
            self.identity.resolve()
        if request.lora_request:
            self.identity.adapter_requested(request.lora_request)
        live = _Live(request, Prompt(request, self.identity), offered)
        self._live[request.request_id] = live
        if live.prompt.absent_until and request.skip_reading_external_kv:
            self._doom(live)
        withheld = self._scheduler.arrived(live.prompt, params)
        # Full attention can offer any prefix of what it has computed, so it need not stop there.
        if withheld and self._instance.stops_short:
            live.prompt.is_offerable = can_be_cut(request, withheld)
            if live.prompt.is_offerable:
                lookahead = self._vllm_config.num_hash_lookahead_tokens
                cut(request, withheld, self._instance.hash_tokens, lookahead)
            else:
                _logs.logger.warning(
                    "request %r is scored or ends in media, so prefill cannot stop short of its "
                    "end, as a window or a state needs",
                    request.request_id,
                )

    def may_load_async(self, request: Request) -> bool:
        params = request.kv_transfer_params or {}
        return bool(params.get("do_remote_prefill") or params.get("remote_prefiller"))

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        live = self._live[request.request_id]
        # After a reset, the step that reports a preemption also gives the request new blocks.
        self._note_preemption(live)
        live.local_tokens = num_computed_tokens
        have = [num_computed_tokens] * len(self._instance.groups)
        tokens = self._scheduler.lookup(live.prompt, have)
        if tokens is not None and live.prompt.absent_until > 0:
            # With nothing to load, vLLM falls back on the hit that all groups have.
            hit = num_computed_tokens if tokens else self._common_hit(request)
            if min(hit + tokens, request.num_tokens - 1) < live.prompt.absent_until:
                self._doom(live)
        return (None, False) if live.is_doomed else (tokens, bool(tokens))

    def _common_hit(self, request: Request) -> int:
        return int(self._kv_cache_manager.get_computed_blocks(request)[1])

    def _doom(self, live: _Live) -> None:
        """Fails a request before vLLM takes the placeholders of its absent media for text."""
        if live.is_doomed:
            return
        _logs.logger.error(
            "request %r fails: it came without its media, and their KV cannot be loaded",
            live.prompt.id,
        )
        live.is_doomed = True
        self.doomed.add(live.prompt.id)
        # vLLM schedules a scored request whatever a connector answers.
        live.request.prefix_cache_hit_limit = None

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        # vLLM does not zero the groups named here. A load fills only its own tokens, not whole
        # blocks, so name just those that vLLM would otherwise rebuild by replay.
        groups = enumerate(self._kv_cache_config.kv_cache_groups)
        return tuple(index for index, group in groups if group.prefix_replay_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        live, self._has_kv = self._live[request.request_id], True
        tables = self._transferred(blocks.get_block_ids()) if num_external_tokens else ()
        live.sources = self._scheduler.allocated(live.prompt, tables, num_external_tokens)
        if num_external_tokens:
            self._keep_partial_windows_private(live, live.local_tokens + num_external_tokens)

    def _keep_partial_windows_private(self, live: _Live, loaded_end: int) -> None:
        """A window starts anywhere in a block, and what lies before it there is not loaded.

        vLLM would put that block in its prefix cache, for a shorter prompt to attend to.
        """
        managers = self._kv_cache_manager.coordinator.single_type_managers
        for manager, group in zip(self._transferred(managers), self._instance.groups, strict=True):
            if group.window is not None and loaded_end - group.window > live.local_tokens:
                first_whole = -((group.window - loaded_end) // group.tokens_per_block)
                manager.num_cached_block[live.prompt.id] = first_whole

    def _transferred(self, per_group: Any) -> Any:
        return self._kv_cache_config.select_transfer_block_ids(per_group)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        sources = self._live[request.request_id].sources.items()
        stored = sum(tokens for name, tokens in sources if name in self._offloaders)
        split = {CacheHitSource.HOST: stored, CacheHitSource.P2P: num_external_tokens - stored}
        return {source: tokens for source, tokens in split.items() if tokens}

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        for request_id in scheduler_output.preempted_req_ids or ():
            if live := self._live.get(request_id):
                self._note_preemption(live)
        self._has_kv |= bool(scheduler_output.num_scheduled_tokens)
        for request_id, tokens in scheduler_output.num_scheduled_tokens.items():
            live = self._live[request_id]
            start = live.request.num_computed_tokens
            if start < live.prompt.absent_until:
                # vLLM has loaded less than it was offered, and has cached these blocks already.
                self._doom(live)
                live.prompt.isolate()
                tables = self._kv_cache_manager.get_block_ids(request_id)
                self._kv_cache_manager.evict_blocks({block for table in tables for block in table})
            elif (live.offered or self._offloaders) and not live.is_doomed:
                self._scheduler.computed(live.prompt, start, start + tokens, self._tables)
        step = Step(self._scheduler.build_step())
        self._pins.update()
        return step

    def has_pending_push_work(self) -> bool:
        return bool(self._pins.requests)

    def has_pending_block_frees(self) -> bool:
        # A preemption frees no pinned block, so vLLM would go on to preempt every other request.
        streaming = filter(None, map(self._live.get, self._pins.requests))
        return bool(self._pins.aborted) or any(
            live.request.status == RequestStatus.PREEMPTED for live in streaming
        )

    def end_streams(self) -> None:
        """vLLM is about to preempt all that runs, and fails if any block is still in use then."""
        running = self._pins.requests & self._live.keys()
        for request_id in running:
            self._scheduler.preempted(request_id)
        self._pins.wait_out(running | self._pins.aborted)

    def _note_preemption(self, live: _Live) -> None:
        if live.preemptions != live.request.num_preemptions:
            live.preemptions = live.request.num_preemptions
            self._scheduler.preempted(live.prompt.id)
            live.prompt.preempted()

    def _tables(self, request_id: str) -> Any:
        return self._transferred(self._kv_cache_manager.get_block_ids(request_id))

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        # vLLM's MultiConnector calls this one if another of its children knows one group only.
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        live = self._live.pop(request.request_id, None)
        settled = max(0, request.num_computed_tokens - request.num_in_flight_tokens)
        prompt = live.prompt if live else Prompt(request, self.identity)
        completed = request.status in _COMPLETED and not (live and live.is_doomed)
        if not completed and request.request_id in self._pins.requests:
            self._pins.aborted.add(request.request_id)
        held, params = self._scheduler.finished(
            prompt,
            self._transferred(block_ids) if completed else None,
            settled if live else 0,
            request.num_in_flight_tokens,
        )
        if live and live.offered:
            params |= prompt.media_params()
        return held, params or None

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Reports]) -> None:
        for reports in metadata.values():
            self._absorb(reports)

    def _absorb(self, reports: Reports | None) -> None:
        for message in reports.messages if reports else ():
            self._scheduler.absorb(message)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._absorb(connector_output.kv_connector_worker_meta)
        for request_id in connector_output.finished_recving or ():
            self._scheduler.loaded(request_id, request_id in connector_output.failed_recving)
        for request_id in connector_output.finished_sending or ():
            self._scheduler.saved(request_id)

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # A rank's side.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.unregister_kv_caches()
        self._cuda_device = next((kv.device for kv in kv_caches.values() if kv.is_cuda), None)
        self._cache = layout.describe(
            self._vllm_config, self._kv_cache_config, self._settings, kv_caches, self._tp_rank
        )
        self.restore_kv_caches()

    def unregister_kv_caches(self) -> None:
        self._worker.deregister()
        self._registered = False

    def restore_kv_caches(self) -> None:
        # Waking maps new pages at the old addresses, so the description still holds.
        if self._cache is not None and not self._registered:
            self._reports.append(self._worker.register(self._cache))
            self._registered = True

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        # Every step begins with this call.
        self._step = kv_connector_metadata
        self._worker.begin_step(self._step.message)

    def bind_connector_metadata(self, connector_metadata: Step) -> None:
        # This precedes the forward pass. Unlike `handle_preemptions`, it follows that call on every
        # child of vLLM's MultiConnector, any of which may be saving the blocks until then.
        super().bind_connector_metadata(connector_metadata)
        self._worker.start_loads(self._stream_position())

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        """vLLM calls this after the forward pass, and the loads began before it."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only once its whole load has ended."""

    def save_kv_layer(self, layer_name: str, *args: Any, **kwargs: Any) -> None:
        if self._settings.stream_layers and self._step.message:
            self._worker.layer_written(layer_name, self._stream_position())

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._stream_position())

    def _stream_position(self) -> CudaEvent | None:
        """What the step's loads or saves wait for: the stream may be zeroing or writing blocks."""
        if self._cuda_device is None or not self._step.message:
            return None
        return CudaEvent(torch.cuda.current_stream(self._cuda_device))

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        loaded, failed, saved, report = self._worker.poll()
        if report:
            self._reports.append(report)
        return KVConnectorTransferResults(
            finished_sending=set(saved),
            finished_recving={*loaded, *failed},
            failed_recving=set(failed),
        )

    def build_connector_worker_meta(self) -> Reports | None:
        messages, self._reports = list(filter(None, self._reports)), []
        return Reports(messages) if messages else None

    def get_handshake_metadata(self) -> Reports | None:
        return self.build_connector_worker_meta()


def _log_as_vllm_does() -> None:
    vllm_logger = logging.getLogger("vllm")
    if not _logs.logger.handlers and vllm_logger.handlers:
        _logs.logger.handlers = list(vllm_logger.handlers)
        _logs.logger.setLevel(_logs.logger.level or vllm_logger.level)
        _logs.logger.propagate = False
    _logs.forward()

"""Translates the calls of vLLM's scheduler onto a stack's scheduler side."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.utils import MROPE_POSITION_DELTA_KEY
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from kvferry import _logs
from kvferry.connectors import Completion, Source, Stack
from kvferry.vllm import hooks, layout, routing
from kvferry.vllm.events import Events
from kvferry.vllm.identity import Identity
from kvferry.vllm.messages import Reports, Step
from kvferry.vllm.pins import Pins
from kvferry.vllm.request import Prompt, can_be_cut, cut
from kvferry.vllm.settings import Settings
from kvferry.vllm.snapshots import Snapshots

_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
_ALL_BLOCKS = 2**32 - 1
# By a store's tier. A ticket's tokens have none.
_SOURCES = {
    "memory": CacheHitSource.HOST,
    "disk": CacheHitSource.DISK,
    "peer": CacheHitSource.P2P,
    None: CacheHitSource.P2P,
}


@dataclass
class _Live:
    """A request from its arrival until it finishes."""

    request: Request
    prompt: Prompt
    offered: bool
    """Whether a router asked for its KV."""
    may_be_kept: bool
    """Whether the next turn's prefill may ask for it."""
    is_doomed: bool = False
    preemptions: int = 0
    local_tokens: int = 0
    sources: list[Source] = field(default_factory=list)
    needs_rebuild: bool = False
    """Whether a store ends its load, and so brings no window that vLLM would replay."""


class InScheduler(KVConnectorBase_V1, SupportsHMA):
    """The half of `KvFerryConnector` that vLLM's scheduler calls."""

    _settings: Settings
    _instance: layout.Instance

    def _start_scheduler(self, stack: Stack) -> None:
        self._offloads = self._settings.offloads
        self._scheduler = stack.scheduler(self._instance)
        self._live: dict[str, _Live] = {}
        self._ended: WeakSet[Request] = WeakSet()
        """Finished requests, for as long as vLLM may hold their blocks."""
        self._has_kv = self._is_paused = self._is_making_room = False
        self.reset_connectors: Callable[[], bool] = lambda: True
        """Reaches the other children of vLLM's MultiConnector too, once a step has run."""
        self.doomed: set[str] = set()
        """Requests that vLLM must fail."""
        self._counts: Counter[str] = Counter()
        """The adapter's own statistics, since they were last reported."""
        self._events: Events | None = None
        self._snapshots: Snapshots | None = None
        self.identity = Identity(
            self._vllm_config, self._settings, self._scheduler, self._forget_kv
        )
        if self._settings.has_tiers and layout.has_random_hashes(self._vllm_config):
            _logs.logger.warning(
                "vLLM's block hashes have a random seed, so no peer's or earlier run's KV can be "
                "found; give every server the same PYTHONHASHSEED, or use "
                "`--prefix-caching-hash-algo sha256_cbor`"
            )

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._pins = Pins(self._scheduler, kv_cache_manager.block_pool)
        hooks.listen(kv_cache_manager, self)
        if self._offloads and kv_cache_manager.block_pool.enable_kv_cache_events:
            self._events = Events(
                self._scheduler, self._instance, self._kv_cache_config, kv_cache_manager
            )
        has_states = any(group.recurrent and not group.rebuilt for group in self._instance.groups)
        if self._offloads and has_states and kv_cache_manager.enable_caching:
            self._snapshots = Snapshots(
                self._scheduler, self._instance, self._kv_cache_config, kv_cache_manager
            )
        if self._settings.is_bidirectional:
            hooks.watch_shortages(kv_cache_manager, self._make_room)

    def _make_room(self, request: Request) -> None:
        """vLLM does not say how many blocks it lacks. If this is too few, it fails again."""
        live = self._live[request.request_id]
        tokens = request.num_tokens - (request.num_computed_tokens or live.local_tokens)
        needed = 0
        for group in self._instance.groups:
            kept = 1 if group.recurrent else min(tokens, group.window or tokens)
            needed += math.ceil(kept / group.tokens_per_block)
        free = self._kv_cache_manager.block_pool.get_num_free_blocks()
        self._is_making_room = self._scheduler.reclaim(max(1, needed - free))

    def _forget_kv(self) -> None:
        """`reset_prefix_cache` would fail for as long as any request runs."""
        # An update can be thousands of calls, with no step between them.
        if self._has_kv:
            self._has_kv = False
            self._kv_cache_manager.evict_blocks(set(range(self._kv_cache_config.num_blocks)))
            for live in self._live.values():
                if live.request.num_computed_tokens:
                    live.prompt.isolate()
            for request in self._ended:
                request.block_hashes = []  # vLLM caches a last state when it frees the blocks.
            if not self.reset_connectors():
                _logs.logger.error("another connector keeps KV of weights that have changed")

    def set_paused(self, paused: bool) -> None:
        self._is_paused = paused
        self._scheduler.set_paused(paused)
        has_tiers = self._settings.has_tiers
        if not paused and any(has_tiers or live.offered for live in self._live.values()):
            self.identity.resolve()

    def on_new_request(self, request: Request) -> None:
        params = routing.params_of(request)
        offered = routing.asks_for_offer(params)
        exchanges_kv = offered or routing.leads_to_kv(params) or self._settings.has_tiers
        if exchanges_kv and not self._is_paused:
            self.identity.resolve()
        if request.lora_request:
            self.identity.adapter_requested(request.lora_request)
        if routing.leads_to_decode(params):
            self._counts["kvferry_returning_requests_total"] += 1
            # vLLM adds it to decode's reply, and would take it for this prompt's.
            request.kv_transfer_params.pop(MROPE_POSITION_DELTA_KEY, None)
        may_be_kept = self._settings.is_bidirectional and bool(params) and not offered
        live = _Live(request, Prompt(request, self.identity), offered, may_be_kept)
        # No digest covers the positions that a client gives for absent media, and vLLM counts a
        # resumable request's last step as undone while a state still absorbs it.
        is_unsure = live.prompt.absent_until or request.resumable
        can_be_kept = self._instance.can_offer_decoded and not is_unsure
        live.prompt.is_offerable = not may_be_kept or can_be_kept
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
        expects = params.get("do_remote_prefill") or params.get("remote_prefiller")
        return bool(expects) or routing.leads_to_decode(params)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        live = self._live[request.request_id]
        # After a reset, the step that reports a preemption also gives the request new blocks.
        self._note_preemption(live)
        if self._snapshots:
            self._snapshots.ask_for_usable_state(request)
        live.local_tokens = num_computed_tokens
        have = [num_computed_tokens] * len(self._instance.groups)
        supply = self._scheduler.supply(live.prompt, have)
        tokens = supply.tokens if supply else None
        live.needs_rebuild = bool(supply and supply.needs_rebuild)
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
        if self._live[request.request_id].needs_rebuild:
            return ()
        groups = enumerate(self._kv_cache_config.kv_cache_groups)
        return tuple(index for index, group in groups if group.prefix_replay_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        live, self._has_kv = self._live[request.request_id], True
        tables = self._transferred(blocks.get_block_ids()) if num_external_tokens else ()
        live.sources = self._scheduler.allocated(live.prompt, tables, num_external_tokens)
        if num_external_tokens:
            # vLLM may take fewer tokens than were offered, and asks again when they have come.
            live.needs_rebuild = any(source.tier for source in live.sources[-1:])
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
        split: Counter[CacheHitSource] = Counter()
        for source in self._live[request.request_id].sources:
            split[_SOURCES[source.tier]] += source.tokens
        return dict(split)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Step:
        for request_id in scheduler_output.preempted_req_ids or ():
            if live := self._live.get(request_id):
                self._note_preemption(live)
        self._has_kv |= bool(scheduler_output.num_scheduled_tokens)
        for request_id in scheduler_output.num_scheduled_tokens:
            live = self._live[request_id]
            if live.request.num_computed_tokens < live.prompt.absent_until:
                # vLLM has loaded less than it was offered, and has cached these blocks already.
                self._doom(live)
                live.prompt.isolate()
                tables = self._kv_cache_manager.get_block_ids(request_id)
                self._kv_cache_manager.evict_blocks({block for table in tables for block in table})
        if self._snapshots:
            for request_id, blocks in self._snapshots.of_step(scheduler_output).items():
                if (live := self._live.get(request_id)) and not live.is_doomed:
                    self._snapshots.tell(live.request, live.prompt, blocks)
        for request_id, tokens in scheduler_output.num_scheduled_tokens.items():
            live = self._live[request_id]
            if (live.offered or live.may_be_kept or self._offloads) and not live.is_doomed:
                start = live.request.num_computed_tokens
                self._scheduler.computed(live.prompt, start, start + tokens, self._tables)
        self._is_making_room = False
        step = Step(self._scheduler.build_step())
        self._pins.update()
        return step

    def has_pending_push_work(self) -> bool:
        return bool(self._pins.requests)

    def has_pending_block_frees(self) -> bool:
        # A preemption frees no pinned block, so vLLM would go on to preempt every other request.
        streaming = filter(None, map(self._live.get, self._pins.requests))
        return bool(self._is_making_room or self._pins.aborted) or any(
            live.request.status == RequestStatus.PREEMPTED for live in streaming
        )

    def end_kept_holds(self) -> None:
        """vLLM refuses a reset while they last. Their blocks come back with the next steps."""
        self._scheduler.reclaim(_ALL_BLOCKS)

    def end_streams(self) -> None:
        """vLLM is about to preempt all that runs, and fails if any block is still in use then."""
        running = self._pins.requests & self._live.keys()
        for request_id in running:
            if self._live[request_id].request.status == RequestStatus.RUNNING:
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
        self._ended.add(request)
        settled = max(0, request.num_computed_tokens - request.num_in_flight_tokens)
        prompt = live.prompt if live else Prompt(request, self.identity)
        completed = request.status in _COMPLETED and not (live and live.is_doomed)
        if not completed and request.request_id in self._pins.requests:
            self._pins.aborted.add(request.request_id)
        if completed:
            if self._snapshots:
                self._snapshots.tell(request, prompt, self._snapshots.at_end(request))
                self._pins.update()
            tables, in_flight = self._transferred(block_ids), request.num_in_flight_tokens
            end = self._scheduler.finished(prompt, tables, settled if live else 0, in_flight)
        else:
            end = self._scheduler.aborted(prompt)
        held, params = end.blocks == "after_save", end.params
        if self._events:
            self._events.finished(request, prompt)
        if live and live.offered:
            params |= prompt.media_params()
        elif held and routing.leads_to_decode(params):
            self._counts["kvferry_kept_sequences_total"] += 1
        return held, params or None

    def take_events(self) -> list[KVCacheEvent]:
        return self._events.take() if self._events else []

    def _scheduler_stat_changes(self) -> dict[str, int]:
        counts, self._counts = self._counts, Counter()
        return self._scheduler.stat_changes() | counts

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Reports]) -> None:
        for reports in metadata.values():
            self._absorb(reports)

    def _absorb(self, reports: Reports | None) -> None:
        for message in reports.messages if reports else ():
            self._scheduler.absorb(message)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._absorb(connector_output.kv_connector_worker_meta)
        if self._snapshots:
            self._pins.update()  # So that a request's pins are gone when its blocks are freed.
        for request_id in connector_output.finished_recving or ():
            failed = request_id in connector_output.failed_recving
            self._scheduler.completed(Completion(request_id, "load_failed" if failed else "loaded"))
        for request_id in connector_output.finished_sending or ():
            self._scheduler.completed(Completion(request_id, "saved"))

    def reset_cache(self) -> bool:
        self.identity.cache_reset()
        return True

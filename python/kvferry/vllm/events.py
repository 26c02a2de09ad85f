"""Turns what the offload stores gain and lose into vLLM's KV events."""

from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_STORAGE,
    BlockRemoved,
    BlockStored,
    KVCacheEvent,
)
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash, to_event_extra_keys
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from kvferry.connectors import Removed, SchedulerSide
from kvferry.vllm.layout import Instance
from kvferry.vllm.request import Prompt

_MEDIA = {"memory": MEDIUM_CPU, "disk": MEDIUM_STORAGE}


class Events:
    """Each is as vLLM's own for the same blocks, but for its medium."""

    def __init__(
        self, side: SchedulerSide, instance: Instance, cache: KVCacheConfig, manager: KVCacheManager
    ) -> None:
        self._side, self._instance, self._manager = side, instance, manager
        self._group_ids = cache.transfer_group_ids
        self._events: list[KVCacheEvent] = []
        # A store pads a short hash.
        self._hash_bytes = 0
        # vLLM's hashes, by tier, group and the store's own, where the two differ.
        self._originals: dict[tuple[str, int, bytes], bytes] = {}
        side.take_store_events()  # This turns them on.

    def finished(self, request: Request, prompt: Prompt) -> None:
        """Describes its blocks at once, since vLLM forgets an aborted request before any step."""
        self._collect(request, prompt)

    def take(self) -> list[KVCacheEvent]:
        self._collect(None, None)
        events, self._events = self._events, []
        return events

    def _collect(self, request: Request | None, prompt: Prompt | None) -> None:
        for event in self._side.take_store_events():
            tier, group = event.tier, event.group
            step, rest = divmod(
                self._instance.groups[group].tokens_per_block, self._instance.hash_tokens
            )
            if rest:
                continue  # Its blocks have no hashes of their own, so vLLM tells of none either.
            if isinstance(event, Removed):
                self._removed(tier, group, event.hashes)
            elif request and prompt:
                keys = prompt.block_hashes(0)[step - 1 :: step]
                hashes = request.block_hashes[step - 1 :: step]
                self._hash_bytes = len(hashes[0])
                self._originals |= {
                    (tier, group, keys[at]): hashes[at]
                    for at in event.positions
                    if keys[at] != hashes[at]
                }
                self._stored(tier, group, request, hashes, event.positions)

    def _removed(self, tier: str, group: int, keys: list[bytes]) -> None:
        hashes = (self._originals.pop((tier, group, key), key[: self._hash_bytes]) for key in keys)
        event = BlockRemoved(
            block_hashes=list(map(maybe_convert_block_hash, hashes)),
            medium=_MEDIA[tier],
            group_idx=self._group_ids[group],
        )
        self._events.append(event)

    def _stored(
        self, tier: str, group: int, request: Request, hashes: list[bytes], blocks: range
    ) -> None:
        pool, size = self._manager.block_pool, self._instance.groups[group].tokens_per_block
        ends = [(block + 1) * size for block in blocks]
        extra_keys, medium_index = [], 0
        for end in ends:
            keys, medium_index = pool.generate_event_extra_keys(
                request, end - size, end, medium_index
            )
            extra_keys.append(keys)
        kind, window = self._manager.kv_cache_event_metadata[self._group_ids[group]]
        parent = maybe_convert_block_hash(hashes[blocks.start - 1]) if blocks.start else None
        adapter, lookahead = request.lora_request, None
        if pool.num_hash_lookahead_tokens:
            lookahead = [pool.get_lookahead_token_ids(request, end) for end in ends]
        event = BlockStored(
            block_hashes=[maybe_convert_block_hash(hashes[block]) for block in blocks],
            parent_block_hash=parent,
            token_ids=request.all_token_ids[blocks.start * size : blocks.stop * size],
            block_size=size,
            lora_id=adapter and adapter.adapter_id,
            medium=_MEDIA[tier],
            lora_name=adapter and adapter.name,
            extra_keys=to_event_extra_keys(extra_keys),
            group_idx=self._group_ids[group],
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            session_id=request.session_id,
            lookahead_token_ids=lookahead,
        )
        self._events.append(event)

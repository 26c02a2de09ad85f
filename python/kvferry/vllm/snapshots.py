"""Tells a stack of the recurrent states that vLLM keeps for its own prefix cache."""

import math
from collections.abc import Iterable

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_block_hash, get_group_id
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, get_reusable_prefix_length
from vllm.v1.request import Request

from kvferry._native import SchedulerSide
from kvferry.vllm.layout import Instance
from kvferry.vllm.request import Prompt


class Snapshots:
    """A block counts only while vLLM's cache has it under the request's own hash."""

    def __init__(
        self, side: SchedulerSide, instance: Instance, cache: KVCacheConfig, manager: KVCacheManager
    ) -> None:
        self._side, self._instance, self._manager = side, instance, manager
        # The stack's number for each of vLLM's recurrent groups.
        self._groups = {
            group_id: index
            for index, group_id in enumerate(cache.transfer_group_ids)
            if instance.groups[index].recurrent and not instance.groups[index].rebuilt
        }
        # As in offload's `Chain`, a hit ends with a hash and a block of every group but a ring.
        paged = [group for group in instance.groups if not (group.recurrent and group.rebuilt)]
        self._state_tokens = min(group.tokens_per_block for group in paged if group.recurrent)
        self._hit_tokens = math.lcm(instance.hash_tokens, *(it.tokens_per_block for it in paged))

    def ask_for_usable_state(self, request: Request) -> None:
        """A store's hit ends with a block of every group, and context ranks share larger blocks.

        vLLM's last state of a prompt may lie within one. It also keeps the state where prompts
        part, which its own offloading connector asks for in this way too.
        """
        lookahead = self._manager.block_pool.num_hash_lookahead_tokens
        kept, usable = (
            get_reusable_prefix_length(request.num_prompt_tokens, lookahead, tokens)
            for tokens in (self._state_tokens, self._hit_tokens)
        )
        if usable < kept and not request.shared_prefix_boundary:
            request.shared_prefix_boundary = usable

    def of_step(self, step: SchedulerOutput) -> dict[str, list[int]]:
        """The blocks that may be snapshots, by request."""
        offered = step.kv_connector_block_state.boundary_state_offloads
        blocks = {name: [block for _, block, _ in entries] for name, entries in offered.items()}
        # vLLM does not offer a state that a request has hit, and a store may lack it.
        for request in step.scheduled_new_reqs:
            blocks.setdefault(request.req_id, []).extend(self._table(request.req_id))
        return blocks

    def at_end(self, request: Request) -> list[int]:
        """vLLM offers nothing of a request that has ended, and caches its last state only later."""
        for group_id in self._groups:
            self._manager.coordinator.single_type_managers[group_id].cache_blocks_on_free(request)
        return self._table(request.request_id)

    def _table(self, request_id: str) -> list[int]:
        tables = self._manager.get_block_ids(request_id)
        return [block for group_id in self._groups for block in tables[group_id] if block]

    def tell(self, request: Request, prompt: Prompt, blocks: Iterable[int]) -> None:
        for number in dict.fromkeys(blocks):
            block = self._manager.block_pool.blocks[number]
            if block.block_hash is None:
                continue
            group = self._groups.get(get_group_id(block.block_hash))
            tokens = block.block_hash_num_tokens
            count = tokens // self._instance.hash_tokens
            # Since it was offered, it may have been freed and given to another request.
            is_own = request.block_hashes[count - 1 : count] == [get_block_hash(block.block_hash)]
            is_late = self._instance.settles_states_late and tokens >= request.num_prompt_tokens
            if group is not None and is_own and not is_late:
                self._side.snapshot_taken(prompt, group, number, tokens)

"""SGLang's memory pools, as the groups of a cache."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.mem_cache import memory_pool as stock
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_parallel

from kvferry import Attention, Cache, Group, Layer, State
from kvferry.sglang.identity import model_config
from kvferry.sglang.settings import config_error

_NULL = 0  # SGLang gives its first page to no request.
_ANY_LENGTH = 2**31


class Pools:
    """What one rank holds, by the queue that SGLang starts the back end from."""

    def __init__(self, queue: Any, state_types: list[Any]) -> None:
        parallel, scheduler = get_parallel(), queue.scheduler
        self.model, self.kv, self.state_types = model_config(), queue.token_to_kv_pool, state_types
        self.tp_rank, self.tp_size = parallel.attn_tp_rank, parallel.attn_tp_size
        stage = scheduler.tp_worker.model_runner.layer_info
        self.layers = range(stage.start_layer, stage.end_layer)
        self.window = scheduler.sliding_window_size
        self.states: Any = getattr(scheduler.req_to_token_pool, "mamba_pool", None)
        self.draft_kv = queue.draft_token_to_kv_pool if parallel.pp_group.is_last_rank else None

    def cache(self) -> Cache:
        """Its first group has every token's pages, and each of `kinds` adds one."""
        full = list(self._attention("layer", self.kv, self.model, self.layers))
        if self.draft_kv is not None:
            drafter = model_config(of_drafter=True) or self.model
            full += self._attention("draft", self.draft_kv, drafter, range(_ANY_LENGTH))
        page = self.kv.page_size
        groups = [Group(full, page, null_block=_NULL)]
        for kind in self.kinds():
            if kind == StateType.SWA and type(self.kv) is SWAKVPool:
                ids = [id for id, (_, is_window) in self.kv.layers_mapping.items() if is_window]
                heads = self.model.get_swa_num_kv_heads(1)
                layers = self._pages("layer", self.kv.swa_kv_pool, ids, self.layers, heads)
                groups.append(Group(list(layers), page, window=self.window, null_block=_NULL))
            elif kind == StateType.MAMBA:
                groups.append(Group(list(self._states()), _ANY_LENGTH, recurrent=True))
            else:
                raise config_error(f"the cache's `{kind.value}` state cannot be moved")
        return Cache("sglang", groups, tp_rank=self.tp_rank, tp_size=self.tp_size)

    def kinds(self) -> list[Any]:
        """An indexer's pages have the numbers of the KV's, so it needs no group of its own."""
        return [kind for kind in self.state_types if kind != StateType.DSA]

    def tables(self, tokens: int, pages: Any, states: list[Any] | None) -> list[list[int]]:
        """SGLang lists only the last pages of a window, and of a prompt that decode partly has."""

        def table(kind: Any, last: Any) -> list[int]:
            count = 1 if kind == StateType.MAMBA else -(-tokens // self.kv.page_size)
            ids: list[int] = [] if last is None else np.ravel(last).tolist()
            return ids and [_NULL] * (count - len(ids)) + ids

        given = dict(zip(self.state_types, states or [], strict=False))
        return [table(None, pages), *(table(kind, given.get(kind)) for kind in self.kinds())]

    def _attention(self, name: str, pool: Any, model: Any, stage: range) -> Iterator[Layer]:
        ids: Iterable[int]
        if type(pool) is stock.HybridLinearKVPool:
            ids, pool = pool.full_attention_layer_id_mapping, pool.full_kv_pool
        elif type(pool) is SWAKVPool and pool is self.kv:
            ids = [id for id, (_, is_window) in pool.layers_mapping.items() if not is_window]
            pool = pool.full_kv_pool
        else:
            ids = range(pool.start_layer, _ANY_LENGTH)
        return self._pages(name, pool, ids, stage, model.get_num_kv_heads(1))

    def _pages(
        self, name: str, pool: Any, ids: Iterable[int], stage: range, heads: int
    ) -> Iterator[Layer]:
        if type(pool) in (stock.MLATokenToKVPool, stock.DSATokenToKVPool):
            buffers, heads = {"latent": pool.kv_buffer}, 1
        elif type(pool) is not stock.MHATokenToKVPool:
            raise config_error(f"a cache in a {type(pool).__name__} cannot be moved")
        elif pool.kv_cache_layout != "nhd" or pool.is_quantized_kv_cache:
            raise config_error(f"a {pool.kv_cache_layout} cache of {pool.dtype} cannot be moved")
        elif pool.head_num != max(1, heads // self.tp_size):
            raise config_error(f"a rank has {pool.head_num} of {heads} KV heads, which is unusual")
        else:
            buffers = {"k": pool.k_buffer, "v": pool.v_buffer}
        dtype, replicas = str(pool.dtype).removeprefix("torch."), max(1, self.tp_size // heads)
        page, pages = pool.page_size, pool.size // pool.page_size + 1
        for index, id in zip(range(pool.layer_num), ids, strict=False):
            if id not in stage:
                continue
            for part, tensors in buffers.items():
                view = tensors[index][: pages * page].unflatten(0, (pages, page)).transpose(1, 2)
                yield Attention(f"{name}.{id}.{part}", view, replicas=replicas, dtype=dtype)
            if getattr(pool, "use_dsa", False) and len(keys := pool.index_key_cache.buffer[index]):
                packed = {"replicas": replicas, "tokens_per_cell": page, "opaque": "sglang indexer"}
                yield Attention(f"{name}.{id}.index", keys[:, None, None], **packed)

    def _states(self) -> Iterator[Layer]:
        seen: list[tuple[str, int]] = []
        for field, tensor, axis, id in self.states._iter_transfer_state_entries():
            if field not in ("conv", "temporal"):
                raise config_error(f"the recurrent state `{field}` cannot be moved")
            seen.append((field, id))
            name = f"layer.{id}.{field}{seen.count((field, id))}"
            tensor = tensor.movedim(1 + axis, 1)
            if id not in self.layers:
                continue
            if field == "temporal":
                yield State(name, tensor)
            elif projections := self._projections(tensor.shape[1]):
                views = tensor.split([channels for channels, _ in projections], dim=1)
                for index, (view, (_, replicas)) in enumerate(zip(views, projections, strict=True)):
                    yield State(f"{name}.{index}", view, replicas=replicas)
            else:
                # Nothing says how ranks divide it, so it moves only between equal splits.
                yield State(f"{name} at TP{self.tp_size}", tensor)

    def _projections(self, channels: int) -> list[tuple[int, int]]:
        """The channels and the replicas of each part of a conv state that is divided by itself."""
        config, ranks = self.model.hf_text_config, self.tp_size
        if whole := self.states.conv_shard_groups:
            parts = [(total // ranks, 1) for total in whole]
        elif groups := getattr(config, "n_groups", 0) or getattr(config, "mamba_n_groups", 0):
            *_, heads, width, depth = self.states.mamba_cache.temporal.shape
            shared = (max(1, groups // ranks) * depth, max(1, ranks // groups))
            parts = [(heads * width, 1), shared, shared]
        else:
            return []
        return parts if sum(size for size, _ in parts) == channels else []

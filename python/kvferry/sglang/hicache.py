"""HiCache's storage, in the offload store of the file in `KVFERRY_CONFIG`. Each rank has one."""

from collections.abc import Iterator
from typing import Any

from einops import rearrange
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolTransfer, PoolTransferResult
from sglang.srt.runtime_context import get_lora, get_memory, get_parallel

from kvferry import Attention, Cache, Group, Layer, State
from kvferry.connectors import KeyedStore
from kvferry.sglang import identity, settings
from kvferry.sglang.settings import config_error

_AXES = {
    "layer_first": "layer (page token) head dim",
    "page_first": "(page token) layer head dim",
    "page_first_direct": "page layer token head dim",
    "page_head": "page head token layer dim",
}
_INDEXER_AXES = dict.fromkeys(_AXES, "page layer head (token dim)")
_INDEXER_AXES["layer_first"] = "layer page (head token dim)"
_BUFFERS = {
    "MHATokenToKVPoolHost": ["k_buffer", "v_buffer"],
    "AsymmetricMHATokenToKVPoolHost": ["k_buffer", "v_buffer"],
    "MLATokenToKVPoolHost": ["kv_buffer"],
    "DSAIndexerPoolHost": ["index_k_with_scale_buffer"],
}


class KvFerryStorage(HiCacheStorage):
    def __init__(self, config: Any, _options: Any = None) -> None:
        # Attached later, it would not know of the weights' changes so far.
        if not (config.extra_config.get("interface_v1") and get_memory().hicache_storage_backend):
            raise config_error('HiCache needs its storage from the start, with `"interface_v1": 1`')
        if get_lora().enable_lora or config.attn_cp_size > 1:
            raise config_error("HiCache does not work with --enable-lora or context parallelism")
        self.config, self.outdated = config, None
        self.pools: dict[str, Any] = {}
        self.store: KeyedStore | None = None
        identity.watch(self._identify)

    def register_mem_pool_host(self, pool: Any) -> None:
        self.pools["kv"] = pool

    def register_mem_host_pool_v2(self, pool: Any, name: Any) -> None:
        self.pools[str(name)] = pool
        if self.store:  # A drafter's pool comes late.
            self.on_host_pools_registered()

    def on_host_pools_registered(self) -> None:
        self.close()
        config, parallel = self.config, get_parallel()
        groups = [self._group(name, pool) for name, pool in self.pools.items()]
        cache = Cache("sglang", groups, tp_rank=config.tp_rank, tp_size=config.tp_size)
        width, stage = config.pp_size * config.tp_size, config.pp_rank * config.tp_size
        rank = max(parallel.dp_rank or 0, config.dp_rank) * width + stage + config.tp_rank
        ranks = parallel.num_dp_ranks * width
        writers = range(stage + (0 if config.is_mla_model else config.tp_rank), ranks, width)
        seat = {"hashing": "sglang", "rank": rank, "ranks": ranks, "writers": writers}
        self.store = KeyedStore(settings.load(), cache, identity.facets(), **seat)

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return self.store.find(keys) if self.store else 0

    def batch_exists_v2(self, keys: list[str], _pools: Any = None, extra_info: Any = None) -> Any:
        pages = self.batch_exists(keys)
        return PoolTransferResult(pages, {}, restorable_prefix_pages=[pages])

    def batch_get_v1(self, keys: list[str], slots: Any, extra_info: Any = None) -> list[bool]:
        return self._move("get", PoolTransfer("kv", slots, keys=keys))

    def batch_set_v1(self, keys: list[str], slots: Any, extra_info: Any = None) -> list[bool]:
        return self._move("put", PoolTransfer("kv", slots, keys=keys))

    def batch_get_v2(self, pools: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {it.name: self._move("get", it) for it in pools}

    def batch_set_v2(self, pools: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {it.name: self._move("put", it) for it in pools}

    def close(self) -> None:
        if self.store:
            self.store.shutdown()
        self.store = None

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise config_error("it moves only batches; `kvferry store DIR --trim 0` empties a folder")

    get = set = exists = batch_get = batch_set = clear = _refuse

    def _identify(self, facets: dict[str, str]) -> None:
        """SGLang may keep the old weights' KV, so none is stored until it has flushed its pools."""
        if facets.get("weight_update", "").startswith("unknown"):
            self.outdated = self.pools["kv"].mem_state  # A flush replaces it.
        if self.store:
            self.store.identify(facets)

    def _move(self, call: str, order: Any) -> list[bool]:
        size, group, count = self.pools[order.name].page_size, [*self.pools].index(order.name), 0
        if call == "get" or self.pools["kv"].mem_state is not self.outdated:
            pages = (order.host_indices[::size] // size).tolist()
            count = getattr(self.store, call)(order.keys, pages, group=group)
        return [index < count for index in range(len(order.keys))]

    def _group(self, name: str, pool: Any) -> Group:
        config, model, page = self.config, identity.model_config(), self.pools["kv"].page_size
        stage = range(*get_pp_indices(model.num_hidden_layers, config.pp_rank, config.pp_size))
        if type(pool).__name__ == "MambaPoolHost":
            # Nothing says how ranks divide a state, so it serves only an equal split.
            label = f"{stage} at TP{config.tp_size}"
            views = (buffer.flatten(1)[:, None] for buffer in pool.kv_buffer)
            states = [State(f"state.{index} of {label}", it) for index, it in enumerate(views)]
            return Group(states, page, recurrent=True)
        # Most models count a window without the newest token.
        window = model.sliding_window_size - 1 if name == "swa" else None
        return Group(list(self._layers(name, pool, stage)), page, window=window)

    def _layers(self, name: str, pool: Any, stage: range) -> Iterator[Layer]:
        kind, layout, config = type(pool).__name__, pool.layout, self.config
        buffers = [getattr(pool, field) for field in _BUFFERS.get(kind, [])]
        orders = {it.buffers.layout.value for it in getattr(pool, "_buffer_infos", ())}
        is_known = name in ("kv", "swa", "indexer", "draft") and layout in _AXES
        # Under MLA, SGLang has only the first rank store anything but states.
        is_lost = orders and config.is_mla_model and config.tp_size > 1
        if not (is_known and buffers) or buffers[0] is None or orders - {"nhd"} or is_lost:
            raise config_error(f"HiCache cannot store the pool `{name}` in a {layout} {kind}")
        axes = (_INDEXER_AXES if name == "indexer" else _AXES)[layout]
        is_plain = (pool.start_layer, pool.target_layer_num) == (stage.start, len(stage))
        sizes = {"token": pool.page_size, "head": getattr(pool, "head_num", 1)}
        replicas = 1 if orders else config.tp_size
        for part, buffer in enumerate(buffers):
            views = rearrange(buffer, f"{axes} -> layer page head token dim", **sizes)
            for index, view in enumerate(views):
                id = stage[index] if is_plain and index < len(stage) else f"{index} of {stage}"
                yield Attention(f"{name}.{id}.{part}", view, replicas=replicas)

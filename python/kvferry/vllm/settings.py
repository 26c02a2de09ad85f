"""From `--kv-transfer-config` and the server's own config to a stack. Rust reads and checks it."""

import json
import operator
import os
from functools import reduce
from typing import Any

from vllm.config import KVTransferConfig, ParallelConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import parallel_state
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_ip

from kvferry._config import plain
from kvferry._errors import of_kind
from kvferry._native import read_vllm_config
from kvferry.connectors import Stack
from kvferry.vllm import _SCHEDULERS_HOST, _SIDE_CHANNEL_HOST
from kvferry.vllm.parallel import from_rank_0


def config_error(message: str) -> Exception:
    return of_kind("config", "fix_config", f"KvFerryConnector: {message}")


class Settings:
    """The adapter's own options, and the stack that the others describe."""

    def __init__(self, config: KVTransferConfig) -> None:
        if current_platform.is_rocm():
            raise config_error("ROCm is not supported; kvferry reaches a GPU by NVIDIA's driver")
        self._entry = {
            "kv_connector": "KvFerryConnector",
            "kv_role": config.kv_role,
            "engine_id": config.engine_id,
            "kv_buffer_device": config.kv_buffer_device,
            "kv_connector_extra_config": plain(config.kv_connector_extra_config),
        }
        # Only the whole server's config says which allocator holds the cache.
        _, settings = self._read(stable_pool=True)
        self.model_name: str | None = settings["model_name"]
        self.hash_all_weights: bool = settings["hash_all_weights"]
        self.elastic: bool = settings["elastic"]
        self.stream_layers: bool = settings["stream_layers"]
        self.unpinned: bool = settings["unpinned"]
        self.is_bidirectional: bool = settings["is_bidirectional"]
        self.offloads: bool = settings["offloads"]
        self.has_disk: bool = settings["has_disk"]
        self.has_tiers: bool = self.has_disk or settings["has_peers"]
        """Whether a store looks for KV that another process may have computed."""
        self._cache_access: list[str] = settings["cache_access"]

    def cache_access(self) -> KVCacheAccess:
        return reduce(operator.or_, (KVCacheAccess[flag] for flag in self._cache_access))

    def stack(self, config: VllmConfig) -> Stack:
        """Checks the allocator too. Where ranks may span hosts, all of them must call it."""
        model, parallel = config.model_config, config.parallel_config
        if self.stream_layers and parallel.use_ubatching:
            # A layer is then reported after each part of a step's tokens.
            raise config_error(
                "`stream_layers` cannot work with microbatches; turn one of them off"
            )
        server = {
            "stable_pool": model.enable_sleep_mode or model.enable_cumem_allocator,
            "data_parallel_index": parallel.data_parallel_index,
            "data_parallel_index_on_host": parallel.data_parallel_rank_local or 0,
            "ranks": parallel.world_size,
        }
        may_span_hosts = parallel.use_ray or parallel.nnodes_within_dp > 1
        if not may_span_hosts or not parallel_state.model_parallel_is_initialized():
            return self._read(**server)[0]
        schedulers = os.environ.get(_SCHEDULERS_HOST)
        addresses = self._read(**server, side_channel_host=schedulers)[1]["addresses"]
        head = from_rank_0({"node": _node(parallel), "addresses": addresses})
        own = os.environ.get(_SIDE_CHANNEL_HOST, schedulers)
        return self._read(**server, side_channel_host=own, head=head)[0]

    def _read(self, **server: object) -> tuple[Stack, dict[str, Any]]:
        server["on_gpu"] = current_platform.device_type != "cpu"
        return read_vllm_config(json.dumps(self._entry), json.dumps(server))


def _node(parallel: ParallelConfig) -> Any:
    """The address at which vLLM's own processes reach this host."""
    if not parallel.use_ray:
        return get_ip()
    from vllm.v1.executor.ray_utils import ray

    return ray.util.get_node_ip_address()

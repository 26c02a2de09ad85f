"""What vLLM asks of the connector as a whole."""

import logging
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorRole,
)
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvferry import _logs
from kvferry.vllm import groups, layout
from kvferry.vllm.metrics import PromMetrics, Stats
from kvferry.vllm.rank import InRank
from kvferry.vllm.scheduler import InScheduler
from kvferry.vllm.settings import Settings


class KvFerryConnector(InScheduler, InRank):
    """vLLM makes one in the scheduler and one in each rank, and calls only that side's methods."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _log_as_vllm_does()
        self._settings = Settings(self._kv_transfer_config)
        self._instance = layout.Instance(vllm_config, kv_cache_config, self._settings)
        stack = self._settings.stack(vllm_config)
        if self._settings.offloads:
            groups.check_offloadable(vllm_config, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            self._start_scheduler(stack)
        else:
            self._start_rank(stack)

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
        if self.role == KVConnectorRole.SCHEDULER:
            return Stats.of("scheduler", self._scheduler_stat_changes())
        return Stats.of("worker", self._worker.stat_changes())

    def shutdown(self) -> None:
        (self._scheduler if self.role == KVConnectorRole.SCHEDULER else self._worker).shutdown()


def _log_as_vllm_does() -> None:
    vllm_logger = logging.getLogger("vllm")
    if not _logs.logger.handlers and vllm_logger.handlers:
        _logs.logger.handlers = list(vllm_logger.handlers)
        _logs.logger.setLevel(_logs.logger.level or vllm_logger.level)
        _logs.logger.propagate = False
    _logs.forward()

"""Translates the calls of one of vLLM's ranks onto a stack's worker side."""

from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
)

from kvferry import Cache, CudaEvent
from kvferry.connectors import Stack
from kvferry.vllm import layout, parallel
from kvferry.vllm.messages import Reports, Step
from kvferry.vllm.settings import Settings


class InRank(KVConnectorBase_V1):
    """The half of `KvFerryConnector` that a rank's model runner calls."""

    _settings: Settings
    _instance: layout.Instance

    def _start_rank(self, stack: Stack) -> None:
        self._coordinates = parallel.own_coordinates(self._vllm_config.parallel_config)
        self._worker = stack.worker(self._instance, self._coordinates.rank)
        self._cache: Cache | None = None
        self._registered = False
        self._cuda_device: torch.device | None = None
        self._step = Step()
        self._reports: list[bytes] = []

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.unregister_kv_caches()
        self._cuda_device = next((kv.device for kv in kv_caches.values() if kv.is_cuda), None)
        self._cache = layout.describe(
            self._vllm_config, self._kv_cache_config, self._settings, kv_caches, self._coordinates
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
        output = self._worker.poll()
        if output.report:
            self._reports.append(output.report)
        saved: set[str] = set()
        received: set[str] = set()
        failed: set[str] = set()
        for completion in output.completions:
            (saved if completion.outcome == "saved" else received).add(completion.request)
            if completion.outcome == "load_failed":
                failed.add(completion.request)
        return KVConnectorTransferResults(
            finished_sending=saved, finished_recving=received, failed_recving=failed
        )

    def build_connector_worker_meta(self) -> Reports | None:
        messages, self._reports = list(filter(None, self._reports)), []
        return Reports(messages) if messages else None

    def get_handshake_metadata(self) -> Reports | None:
        # vLLM files the metadata of replicas under one key, and so keeps only the last one's.
        config = self._vllm_config.parallel_config
        self._reports = parallel.with_those_of_replicas(config, self._reports)
        return self.build_connector_worker_meta()

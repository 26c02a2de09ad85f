"""Carries kvferry's statistics to vLLM's log and its `/metrics`."""

from collections import Counter
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)


class Stats(KVConnectorStats):
    """`data` has how far each statistic has moved, keyed `name,label=value,...`."""

    @classmethod
    def of(cls, side: str, changes: dict[str, int]) -> Self | None:
        data = {f"{key},side={side}": change for key, change in changes.items()}
        return cls(data) if data else None

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "Stats":
        # vLLM may hand the same dictionary to Prometheus too, so it is not changed.
        total: Counter[str] = Counter(self.data)
        total.update(other.data)
        return Stats(dict(total))

    def reduce(self) -> dict[str, int | float]:
        totals: Counter[str] = Counter()
        for key, change in self.data.items():
            name = key.partition(",")[0]
            if change and name.startswith("kvferry_connector_") and name.endswith("_total"):
                totals[name.removeprefix("kvferry_connector_").removesuffix("_total")] += change
        return dict(totals)


class PromMetrics(KVConnectorPromMetrics):
    """Creates each metric when it is first seen, so Rust alone lists them."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._metrics: dict[str, tuple[Any, list[str]]] = {}

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for key, change in transfer_stats_data.items():
            name, *pairs = key.split(",")
            labels = {label: value for label, _, value in (pair.partition("=") for pair in pairs)}
            if name not in self._metrics:
                self._metrics[name] = self._create(name, list(labels)), list(labels)
            metric, label_names = self._metrics[name]
            values = (labels.get(label, "") for label in label_names)
            metric.labels(*self.per_engine_labelvalues[engine_idx], *values).inc(change)

    def _create(self, name: str, labels: list[str]) -> Any:
        arguments = {
            "name": f"vllm:{name}",
            "documentation": name.removesuffix("_total").replace("_", " "),
            "labelnames": self._labelnames + labels,
        }
        if name.endswith("_total"):
            return self._counter_cls(**arguments)
        return self._gauge_cls(**arguments, multiprocess_mode="sum")

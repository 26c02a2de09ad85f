"""Carries kvferry's statistics to vLLM's log and its `/metrics`."""

from collections import Counter
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

# By a histogram's unit: the engine's bounds, and how many of what it sums make one of that unit.
_UNITS = {
    "seconds": ((0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100), 10**9),
    "bytes": ((1e5, 3e5, 1e6, 3e6, 1e7, 3e7, 1e8, 3e8, 1e9, 3e9, 1e10, 3e10), 1),
}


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
        self._levels: Counter[tuple[int, str]] = Counter()

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for key, change in transfer_stats_data.items():
            name, *pairs = key.split(",")
            labels = {label: value for label, _, value in (pair.partition("=") for pair in pairs)}
            if name.endswith("_total"):
                self._series(name, labels, engine_idx, self._counter_cls).inc(change)
            elif labels.pop("bucket", None) is None:
                # Ray's gauges can only be set. Those of several API servers are added up.
                self._levels[engine_idx, key] += change
                gauge = self._series(
                    name, labels, engine_idx, self._gauge_cls, multiprocess_mode="sum"
                )
                gauge.set(self._levels[engine_idx, key])
            elif name.endswith("_count"):
                total = transfer_stats_data.get(key.replace("_count,", "_sum,", 1), 0)
                self._fill_bucket(name.removesuffix("_count"), labels, engine_idx, change, total)

    def _fill_bucket(
        self, name: str, labels: dict[str, str], engine: int, count: int, total: int
    ) -> None:
        """The mean of a bucket's values lies in that bucket, so counts and sums come out exact."""
        bounds, scale = _UNITS[name.rpartition("_")[2]]
        histogram = self._series(name, labels, engine, self._histogram_cls, buckets=list(bounds))
        for _ in range(count):
            histogram.observe(total / (count * scale))

    def _series(
        self, name: str, labels: dict[str, str], engine: int, kind: Any, **options: Any
    ) -> Any:
        if name not in self._metrics:
            metric = kind(
                name=f"vllm:{name}",
                documentation=name.removesuffix("_total").replace("_", " "),
                labelnames=[*self._labelnames, *labels],
                **options,
            )
            self._metrics[name] = metric, list(labels)
        metric, label_names = self._metrics[name]
        values = (labels.get(label, "") for label in label_names)
        return metric.labels(*self.per_engine_labelvalues[engine], *values)

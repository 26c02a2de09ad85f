"""From the ranks' statistics to Prometheus' types, for each engine of a data-parallel server."""

import functools

import pytest
from instances import drain
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from servers import new_prompt

from kvferry.vllm.connector import KvFerryConnector


class SetOnlyGauge(Gauge):
    """As vLLM's wrapper for Ray's gauges."""

    inc = dec = None


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def metrics(start, registry):
    kinds = {Counter: Counter, Gauge: SetOnlyGauge, Histogram: Histogram}
    kinds = {asked: functools.partial(kind, registry=registry) for asked, kind in kinds.items()}
    config = start("kv_consumer").config
    return KvFerryConnector.build_prom_metrics(config, kinds, ["engine"], {0: ["0"], 1: ["1"]})


def test_each_ranks_pull_is_one_observation_of_its_engine(start, metrics, registry):
    prefill, decodes = start("kv_producer"), [start("kv_consumer", tp=tp) for tp in (1, 2)]
    for engine, decode in enumerate(decodes):
        for tokens in (20, 30, 90):
            prompt = new_prompt(tokens)
            decode.decode(prompt, prefill.prefill(prompt))
            drain(prefill, decode)
        metrics.observe(decode.stats, engine)

    def value(engine, name):
        labels = {"connector": "transfer", "transport": "shm", "side": "worker"}
        return registry.get_sample_value(f"vllm:kvferry_{name}", labels | {"engine": str(engine)})

    for engine, pulls in enumerate([3, 6]):
        read = functools.partial(value, engine)
        for name in ("seconds", "moving_seconds", "waiting_seconds", "bytes"):
            assert read(f"pull_{name}_count") == pulls
        assert read("pull_bytes_sum") == pytest.approx(read("pulled_bytes_total"))
        parts = read("pull_moving_seconds_sum") + read("pull_waiting_seconds_sum")
        assert parts == pytest.approx(read("pull_seconds_sum"))
        assert parts == pytest.approx(read("pull_microseconds_total") / 1e6, abs=pulls / 1e6)


def test_values_on_a_bound_or_past_the_last_keep_their_buckets(metrics, registry):
    buckets = {0: (3, 3 * 300_000), 1: (2, 700_001), 12: (1, 500 * 10**9)}
    for index, (count, nanoseconds) in buckets.items():
        key = f"kvferry_pull_seconds_{{}},bucket={index}"
        metrics.observe({key.format("sum"): nanoseconds, key.format("count"): count})
    found = [
        registry.get_sample_value("vllm:kvferry_pull_seconds_bucket", {"engine": "0", "le": bound})
        for bound in ("0.0003", "0.001", "100.0", "+Inf")
    ]
    assert found == [3, 5, 5, 6]


def test_a_gauge_follows_its_changes_for_each_engine_apart(metrics, registry):
    for engine, change in [(0, 5), (1, 2), (0, -4)]:
        metrics.observe({"kvferry_holds": change}, engine)
    holds = [registry.get_sample_value("vllm:kvferry_holds", {"engine": each}) for each in "01"]
    assert holds == [1, 2]

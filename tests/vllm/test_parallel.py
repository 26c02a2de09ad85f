"""A data-parallel server, and one that decodes speculatively."""

import json

import pytest
import requests
from servers import (
    PATIENCE_SECONDS,
    PORTS,
    Server,
    assert_nothing_held,
    assert_same,
    ferry,
    grows,
    loads,
    new_prompt,
    running,
)

TOKEN_BYTES = 2 * 2 * 2 * 32 * 4
METRICS_PORT = next(PORTS)
# Just enough for two engines. The side channel's port lies outside it, as under Ray Serve.
RANGE = [first := next(PORTS), first + 5]


@pytest.fixture(scope="module")
def servers():
    both = ferry("kv_both", kv_lease_duration=600)
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    flags = ["--data-parallel-size=2", "--api-server-count=1", "--distributed-executor-backend=uni"]
    # With this variable present, the two ranks share one NUMA node.
    fenced = ferry(
        "kv_both", kv_lease_duration=600, ports=RANGE, metrics_listen=f"127.0.0.1:{METRICS_PORT}"
    )
    parallel = Server("llama", fenced, *flags, env={"VLLM_CPU_SIM_MULTI_NUMA": "0"})
    speculative = Server("llama", both, "--speculative-config", json.dumps(drafts))
    with running(parallel, speculative):
        yield parallel, speculative


def own_metric(engine):
    """The bytes pulled, from the endpoint of that engine's one rank."""
    url = f"http://127.0.0.1:{METRICS_PORT + 2 * engine + 1}/metrics"
    lines = requests.get(url, timeout=PATIENCE_SECONDS).text.splitlines()
    return sum(int(it.split()[-1]) for it in lines if it.startswith("kvferry_pulled_bytes_total"))


# At 64 tokens, the lookahead slots begin a block of their own.
@pytest.mark.parametrize(("rank", "length"), [(0, 64), (1, 62)])
def test_each_data_parallel_rank_prefills_for_a_speculative_decoder(servers, rank, length):
    prefill, decode = servers
    prompt = new_prompt(length)
    offers = lambda: prefill.metric("kvferry_connector_offers_total", engine=str(rank))  # noqa: E731
    with grows(offers, 1):
        params = prefill.prefill(prompt, {"X-data-parallel-rank": str(rank)})
    drafted = decode.metric("spec_decode_num_draft_tokens_total")
    with loads(decode, length, length * TOKEN_BYTES):
        answer = decode.complete(prompt, kv_transfer_params=params, max_tokens=24)
    assert decode.metric("spec_decode_num_draft_tokens_total") > drafted
    assert_same(answer, prefill.alone(prompt, max_tokens=24))
    assert_nothing_held(prefill, decode)


@pytest.mark.parametrize(("rank", "length"), [(0, 62), (1, 64)])
def test_a_speculative_server_prefills_for_each_data_parallel_rank(servers, rank, length):
    decode, prefill = servers
    prompt = new_prompt(length)
    params = prefill.prefill(prompt)
    pulled = lambda: decode.metric("kvferry_pulled_bytes_total", engine=str(rank))  # noqa: E731
    size = length * TOKEN_BYTES
    with (
        loads(decode, length, size),
        grows(pulled, size),
        grows(lambda: decode.metric("kvferry_pull_bytes_sum", engine=str(rank)), size),
        grows(lambda: own_metric(rank), size),
    ):
        answer = decode.complete(
            prompt, {"X-data-parallel-rank": str(rank)}, kv_transfer_params=params
        )
    assert_same(answer, decode.alone(prompt))
    assert_nothing_held(prefill, decode)

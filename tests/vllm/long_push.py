"""Push mode behind vllm-router, with many requests at once, on servers that are slow to start."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import (
    Router,
    Server,
    assert_nothing_held,
    assert_same,
    ferry,
    grows,
    new_prompt,
    running,
)

PATIENT = {"kv_lease_duration": 600, "key_timeout": "10m"}
PUSH = ferry("kv_producer", **PATIENT, transfer_mode="push", stream_layers=True)
CHUNKED = ["--max-num-batched-tokens", 64]
# With this variable present, the ranks share one NUMA node.
ONE_NODE = {"VLLM_CPU_SIM_MULTI_NUMA": "0"}


def serve_many(prefill, decode, *router_flags, withheld=0):
    """The failure policy is `fail`, so every load must succeed."""
    with running(prefill, decode), running(Router(prefill, decode, *router_flags)) as (router,):
        prompts = [new_prompt(2 + 13 * index) for index in range(24)]
        tokens = sum(len(prompt) - withheld for prompt in prompts)
        with grows(decode.external_tokens, tokens), ThreadPoolExecutor(6) as pool:
            answers = list(pool.map(router.complete, prompts))
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_same(answer, decode.alone(prompt))
        assert_nothing_held(prefill, decode)
        # It exists once a prompt has been offered before its end.
        assert "kvferry_connector_streamed_blocks" in prefill.metrics_text()


@pytest.mark.parametrize(
    ("model", "flags"), [("window", []), ("mamba", ["--no-enable-prefix-caching"])]
)
def test_two_ranks_stream_a_hybrid_from_within_vllms_multi_connector(model, flags):
    multi = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"connectors": [PUSH]},
    }
    prefill = Server(model, multi, *CHUNKED, "--tensor-parallel-size", 2, *flags)
    serve_many(prefill, Server(model, ferry("kv_consumer", **PATIENT), *flags), withheld=1)


def test_each_data_parallel_engine_streams_its_own_prompts():
    flags = ["--data-parallel-size=2", "--api-server-count=1", "--distributed-executor-backend=uni"]
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    speculative = ["--speculative-config", json.dumps(drafts)]
    prefill = Server("llama", PUSH, *flags, *CHUNKED, env=ONE_NODE)
    decode = Server("llama", ferry("kv_consumer", **PATIENT), *flags, *speculative, env=ONE_NODE)
    serve_many(prefill, decode, "--intra-node-data-parallel-size=2", "--policy=round_robin")

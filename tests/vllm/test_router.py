"""A real model behind vllm-router, with nothing configured but the connector's name and role."""

import pytest
from servers import (
    PORTS,
    Process,
    Server,
    assert_nothing_held,
    assert_same,
    ferry,
    loads,
    running,
)

TOKEN_BYTES = 30 * 3 * 2 * 64 * 4  # Layers, heads, K and V, head size, float32.


@pytest.fixture(scope="module")
def deployment():
    prefill = Server("smol", ferry("kv_producer"), default_port=True)
    decode = Server("smol", ferry("kv_consumer"), default_port=True)
    port = next(PORTS)
    command = [
        *("vllm-router", "--vllm-pd-disaggregation"),
        *("--prefill", prefill.url, "--decode", decode.url, "--worker-startup-check-interval", 1),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", port + 1),
    ]
    with running(prefill, decode), running(Process("router", port, command)) as (router,):
        yield router, prefill, decode


def test_a_completion_is_prefilled_on_one_server_and_decoded_on_the_other(deployment):
    router, prefill, decode = deployment
    prompt = "The ferry left the harbour at dawn, and by noon the island was in sight. " * 2
    reference = decode.alone(prompt)
    tokens = reference["usage"]["prompt_tokens"]
    with loads(decode, tokens, tokens * TOKEN_BYTES):
        assert_same(router.complete(prompt), reference)
    assert_nothing_held(prefill, decode)


def test_a_chat_is_handed_over_too(deployment):
    router, prefill, decode = deployment
    messages = [{"role": "user", "content": "Name the capital of France."}]
    chat = {"model": "m", "messages": messages, "max_tokens": 4, "temperature": 0, "logprobs": True}
    reference = decode.post("/v1/chat/completions", chat | {"cache_salt": "alone"}).json()
    tokens = reference["usage"]["prompt_tokens"]
    with loads(decode, tokens, tokens * TOKEN_BYTES):
        answer = router.post("/v1/chat/completions", chat).json()

    found, expected = (each["choices"][0]["logprobs"]["content"] for each in (answer, reference))
    assert [step["token"] for step in found] == [step["token"] for step in expected]
    logprobs = [step["logprob"] for step in expected]
    assert [step["logprob"] for step in found] == pytest.approx(logprobs, abs=1e-3)
    assert_nothing_held(prefill, decode)

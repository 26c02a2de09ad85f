"""Text through vllm-router, with nothing configured but the connector's name and role."""

import contextlib

import pytest
from servers import (
    MODELS,
    Router,
    Server,
    assert_nothing_held,
    assert_same,
    ferry,
    loads,
    running,
)


@contextlib.contextmanager
def behind_a_router(model):
    prefill = Server(model, ferry("kv_producer"), default_port=True, text=True)
    decode = Server(model, ferry("kv_consumer"), default_port=True, text=True)
    with running(prefill, decode), running(Router(prefill, decode)) as (router,):
        yield router, prefill, decode


def hand_over_a_completion(router, prefill, decode, token_bytes):
    prompt = "The ferry left the harbour at dawn, and by noon the island was in sight. " * 2
    reference = decode.alone(prompt)
    tokens = reference["usage"]["prompt_tokens"]
    with loads(decode, tokens, tokens * token_bytes):
        assert_same(router.complete(prompt), reference)
    assert_nothing_held(prefill, decode)


class TestSeededModel:
    TOKEN_BYTES = 2 * 2 * 2 * 32 * 4  # Layers, heads, K and V, head size, float32.

    @pytest.fixture(scope="class")
    @classmethod
    def deployment(cls):
        with behind_a_router("llama") as processes:
            yield processes

    def test_a_completion_is_prefilled_on_one_server_and_decoded_on_the_other(self, deployment):
        hand_over_a_completion(*deployment, self.TOKEN_BYTES)

    def test_vllm_lays_the_cache_out_head_major(self, deployment):
        for server in deployment[1:]:
            assert "Using LBHNC KV cache layout" in server.log.read_text(errors="replace")

    def test_a_chat_is_handed_over_too(self, deployment):
        router, prefill, decode = deployment
        messages = [{"role": "user", "content": "Name the capital of France."}]
        greedy = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": True}
        chat = {"model": "m", "messages": messages} | greedy
        reference = decode.post("/v1/chat/completions", chat | {"cache_salt": "alone"}).json()
        tokens = reference["usage"]["prompt_tokens"]
        with loads(decode, tokens, tokens * self.TOKEN_BYTES):
            answer = router.post("/v1/chat/completions", chat).json()

        found, expected = (
            each["choices"][0]["logprobs"]["content"] for each in (answer, reference)
        )
        assert [step["token"] for step in found] == [step["token"] for step in expected]
        logprobs = [step["logprob"] for step in expected]
        assert [step["logprob"] for step in found] == pytest.approx(logprobs, abs=1e-3)
        assert_nothing_held(prefill, decode)


def test_a_trained_model_answers_as_it_does_alone():
    assert (MODELS / "distilgpt2").is_dir(), "tests/suites/vllm could not download DistilGPT2"
    with behind_a_router("distilgpt2") as processes:
        hand_over_a_completion(*processes, token_bytes=6 * 12 * 2 * 64 * 4)

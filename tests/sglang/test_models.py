"""Each kind of cache between servers that split it differently."""

import contextlib

import pytest
from handoffs import Side, answer_of, begin, failure_of, hand_over, meeting
from servers import EAGLE, MAMBA_RADIX, Router, Server, assert_same, eventually, new_prompt, running

PULLED = "kvferry_pulled_bytes_total"


@contextlib.contextmanager
def serving(model, prefills, decodes, *both):
    """Prefill, decode, and a server that computes alone."""
    prefill = Side("prefill", model, *both, *prefills)
    decode = Side("decode", model, *both, *decodes, config={})
    with running(prefill, decode, Server(model, *both)) as servers:
        yield servers
        prefill.assert_empty()
        decode.assert_empty()


def assert_hands_over(prefill, decode, reference, *prompts):
    for prompt in prompts:
        assert_same(hand_over(prefill, decode, prompt), reference.alone(prompt))


def test_a_window_goes_from_two_ranks_of_single_tokens_to_one_of_pages():
    with serving("window", ["--tp-size", 2, "--page-size", 1], []) as servers:
        long = new_prompt(600)
        assert_hands_over(*servers, new_prompt(5), new_prompt(33), long, long[:590] + [7] * 30)


def test_pipeline_stages_hand_over_and_abort():
    """sgl-project/sglang#22716"""
    with serving("llama", ["--pp-size", 4], ["--pp-size", 2]) as servers:
        assert_hands_over(*servers, new_prompt(5), new_prompt(600))
        prefill, decode, _ = servers
        assert prefill.post("/slow_down", {"forward_sleep_time": 0.3}).ok
        prompt, rooms = new_prompt(1000), meeting(prefill)
        futures = [begin(side, prompt, rid="leaver", **rooms) for side in (prefill, decode)]
        eventually(lambda: prefill.used_tokens() > 0, True)
        assert prefill.post("/abort_request", {"rid": "leaver"}).ok
        assert "the producer withdrew the offer" in failure_of(futures[1])


def test_mamba_states_go_from_one_rank_to_two():
    with serving("mamba", [], ["--tp-size", 2], *MAMBA_RADIX) as servers:
        long = new_prompt(300)
        assert_hands_over(*servers, new_prompt(5), long, long + new_prompt(20))


def test_mla_is_found_at_whichever_data_parallel_rank_has_it():
    """sgl-project/sglang#22901, #26486"""
    parallel = ["--tp-size", 2, "--attn-dp-size", 2]
    with serving("mla", parallel, parallel) as (prefill, decode, reference):
        for room, rank in [(5, 0), (6, 1)]:
            prompt, rooms = new_prompt(40), meeting(prefill, room)
            routed = begin(prefill, prompt, routed_dp_rank=rank, **rooms)
            assert_same(answer_of(begin(decode, prompt, **rooms)), reference.alone(prompt))
            assert answer_of(routed)["meta_info"]["dp_rank"] == rank

        with running(Router(prefill, decode)) as (router,):
            prompt = new_prompt(300)
            answers, expected = router.generate(prompt, sampling={"n": 3}), reference.alone(prompt)
        assert {answer["meta_info"]["dp_rank"] for answer in answers} == {0, 1}
        for answer in answers:
            assert_same(answer, expected)


def test_a_drafters_cache_and_hidden_state_go_with_the_models():
    with serving("llama", [], ["--tp-size", 2], *EAGLE) as (prefill, decode, reference):
        prompt = new_prompt(300)
        answer = hand_over(prefill, decode, prompt, max_tokens=8)
        assert_same(answer, reference.alone(prompt, max_tokens=8))
        # The model has four layers, and its drafter one. Each rank has one head.
        assert decode.counter(PULLED) == 300 * (4 + 1) * 2 * 32 * 4


def test_what_is_not_carried_is_refused_at_start_up():
    server = Side("decode", "llama", "--disaggregation-enable-kv-checksum")
    with pytest.raises(AssertionError, match="did not start"), running(server):
        pass
    assert "does not work with --disaggregation-enable-kv-checksum" in server.log_text()

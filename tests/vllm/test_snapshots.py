"""Offload of the recurrent states that vLLM keeps from within a step: see `instances`."""

import contextlib
import random
from unittest import mock

import pytest
from instances import drain, run, update
from servers import Server, ferry, new_prompt, reuses, running, store

HYBRID = ("mamba2", "full")
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}


@pytest.fixture
def offloading(start):
    def offloading(layers=HYBRID, options=None, accepts=0, **flags):
        flags |= {"speculative_config": dict(NGRAM)} if accepts else {}
        options = {"connectors": [store()]} | (options or {})
        instance = start("kv_both", layers, options=options, **flags)
        instance.accepts = accepts
        return instance

    return offloading


def hit(instance, prompt):
    """The tokens that the store supplies, once vLLM's own cache is empty."""
    drain(instance)
    assert instance.scheduler.reset_prefix_cache()
    before = instance.sources["host"]
    instance.decode(prompt, max_tokens=1)
    return instance.sources["host"] - before


def own_hit(instance, prompt):
    drain(instance)
    request = instance.add(prompt)
    instance.abort(request)
    return instance.scheduler.kv_cache_manager.get_computed_blocks(request)[1]


def answer(instance, prompt, tokens):
    request = instance.add(prompt, max_tokens=tokens)
    run([instance], request.is_finished)
    return list(request.all_token_ids)


@contextlib.contextmanager
def saves_held_up(instance):
    with contextlib.ExitStack() as stack:
        for rank in instance.ranks:
            stack.enter_context(mock.patch.object(rank.connector, "wait_for_save"))
        yield


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"overlap": True},
        {"tp": 2, "pp": 2},
        {"layers": ("mamba2",)},
        {"layers": ("mamba2", "window", "full")},
        {"max_num_batched_tokens": 48},
        {"prefix_cache_retention_interval": 16},
        {"accepts": 2},
        {"under_multi": True},
        {"options": {"connectors": [{"kind": "transfer"}, store()]}},
        {"options": {"elastic": True}},
    ],
    ids=str,
)
def test_a_prompt_is_hit_as_far_as_in_vllms_own_cache(offloading, flags):
    instance = offloading(**flags)
    for length, max_tokens in [(17, 1), (64, 1), (65, 3), (79, 1), (127, 20)]:
        prompt = new_prompt(length)
        answer(instance, prompt, max_tokens)
        assert own_hit(instance, prompt) == hit(instance, prompt) == (length - 1) // 16 * 16


@pytest.mark.parametrize("flags", [{}, {"overlap": True}, {"accepts": 2}, {"accepts": 3}], ids=str)
@pytest.mark.parametrize("layers", [HYBRID, ("mamba", "full")], ids=str)
def test_the_next_turn_is_hit_as_far_as_in_vllms_own_cache(offloading, layers, flags):
    instance = offloading(layers, **flags)
    for tokens in (25, 26, 34):
        turn = answer(instance, new_prompt(40), tokens) + new_prompt(30)
        assert own_hit(instance, turn) == hit(instance, turn) == 64


@pytest.mark.parametrize("tokens", [25, 30])
def test_no_state_is_stored_that_an_earlier_stage_has_yet_to_take_from_its_drafts(
    offloading, tokens
):
    instance = offloading(accepts=3, pp=2)
    assert hit(instance, answer(instance, new_prompt(40), tokens) + new_prompt(30)) == 32


def test_a_state_that_waits_for_its_save_outlasts_its_request_and_the_next_ones(offloading):
    instance, prompt = offloading(blocks=24), new_prompt(70)
    with saves_held_up(instance):
        answer(instance, prompt, 3)
        # These take every block that is free.
        for _ in range(3):
            request = instance.add(new_prompt(15), max_tokens=1)
            run([instance], request.is_finished)
        pool = instance.scheduler.kv_cache_manager.block_pool
        free = pool.get_new_blocks(pool.get_num_free_blocks())
        instance.ranks[0].zero([block.block_id for block in free])
        pool.free_blocks(free)
    assert hit(instance, prompt) == 64


@pytest.mark.parametrize("overlap", [False, True])
def test_a_reset_that_preempts_needs_no_step_to_get_a_pinned_state_back(offloading, overlap):
    instance, prompt = offloading(overlap=overlap), new_prompt(70)
    with saves_held_up(instance):
        request = instance.add(prompt, max_tokens=8)
        instance.step()
        assert instance.scheduler.connector.has_pending_push_work()
        instance.take_outputs(0)
        assert instance.scheduler.reset_prefix_cache(reset_running_requests=True)
    run([instance], request.is_finished)
    assert hit(instance, prompt) == 64


def test_a_state_whose_save_an_abort_has_ended_is_stored_when_vllm_next_hits_it(offloading):
    instance, prompt = offloading(), new_prompt(70)
    with saves_held_up(instance):
        request = instance.add(prompt)
        instance.step()
        instance.abort(request)
        instance.step()
    drain(instance)
    assert instance.stat("kvferry_connector_failed_saves_total") == 1
    assert instance.decode(prompt) == 6
    assert hit(instance, prompt) == 64


@pytest.mark.parametrize("has_ended", [False, True])
def test_no_state_of_former_weights_is_stored_or_cached(offloading, has_ended):
    instance, prompt = offloading(("mamba2",)), new_prompt(40)
    with saves_held_up(instance):
        request = instance.add(prompt, max_tokens=14)
        run([instance], lambda: request.num_output_tokens == (14 if has_ended else 1))
        update(instance, "2")
    run([instance], request.is_finished)
    turn = [*request.all_token_ids, 3]
    assert own_hit(instance, turn) == hit(instance, turn) == 0


@pytest.mark.parametrize(
    "flags", [{}, {"overlap": True}, {"accepts": 2, "prefix_cache_retention_interval": 16}], ids=str
)
def test_every_loaded_state_is_right_under_memory_pressure_and_aborts(offloading, flags):
    instance, generator = offloading(blocks=24, **flags), random.Random(16)
    texts, requests = [new_prompt(100) for _ in range(6)], []
    for _ in range(60):
        prompt = generator.choice(texts)[: generator.choice([35, 70, 100])]
        requests.append(instance.add(prompt, max_tokens=generator.randrange(1, 50)))
        for _ in range(generator.randrange(12)):
            instance.step()
        if generator.random() < 0.2 and instance.scheduler.running:
            instance.abort(generator.choice(instance.scheduler.running))
    drain(instance)
    assert any(request.num_preemptions for request in requests)
    assert instance.sources["host"]


def test_a_real_mamba2_answers_alike_from_host_memory_and_from_its_disk(tmp_path):
    stack = ferry("kv_both", connectors=[store(tmp_path)])
    with running(Server("mamba", stack, "--enable-prefix-caching")) as (server,):
        prompt = new_prompt(110)  # Its blocks have 48 tokens.
        reuses(server, prompt)
        server.forget_local_prefixes()
        reuses(server, prompt, "host", 96)
        server.forget_host_memory_too()
        reuses(server, prompt, "disk", 96)
        text = server.complete(prompt, max_tokens=40)["choices"][0]["logprobs"]["tokens"]
        server.forget_local_prefixes()
        reuses(server, prompt + [int(token.split(":")[1]) for token in text], "host", 144)


def test_a_state_is_kept_where_a_block_of_a_rebuilt_window_ends_too(offloading):
    instance = offloading(("mamba", "full", "wide_rebuilt"), layout="BLHNC")
    prompt = new_prompt(83)
    instance.decode(prompt)
    drain(instance)
    assert instance.scheduler.reset_prefix_cache()
    # Only the load runs, since a model with a state could not replay the window.
    request = instance.add(prompt)
    run([instance], lambda: instance.scheduler.finished_recving_kv_req_ids or request.is_finished())
    assert request.num_computed_tokens == 64
    instance.abort(request)
    drain(instance)

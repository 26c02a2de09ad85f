"""The way back from decode, at the connector's interface: see `instances`."""

from unittest import mock

import pytest
import torch
from clients import Chat
from instances import core_of, drain, run
from servers import new_prompt
from vllm.v1.request import RequestStatus

from kvferry.vllm.request import Prompt

LOADED = "kvferry_connector_loaded_tokens_total"
UNUSABLE = "kvferry_connector_unusable_tickets_total"
STACK = {"connectors": [{"kind": "offload", "size": "1MiB"}, {"kind": "transfer"}]}
MODELS = [("full",), ("mla",), ("window", "full"), ("chunked", "full"), ("mamba", "full")]


@pytest.fixture
def connect(start):
    def connect(layers=("full",), options=None, decode=None, **flags):
        options = {"bidirectional_kv_xfer": True} | (options or {})
        return Chat(
            start("kv_producer", layers, options=options, **flags),
            start("kv_consumer", layers, options=options, **flags | (decode or {})),
        )

    return connect


@pytest.mark.parametrize(("omitted", "loaded"), [(0, 349), (200, 96)])
def test_a_history_without_its_reasoning_loads_only_the_first_prompt(connect, omitted, loaded):
    chat = connect(max_model_len=400)
    history, reply = chat.begin(new_prompt(100), 200 + 50)
    prompt = history[:100] + history[100 + omitted :] + new_prompt(30 + omitted)
    assert chat.loaded_back(prompt, reply) == loaded


@pytest.mark.parametrize("layers", MODELS, ids=str)
@pytest.mark.parametrize("mode", ["pull", "push"])
def test_each_model_comes_back_from_other_ranks_and_blocks(connect, layers, mode):
    decode = {"tp": 2, "block_size": 32, "overlap": True}
    chat = connect(layers, {"transfer_mode": mode}, decode, max_num_batched_tokens=32)
    history, reply = chat.begin(new_prompt(50), 25)
    prompt = history + new_prompt(50)
    assert chat.loaded_back(prompt, reply) == 74
    # What prefill has cached around the loaded tokens is right for other prompts too.
    for length in (49, 65, 81, 97):
        chat.prefill.decode(prompt[:length])


@pytest.mark.parametrize("layers", MODELS[2:], ids=str)
def test_a_window_or_a_state_is_not_rewound(connect, layers):
    chat = connect(layers)
    history, reply = chat.begin(new_prompt(70), 30)
    assert chat.loaded_back(history[:85] + new_prompt(40), reply) == 0
    assert chat.prefill.stat(UNUSABLE, "reason=digest_mismatch") == 1


@pytest.mark.parametrize(("layers", "loaded"), [(MODELS[2], 79), (MODELS[4], 80)], ids=str)
def test_a_stop_token_that_is_found_while_the_next_step_runs(connect, layers, loaded):
    # The tenth token of this prompt's answer is none of the nine before it.
    chat, prompt = connect(layers, decode={"overlap": True, "tp": 2}), list(range(3, 73))
    alone = chat.decode.add(prompt, max_tokens=10, cache_salt="alone")
    run([chat.decode], alone.is_finished)
    stop = {"stop_token_ids": [alone.all_token_ids[-1]]}
    history, reply = chat.begin(prompt, 30, sampling=stop)
    assert (len(history), reply["remote_num_tokens"]) == (80, loaded)
    if loaded == len(history):
        # Decode's ranks have yet to say that they have run that step.
        waiting = chat.prefill.add(history + new_prompt(9), reply, max_tokens=1)
        run([chat.prefill], lambda: waiting.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        for _ in range(100):
            chat.prefill.step()
        assert waiting.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        run([chat.prefill, chat.decode], waiting.is_finished)
        assert chat.prefill.computed[waiting.request_id] == 8
    else:
        assert chat.loaded_back(history + new_prompt(9), reply) == loaded


def test_only_a_state_is_not_kept_under_speculation(connect):
    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
    chat = connect(MODELS[2], decode={"speculative_config": dict(ngram)})
    history, reply = chat.begin(new_prompt(70), 5)
    request = chat.prefill.add(history + new_prompt(9), reply, max_tokens=1)
    run([chat.prefill], request.is_finished)
    assert chat.prefill.stat(LOADED) == 74

    chat = connect(MODELS[4], decode={"speculative_config": dict(ngram)})
    assert chat.begin(new_prompt(70), 5)[1] is None
    drain(chat.decode)
    assert chat.decode.stat("kvferry_connector_refused_offers_total") == 1
    # Nor for params that only look like a router's call for an offer.
    request = chat.decode.add(new_prompt(70), {"remote_decoder": {"kv_request_id": 7}})
    run([chat.decode], request.is_finished)
    assert chat.decode.params[request.request_id] is None


def test_offload_supplies_the_first_prompt_and_decode_the_rest(connect):
    chat = connect(options=STACK)
    history, reply = chat.begin(new_prompt(40), 80)
    assert chat.loaded_back(history + new_prompt(9), reply) == 119 - 32
    assert chat.prefill.stat(LOADED, "connector=offload") == 32


def test_each_side_counts_its_part_so_that_alerts_can_tell_it(connect):
    chat = connect()
    prompt, reply = chat.begin(new_prompt(20), 100)
    assert chat.loaded_back([*prompt, 5], reply)
    names = ["kvferry_kept_sequences_total", "kvferry_returning_requests_total"]
    assert [chat.decode.stat(name) for name in names] == [2, 0]
    assert [chat.prefill.stat(name) for name in names] == [0, 1]


def test_another_tenant_loads_nothing(connect):
    chat = connect()
    for salt, loaded in ("b", 0), (None, 0), ("a", 79):
        history, reply = chat.begin(new_prompt(70), 10, cache_salt="a")
        assert chat.loaded_back(history + new_prompt(9), reply, cache_salt=salt) == loaded


# Without that list, decode takes it that the image has come with the prompt.
@mock.patch.object(Prompt, "media_params", lambda _: {})
def test_the_match_ends_before_another_image(connect):
    chat = connect()
    for name, loaded in ("dog", 64), ("cat", 109):
        with mock.patch.object(Prompt, "_media", return_value=[("cat", 70, 20)]):
            history, reply = chat.begin(new_prompt(100), 10)
        with mock.patch.object(Prompt, "_media", return_value=[(name, 70, 20)]):
            assert chat.loaded_back(history + new_prompt(30), reply) == loaded


def test_prefix_digests_cover_the_adapter_and_the_embeddings(start):
    instance = start("kv_both")
    rows = torch.arange(40.0)[:, None].repeat(1, 4)

    def digests(rows=rows, lora=None):
        request = instance.add([0] * 40)
        request.prompt_embeds = rows
        prompt = Prompt(request, instance.scheduler.connector.identity)
        request.lora_request = lora and mock.Mock(lora_name=lora, lora_path="path")
        return prompt.prefix_digests([16, 32, 40, 48])

    changed = rows.clone()
    changed[20, 0] = -1
    assert digests() == digests(rows.clone())
    for other, equal in (digests(changed), 1), (digests(None), 0), (digests(lora="a"), 0):
        same = [ours == theirs for ours, theirs in zip(digests(), other, strict=True)]
        assert same == [True] * equal + [False] * (3 - equal)


def test_decodes_position_delta_is_not_taken_for_the_next_prompts(connect):
    chat = connect()
    history, reply = chat.begin(new_prompt(70), 10)
    reply["mrope_position_delta"] = -12
    assert chat.loaded_back(history + new_prompt(9), reply) == 79
    assert "mrope_position_delta" not in reply


def test_new_weights_end_the_hold_and_the_turn_is_computed(connect):
    chat = connect()
    history, reply = chat.begin(new_prompt(70), 10)
    for instance in chat.prefill, chat.decode:
        core_of(instance).set_weight_version("1")
    drain(chat.decode)
    assert chat.loaded_back(history + new_prompt(9), reply) == 0
    assert chat.prefill.stat(UNUSABLE, "reason=withdrawn") == 1


@pytest.mark.parametrize("shared", [0, 32], ids=["without_a_hit", "with_a_hit"])
def test_the_oldest_hold_makes_room_for_a_waiting_request(connect, shared):
    chat = connect(decode={"blocks": 13})
    _, (history, reply) = (chat.begin(new_prompt(70), 10) for _ in range(2))
    chat.decode.decode(history[:shared] + new_prompt(60))
    assert len(chat.decode.scheduler.requests) == 1
    request = chat.prefill.add(history + new_prompt(9), reply, max_tokens=1)
    run([chat.prefill], request.is_finished)
    assert chat.prefill.stat(LOADED) == 79


def test_a_running_request_takes_a_holds_blocks_and_is_not_preempted(connect):
    chat = connect(decode={"blocks": 11})
    chat.begin(new_prompt(100), 10)
    request = chat.decode.add(new_prompt(20), max_tokens=100)
    drain(chat.decode)
    assert (request.num_output_tokens, request.num_preemptions) == (100, 0)


def test_a_reset_of_the_prefix_cache_ends_the_holds_that_refuse_it(connect):
    chat = connect()
    chat.begin(new_prompt(70), 10)
    assert not chat.decode.scheduler.reset_prefix_cache()
    drain(chat.decode)
    assert chat.decode.scheduler.reset_prefix_cache()


def test_nothing_is_kept_of_a_prompt_that_came_without_its_media(connect):
    chat, prompt = connect(), new_prompt(100)
    with mock.patch.object(Prompt, "_media", return_value=[("cat", 70, 20)]):
        params = chat.prefill.prefill(prompt)
    assert chat.decode.decode(prompt, params) == 1
    drain(chat.prefill, chat.decode)
    assert chat.decode.stat("kvferry_connector_refused_offers_total") == 1

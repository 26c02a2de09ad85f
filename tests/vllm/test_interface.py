"""What servers on a CPU cannot show, at the connector's interface: see `instances`."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from instances import drain, run, schedule_load
from servers import eventually, new_prompt
from vllm import SamplingParams, envs
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import (
    MultiConnector,
    MultiKVConnectorMetadata,
)
from vllm.lora.request import LoRARequest
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.cpu import kv_connector as cpu_driver
from vllm.v1.worker.gpu import kv_connector as gpu_driver

from kvferry import Ticket
from kvferry.vllm.layout import _model_name
from kvferry.vllm.messages import Step
from kvferry.vllm.request import Prompt

PULLED = "kvferry_pulled_bytes_total"
UNUSABLE = "kvferry_connector_unusable_tickets_total"
OFFLOAD = {"connectors": [{"kind": "Offload", "size": "1MiB"}, {"kind": "transfer"}]}
# What the first release gives for one prompt, and so what its tickets carry.
RELEASED_DIGEST = "5d002b362c80952eda75231279f9c651"
MODELS = {
    "full": ("full", "full"),
    "window": ("window", "full"),
    "mamba": ("mamba", "full"),
    "mla": ("mla", "mla"),
}
each_model = pytest.mark.parametrize("layers", MODELS.values(), ids=MODELS)


def hand_over(prefill, decode, prompt):
    """Decode computes the last token only. The mock model has checked all the others' KV."""
    assert decode.decode(prompt, prefill.prefill(prompt)) == 1
    drain(prefill, decode)


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_each_layout_is_read_and_written(start, layout):
    one = start("kv_both", MODELS["full"], layout=layout)
    other = start("kv_both", MODELS["full"], tp=2, block_size=32)
    hand_over(one, other, new_prompt(53))
    hand_over(other, one, new_prompt(53))


@each_model
def test_pipeline_stages_hand_over_to_tensor_shards_and_back(start, layers):
    stages, shards = start("kv_both", layers * 2, pp=2), start("kv_both", layers * 2, tp=2)
    hand_over(stages, shards, new_prompt(70))
    hand_over(shards, stages, new_prompt(70))


def test_ranks_beyond_the_kv_heads_are_replicas(start):
    one, four = start("kv_both"), start("kv_both", tp=4)
    hand_over(one, four, new_prompt(20))
    hand_over(four, one, new_prompt(20))
    assert four.stat(PULLED) == 2 * one.stat(PULLED)


@pytest.mark.parametrize("kind", ["window", "chunked"])
def test_every_place_of_the_window_in_a_block(start, kind):
    prefill, decode = start("kv_producer", (kind, "full")), start("kv_consumer", (kind, "full"))
    for length in range(60, 77):
        prompt = new_prompt(length)
        hand_over(prefill, decode, prompt)
        decode.decode(prompt[: length // 16 * 16 + 1])


def test_a_hybrid_keeps_its_attention_hit_and_pulls_the_state(start):
    prefill, decode = start("kv_producer", MODELS["mamba"]), start("kv_consumer", MODELS["mamba"])
    prompt = new_prompt(100)
    hand_over(prefill, decode, prompt[:70])
    hand_over(prefill, decode, prompt)
    assert decode.stat("kvferry_connector_loaded_tokens_total") == 69 + (99 - 64)


@each_model
def test_offload_supplies_a_prefix_until_it_is_reset(start, layers):
    instance = start("kv_both", layers, options=OFFLOAD, tp=2, max_num_batched_tokens=16)
    prompt = new_prompt(70)
    instance.decode(prompt)
    drain(instance)
    assert instance.scheduler.reset_prefix_cache()
    assert instance.decode(prompt) == 70 - 64
    drain(instance)
    assert instance.scheduler.reset_prefix_cache(reset_connector=True)
    assert instance.decode(prompt) == 70


@each_model
@pytest.mark.parametrize("options", [None, OFFLOAD], ids=["transfer", "stack"])
def test_overlapping_steps_preemption_and_aborts_at_random(start, layers, options):
    prefill = start("kv_producer", layers, overlap=True, max_num_batched_tokens=48)
    decode = start("kv_consumer", layers, overlap=True, options=options, tp=2, blocks=24)
    generator, stem, requests = random.Random(1), new_prompt(60), []
    for _ in range(30):
        prompt = stem[: generator.randrange(60)] + new_prompt(generator.randrange(2, 30))
        params = prefill.prefill(prompt)
        requests.append(decode.add(prompt, params, max_tokens=generator.randrange(1, 40)))
        for _ in range(generator.randrange(8)):
            decode.step()
        if generator.random() < 0.4:
            decode.abort(generator.choice(requests[-3:]))
        run([prefill, decode], lambda: prefill.scheduler.kv_cache_manager.usage < 0.6)
    drain(prefill, decode)
    ends = {RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ABORTED}
    assert {request.status for request in requests} == ends
    assert decode.stat(PULLED) > 0
    assert decode.stat(UNUSABLE) == 0


@pytest.mark.parametrize("runner", [gpu_driver, cpu_driver], ids=["gpu", "cpu"])
def test_a_load_does_not_wait_for_the_forward_pass(start, runner):
    prefill, decode = start("kv_producer"), start("kv_consumer")
    (rank,), prompt = decode.ranks, new_prompt(40)
    with mock.patch.object(runner, "get_kv_transfer_group", lambda: rank.connector):
        driver = runner.ActiveKVConnector(decode.config, rank.tensors)
    request, step = schedule_load(decode, prompt, prefill.prefill(prompt))
    driver.pre_forward(step)
    results = rank.connector.get_transfer_results
    eventually(lambda: results(set()).finished_recving, {request.request_id})
    drain(prefill)
    assert prefill.stat("kvferry_releases_total", "cause=read") == 1


def test_a_load_starts_once_every_child_of_vllms_composer_has_let_go_of_the_blocks(start):
    (rank,) = start("kv_consumer").ranks
    calls = mock.Mock()
    composer = MultiConnector.__new__(MultiConnector)
    composer._connectors = [rank.connector, calls.sibling]
    rank.driver.kv_connector = composer
    metadata = MultiKVConnectorMetadata((Step(), None))
    step = mock.Mock(kv_connector_metadata=metadata, has_sync_kv_loads=False)
    with mock.patch.object(rank.connector, "_worker", calls.ours):
        rank.driver.pre_forward(step)
    names = [name for name, *_ in calls.mock_calls]
    assert names.index("sibling.handle_preemptions") < names.index("ours.start_loads")


def test_a_request_aborted_while_loading_is_freed_once(start):
    prefill, decode = start("kv_producer"), start("kv_consumer", tp=2)
    prompt = new_prompt(40)
    request, step = schedule_load(decode, prompt, prefill.prefill(prompt))
    decode.abort(request)
    assert not decode.holds_nothing()
    decode.step(step)
    drain(prefill, decode)


@pytest.mark.parametrize(
    ("policy", "end"),
    [("fail", RequestStatus.FINISHED_ERROR), ("recompute", RequestStatus.FINISHED_LENGTH_CAPPED)],
)
def test_a_failed_load_follows_the_policy(start, policy, end):
    prefill = start("kv_producer", MODELS["mamba"])
    decode = start("kv_consumer", MODELS["mamba"], tp=2, policy=policy)
    prompt = new_prompt(40)
    request, step = schedule_load(decode, prompt, prefill.prefill(prompt))
    prefill.shutdown()
    decode.step(step)
    drain(decode)
    assert request.status == end
    assert decode.computed[request.request_id] == (42 if policy == "recompute" else 0)
    assert decode.stat("kvferry_connector_failed_loads_total") == 1


def test_a_failed_load_is_counted_under_the_cause_that_its_ranks_met(start):
    prefill, decode, prompt = start("kv_producer"), start("kv_consumer", tp=2), new_prompt(40)
    request, step = schedule_load(decode, prompt, prefill.prefill(prompt))
    assert prefill.scheduler.reset_connector_cache()
    drain(prefill)
    decode.step(step)
    drain(decode)
    assert request.status == RequestStatus.FINISHED_ERROR
    assert decode.stat("kvferry_connector_failed_loads_total", "reason=withdrawn") == 1


def test_sleep_ends_holds_and_waking_serves_again(start):
    prefill, decode = start("kv_producer"), start("kv_consumer")
    hand_over(prefill, decode, new_prompt(40))
    prompt = new_prompt(40)
    params = prefill.prefill(prompt)
    for instance in (prefill, decode):
        (rank,) = instance.ranks
        for _ in range(2):
            rank.connector.unregister_kv_caches()
        for tensor in rank.tensors.values():
            tensor.zero_()
        for _ in range(2):
            rank.connector.restore_kv_caches()
    assert decode.decode(prompt, params) == 40
    assert decode.stat(UNUSABLE) == 1
    hand_over(prefill, decode, new_prompt(40))


def test_an_elastic_cache_is_bounded_by_its_tensor(start, monkeypatch):
    monkeypatch.setenv("ENABLE_KVCACHED", "true")
    prefill, decode = start("kv_producer"), start("kv_consumer")
    (rank,) = prefill.ranks
    rank.tensors = {name: torch.zeros(1000, *kv.shape[1:]) for name, kv in rank.tensors.items()}
    rank.connector.register_kv_caches(rank.tensors)
    for block in prefill.scheduler.kv_cache_manager.block_pool.blocks[1:]:
        block.block_id += 900
    hand_over(prefill, decode, new_prompt(40))


def test_a_packed_page_moves_between_equals_only(start):
    packed = {"state_content_bytes": 32}
    prefill = start("kv_producer", spec=packed)
    hand_over(prefill, start("kv_consumer", spec=packed), new_prompt(40))
    decode = start("kv_consumer", spec=packed, block_size=32)
    prompt = new_prompt(40)
    assert decode.decode(prompt, prefill.prefill(prompt)) == 40
    assert decode.stat(UNUSABLE, "reason=incompatible") == 1
    drain(prefill, decode)


def test_tokens_that_a_drafter_will_rewrite_are_not_offered(start, monkeypatch):
    monkeypatch.setattr(VllmConfig, "num_reprefillable_tokens", 3)
    for layers in (MODELS["full"], MODELS["mamba"]):
        prefill, decode = start("kv_producer", layers), start("kv_consumer", layers)
        prompt = new_prompt(40)
        params = prefill.prefill(prompt)
        assert Ticket(params["kvferry_ticket"]).tokens == 37
        assert decode.decode(prompt, params) == 3


def test_a_prompt_that_is_scored_is_not_cut(start):
    prefill = start("kv_producer", MODELS["mamba"])
    assert prefill.prefill(new_prompt(40), name="scored", sampling={"prompt_logprobs": 1}) is None
    assert prefill.computed["scored"] == 40
    drain(prefill)
    assert prefill.stat("kvferry_connector_refused_offers_total") == 1


def test_a_state_that_is_handed_on_has_absorbed_each_token_once(start):
    first, second, third = (start("kv_both", MODELS["mamba"]) for _ in range(3))
    prompt = new_prompt(40)
    relayed = second.add(prompt, first.prefill(prompt) | {"do_remote_decode": True})
    run([second], relayed.is_finished)
    assert third.decode(prompt, second.params[relayed.request_id]) == 1
    drain(first, second, third)


def test_vllm_learns_which_tier_supplied_each_token(start):
    stack = [{"kind": "offload", "name": "cpu", "size": "1MiB"}, {"kind": "transfer"}]
    prefill, decode = start("kv_producer"), start("kv_consumer", options={"connectors": stack})
    prompt = new_prompt(70)
    decode.decode(prompt[:40])
    drain(decode)
    assert decode.scheduler.reset_prefix_cache()
    request, _ = schedule_load(decode, prompt, prefill.prefill(prompt))
    sources = decode.scheduler.connector.get_external_cache_hit_sources(request, 70)
    assert sources == {"host": 32, "p2p": 38}


def test_only_true_siblings_are_released_together(start):
    prefill, decode = start("kv_producer"), start("kv_consumer")
    prompt = new_prompt(40)
    params = prefill.prefill(prompt, name="0_parent", arrival_time=1.0)
    prefill.prefill(prompt, name="1_parent", arrival_time=1.0)
    prefill.prefill(prompt, name="2_parent", arrival_time=2.0)
    prefill.prefill(new_prompt(40), name="3_parent", arrival_time=1.0)
    prefill.prefill(prompt, name="parent", arrival_time=1.0)
    assert decode.decode(prompt, params) == 1
    strangers = {"2_parent", "3_parent", "parent"}
    run([prefill], lambda: prefill.scheduler.requests.keys() <= strangers)
    for _ in range(50):
        prefill.step()
    assert prefill.scheduler.requests.keys() == strangers


def test_embeddings_are_handed_over_and_told_apart(start):
    prefill, decode = start("kv_producer", MODELS["mamba"]), start("kv_consumer", MODELS["mamba"])
    embeddings = torch.rand(20, 8, dtype=torch.bfloat16)
    params = prefill.prefill(None, prompt_embeds=embeddings)
    assert decode.decode(None, params, prompt_embeds=embeddings + 1) == 20
    assert decode.decode(None, params, prompt_embeds=embeddings) == 1


def test_the_digest_covers_what_determines_kv_and_no_more():
    def digest(tokens=tuple(range(20)), **fields):
        request = Request("id", list(tokens), SamplingParams(), None, **fields)
        return Prompt(request, mock.Mock()).digest(10)

    def image(name, offset):
        place = SimpleNamespace(offset=offset, length=4)
        return {"mm_features": [SimpleNamespace(identifier=name, mm_position=place)]}

    unlike = [
        digest(),
        digest([1] * 20),
        digest(cache_salt="salt"),
        digest(lora_request=LoRARequest("a", 1, "/a")),
        digest(lora_request=LoRARequest("a", 1, "/b")),
        digest(**image("cat", 2)),
        digest(**image("dog", 2)),
        digest(**image("cat", 3)),
    ]
    assert len(set(unlike)) == len(unlike)
    assert digest(range(10)) == digest(**image("cat", 10)) == digest()
    assert digest(range(9)) is None
    everything = {
        "cache_salt": "salt",
        "lora_request": LoRARequest("a", 1, "/a"),
        **image("cat", 2),
    }
    assert digest(**everything).hex()[:32] == RELEASED_DIGEST


def test_nixls_variables_give_the_address(start, monkeypatch):
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.2")
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", "5611")
    assert envs.VLLM_NIXL_SIDE_CHANNEL_PORT == 5611
    params = start("kv_producer", options={"listen": None}).prefill(new_prompt(5))
    assert Ticket(params["kvferry_ticket"]).address == "127.0.0.2:5611"


@pytest.mark.parametrize(
    "source", ["Qwen/Qwen3-8B", "/hub/models--Qwen--Qwen3-8B/snapshots/1a2b", "/weights/Qwen3-8B/"]
)
def test_a_model_has_one_name_wherever_it_lies(source):
    assert _model_name(source) == "Qwen3-8B"

"""KV is known by what computed it, under vLLM's scheduler and the mock model: see `instances`."""

from unittest import mock

import pytest
from checkpoints import copy_of_llama, write_adapter
from instances import core_of, drain, run, schedule_load, update
from servers import new_prompt
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import RequestStatus
from vllm.v1.worker.gpu_worker import Worker

import kvferry
from kvferry.vllm import hooks
from kvferry.vllm.request import Prompt

UNUSABLE = "kvferry_connector_unusable_tickets_total"
OFFLOAD = {"connectors": [{"kind": "offload", "size": "1MiB"}, {"kind": "transfer"}]}
FOR_PREFILL = {"do_remote_decode": True}


def transfers(prefill, decode, **fields):
    prompt = new_prompt(40)
    computed = decode.decode(prompt, prefill.prefill(prompt, **fields), **fields)
    drain(prefill, decode)
    return {1: True, 40: False}[computed]


@pytest.fixture
def pair(start):
    return start("kv_producer"), start("kv_consumer")


def test_folders_names_count_only_where_model_name_is_set(start, tmp_path):
    prefill, copy = start("kv_producer"), copy_of_llama(tmp_path / "another name")
    assert transfers(prefill, start("kv_consumer", model=copy, tp=2))
    assert transfers(prefill, start("kv_consumer", model=copy, options={"model_name": "llama"}))
    assert not transfers(prefill, start("kv_consumer", options={"model_name": "alpaca"}))


def test_other_weights_or_settings_under_one_name_compute_locally(start, tmp_path):
    prefill = start("kv_producer")
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    for unlike in ({"model": copy_of_llama(tmp_path / "llama", seed=1)}, {"hf_overrides": rope}):
        decode = start("kv_consumer", **unlike)
        assert not transfers(prefill, decode)
        assert decode.stat(UNUSABLE, "reason=incompatible") == 1


def test_a_prefill_that_has_dropped_what_decode_needs_is_known_at_the_claim(start):
    assert not transfers(start("kv_producer", ("window",)), start("kv_consumer", ("full",)))


def test_a_trainers_update_is_known_by_its_version(pair):
    prefill, decode = pair
    update(decode, "1")
    assert not transfers(*pair)
    core = update(prefill, "1")
    assert transfers(*pair)
    assert "compute_weight_checksums" not in str(core.model_executor.mock_calls)
    core.set_weight_version("2")
    assert not transfers(*pair)


def test_an_update_without_a_version_is_known_by_its_checksum(pair):
    prefill, decode = pair
    update(prefill, checksum="a")
    update(decode, checksum="b")
    assert not transfers(*pair)
    update(decode, checksum="a")
    assert transfers(*pair)


@pytest.mark.parametrize("method", ["start_weight_update", "reload_weights", "update_weight"])
def test_weights_that_are_half_written_match_nothing(pair, method):
    for core in map(core_of, pair):
        core.model_executor.collective_rpc.side_effect = RuntimeError
        with pytest.raises(RuntimeError):
            core.collective_rpc(method)
    assert not transfers(*pair)
    for core in map(core_of, pair):
        core.collective_rpc("reload_weights")
    assert transfers(*pair)


def test_weights_that_sleep_are_not_summed_until_they_wake(pair):
    prefill, _ = pair
    core = update(prefill)
    prefill.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    prefill.add(new_prompt(40), FOR_PREFILL)
    assert "compute_weight_checksums" not in str(core.model_executor.mock_calls)
    prefill.scheduler.set_pause_state(PauseState.UNPAUSED)
    assert "compute_weight_checksums" in str(core.model_executor.mock_calls)


def test_an_update_of_the_drafter_does_not_concern_a_decode_without_one(pair):
    core = core_of(pair[0])
    for method in ("start_draft_weight_update", "update_weights", "finish_weight_update"):
        core.collective_rpc(method)
    assert transfers(*pair)


def test_an_update_also_empties_other_connectors_and_the_encoders_cache(pair):
    prefill, _ = pair
    assert transfers(*pair)
    with mock.patch.object(prefill.scheduler.connector, "reset_cache") as reset_every_child:
        core = update(prefill, "1")
    reset_every_child.assert_called_once()
    core.model_executor.reset_encoder_cache.assert_called_once()


def test_calls_that_write_no_weights_change_nothing(pair):
    core = core_of(pair[0])
    for method in ("has_incomplete_weight_update", "init_weight_transfer_engine", print):
        core.collective_rpc(method)
    assert pair[0].scheduler.reset_prefix_cache(reset_connector=True)
    assert transfers(*pair)


def test_a_reload_without_a_path_reads_the_last_one(pair, tmp_path):
    other = str(copy_of_llama(tmp_path / "other", seed=1))
    core_of(pair[0]).collective_rpc("reload_weights", args=(None, other))
    core_of(pair[1]).collective_rpc("reload_weights", kwargs={"weights_path": other})
    core_of(pair[1]).collective_rpc("reload_weights")
    assert transfers(*pair)


@pytest.mark.parametrize("layers", [("full",), ("mamba", "full"), ("window", "full")], ids=str)
def test_a_request_that_runs_through_an_update_leaves_its_kv_to_nobody(start, layers):
    instance = start("kv_both", layers, options=OFFLOAD, max_num_batched_tokens=16)
    prompt, earlier = new_prompt(100), new_prompt(50)
    instance.decode(earlier)
    running = instance.add(prompt, FOR_PREFILL, max_tokens=1)
    run([instance], lambda: running.num_computed_tokens >= 48)
    update(instance, "1")
    run([instance], running.is_finished)
    assert instance.params[running.request_id] is None
    drain(instance)
    assert instance.decode(prompt[:49]) == 49
    assert instance.decode(prompt) == 100 - 48
    assert instance.decode(earlier) == 50
    assert instance.decode(prompt) == 100 - 96


def test_a_request_that_is_begun_anew_after_an_update_is_offered_until_the_next(start):
    prefill = start("kv_producer", options=OFFLOAD, max_num_batched_tokens=16)
    for updates_again in (False, True):
        prompt = new_prompt(100)
        request = prefill.add(prompt, FOR_PREFILL, max_tokens=1)
        prefill.step()
        update(prefill, "1")
        assert prefill.scheduler.reset_prefix_cache(reset_running_requests=True)
        prefill.step()
        if updates_again:
            update(prefill, "2")
        run([prefill], request.is_finished)
        assert (prefill.params[request.request_id] is None) == updates_again
        assert prefill.decode(prompt) == (100 if updates_again else 4)
        prefill.scheduler.reset_connector_cache()
        drain(prefill)


def test_a_pause_ends_holds_that_a_paused_decode_keeps_claiming(pair):
    prefill, decode = pair
    decode.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    prompt = new_prompt(40)
    request = decode.add(prompt, prefill.prefill(prompt))
    prefill.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    run([prefill], lambda: not prefill.scheduler.has_requests())
    for instance in pair:
        instance.scheduler.set_pause_state(PauseState.UNPAUSED)
    assert transfers(*pair)
    assert decode.computed[request.request_id] == 42


def test_an_adapter_is_known_by_its_weights(start, tmp_path):
    prefill, decode = start("kv_producer"), start("kv_consumer", options=OFFLOAD)
    path, prompt = write_adapter(tmp_path / "adapter", seed=1), new_prompt(40)
    first, second = (LoRARequest("a", number, path) for number in (1, 2))
    assert transfers(prefill, decode, lora_request=first)
    assert decode.decode(prompt, lora_request=first) == 40

    # Unloaded, and loaded again under its name: it gets another id.
    write_adapter(tmp_path / "adapter", seed=2)
    assert decode.decode(prompt, lora_request=second) == 40
    assert decode.decode(prompt, lora_request=first) == 8
    other = new_prompt(40)
    params = prefill.prefill(other, lora_request=first)
    assert decode.decode(other, params, lora_request=second) == 40
    assert transfers(prefill, decode, lora_request=second)

    core_of(decode).add_lora(LoRARequest("a", 1, path, load_inplace=True))
    assert decode.decode(prompt, lora_request=first) == 40
    assert not transfers(prefill, decode, lora_request=first)
    core_of(prefill).add_lora(LoRARequest("a", 1, path, load_inplace=True))
    assert transfers(prefill, decode, lora_request=first)


@pytest.mark.parametrize("added_again", [False, True])
def test_an_adapter_that_was_removed_is_read_again(pair, tmp_path, added_again):
    adapter = LoRARequest("a", 1, write_adapter(tmp_path, seed=1))
    assert transfers(*pair, lora_request=adapter)
    write_adapter(tmp_path, seed=2)
    for core, agree in zip(map(core_of, pair), (False, True), strict=True):
        core.remove_lora(1)
        if added_again:
            core.add_lora(adapter)
        assert transfers(*pair, lora_request=adapter) == agree


def test_an_adapter_whose_files_are_on_another_host_changes_with_every_reload(pair, tmp_path):
    adapter, prompt = LoRARequest("a", 1, str(tmp_path)), new_prompt(40)
    assert transfers(*pair, lora_request=adapter)
    for instance, agree in zip(pair, (False, True), strict=True):
        instance.decode(prompt, lora_request=adapter)
        core_of(instance).add_lora(LoRARequest("a", 1, str(tmp_path), load_inplace=True))
        assert instance.decode(prompt, lora_request=adapter) == 40
        assert transfers(*pair, lora_request=adapter) == agree


def test_an_adapter_that_cannot_be_read_fails_no_engine_and_matches_nothing(pair, tmp_path):
    path = write_adapter(tmp_path / "adapter", seed=1)
    (tmp_path / "adapter" / "adapter_model.safetensors").write_text("torn")
    assert not transfers(*pair, lora_request=LoRARequest("a", 1, path))


def prefill_with_image(prefill, prompt, name, offset=4):
    """The mock model has no encoder, so only the connector's view of the request has the image."""
    with mock.patch.object(Prompt, "_media", return_value=[(name, offset, 20)]):
        return prefill.prefill(prompt)


def end_of(decode, prompt, params, **fields):
    request = decode.add(prompt, params, **fields)
    run([decode], request.is_finished)
    return request.status, decode.computed[request.request_id]


FAILS = (RequestStatus.FINISHED_ERROR, 0)


def test_a_decode_without_the_media_loads_their_kv_and_keeps_two_images_apart(pair):
    prefill, decode = pair
    prompt = new_prompt(40)
    for name in ("cat", "dog"):
        assert decode.decode(prompt, prefill_with_image(prefill, prompt, name)) == 1
        drain(prefill, decode)
    assert decode.stat("kvferry_connector_loaded_tokens_total") == 2 * 40
    assert decode.decode(prompt) == 40
    decode.decode(prompt, prefill_with_image(prefill, prompt, "cat"))
    assert decode.stat("kvferry_connector_loaded_tokens_total") == 2 * 40 + 8


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_a_decode_that_can_get_neither_the_media_nor_their_kv_fails(start, policy):
    prefill, decode = start("kv_producer"), start("kv_consumer", policy=policy)
    prompt = new_prompt(40)
    params = prefill_with_image(prefill, prompt, "cat")
    for wrong in ('[["dog", 4, 20]]', "[[", '[["cat", 4, 1e999]]', 7):
        assert end_of(decode, prompt, params | {"kvferry_media": wrong}) == FAILS
    assert end_of(decode, prompt, {"mrope_position_delta": -12}) == FAILS
    # vLLM computes a prompt's last token whatever it has loaded.
    assert end_of(decode, prompt, prefill_with_image(prefill, prompt, "end", offset=20)) == FAILS

    request, step = schedule_load(decode, prompt, params)
    prefill.shutdown()
    decode.step(step)
    drain(decode)
    assert (request.status, decode.computed[request.request_id]) == FAILS


def test_a_scored_request_without_its_media_fails_before_it_computes(pair):
    prefill, decode = pair
    prompt = new_prompt(40)
    params = prefill_with_image(prefill, prompt, "cat")
    scored = {"sampling": {"prompt_logprobs": 1}, "max_tokens": 1}
    assert end_of(decode, prompt, params, **scored) == FAILS
    drain(*pair)


def test_placeholders_that_vllm_computes_after_all_are_hit_by_nobody(pair):
    prefill, decode = pair
    prompt = new_prompt(40)
    params = prefill_with_image(prefill, prompt, "cat")
    with mock.patch.object(
        decode.scheduler.connector, "get_num_new_matched_tokens", return_value=(0, False)
    ):
        assert end_of(decode, prompt, params)[0] == RequestStatus.FINISHED_ERROR
    assert decode.decode(prompt, prefill_with_image(prefill, prompt, "cat")) == 1
    assert decode.stat("kvferry_connector_loaded_tokens_total") == 40


def test_a_hybrid_whose_own_cache_has_the_media_needs_no_load(start):
    prefill, decode = (start(role, ("mamba", "full")) for role in ("kv_producer", "kv_consumer"))
    prompt = new_prompt(49)
    for _ in range(2):
        assert decode.decode(prompt, prefill_with_image(prefill, prompt, "cat")) == 1
        drain(prefill, decode)
        assert prefill.scheduler.reset_prefix_cache()


def test_a_prefill_that_gives_no_ticket_still_says_that_there_were_media(pair):
    prefill, decode = pair
    prompt = new_prompt(40)
    with mock.patch.object(Prompt, "digest", return_value=None):
        params = prefill_with_image(prefill, prompt, "cat")
    assert "kvferry_ticket" not in params
    assert end_of(decode, prompt, params) == FAILS


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (EngineCore, "add_lora", None),
        (EngineCore, "collective_rpc", lambda self, call: None),
        (Worker, "finish_weight_update", None),
        (Scheduler, "__init__", lambda self: None),
    ],
)
def test_a_vllm_with_other_internals_is_refused_by_name(monkeypatch, owner, name, replacement):
    hooks.check()
    monkeypatch.setattr(owner, name, replacement)
    missing = "encoder_cache_mismatch_reqs" if name == "__init__" else name
    with pytest.raises(kvferry.ConfigError, match=rf"has no `.*:{owner.__name__}\.{missing}"):
        hooks.check()

"""Weights that differ or change, pauses, drains and a hung prefill, on one pair of servers."""

import json
import subprocess
import time

import pytest
from checkpoints import copy_of_llama, write_adapter
from servers import (
    TOKEN_BYTES,
    Server,
    assert_nothing_held,
    assert_same,
    computes_locally,
    eventually,
    ferry,
    hand_over,
    loads,
    new_prompt,
    running,
)

PEER_TIMEOUT_SECONDS = 20


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two checkpoints with one name, config and size."""
    return [copy_of_llama(tmp_path_factory.mktemp("run") / "model", seed) for seed in (1, 2)]


@pytest.fixture(scope="module")
def servers(folders):
    options = {
        "kv_lease_duration": 600,
        "peer_timeout": f"{PEER_TIMEOUT_SECONDS}s",
        "require_fingerprint": True,
        "connectors": [{"kind": "offload", "size": "16MiB"}, {"kind": "transfer"}],
    }
    flags, env = ["--enable-lora"], {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    prefill = Server(folders[0], ferry("kv_producer", **options), *flags, env=env)
    decode = Server(folders[1], ferry("kv_consumer", **options), *flags, env=env)
    with running(prefill, decode):
        yield prefill, decode


@pytest.fixture
def pair(servers, folders):
    for server in servers:
        reload(server, folders[0])
    yield servers
    assert_nothing_held(*servers)


def reload(server, folder):
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    response = server.post("/collective_rpc", body)
    assert response.ok, response.text


def kvferry(command, server, *arguments):
    address = f"localhost:{server.ferry_port}"
    return subprocess.check_output(["kvferry", command, address, *arguments], text=True)


def transfers(prefill, decode):
    hand_over(prefill, decode, new_prompt(40), 40, 40 * TOKEN_BYTES)


def test_two_folders_named_model_exchange_nothing_and_the_log_says_why(servers, folders):
    prefill, decode = servers
    prompt = new_prompt(40)
    computes_locally(decode, prompt, prefill.prefill(prompt), "incompatible")
    assert_nothing_held(prefill)

    digests = [subprocess.check_output(["kvferry", "fingerprint", it], text=True) for it in folders]
    theirs, ours = (text.splitlines()[0] for text in digests)
    assert theirs in kvferry("status", prefill)
    eventually(lambda: decode.log.read_text().count(f"is {ours} here, but {theirs} there"), 1)


def test_no_tier_supplies_kv_of_weights_that_were_replaced(pair, folders):
    prefill, decode = pair
    stored, ticketed, late = (new_prompt(70) for _ in range(3))
    hand_over(prefill, decode, stored, 70, 70 * TOKEN_BYTES)
    before = decode.complete(stored)
    tickets = [prefill.prefill(prompt) for prompt in (ticketed, late)]

    reload(decode, folders[1])
    with loads(decode, 0, 0):
        after = decode.complete(stored)
    assert_same(after, decode.alone(stored))
    assert after["choices"][0]["logprobs"] != before["choices"][0]["logprobs"]
    computes_locally(decode, ticketed, tickets[0], "incompatible")

    reload(prefill, folders[1])
    assert_nothing_held(prefill)
    computes_locally(decode, late, tickets[1], "withdrawn")
    # Prefill has this prompt's old KV in its own prefix cache and in its offload store.
    reload(decode, folders[1])
    hand_over(prefill, decode, stored, 70, 70 * TOKEN_BYTES)


def test_an_adapter_that_is_reloaded_in_place_does_not_answer_from_the_old_ones_kv(pair, tmp_path):
    prefill, decode = pair

    def load(server):
        body = {"lora_name": "a", "lora_path": str(tmp_path), "load_inplace": True}
        response = server.post("/v1/load_lora_adapter", body)
        assert response.ok, response.text

    def hands_over(prompt):
        params = prefill.prefill(prompt, model="a")
        with loads(decode, 70, 70 * TOKEN_BYTES):
            answer = decode.complete(prompt, kv_transfer_params=params, model="a")
        assert_same(answer, decode.alone(prompt, model="a"))
        return answer["choices"][0]["logprobs"]

    write_adapter(tmp_path, seed=1)
    for server in pair:
        load(server)
    stored, ticketed = new_prompt(70), new_prompt(70)
    before, params = hands_over(stored), prefill.prefill(ticketed, model="a")

    write_adapter(tmp_path, seed=2)
    load(decode)
    computes_locally(decode, ticketed, params, "incompatible", model="a")
    load(prefill)
    assert hands_over(stored) != before


@pytest.mark.parametrize(
    ("stop", "go_on"),
    [("/pause?mode=wait", "/resume"), ("/pause?mode=keep", "/resume"), ("/sleep", "/wake_up")],
)
def test_stopping_does_not_wait_for_a_lease(pair, stop, go_on):
    prefill, decode = pair
    prompt = new_prompt(40)
    params = prefill.prefill(prompt)
    assert prefill.post(stop).ok
    assert prefill.post(go_on).ok
    computes_locally(decode, prompt, params, "withdrawn")
    transfers(*pair)


def test_a_draining_prefill_finishes_its_holds_and_a_stuck_one_can_be_released(pair):
    prefill, decode = pair
    prompt, late = new_prompt(40), new_prompt(40)
    params = prefill.prefill(prompt)
    prefill.prefill(new_prompt(40))
    with subprocess.Popen(["kvferry", "drain", f"localhost:{prefill.ferry_port}"]) as drain:
        eventually(lambda: "is draining" in kvferry("status", prefill), True)
        assert prefill.prefill(late) is None
        with loads(decode, 40, 40 * TOKEN_BYTES):
            decode.complete(prompt, kv_transfer_params=params)
        eventually(lambda: json.loads(kvferry("status", prefill, "--json"))["hold_count"], 1)
        assert drain.poll() is None
        (stuck,) = json.loads(kvferry("status", prefill, "--json"))["holds"]
        kvferry("release", prefill, stuck["request"])
    assert drain.returncode == 0
    kvferry("drain", prefill, "--cancel")
    transfers(*pair)


def test_only_the_first_request_waits_for_a_prefill_that_hangs(pair):
    prefill, decode = pair
    prompts = [new_prompt(40) for _ in range(3)]
    tickets, waits = [prefill.prefill(prompt) for prompt in prompts], []
    with prefill.frozen():
        for prompt, params in zip(prompts, tickets, strict=True):
            start = time.monotonic()
            computes_locally(decode, prompt, params, "peer_lost")
            waits.append(time.monotonic() - start)
    assert [wait > PEER_TIMEOUT_SECONDS / 2 for wait in waits] == [True, False, False]

    assert_nothing_held(prefill)

    def pulls():
        before, prompt = decode.pulled_bytes(), new_prompt(40)
        decode.complete(prompt, kv_transfer_params=prefill.prefill(prompt))
        return decode.pulled_bytes() > before

    eventually(pulls, True)
    transfers(*pair)

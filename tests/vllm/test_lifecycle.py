"""Prefix hits, siblings, aborts, bad tickets and a lost prefill, on one pair of servers."""

import contextlib
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import (
    FOR_PREFILL,
    TOKEN_BYTES,
    Server,
    assert_nothing_held,
    assert_same,
    completion,
    computes_locally,
    eventually,
    ferry,
    grows,
    hand_over,
    hand_over_a_batch,
    loads,
    new_prompt,
    running,
    sample_eight,
)


@pytest.fixture(scope="module")
def pair():
    # Leases and timeouts outlast every wait here, so only a notification can end a hold.
    patient = {"kv_lease_duration": 600, "peer_timeout": "10m", "stall_timeout": "10m"}
    prefill = Server("llama", ferry("kv_producer", **patient))
    # Over shared memory, a load needs nothing more of prefill, so freezing that would not stop it.
    decode = Server("llama", ferry("kv_consumer", **patient, transports=["tcp"]))
    with running(prefill, decode):
        yield prefill, decode


@pytest.fixture(autouse=True)
def servers_live_and_hold_nothing(pair):
    yield
    pair[1].resume()
    assert_nothing_held(*pair)


def claims_at(prefill):
    """How many consumers keep the holds of its one rank, as `kvferry status` tells."""
    command = ["kvferry", "status", f"localhost:{prefill.ferry_port}", "--json"]
    (rank,) = json.loads(subprocess.check_output(command))["ranks"]
    return sum(hold["claims"] for hold in rank["holds"])


@pytest.mark.parametrize("length", [2, 16, 17, 200])
def test_prompts_of_any_length_are_handed_over(pair, length):
    hand_over(*pair, new_prompt(length), length, length * TOKEN_BYTES)


def test_a_partial_prefix_hit_pulls_only_the_rest(pair):
    prompt = new_prompt(100)
    pair[1].complete(prompt[:50])
    hand_over(*pair, prompt, 52, 52 * TOKEN_BYTES)


def test_a_full_prefix_hit_pulls_nothing_and_ends_the_hold(pair):
    prefill, decode = pair
    prompt = new_prompt(49)
    reference = decode.complete(prompt)
    params = prefill.prefill(prompt[:48])
    with loads(decode, 0, 0):
        assert_same(decode.complete(prompt, kv_transfer_params=params), reference)


def test_a_prompt_with_tokens_appended_still_matches(pair):
    prefill, decode = pair
    prompt = new_prompt(41)
    params = prefill.prefill(prompt[:40])
    with loads(decode, 40, 40 * TOKEN_BYTES):
        answer = decode.complete(prompt, kv_transfer_params=params)
    assert_same(answer, decode.alone(prompt))


def test_eight_samples_with_prefix_caching(pair):
    sample_eight(*pair, new_prompt(70), 70, 70 * TOKEN_BYTES)


def test_the_first_prompts_ticket_leads_to_the_rest_of_its_batch(pair):
    hand_over_a_batch(*pair)


def test_a_ticket_for_another_prompt_or_salt_is_not_loaded_and_not_spent(pair):
    prefill, decode = pair
    prompt = new_prompt(40)
    params = prefill.prefill(prompt)
    computes_locally(decode, new_prompt(40), params, "digest_mismatch")
    computes_locally(decode, prompt, params, "digest_mismatch", cache_salt="another tenant")
    with loads(decode, 40, 40 * TOKEN_BYTES):
        decode.complete(prompt, kv_transfer_params=params)


def test_a_retried_decode_request_computes_locally(pair):
    prefill, decode = pair
    prompt = new_prompt(40)
    params = prefill.prefill(prompt)
    with loads(decode, 40, 40 * TOKEN_BYTES):
        decode.complete(prompt, kv_transfer_params=params)
    assert_nothing_held(prefill)
    computes_locally(decode, prompt, params, "spent_ticket")


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"kvferry_ticket": None},
        {"kvferry_ticket": 7.5},
        {"kvferry_ticket": [{"a": []}]},
        {"kvferry_ticket": ""},
        {"kvferry_ticket": "é" * 5000},
        {"remote_block_ids": [[-1, 2**31]], "remote_engine_id": "nixl"},
    ],
    ids=["absent", "null", "number", "list", "empty", "long", "nixls"],
)
def test_malformed_params_compute_locally(pair, params):
    params = {"do_remote_prefill": True} | params
    computes_locally(pair[1], new_prompt(20), params, "malformed_ticket")


def test_a_request_that_decode_rejects_ends_the_hold(pair):
    prefill, decode = pair
    prompt = new_prompt(40)
    params = prefill.prefill(prompt)
    eventually(lambda: prefill.cache_usage() > 0, True)
    too_long = completion(prompt, kv_transfer_params=params, max_tokens=100_000)
    assert decode.post("/v1/completions", too_long).status_code == 400


def test_abort_during_prefill(pair):
    prefill, _ = pair
    with grows(lambda: prefill.metric("kvferry_connector_offers_total"), 0):
        with prefill.send(new_prompt(40), kv_transfer_params=FOR_PREFILL, max_tokens=450):
            eventually(lambda: prefill.cache_usage() > 0, True)
        assert_nothing_held(prefill)


def test_abort_while_the_claim_is_unanswered(pair):
    prefill, decode = pair
    prompt = new_prompt(40)
    params = prefill.prefill(prompt)
    with prefill.frozen():
        with decode.send(prompt, kv_transfer_params=params):
            eventually(lambda: decode.metric("num_requests_waiting"), 1)
        eventually(lambda: decode.metric("num_requests_waiting"), 0)


def test_abort_while_loading(pair):
    prefill, decode = pair
    prompt = new_prompt(40)
    params = prefill.prefill(prompt)
    decode.pause()
    with loads(decode, 0, 0), decode.send(prompt, kv_transfer_params=params) as connection:
        eventually(lambda: claims_at(prefill), 1)
        with prefill.frozen():
            decode.resume()
            eventually(lambda: decode.cache_usage() > 0, True)
            connection.close()
            eventually(decode.cache_usage, 0)


def test_abort_while_decoding(pair):
    prefill, decode = pair
    prompt = new_prompt(40)
    params = prefill.prefill(prompt)
    with contextlib.ExitStack() as client, loads(decode, 40, 40 * TOKEN_BYTES):
        client.enter_context(decode.send(prompt, kv_transfer_params=params, max_tokens=450))
        eventually(lambda: decode.metric("num_requests_running"), 1)
    eventually(lambda: decode.metric("num_requests_running"), 0)


def test_a_live_hold_shows_in_vllms_metrics(pair):
    prefill, decode = pair
    prompt = new_prompt(40)
    params = prefill.prefill(prompt)
    eventually(lambda: prefill.metric("kvferry_holds"), 1)
    decode.complete(prompt, kv_transfer_params=params)
    eventually(lambda: prefill.metric("kvferry_holds"), 0)


def test_idle_servers_use_no_cpu(pair):
    hand_over(*pair, new_prompt(40), 40, 40 * TOKEN_BYTES)
    time.sleep(2)
    before = [server.cpu_seconds() for server in pair]
    time.sleep(5)
    # A server that keeps stepping uses seconds. What is left is uvicorn's and vLLM's own timers.
    assert [server.cpu_seconds() for server in pair] == pytest.approx(before, abs=0.5)


def test_prefill_is_killed_and_restarted_on_its_address(pair):
    prefill, decode = pair
    prompts = [new_prompt(40) for _ in range(3)]
    loading, while_down, after_restart = (prefill.prefill(prompt) for prompt in prompts)

    decode.pause()
    with ThreadPoolExecutor() as pool:
        body = completion(prompts[0], kv_transfer_params=loading)
        response = pool.submit(decode.post, "/v1/completions", body)
        eventually(lambda: claims_at(prefill), 1)
        with prefill.frozen():
            decode.resume()
            eventually(lambda: decode.cache_usage() > 0, True)
            prefill.kill()
    assert response.result().status_code == 500
    computes_locally(decode, prompts[1], while_down, "peer_lost")

    prefill.command[prefill.command.index("--kv-transfer-config") + 1] = json.dumps(
        ferry("kv_producer", kv_lease_duration=15)
    )
    prefill.start()
    prefill.wait_until_ready()
    computes_locally(decode, prompts[2], after_restart, "stale_ticket")
    hand_over(prefill, decode, new_prompt(40), 40, 40 * TOKEN_BYTES)

    # The lease is short now, so it frees a ticket that nobody brings.
    prompt = new_prompt(40)
    params = prefill.prefill(prompt)
    assert_nothing_held(prefill)
    computes_locally(decode, prompt, params, "expired")

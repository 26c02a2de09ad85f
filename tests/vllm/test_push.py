"""Push mode on one pair of servers, behind vllm-router and under llm-d's params."""

import json
import re
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import (
    FOR_PREFILL,
    LOGS,
    PORTS,
    TOKEN_BYTES,
    Router,
    Server,
    assert_nothing_held,
    assert_same,
    completion,
    computes_locally,
    eventually,
    ferry,
    for_decode,
    grows,
    hand_over_a_batch,
    loads,
    new_prompt,
    running,
    sample_eight,
)

CHUNK, LENGTH = 64, 400
GATE = LOGS / "gate"
FIRST_PORT = next(PORTS)
# These outlast every wait here, so only a notification can end a hold or a claim.
PATIENT = {"kv_lease_duration": 600, "key_timeout": "10m", "stall_timeout": "10m"}
PUSH = PATIENT | {"transfer_mode": "push", "transports": ["tcp"]}
PREFILL = PUSH | {"ports": [FIRST_PORT, FIRST_PORT + 9]}


class Deployment:
    def __init__(self):
        flags = ["--max-num-batched-tokens", CHUNK]
        env = {"KVFERRY_TEST_GATE": str(GATE)}
        self.prefill = Server("llama", ferry("kv_producer", **PREFILL), *flags, env=env, text=True)
        self.prefill.ferry_port = FIRST_PORT
        recomputing = ferry("kv_consumer", **PUSH) | {"kv_load_failure_policy": "recompute"}
        self.decode = Server("llama", recomputing, text=True)
        self.router = Router(self.prefill, self.decode)
        self.pool = ThreadPoolExecutor()

    def sent_bytes(self):
        """What prefill's engines have sent over their open connections, as the kernel counts."""
        ports = f"sport >= :{FIRST_PORT} and sport <= :{FIRST_PORT + 9}"
        sockets = subprocess.check_output(["ss", "-Htin", ports], text=True)
        return sum(map(int, re.findall(r"bytes_acked:(\d+)", sockets)))

    def stop_in_mid_stream(self, send, chunks=2.0):
        """Calls `send`, and holds prefill once that much has crossed. Half a chunk is one layer."""
        close_gate(int(chunks) * CHUNK, layer=int(chunks % 1 * 2))
        before, sent = self.sent_bytes(), send()
        expected = chunks * CHUNK * TOKEN_BYTES
        eventually(lambda: self.sent_bytes() - before >= expected, True)
        assert self.sent_bytes() - before < expected + CHUNK * TOKEN_BYTES // 2
        return sent

    def ask_router(self, prompt):
        return self.pool.submit(self.router.post, "/v1/completions", completion(prompt))

    def failed_loads(self, **labels):
        return self.decode.metric("kvferry_connector_failed_loads_total", **labels)

    def loads(self, tokens):
        return loads(self.decode, tokens, tokens * TOKEN_BYTES)


def close_gate(token, layer=0):
    """Prefill will stop before it attends in that layer, with the chunk that has that token."""
    (draft := GATE.with_suffix(".new")).write_text(f"{token} {layer}")
    draft.replace(GATE)


def open_gate():
    GATE.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def deployment():
    it = Deployment()
    with running(it.prefill, it.decode), running(it.router), it.pool:
        # The router's first request goes to prefill first, and teaches it prefill's address.
        prompt = new_prompt(40)
        with it.loads(40):
            assert_same(it.router.complete(prompt), it.decode.alone(prompt))
        it.reply = it.prefill.prefill(prompt)
        it.decode.complete(prompt, kv_transfer_params=it.reply)
        yield it


@pytest.fixture
def it(deployment):
    yield deployment
    open_gate()
    assert_nothing_held(deployment.prefill, deployment.decode)


def test_kv_crosses_while_prefill_still_runs(it):
    prompt = new_prompt(LENGTH)
    with it.loads(LENGTH):
        response = it.stop_in_mid_stream(lambda: it.ask_router(prompt))
        assert not response.done()
        open_gate()
    assert_same(response.result().json(), it.decode.alone(prompt))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "One. " * 30}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Two. " * 30}]}),
        ("/v1/responses", {"input": "Three. " * 30}),
    ],
    ids=["chat", "messages", "responses"],
)
def test_the_other_endpoints_meet_too(it, path, body):
    limit = "max_output_tokens" if "input" in body else "max_tokens"
    before = it.decode.external_tokens()
    response = it.router.post(path, {"model": "m", "temperature": 0, limit: 16} | body)
    assert response.ok, response.text
    eventually(lambda: it.decode.external_tokens() - before > 100, True)


def test_each_sample_of_each_prompt_crosses_once(it):
    prompts = [new_prompt(length) for length in (150, 9, 70)]
    with grows(it.decode.unusable_tickets, 0), grows(it.failed_loads, 0):
        before = it.decode.external_tokens()
        answer = it.router.complete(prompts, n=3, temperature=1.0, top_k=1)
    # A sample finds in decode's own cache what its siblings have loaded before it.
    assert 229 <= it.decode.external_tokens() - before <= 3 * 229
    for index, prompt in enumerate(prompts):
        samples = {"choices": answer["choices"][3 * index : 3 * index + 3]}
        assert_same(samples, it.decode.alone(prompt))


def test_a_proxy_that_waits_for_prefill_passes_one_ticket_on(it):
    hand_over_a_batch(it.prefill, it.decode)
    sample_eight(it.prefill, it.decode, new_prompt(70), 70, 70 * TOKEN_BYTES)


def as_vllm_router(reply, name):
    return FOR_PREFILL, for_decode(reply, name), {"X-Request-Id": name}


def as_llm_ds_push(reply, name):
    shared = {"transfer_id": f"xfer-{name}"}
    to_decode = for_decode(reply, "another") | {"remote_port": float(reply["remote_port"])}
    return FOR_PREFILL | shared, to_decode | shared | {"transfer_mode": "push"}, None


def as_llm_ds_offloading(reply, name):
    shared = {"kv_request_id": name}
    address = {"remote_host": "localhost", "remote_port": reply["remote_port"]}
    return {"remote_decoder": shared}, {"remote_prefiller": shared | address}, None


@pytest.mark.parametrize("form", [as_vllm_router, as_llm_ds_push, as_llm_ds_offloading])
@pytest.mark.parametrize("first", ["prefill", "decode"])
def test_either_side_may_come_first(it, form, first):
    prompt = new_prompt(150)
    to_prefill, to_decode, headers = form(it.reply, str(uuid.uuid4()))
    with it.loads(150):
        if first == "prefill":
            it.prefill.prefill(prompt, headers, kv_transfer_params=to_prefill)
        answer = it.pool.submit(it.decode.complete, prompt, headers, kv_transfer_params=to_decode)
        if first == "decode":
            eventually(lambda: it.decode.metric("num_requests_waiting"), 1)
            it.prefill.prefill(prompt, headers, kv_transfer_params=to_prefill)
    assert_same(answer.result(), it.decode.alone(prompt))


def test_a_client_that_leaves_in_mid_stream_frees_both_sides(it):
    with it.loads(0):
        it.stop_in_mid_stream(lambda: it.router.send(new_prompt(LENGTH))).close()
        eventually(it.decode.cache_usage, 0)


def test_a_preempted_prefill_ends_the_pull_and_decode_computes(it):
    prompt = new_prompt(LENGTH)
    with grows(lambda: it.failed_loads(reason="withdrawn"), 1):
        response = it.stop_in_mid_stream(lambda: it.ask_router(prompt), chunks=1)
        reset = it.pool.submit(it.prefill.post, "/reset_prefix_cache?reset_running_requests=true")
        # vLLM takes the call between two steps.
        for token in range(2 * CHUNK, LENGTH, CHUNK):
            if not reset.done():
                time.sleep(0.5)
                close_gate(token)
        assert reset.result().ok
        open_gate()
    assert_same(response.result().json(), it.decode.alone(prompt))


def test_a_draining_prefill_finishes_its_stream_and_keeps_no_decode_waiting(it):
    address, prompt = f"localhost:{it.prefill.ferry_port}", new_prompt(LENGTH)
    response = it.stop_in_mid_stream(lambda: it.ask_router(prompt))
    with it.loads(LENGTH), subprocess.Popen(["kvferry", "drain", address]) as drain:
        status = ["kvferry", "status", address]
        eventually(lambda: b"is draining" in subprocess.check_output(status), True)
        open_gate()
    assert drain.returncode == 0
    assert_same(response.result().json(), it.decode.alone(prompt))
    computes_locally(it.decode, new_prompt(40), for_decode(it.reply, "late"), "withdrawn")
    subprocess.check_call(["kvferry", "drain", address, "--cancel"])


def test_prefill_is_killed_in_mid_stream_and_comes_back_streaming_by_layers(it):
    prompt, (to_prefill, to_decode, headers) = new_prompt(LENGTH), as_vllm_router(it.reply, "lost")

    def send():
        it.pool.submit(it.prefill.prefill, prompt, headers, kv_transfer_params=to_prefill)
        return it.pool.submit(it.decode.complete, prompt, headers, kv_transfer_params=to_decode)

    answer = it.stop_in_mid_stream(send)
    through_router = it.ask_router(new_prompt(LENGTH))
    eventually(lambda: it.decode.metric("num_requests_waiting"), 2)
    with grows(lambda: it.failed_loads(reason="peer_lost"), 1):
        it.prefill.kill()
    assert_same(answer.result(), it.decode.alone(prompt))
    # The router fails a request whose prefill has failed, whatever decode answers.
    assert through_router.result().status_code >= 500
    assert_nothing_held(it.decode)

    open_gate()
    config = it.prefill.command.index("--kv-transfer-config") + 1
    it.prefill.command[config] = json.dumps(ferry("kv_producer", **PREFILL, stream_layers=True))
    it.prefill.start()
    it.prefill.wait_until_ready()
    eventually(lambda: it.ask_router(new_prompt(5)).result().ok, True)
    prompt = new_prompt(LENGTH)
    with it.loads(LENGTH):
        response = it.stop_in_mid_stream(lambda: it.ask_router(prompt), chunks=1.5)
        open_gate()
    assert_same(response.result().json(), it.decode.alone(prompt))

"""One prefill and one decode of a Llama, behind the real router."""

import contextlib
import re
import shutil
import socket
import time

import psutil
import pytest
import safetensors.torch
from handoffs import BACKGROUND, Side, answer_of, begin, failure_of, hand_over, meeting
from servers import (
    MODELS,
    POOL_TOKENS,
    Router,
    Server,
    assert_same,
    eventually,
    new_prompt,
    running,
)

import kvferry

TOKEN_BYTES = 4 * 2 * 2 * 32 * 4
PREFILL_TOKENS = 4000
PULLED = "kvferry_pulled_bytes_total"


@pytest.fixture(scope="module")
def servers():
    prefill = Side("prefill", "llama", "--max-total-tokens", PREFILL_TOKENS)
    flags = ("--disaggregation-decode-enable-radix-cache", "--context-length", POOL_TOKENS)
    decode = Side("decode", "llama", *flags, config={"transports": ["tcp"]})
    router = Router(prefill, decode)
    with running(prefill, decode, Server("llama")) as started, running(router):
        yield *started, router


@pytest.fixture
def pair(servers):
    yield servers[:2]
    for side in servers[:2]:
        side.assert_empty()


@pytest.fixture
def alone(servers):
    return servers[2].alone


@pytest.fixture
def router(servers, pair):
    return servers[3]


@contextlib.contextmanager
def slowed(server, seconds):
    """Each forward pass waits so long."""
    assert server.post("/slow_down", {"forward_sleep_time": seconds}).ok
    try:
        yield
    finally:
        assert server.post("/slow_down", {"forward_sleep_time": None}).ok


def abort(server, rid):
    assert server.post("/abort_request", {"rid": rid}).ok


@pytest.mark.parametrize("tokens", [1, 16, 17, 700])
def test_decode_goes_on_as_one_server_would(router, pair, alone, tokens):
    prompt, before = new_prompt(tokens), pair[1].counter(PULLED)
    answer, reference = (ask(prompt, top_logprobs_num=3) for ask in (router.generate, alone))
    assert_same(answer, reference)
    first, expected = (each["meta_info"]["output_top_logprobs"][0] for each in (answer, reference))
    assert first == [[pytest.approx(logprob, abs=1e-3), id, None] for logprob, id, _ in expected]
    assert pair[1].counter(PULLED) - before == tokens * TOKEN_BYTES


def test_a_chat_goes_through_the_router(router, servers):
    chat = {"model": "m", "messages": [{"role": "user", "content": "Where is the ferry?"}]}
    chat |= {"temperature": 0, "max_tokens": 4, "logprobs": True}
    replies = [each.post("/v1/chat/completions", chat).json() for each in (router, servers[2])]
    found, expected = (reply["choices"][0]["logprobs"]["content"] for reply in replies)
    logprobs = [token["logprob"] for token in expected]
    assert [token["logprob"] for token in found] == pytest.approx(logprobs, abs=1e-3)


def test_a_prefix_that_either_side_has_is_neither_computed_nor_moved_again(router, pair, alone):
    (prefill, decode), prefix = pair, new_prompt(320)
    router.generate(prefix + new_prompt(5))
    for forgetful, moved in [(None, 40), (prefill, 40), (decode, 360)]:
        if forgetful:
            forgetful.flush_cache()
        prompt, before = prefix + new_prompt(40), decode.counter(PULLED)
        computed_before = len(prefill.log_text())
        assert_same(router.generate(prompt), alone(prompt))
        assert decode.counter(PULLED) - before == moved * TOKEN_BYTES
        hits = re.findall(r"#cached-token: (\d+)", prefill.log_text()[computed_before:])
        assert hits[0] == ("0" if forgetful is prefill else "320")


def test_chunks_cross_while_later_ones_are_computed(pair, alone):
    def crossed():
        return psutil.net_io_counters(pernic=True)["lo"].bytes_recv

    prefill, prompt, rooms = pair[0], new_prompt(5 * 256), meeting(pair[0])
    with slowed(prefill, 0.5):
        before, log = crossed(), len(prefill.log_text())
        futures = [begin(side, prompt, **rooms) for side in pair]
        eventually(lambda: crossed() - before > 256 * TOKEN_BYTES, True)
        assert prefill.log_text()[log:].count("Prefill batch") < 5
    assert_same(answer_of(futures[1]), alone(prompt))


def test_equal_prompts_at_once_share_pages_on_prefill(router, alone):
    prompt = new_prompt(600)
    futures = [begin(router, prompt) for _ in range(4)]
    reference = alone(prompt)
    for future in futures:
        assert_same(answer_of(future), reference)


def test_many_requests_at_once_outlast_both_pools(router, alone):
    prompts = [new_prompt(400 + 9 * index) for index in range(20)]
    assert sum(map(len, prompts)) > POOL_TOKENS
    futures = [begin(router, prompt, max_tokens=2) for prompt in prompts]
    answers = [answer_of(future) for future in futures]
    for prompt, answer in list(zip(prompts, answers, strict=True))[::5]:
        assert_same(answer, alone(prompt, max_tokens=2))


def test_samples_that_share_a_room_each_complete_once(router, pair, alone):
    """sgl-project/sglang#26486"""
    prompts, before = [new_prompt(40), new_prompt(70)], pair[1].counter("kvferry_pulls_total")
    answers = router.generate(prompts, sampling={"n": 3})
    assert len(answers) == 6
    for index, prompt in enumerate(prompts):
        reference = alone(prompt)
        for answer in answers[3 * index : 3 * index + 3]:
            assert_same(answer, reference)
    # SGLang sends each prompt once more, ahead of its samples.
    assert pair[1].counter("kvferry_pulls_total") - before == 8


@pytest.mark.parametrize("first", [0, 1])
def test_either_side_may_come_first(pair, alone, first):
    prompt, rooms = new_prompt(50), meeting(pair[0])
    futures = {first: begin(pair[first], prompt, **rooms)}
    eventually(lambda: pair[first].count(["hold", "claim"][first]), 1)
    assert pair[first].used_tokens() == 0, "it takes no pages until the other has come"
    futures[1 - first] = begin(pair[1 - first], prompt, **rooms)
    assert_same(answer_of(futures[1]), alone(prompt))
    answer_of(futures[0])


def test_any_room_that_a_router_draws_meets_its_own_partner(pair, alone):
    """sgl-project/sglang#19259"""
    prompts = {room: new_prompt(20) for room in (0, 2**53, 2**53 + 1, 2**63, 2**64 - 1)}
    answers = {room: BACKGROUND.submit(hand_over, *pair, prompts[room], room) for room in prompts}
    for side in pair:
        assert "not a number from 0" in failure_of(begin(side, [5], **meeting(pair[0], -1)))
    for room, prompt in prompts.items():
        assert_same(answers[room].result(), alone(prompt))


def test_two_prompts_in_one_room_never_get_each_others_kv(pair, alone):
    (prefill, decode), rooms = pair, meeting(pair[0])
    prompts = [new_prompt(30), new_prompt(30)]
    offers = [begin(prefill, prompt, **rooms) for prompt in prompts]
    eventually(lambda: prefill.count("hold"), 2)
    assert_same(answer_of(begin(decode, prompts[1], **rooms)), alone(prompts[1]))
    assert "for other tokens" in failure_of(begin(decode, new_prompt(30), **rooms))
    assert "another prompt in its room" in failure_of(offers[0])


def test_a_prompt_that_prefill_refuses_fails_on_decode_at_once(pair):
    """sgl-project/sglang#30233"""
    prompt, rooms = new_prompt(PREFILL_TOKENS + 1), meeting(pair[0])
    futures = [begin(side, prompt, max_tokens=1, **rooms) for side in pair]
    assert "exceeds the maximum" in failure_of(futures[0])
    assert "kvferry" in failure_of(futures[1])


@pytest.mark.parametrize("stage", ["before the other has come", "in mid-stream"])
@pytest.mark.parametrize("leaver", [0, 1])
def test_an_abort_on_either_side_frees_both(pair, router, alone, leaver, stage):
    """sgl-project/sglang#24527"""
    (prefill, _), prompt, rooms = pair, new_prompt(1000), meeting(pair[0])
    with slowed(prefill, 0.3):
        left = begin(pair[leaver], prompt, rid="leaver", **rooms)
        if stage == "in mid-stream":
            other = begin(pair[1 - leaver], prompt, **rooms)
            eventually(lambda: prefill.used_tokens() > 0, True)
            abort(pair[leaver], "leaver")
        else:
            eventually(lambda: pair[leaver].count(["hold", "claim"][leaver]), 1)
            abort(pair[leaver], "leaver")
            left.result()
            other = begin(pair[1 - leaver], prompt, **rooms)
        assert "kvferry" in failure_of(other)
    successor = new_prompt(500)
    assert_same(router.generate(successor), alone(successor))


def test_a_client_that_leaves_the_router_frees_both(pair, router):
    with slowed(pair[0], 0.3), router.send(new_prompt(2000)):
        eventually(lambda: pair[0].used_tokens() > 0, True)


def test_silent_and_forbidden_prefills_delay_nobody_else(pair, router, alone):
    """sgl-project/sglang#34865, #31144"""
    decode, prompt = pair[1], new_prompt(30)
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        wheres = [meeting(pair[0]) | {"bootstrap_port": each.getsockname()[1]} for each in silent]
        waiting = [begin(decode, prompt, **where) for where in wheres]
        eventually(lambda: decode.count("claim"), 3)
        assert_same(router.generate(prompt), alone(prompt))
        assert not any(future.done() for future in waiting)
    assert all("cannot reach" in failure_of(future) for future in waiting)
    elsewhere = meeting(pair[0]) | {"bootstrap_host": "192.0.2.1"}
    assert "allowed_producers" in failure_of(begin(decode, prompt, **elsewhere))


def test_a_host_may_be_given_by_name(pair, alone):
    prompt, rooms = new_prompt(20), meeting(pair[0]) | {"bootstrap_host": "localhost"}
    futures = [begin(side, prompt, **rooms) for side in pair]
    assert_same(answer_of(futures[1]), alone(prompt))


def test_a_stranger_cannot_use_the_bootstrap_port(pair, alone):
    """sgl-project/sglang#39400"""
    (prefill, decode), prompt, rooms = pair, new_prompt(20), meeting(pair[0])
    waiting = begin(decode, prompt, **rooms)
    eventually(lambda: decode.count("claim"), 1)
    room = (f"127.0.0.1:{prefill.bootstrap_port}", str(rooms["bootstrap_room"]))
    with kvferry.Engine(role="scheduler", secret=b"not the servers' secret") as stranger:
        stranger.offer("forged", 20, bytes(32), None, in_lockstep=True, room=room)
        assert isinstance(stranger.wait(60), kvferry.Released)
    answer_of(begin(prefill, prompt, **rooms))
    assert_same(answer_of(waiting), alone(prompt))


def test_requests_open_no_connections_of_their_own(pair, router):
    """sgl-project/sglang#31208"""
    router.generate(new_prompt(5))
    before = pair[1].counter("kvferry_links_total")
    for _ in range(10):
        router.generate(new_prompt(5), max_tokens=1)
    assert pair[1].counter("kvferry_links_total") == before > 0


def test_the_transfers_threads_sleep_when_idle(pair):
    def seconds():
        processes = [process for side in pair for process in side.processes()]
        threads = [(process.pid, thread) for process in processes for thread in process.threads()]
        names = [open(f"/proc/{pid}/task/{it.id}/comm").read() for pid, it in threads]  # noqa: SIM115
        ours = [it for name, (_, it) in zip(names, threads, strict=True) if name.startswith("kv")]
        assert ours
        return sum(thread.user_time + thread.system_time for thread in ours)

    before = seconds()
    time.sleep(3)
    assert seconds() - before < 0.15


def test_other_weights_are_refused_until_both_sides_have_them(pair, router, alone, tmp_path):
    (prefill, decode), prompt = pair, new_prompt(40)
    shutil.copytree(MODELS / "llama", tuned := tmp_path / "tuned")
    weights = safetensors.torch.load_file(tuned / "model.safetensors")
    weights = {name: tensor * 1.1 for name, tensor in weights.items()}
    safetensors.torch.save_file(weights, tuned / "model.safetensors", {"format": "pt"})

    def load(side, folder):
        side.assert_empty()
        assert side.post("/update_weights_from_disk", {"model_path": str(folder)}).json()["success"]

    assert not prefill.post("/update_weights_from_disk", {"model_path": str(tmp_path)}).ok
    assert prefill.post("/update_weight_version", {"new_version": "a mere name"}).ok
    assert_same(hand_over(*pair, prompt), alone(prompt))

    load(prefill, tuned)
    futures = [begin(side, prompt, **rooms) for rooms in [meeting(prefill)] for side in pair]
    assert "`weights`" in failure_of(futures[1]) and failure_of(futures[0])
    load(decode, tuned)
    with pytest.raises(AssertionError):
        assert_same(hand_over(*pair, prompt), alone(prompt))
    hand_over(*pair, prompt)
    for side in pair:
        load(side, MODELS / "llama")
    assert_same(router.generate(prompt), alone(prompt))


def test_a_killed_decode_fails_only_its_own_requests(pair, alone):
    (prefill, decode), prompts = pair, [new_prompt(1000), new_prompt(300)]
    # As a user starts it: by SGLang's own command, with no config.
    with running(Side("decode", "llama", stock=True)) as (doomed,), slowed(prefill, 0.3):
        rooms = meeting(prefill)
        lost, _ = (begin(side, prompts[0], **rooms) for side in (prefill, doomed))
        eventually(lambda: prefill.used_tokens() > 0, True)
        spared = BACKGROUND.submit(hand_over, prefill, decode, prompts[1])
        doomed.kill()
        assert "was lost" in failure_of(lost)
        assert_same(spared.result(), alone(prompts[1]))


def test_a_killed_prefill_fails_only_its_own_requests_and_serves_again(pair, alone):
    """sgl-project/sglang#13054, #31144"""
    (prefill, decode), prompts = pair, [new_prompt(1000), new_prompt(300)]
    with running(Side("prefill", "llama")) as (doomed,):
        assert doomed.post("/slow_down", {"forward_sleep_time": 1}).ok
        rooms = meeting(doomed)
        _, lost = (begin(side, prompts[0], **rooms) for side in (doomed, decode))
        parked = begin(decode, prompts[1], **meeting(doomed))
        eventually(lambda: (doomed.used_tokens() > 0, decode.count("claim")), (True, 2))
        spared = BACKGROUND.submit(hand_over, prefill, decode, prompts[1])
        doomed.kill()
        assert "kvferry" in failure_of(lost) and "kvferry" in failure_of(parked)
        assert_same(spared.result(), alone(prompts[1]))
        doomed.restart()
        assert_same(hand_over(doomed, decode, prompts[0]), alone(prompts[0]))

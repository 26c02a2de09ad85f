"""Disks, peers and a router that follows their events, on two servers of unequal TP.

The failure policy is vLLM's default, under which a load that fails would fail its request.
"""

import json
import time

import pytest
from checkpoints import copy_of_llama
from servers import (
    MODELS,
    PORTS,
    Router,
    Server,
    eventually,
    ferry,
    grows,
    new_prompt,
    reuses,
    running,
    store,
)

# Tokens of 1 KiB. A server's own cache holds one such prompt, host memory three, and its disk
# fewer than twenty.
LONG = 480
SIZES = {"size": "1536KiB", "disk_size": "8MiB"}


class Sharer(Server):
    def __init__(self, folder, port, peer, tp):
        self.folder, self.events = folder, f"tcp://127.0.0.1:{port + 1}"
        self.ports = port, peer
        stack = ferry(
            "kv_both", listen=f"127.0.0.1:{port}", connectors=[store(folder, [peer], **SIZES)]
        )
        events = {"enable_kv_cache_events": True, "endpoint": f"tcp://*:{port + 1}"}
        flags = ["--kv-events-config", json.dumps(events), "--tensor-parallel-size", tp]
        super().__init__("llama", stack, *flags, "--kv-cache-memory-bytes", 540 * 1024 // tp)

    def fill(self, prompts):
        for _ in range(prompts):
            self.complete(new_prompt(LONG), max_tokens=1)
            self.flush()

    def served(self):
        return self.metric("request_success_total")


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    ports = next(PORTS), next(PORTS)
    one = Sharer(tmp_path_factory.mktemp("one"), *ports, tp=1)
    two = Sharer(tmp_path_factory.mktemp("two"), *reversed(ports), tp=2)
    with running(one, two):
        yield one, two


@pytest.fixture
def pair(servers):
    for server in servers:
        server.wait_for_peers(1)
    return servers


@pytest.mark.parametrize("asker", [0, 1])
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_an_idle_peer_of_another_split_supplies_a_prefix(pair, asker, tier):
    server, peer, prompt = pair[asker], pair[1 - asker], new_prompt(100)
    reuses(peer, prompt)
    if tier == "disk":
        peer.forget_host_memory_too()
    with grows(lambda: server.metric("kvferry_connector_fetched_tokens_total", tier="peer"), 80):
        reuses(server, prompt[:90] + new_prompt(30), "p2p", 80)


def test_a_salt_keeps_tenants_apart(pair):
    (one, two), prompt = pair, new_prompt(100)
    reuses(one, prompt, cache_salt="ours")
    one.forget_host_memory_too()
    reuses(one, prompt, cache_salt="theirs")
    reuses(two, prompt)
    reuses(one, prompt, "disk", 96, cache_salt="ours")
    reuses(two, prompt, "p2p", 96, cache_salt="ours")


@pytest.mark.parametrize("reason", ["damaged", "missing"])
def test_a_file_that_is_spoilt_is_a_counted_miss(pair, reason):
    server, prompt = pair[1], new_prompt(100)
    reuses(server, prompt)
    server.forget_host_memory_too()
    for file in server.folder.iterdir():
        if reason == "missing":
            file.unlink()
            continue
        with file.open("r+b") as opened:
            content = bytearray(opened.read())
            # One byte in each page of the last three quarters, and so in no header.
            for at in range(len(content) // 4 | 4095, len(content), 4096):
                content[at - 2048] ^= 1
            opened.seek(0)
            opened.write(content)
    reuses(server, prompt)
    assert server.fresh_metric("kvferry_connector_disk_lost_blocks_total", reason=reason) > 0


def test_the_router_sends_a_prompt_to_the_server_whose_tier_has_it(pair):
    flags = ["--policy=kv_aware", "--kv-event-model=m"]
    flags += [f"--kv-event-source={server.url}={server.events}" for server in pair]

    def routed(prompt):
        before = [server.served() for server in pair]
        # With a field that it does not know, the router would not look the prompt up.
        assert router.post("/v1/completions", {"model": "m", "prompt": prompt, "max_tokens": 1}).ok
        eventually(lambda: sum(server.served() for server in pair), sum(before) + 1)
        return pair[pair[0].served() == before[0]]

    def keep_on(server):
        prompt = new_prompt(200)
        server.complete(prompt, max_tokens=1)
        return prompt

    def after(prompts, source):
        """Where a prompt goes once so many others have followed it, and who then supplies it."""
        prompt = keep_on(other)
        other.fill(prompts)
        time.sleep(1)  # The router does not say when it has heard an event.
        hits = lambda: other.metric("prompt_tokens_cached_by_source_total", source=source)  # noqa: E731
        with grows(hits, 192 if source else 0):
            return routed(prompt)

    with running(Router(*pair, *flags, is_disaggregated=False)) as (router,):
        # An idle router sends every prompt that nobody has to the same server.
        (usual,) = {routed(new_prompt(200)) for _ in range(4)}
        other = pair[usual is pair[0]]
        eventually(lambda: routed(keep_on(other)), other, 20)
        assert after(2, "host") is other
        assert after(5, "disk") is other
        assert after(20, None) is usual


def reload(server, folder):
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    assert server.post("/collective_rpc", body).ok


def test_other_weights_under_the_same_name_load_from_no_disk_and_no_peer(pair, tmp_path):
    (one, two), (ours, theirs) = pair, (new_prompt(100) for _ in range(2))
    before = [reuses(one, ours), reuses(two, theirs)]
    one.flush()
    reload(one, copy_of_llama(tmp_path / "llama", seed=1))
    for prompt, former in zip((ours, theirs), before, strict=True):
        assert reuses(one, prompt)["choices"][0]["logprobs"] != former["choices"][0]["logprobs"]
    reload(one, MODELS / "llama")
    reuses(one, ours, "disk", 96)


def test_a_killed_server_is_done_without_and_comes_back_at_another_split_with_its_disk(pair):
    (one, two), (first, second) = pair, (new_prompt(100) for _ in range(2))
    for prompt in (first, second):
        two.complete(prompt)
    two.flush()
    two.kill()
    reuses(one, first)
    one.wait_for_peers(0)
    assert one.metric("kvferry_connector_peer_failures_total", reason="peer_lost") == 1

    with running(Sharer(two.folder, *two.ports, tp=1)) as (restarted,):
        reuses(restarted, first, "disk", 96)
        one.wait_for_peers(1)
        reuses(one, second, "p2p", 96)

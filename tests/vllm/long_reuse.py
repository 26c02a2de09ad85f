"""Disks and peers on servers that are slow to start, under vLLM's default failure policy."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hosts import HERE, THERE, follower, on, second_host
from servers import (
    PORTS,
    Server,
    assert_nothing_held,
    assert_same,
    eventually,
    ferry,
    grows,
    new_prompt,
    reuses,
    running,
    store,
)

TP2 = ("--tensor-parallel-size", 2)


def sharing(port, *stores, host="127.0.0.1"):
    return ferry("kv_both", listen=f"{host}:{port}", connectors=stores)


@pytest.mark.parametrize("model", ["window", "mamba"])
def test_a_hybrid_that_was_killed_comes_back_at_another_split_with_its_disk(model, tmp_path):
    port, flags = next(PORTS), ["--enable-prefix-caching"]
    with running(Server(model, sharing(port, store(tmp_path)), *TP2, *flags)) as (killed,):
        prompts = [new_prompt(241) for _ in range(2)]
        answers = [reuses(killed, prompt) for prompt in prompts]
        killed.flush()
    restarted = Server(model, sharing(port, store(tmp_path)), *flags)
    asker = Server(model, sharing(next(PORTS), store(peers=[port])), *TP2, *flags)
    with running(restarted, asker):
        assert_same(reuses(restarted, prompts[0], "disk", 240), answers[0])
        asker.wait_for_peers(1)
        assert_same(reuses(asker, prompts[1], "p2p", 240), answers[1])


def test_data_parallel_engines_are_each_others_peers_through_load_and_sleep():
    port = next(PORTS)
    flags = ["--data-parallel-size=2", "--api-server-count=1", "--distributed-executor-backend=uni"]
    stack = sharing(port, store(peers=[port, port + 1]))
    # With this variable present, the ranks share one NUMA node.
    with running(Server("llama", stack, *flags, env={"VLLM_CPU_SIM_MULTI_NUMA": "0"})) as (server,):

        def on_engine(engine, prompts):
            headers = {"X-data-parallel-rank": str(engine)}
            with ThreadPoolExecutor(6) as pool:
                return list(pool.map(lambda prompt: server.complete(prompt, headers), prompts))

        def usable_peers():
            for engine in (0, 1):
                on_engine(engine, [new_prompt(2)])
            return server.metric("kvferry_connector_usable_peers")

        for first in (0, 1):
            eventually(usable_peers, 2)
            prompts = [new_prompt(100) for _ in range(12)]
            on_engine(first, prompts)
            with grows(server.external_tokens, 12 * 96):
                answers = on_engine(1 - first, prompts)
            for prompt, answer in zip(prompts, answers, strict=True):
                assert_same(answer, server.alone(prompt))
            assert server.post("/sleep").ok
            assert server.post("/wake_up").ok
        assert_nothing_held(server)


def test_ranks_on_two_hosts_use_a_folder_that_both_see_and_a_peer(tmp_path):
    port, peers_port, secret = next(PORTS), next(PORTS), {"KVFERRY_SECRET": "one that both know"}
    ours = store(tmp_path) | {"peers": [f"{HERE}:{peers_port}"]}
    theirs = store() | {"peers": [f"{HERE}:{port}"]}
    nodes = ("--nnodes", 2, "--master-addr", HERE, "--master-port", port + 1)
    wide = Server("llama", sharing(port, ours, host=HERE), *TP2, *nodes, env=on(HERE) | secret)
    peer = Server("llama", sharing(peers_port, theirs, host=HERE), env=secret)
    with second_host() as enter, running(wide, peer, follower(wide, enter, on(THERE))):
        for first, second in [(wide, peer), (peer, wide)]:
            second.wait_for_peers(1)
            prompt = new_prompt(100)
            reuses(first, prompt)
            reuses(second, prompt, "p2p", 96)
            wide.forget_host_memory_too()
            reuses(wide, prompt, "disk", 96)

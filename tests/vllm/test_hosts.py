"""Servers that have a rank on each of two hosts, and that know the connector by NIXL's name."""

import json
import os
import subprocess
import sys

import pytest
from hosts import HERE, RAY, THERE, follower, on, ray_cluster, second_host
from servers import PORTS, Server, eventually, hand_over, new_prompt, running, store

from kvferry import ConfigError
from kvferry._native import read_vllm_config

TOKEN_BYTES = 2 * 2 * 2 * 32 * 4
SECRET = {"KVFERRY_SECRET": "a secret that both hosts know"}
TP2 = ("--tensor-parallel-size", 2)


def as_nixl(**options):
    return {
        "kv_connector": "NixlConnector",
        "kv_connector_module_path": "kvferry.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"transports": ["tcp"], "kv_lease_duration": 600, **options},
    }


def under_ray():
    """As Ray Serve sets it up: the address is in variables that only the driver has."""
    env = RAY | on(HERE) | SECRET | {"VLLM_NIXL_SIDE_CHANNEL_HOST": HERE}
    return Server("llama", as_nixl(), *TP2, "--distributed-executor-backend=ray", env=env)


def on_two_nodes():
    """One config for both pods, with the connector as a child of vLLM's MultiConnector."""
    port = next(PORTS)
    multi = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": [as_nixl(listen=f"${{POD_IP}}:{port}")]},
    }
    nodes = ("--nnodes", 2, "--master-addr", HERE, "--master-port", port + 1)
    server = Server("llama", multi, *TP2, *nodes, env=on(HERE) | SECRET)
    server.ferry_port = port
    return server


@pytest.fixture(scope="module")
def enter():
    with second_host() as enter:
        yield enter


@pytest.fixture(scope="module")
def servers(enter):
    ray, nodes = under_ray(), on_two_nodes()
    with ray_cluster(enter), running(ray, nodes, follower(nodes, enter, on(THERE))):
        yield {"ray": ray, "nodes": nodes}


def rank_hosts(server):
    command = [sys.executable, "-m", "kvferry", "status", f"{HERE}:{server.ferry_port}", "--json"]
    status = json.loads(subprocess.check_output(command, env=os.environ | SECRET))
    return [rank["address"].rpartition(":")[0] for rank in status["ranks"]]


@pytest.mark.parametrize("name", ["ray", "nodes"])
def test_each_rank_joins_its_scheduler_from_its_own_address(servers, name):
    eventually(lambda: rank_hosts(servers[name]), [HERE, THERE])


@pytest.mark.parametrize(("prefill", "decode"), [("ray", "nodes"), ("nodes", "ray")])
def test_a_prompt_is_handed_over_between_ranks_on_both_hosts(servers, prefill, decode):
    hand_over(servers[prefill], servers[decode], new_prompt(38), 38, 38 * TOKEN_BYTES)


def addresses(options, head, role="kv_producer"):
    """Those of a rank on this host, whose scheduler has read `head` and is on the other."""
    entry = as_nixl(**options) | {"kv_role": role}
    server = {"head": {"node": THERE, "addresses": head}}
    found = read_vllm_config(json.dumps(entry), json.dumps(server))[1]["addresses"]
    return {key: address for key, address in found.items() if address}


@pytest.mark.usefixtures("enter")
@pytest.mark.parametrize(
    ("options", "head", "moved"),
    [
        ({"listen": f"{THERE}:70"}, {}, {"listen": f"{HERE}:70"}),
        ({}, {"listen": f"{THERE}:70"}, {"listen": f"{HERE}:5600"}),
        ({"listen": "0.0.0.0:70", "advertise": THERE}, {}, {"advertise": HERE}),
        ({"listen": "0.0.0.0:70", "advertise": "mine"}, {"advertise": "theirs"}, {}),
        ({"listen": "0.0.0.0:70", "metrics_listen": "localhost:90"}, {}, {}),
        (
            {"listen": "0.0.0.0:70", "metrics_listen": f"{THERE}:90"},
            {},
            {"metrics_listen": f"{HERE}:90"},
        ),
    ],
)
def test_a_rank_on_another_host_leaves_the_addresses_that_are_its_schedulers(options, head, moved):
    assert addresses(options, options | head) == options | moved | {"scheduler": f"{THERE}:70"}


@pytest.mark.usefixtures("enter")
def test_a_scheduler_on_loopback_is_refused_only_where_ranks_must_reach_it():
    with pytest.raises(ConfigError, match="another host cannot reach; set `listen`"):
        addresses({}, {"listen": "localhost:5600"})
    assert addresses({}, {"listen": "localhost:0"}, "kv_consumer") == {"listen": "127.0.0.1:0"}
    assert addresses({"connectors": [store()]}, {"listen": "localhost:0"}, "kv_both")
    for tiers in (store("/kv"), store(peers=[70])):
        with pytest.raises(ConfigError, match=r"no disk or peer: .* set `listen`"):
            addresses({"connectors": [tiers]}, {"listen": "localhost:0"}, "kv_both")

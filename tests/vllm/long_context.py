"""Context parallelism on servers, whose attention the rig supplies, and in real process groups."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from servers import (
    START_SECONDS,
    TOKEN_BYTES,
    Server,
    ferry,
    hand_over,
    new_prompt,
    reuses,
    running,
    store,
)

# Two ranks have each of the two KV heads, and share out its tokens.
DCP2 = ("--tensor-parallel-size", 4, "--decode-context-parallel-size", 2)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    stack = [store(tmp_path_factory.mktemp("kv")), {"kind": "transfer"}]
    whole = Server("llama", ferry("kv_both", kv_lease_duration=600))
    storing = ferry("kv_both", kv_lease_duration=600, connectors=stack)
    sliced = Server("llama", storing, *DCP2, "--cp-kv-cache-interleave-size", 4)
    with running(whole, sliced):
        yield whole, sliced


@pytest.mark.parametrize("length", [3, 64, 150])
@pytest.mark.parametrize("direction", [1, -1], ids=["to_slices", "from_slices"])
def test_each_token_is_pulled_once_to_where_vllm_keeps_it(servers, direction, length):
    hand_over(*servers[::direction], new_prompt(length), length, length * TOKEN_BYTES)


def test_slices_come_back_from_host_memory_and_from_the_disk(servers):
    (_, sliced), prompt = servers, new_prompt(150)
    reuses(sliced, prompt)
    sliced.forget_local_prefixes()
    reuses(sliced, prompt, "host", 128)
    sliced.forget_host_memory_too()
    reuses(sliced, prompt, "disk", 128)


def test_ranks_find_their_places_and_each_other_in_vllms_process_groups():
    script = Path(__file__).with_name("process_groups.py")
    run = subprocess.run([sys.executable, script], capture_output=True, timeout=START_SECONDS)
    assert run.returncode == 0, run.stderr.decode()
    found = json.loads(run.stdout.splitlines()[-1])
    for ranks in found.values():
        assert [rank["rank"] for rank in ranks] == [0, 1, 2, 3]
        assert [rank["from_rank_0"] for rank in ranks] == [0] * 4
    assert {name: [rank["dcp_rank"] for rank in ranks] for name, ranks in found.items()} == {
        "tp2 pcp2 dcp1": [0, 0, 0, 0],
        "tp2 pcp2 dcp2": [0, 0, 1, 1],
        "tp2 pcp2 dcp4": [0, 1, 2, 3],
        "tp1 pcp2 dcp1": [0, 0, 0, 0],
    }
    assert {name: [rank["with_replicas"] for rank in ranks] for name, ranks in found.items()} == {
        "tp2 pcp2 dcp1": [[0, 2], [1, 3], [0, 2], [1, 3]],
        "tp2 pcp2 dcp2": [[0], [1], [2], [3]],
        "tp2 pcp2 dcp4": [[0], [1], [2], [3]],
        "tp1 pcp2 dcp1": [[0, 1], [0, 1], [2, 3], [2, 3]],
    }

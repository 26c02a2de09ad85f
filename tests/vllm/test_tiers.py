"""The disk and peers, under vLLM's scheduler and the mock model: see `instances`."""

import collections
import contextlib
import os
import socket
import subprocess
import sys
from unittest import mock

import pytest
from checkpoints import copy_of_llama, write_adapter
from instances import core_of, drain, flush, run, update
from servers import PORTS, eventually, new_prompt, store
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from kvferry._logs import logger
from kvferry.vllm import facets

LAYERS = [("full",), ("mamba", "full"), ("window", "full")]
UNREAD = {"load_format": "dummy"}
NAMED = {"options": {"model_name": "ours"}}


class Tier:
    """Starts instances that can load what the first has computed, from its disk or as its peer."""

    def __init__(self, source, start, folder):
        self.source, self._start, self._folder = source, start, folder
        self._first_port = None

    def start(self, *args, options=None, **flags):
        port = next(PORTS)
        self._first_port = self._first_port or port
        tiers = store(self._folder) if self.source == "disk" else store(peers=[self._first_port])
        options = {"listen": f"127.0.0.1:{port}", "connectors": [tiers]} | (options or {})
        instance = self._start("kv_both", *args, options=options, **flags)
        if port != self._first_port and self.source == "p2p":
            usable = lambda: instance.stat("kvferry_connector_usable_peers")  # noqa: E731
            failed = lambda: "without a peer" in logged()  # noqa: E731
            run([instance], lambda: usable() or failed())
        return instance

    def loads(self, instance, prompt, **fields):
        """Whether its whole blocks come from this tier. Otherwise it must compute them all."""
        before = instance.sources[self.source]
        computed = instance.decode(prompt, **fields)
        flush(instance)
        loaded = instance.sources[self.source] - before
        assert loaded + computed == len(prompt)
        return {0: False, len(prompt) - 1: True}[loaded]


def logged():
    return "\n".join(call.args[0].getMessage() for call in logger.handle.call_args_list)


@pytest.fixture(autouse=True)
def log():
    facets.warn_once.cache_clear()
    with mock.patch.object(logger, "handle", wraps=logger.handle):
        yield


@pytest.fixture(params=["disk", "p2p"])
def tier(request, start, tmp_path):
    return Tier(request.param, start, tmp_path / "kv")


@pytest.fixture
def disk(start, tmp_path):
    return Tier("disk", start, tmp_path / "kv")


@pytest.fixture
def prompt():
    return new_prompt(65)


@pytest.mark.parametrize("layers", LAYERS, ids=str)
def test_another_split_and_layout_loads_what_an_idle_instance_computed(tier, layers, prompt):
    assert not tier.loads(tier.start(layers, tp=2), prompt)
    other = tier.start(layers, layout="LBNHC")
    assert tier.loads(other, prompt)
    assert other.stat("kvferry_connector_fetched_tokens_total") == 64
    assert other.scheduler.reset_prefix_cache()
    assert other.decode(prompt) == 1
    assert other.sources == {tier.source: 64, "host": 64}


def test_a_state_from_within_a_step_is_loaded_at_another_split(tier, prompt):
    assert not tier.loads(tier.start(("mamba2", "full"), tp=2), prompt)
    assert tier.loads(tier.start(("mamba2", "full")), prompt)


def test_a_salt_keeps_tenants_apart(tier, prompt):
    assert not tier.loads(tier.start(), prompt, cache_salt="ours")
    other = tier.start()
    assert not tier.loads(other, prompt)
    assert not tier.loads(other, prompt, cache_salt="theirs")
    assert tier.loads(other, prompt, cache_salt="ours")


def test_only_equal_weights_share_whatever_their_folders_name(tier, prompt, tmp_path):
    assert not tier.loads(tier.start(), prompt)
    assert tier.loads(tier.start(model=copy_of_llama(tmp_path / "copy")), prompt)
    assert not tier.loads(tier.start(model=copy_of_llama(tmp_path / "llama", seed=1)), prompt)


def test_a_reload_in_place_loads_only_what_the_same_files_computed(tier, prompt, tmp_path):
    first, other, later = tier.start(), tier.start(), new_prompt(65)
    assert not tier.loads(first, prompt)
    assert not tier.loads(first, later)
    core_of(other).collective_rpc("reload_weights", args=(None, str(copy_of_llama(tmp_path / "b"))))
    assert tier.loads(other, prompt)
    changed = str(copy_of_llama(tmp_path / "llama", seed=1))
    core_of(other).collective_rpc("reload_weights", args=(None, changed))
    assert not tier.loads(other, prompt)
    assert not tier.loads(other, later)


def test_an_update_without_a_version_is_known_by_its_checksum(tier, prompt):
    first, same, other = (tier.start() for _ in range(3))
    for instance, checksum in [(first, "a"), (same, "a"), (other, "b")]:
        update(instance, checksum=checksum)
    assert not tier.loads(first, prompt)
    assert not tier.loads(other, prompt)
    assert tier.loads(same, prompt)


def test_a_request_that_waited_through_a_pause_has_the_update_summed(disk, prompt):
    first, other = disk.start(), disk.start()
    update(first)
    assert not disk.loads(first, prompt)
    other.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    request, core = other.add(prompt), update(other)
    assert "compute_weight_checksums" not in str(core.model_executor.mock_calls)
    other.scheduler.set_pause_state(PauseState.UNPAUSED)
    run([other], request.is_finished)
    assert other.sources == {"disk": 64}


@pytest.mark.parametrize("named", [{}, NAMED], ids=["unnamed", "named"])
def test_a_version_outlives_its_run_on_a_disk_and_so_needs_a_model_name(tier, prompt, named):
    first, same, other = (tier.start(**named) for _ in range(3))
    for instance, version in [(first, "1"), (same, "1"), (other, "2")]:
        update(instance, version)
    assert not tier.loads(first, prompt)
    assert not tier.loads(other, prompt)
    assert tier.loads(same, prompt) == bool(named or tier.source == "p2p")


def test_weights_that_cannot_be_read_share_only_if_they_are_vouched_for(tier, prompt):
    first = tier.start(**UNREAD)
    assert not tier.loads(first, prompt)
    assert not tier.loads(tier.start(**UNREAD), prompt)
    assert logged().count("set `model_name` to vouch") == 1
    assert first.scheduler.reset_prefix_cache()
    assert first.decode(prompt) == 1


@pytest.mark.parametrize("reloader", [0, 1])
def test_a_name_vouches_for_such_weights_until_they_are_reloaded(tier, prompt, reloader):
    instances = first, other = [tier.start(**UNREAD, **NAMED) for _ in range(2)]
    assert not tier.loads(first, prompt)
    assert tier.loads(other, prompt)
    for _ in range(2):
        core_of(instances[reloader]).collective_rpc("reload_weights")
        assert not tier.loads(instances[reloader], prompt)
    later = new_prompt(65)
    assert not tier.loads(first, later)
    assert not tier.loads(other, later)


def reload_adapter(instance, path):
    core_of(instance).add_lora(LoRARequest("a", 1, path, load_inplace=True))


def test_an_adapter_is_known_by_its_weights(tier, prompt, tmp_path):
    path = write_adapter(tmp_path / "adapter", seed=1)
    first, other, adapted = tier.start(), tier.start(), {"lora_request": LoRARequest("a", 1, path)}
    assert not tier.loads(first, prompt, **adapted)
    assert not tier.loads(other, prompt)
    assert tier.loads(other, prompt, **adapted)
    reload_adapter(other, write_adapter(tmp_path / "adapter", seed=2))
    assert not tier.loads(other, prompt, **adapted)


@pytest.mark.parametrize("named", [{}, NAMED], ids=["unnamed", "named"])
def test_an_adapter_that_cannot_be_read_is_as_such_weights_are(tier, prompt, tmp_path, named):
    first, other = tier.start(**named), tier.start(**named)
    adapted = {"lora_request": LoRARequest("a", 1, str(tmp_path))}
    assert not tier.loads(first, prompt, **adapted)
    assert tier.loads(other, prompt, **adapted) == bool(named)
    for instance in (first, other):
        reload_adapter(instance, str(tmp_path))
        assert not tier.loads(instance, prompt, **adapted)


@pytest.mark.parametrize("has_run", [False, True])
def test_a_request_that_waits_through_an_adapters_reload_is_the_new_ones(
    disk, prompt, tmp_path, has_run
):
    path = write_adapter(tmp_path / "adapter", seed=1)
    adapted = {"lora_request": LoRARequest("a", 1, path)}
    assert not disk.loads(disk.start(), prompt, **adapted)
    instance = disk.start()
    request = instance.add(prompt, max_tokens=50, **adapted)
    instance.step()
    if has_run:
        run([instance], lambda: request.num_output_tokens)
    assert request.status == (RequestStatus.RUNNING if has_run else RequestStatus.WAITING)
    reload_adapter(instance, write_adapter(tmp_path / "adapter", seed=2))
    assert instance.scheduler.reset_prefix_cache(reset_running_requests=True)
    instance.computed.clear()
    run([instance], request.is_finished)
    assert instance.computed[request.request_id] == 65 + 49
    flush(instance)
    assert disk.loads(disk.start(), prompt, **adapted)


@pytest.mark.parametrize(
    ("flags", "seed", "theirs"),
    [
        ({"prefix_caching_hash_algo": "sha256_cbor"}, None, "algo=sha256_cbor"),
        ({}, "7", "algo=sha256 PYTHONHASHSEED=7"),
    ],
)
def test_the_log_names_the_hash_setting_that_keeps_two_apart(
    tier, prompt, monkeypatch, flags, seed, theirs
):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    assert not tier.loads(tier.start(), prompt)
    if seed:
        monkeypatch.setenv("PYTHONHASHSEED", seed)
    assert not tier.loads(tier.start(**flags), prompt)
    eventually(lambda: f"--prefix-caching-hash-{theirs}" in logged(), True)


def test_a_random_seed_is_warned_of_at_start_up(disk, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    disk.start(prefix_caching_hash_algo="xxhash")
    monkeypatch.delenv("PYTHONHASHSEED")
    disk.start()
    assert "random seed" not in logged()
    disk.start(prefix_caching_hash_algo="xxhash")
    assert "give every server the same PYTHONHASHSEED" in logged()


HASHES = """
import pickle, types
from vllm.utils.hashing import sha256, sha256_cbor
from vllm.v1.core import kv_cache_utils as utils

def first_hash(function, salt=None, lora=None, media=()):
    utils.init_none_hash(function)
    thing = types.SimpleNamespace
    items = [
        thing(identifier=name, mm_position=thing(offset=at, length=1))
        for at, name in enumerate(media)
    ]
    lora = lora and thing(lora_name=lora[0], lora_path=lora[1])
    request = thing(mm_features=items, lora_request=lora, cache_salt=salt, prompt_embeds=None)
    keys, _ = utils.generate_block_hash_extra_keys(request, 0, 16, 0)
    return utils.hash_block_tokens(function, None, range(16), keys).hex()[:16]

found = [
    first_hash(sha256, **fields)
    for fields in ({}, {"salt": "ours"}, {"lora": ("a", "/a")}, {"media": ["cat", "dog"]})
]
"""


def test_vllms_default_hashes_are_equal_in_two_processes_unless_a_string_repeats(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    exec(HASHES, here := {})
    command = [sys.executable, "-c", HASHES + "print(*found)"]
    there = subprocess.check_output(command, env=os.environ, text=True)
    assert there.split()[-4:] == here["found"]
    one, two = ["cat"] * 2, ["cat", "".join("cat")]
    for function, is_equal in [("sha256", False), ("sha256_cbor", True)]:
        hashes = {here["first_hash"](here[function], media=media) for media in (one, two)}
        assert (len(hashes) == 1) == is_equal


def test_damaged_and_deleted_files_are_misses_under_the_default_policy(disk, tmp_path):
    instance, lost = disk.start(), collections.Counter()
    for reason in ("damaged", "missing"):
        prompt = new_prompt(65)
        assert not disk.loads(instance, prompt)
        assert instance.scheduler.reset_prefix_cache(reset_connector=True)
        for file in (tmp_path / "kv").iterdir():
            if reason == "missing":
                file.unlink()
            else:
                file.write_bytes(bytes(byte ^ 1 for byte in file.read_bytes()))
        assert not disk.loads(instance, prompt)
        lost[reason] = instance.stat("kvferry_connector_disk_lost_blocks_total", f"reason={reason}")
    assert all(lost.values())
    assert not instance.stat("kvferry_connector_failed_loads_total")


@contextlib.contextmanager
def waiting_for_a_silent_peer(start, prompt):
    with socket.create_server(("127.0.0.1", 0)) as peer:
        options = {"peer_timeout": "10m", "connectors": [store(peers=[peer.getsockname()[1]])]}
        instance = start("kv_both", options=options)
        run([instance], lambda: instance.stat("kvferry_connector_usable_peers"))
        request = instance.add(prompt)
        for _ in range(20):
            instance.step()
        assert request.status == RequestStatus.WAITING
        yield instance, request


def test_a_pending_lookup_keeps_an_idle_engine_stepping_and_others_running(start, prompt):
    with waiting_for_a_silent_peer(start, prompt) as (instance, request):
        assert instance.scheduler.should_schedule()
        assert instance.decode(new_prompt(9)) == 9
        assert request.status == RequestStatus.WAITING
    run([instance], request.is_finished)
    assert instance.computed[request.request_id] == 65 + 2
    drain(instance)


@pytest.mark.parametrize("aborts", [False, True])
def test_a_pending_lookup_delays_no_pause_and_survives_a_sleep(start, prompt, aborts):
    with waiting_for_a_silent_peer(start, prompt) as (instance, request):
        if aborts:
            instance.abort(request)
        instance.scheduler.set_pause_state(PauseState.PAUSED_NEW)
        instance.step()
        assert not instance.scheduler.has_requests()
        assert instance.scheduler.reset_prefix_cache(reset_connector=True)
        (rank,) = instance.ranks
        rank.connector.unregister_kv_caches()
        rank.connector.restore_kv_caches()
        instance.scheduler.set_pause_state(PauseState.UNPAUSED)
    drain(instance)
    assert instance.computed[request.request_id] == (0 if aborts else 65 + 2)


def test_a_store_that_has_slept_still_loads_and_shares(tier, prompt):
    instances = first, other = tier.start(), tier.start()
    for instance in instances:
        instance.ranks[0].connector.unregister_kv_caches()
        instance.ranks[0].connector.restore_kv_caches()
    assert not tier.loads(first, prompt)
    assert tier.loads(other, prompt)


def test_an_instance_takes_as_many_ports_as_the_docs_say(start, tmp_path, prompt):
    def instance(first, ports, *peers):
        connectors = [store(tmp_path / str(first), peers), {"kind": "transfer"}]
        options = {"listen": f"127.0.0.1:{first}", "ports": [first, first + ports - 1]}
        options |= {"transports": ["tcp"], "connectors": connectors}
        return start("kv_both", options=options, tp=2)

    first = instance(19000, 2 + 5 * 2)
    other = instance(19100, 100, 19000)
    run([other], lambda: other.stat("kvferry_connector_usable_peers"))
    params = first.prefill(prompt)
    is_saved = lambda: first.stat("kvferry_connector_disk_saved_blocks_total") == 4  # noqa: E731
    run([first], is_saved)
    assert other.decode(prompt, params) == 1
    loaded = "kvferry_connector_loaded_tokens_total"
    assert [other.stat(loaded, f"connector={name}") for name in ("offload", "transfer")] == [64, 1]
    for port in range(19000, 19012):
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", port))


@pytest.mark.parametrize(
    ("call", "is_trusted"),
    [("check_health", True), ("sync_policy", False), ("apply_model", False), (print, False)],
)
def test_a_reset_after_a_call_that_may_have_changed_the_weights_puts_the_disk_in_doubt(
    disk, call, is_trusted
):
    instance, (old, new) = disk.start(), (new_prompt(65), new_prompt(65))
    assert not disk.loads(instance, old)
    core_of(instance).collective_rpc(call)
    assert instance.scheduler.reset_prefix_cache(reset_connector=True)
    assert disk.loads(instance, old) == is_trusted
    assert not disk.loads(instance, new)
    assert disk.loads(disk.start(), new) == is_trusted

"""Push mode and batches at the connector's interface, a step at a time: see `instances`."""

import random
from unittest import mock

import pytest
import torch
from clients import FOR_PREFILL, PUSH, STACK, Router
from instances import Rank, core_of, drain, run
from servers import eventually, for_decode, new_prompt
from vllm import envs
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from kvferry import ConfigError
from kvferry.vllm.connector import KvFerryConnector
from kvferry.vllm.pins import Pins
from kvferry.vllm.routing import name_response, place_of

FAILED = "kvferry_connector_failed_loads_total"
CHUNK = 32
each_model = pytest.mark.parametrize(
    "layers", [("full", "full"), ("window", "full"), ("mamba", "full"), ("mla", "mla")], ids=str
)


@pytest.fixture
def connect(start):
    def connect(layers=("full", "full"), options=None, decode=None, **flags):
        flags = {"max_num_batched_tokens": CHUNK} | flags
        prefill = start("kv_producer", layers, options=PUSH | (options or {}), **flags)
        return Router(prefill, start("kv_consumer", layers, policy="recompute", **decode or {}))

    return connect


def has_arrived(router, computing, loading, layer):
    """Whether decode has the first block of that layer, as prefill has it."""
    pages = []
    for instance, request in (router.prefill, computing), (router.decode, loading):
        block = instance.scheduler.kv_cache_manager.get_block_ids(request.request_id)[0][0]
        pages.append(instance.ranks[0].tensors[f"layers.{layer}.mixer"][block])
    return bool(pages[0].any()) and torch.equal(*pages)


def test_a_chunk_arrives_before_the_next_is_computed(connect):
    router = connect()
    computing, loading = router.begin_stream(new_prompt(100))
    eventually(lambda: has_arrived(router, computing, loading, 1), True)
    assert computing.num_computed_tokens == CHUNK
    assert router.computed_by_decode(loading) == 1


def test_a_layer_arrives_before_the_next_is_computed(connect):
    router = connect(options={"stream_layers": True}, max_num_batched_tokens=160)
    computing, loading = router.send(new_prompt(100))
    step = router.prefill.scheduler.schedule()
    run([router.decode], lambda: loading.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    forward, seen = Rank.forward, []

    def watch(rank, layer, *args):
        if layer == "layers.1.mixer":
            eventually(lambda: has_arrived(router, computing, loading, 0), True)
            seen.append(has_arrived(router, computing, loading, 1))
        forward(rank, layer, *args)

    with mock.patch.object(Rank, "forward", watch):
        router.prefill.step(step)
    assert seen == [False]
    assert router.computed_by_decode(loading) == 1


def test_only_streaming_by_layers_costs_full_cuda_graphs_and_microbatches(start):
    by_layers = PUSH | {"stream_layers": True}
    assert KvFerryConnector.requires_piecewise_for_cudagraph(by_layers)
    assert not KvFerryConnector.requires_piecewise_for_cudagraph(PUSH)
    config = start("kv_producer", options=by_layers).config
    config.parallel_config.ubatch_size = 2
    with pytest.raises(ConfigError, match="`stream_layers` cannot work with microbatches"):
        KvFerryConnector(config, mock.Mock(), mock.MagicMock())


@each_model
@pytest.mark.parametrize("stream_layers", [False, True])
def test_pipeline_stages_stream_to_tensor_shards(connect, layers, stream_layers):
    options = {"stream_layers": stream_layers}
    router = connect(layers * 2, options, decode={"tp": 2, "block_size": 32}, pp=2)
    assert router.computed_by_decode(router.begin_stream(new_prompt(101))[1]) == 1


def test_memory_pressure_preempts_one_request_and_ends_only_its_pull(connect):
    flags = {"scheduler_reserve_full_isl": False, "long_prefill_token_threshold": 16}
    router = connect(blocks=13, **flags)
    (first, kept), (second, lost) = (router.send(new_prompt(150)) for _ in range(2))
    router.prefill.step()
    loading = RequestStatus.WAITING_FOR_REMOTE_KVS
    run([router.decode], lambda: kept.status == lost.status == loading)
    assert [router.computed_by_decode(request) for request in (kept, lost)] == [1, 150]
    assert (first.num_preemptions, second.num_preemptions > 0) == (0, True)
    assert router.decode.stat(FAILED, "reason=withdrawn") == 1


def test_an_idle_prefill_steps_until_an_aborted_requests_blocks_are_free(connect):
    router = connect()
    computing, loading = router.begin_stream(new_prompt(100))
    scheduler = router.prefill.scheduler
    router.prefill.abort(computing)
    assert scheduler.kv_cache_manager.usage > 0
    assert scheduler.connector.has_pending_push_work()
    run([router.prefill], lambda: not scheduler.has_requests())
    assert scheduler.kv_cache_manager.usage == 0
    assert router.computed_by_decode(loading) == 100


def test_blocks_that_an_aborted_stream_still_pins_cost_no_other_request_its_own(connect):
    router = connect(blocks=11, scheduler_reserve_full_isl=False, max_num_batched_tokens=128)
    prefill, connector = router.prefill, router.prefill.scheduler.connector
    aborted, loading = router.begin_stream(new_prompt(150))
    assert not connector.has_pending_block_frees()
    prefill.abort(aborted)
    assert connector.has_pending_block_frees()
    # Two blocks are free, and it soon needs a third. The pins outlast that only if they are unseen.
    other = prefill.add(new_prompt(30), max_tokens=20)
    with mock.patch.object(Pins, "update"):
        for _ in range(10):
            prefill.step()
    assert (other.num_computed_tokens, other.num_preemptions) == (32, 0)
    assert router.computed_by_decode(loading) == 150
    assert (other.num_output_tokens, other.num_preemptions) == (20, 0)
    assert not connector.has_pending_block_frees()


def test_a_reset_waits_for_the_pins_of_a_stream_that_has_just_been_aborted(connect):
    router = connect()
    computing, loading = router.begin_stream(new_prompt(100))
    router.prefill.abort(computing)
    assert router.prefill.scheduler.kv_cache_manager.usage > 0
    reset(router.prefill)
    assert router.prefill.scheduler.kv_cache_manager.usage == 0
    assert router.computed_by_decode(loading) == 100


def pause(prefill):
    prefill.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    run([prefill], lambda: not prefill.scheduler.has_requests())
    prefill.scheduler.set_pause_state(PauseState.UNPAUSED)


def reset(prefill):
    assert prefill.scheduler.reset_prefix_cache(reset_running_requests=True)


def update(prefill):
    core_of(prefill).set_weight_version("1")


@pytest.mark.parametrize("disturb", [pause, reset, update])
def test_what_stops_prefill_ends_the_pull_and_leaves_nothing_held(connect, disturb):
    router = connect()
    _, loading = router.begin_stream(new_prompt(100))
    disturb(router.prefill)
    assert router.computed_by_decode(loading) == 100
    assert router.decode.stat(FAILED, "reason=withdrawn") == 1


def test_a_prompt_that_prefill_cannot_cut_does_not_keep_decode_waiting(connect):
    router = connect(("window", "full"), decode={"options": {"key_timeout": "10m"}})
    with mock.patch("kvferry.vllm.scheduler.can_be_cut", return_value=False):
        _, request = router.send(new_prompt(100))
    assert router.computed_by_decode(request) == 100
    assert router.prefill.stat("kvferry_connector_refused_offers_total") == 1


def test_a_request_that_decode_rejects_is_known_by_the_routers_id(connect):
    router = connect()
    router.prefill.prefill(new_prompt(40), name="chatcmpl-call-0123abcd")
    params = for_decode(router.reply, "call")
    router.decode.abort(router.decode.add([0], params, abort_immediately=True))
    drain(router.prefill, router.decode)
    assert router.prefill.stat("kvferry_releases_total", "cause=given_up") > 0


def test_a_responses_turn_after_a_tool_call_does_not_wait_for_prefill(connect):
    router = connect(decode={"options": {"key_timeout": "10m"}})
    prompt, to_prefill, to_decode = (
        new_prompt(40),
        dict(FOR_PREFILL),
        for_decode(router.reply, "id"),
    )
    name_response(to_prefill, "resp_a", "id")
    name_response(to_decode, "resp_b", "id")
    router.prefill.add(prompt, to_prefill, max_tokens=1, name="resp_a_0-0123abcd")
    first = router.decode.add(prompt, to_decode, name="resp_b_0-0123abcd")
    assert router.computed_by_decode(first) == 1
    assert router.decode.decode(new_prompt(50), to_decode, name="resp_b_1-0123abcd") == 50


@each_model
def test_overlapping_steps_preemption_and_aborts_at_random(connect, layers):
    # A side that leaves just as the other is preempted tells it nothing.
    hasty = STACK | {"kv_lease_duration": 2, "key_timeout": "2s"}
    decode = {"overlap": True, "options": hasty, "tp": 2, "blocks": 40}
    flags = {"scheduler_reserve_full_isl": False, "long_prefill_token_threshold": 16}
    router = connect(layers, hasty | {"stream_layers": True}, decode, overlap=True, **flags)
    generator, stem, live = random.Random(2), new_prompt(60), []
    for _ in range(30):
        prompt = stem[: generator.randrange(60)] + new_prompt(generator.randrange(2, 60))
        sends = router.requests(prompt, max_tokens=generator.randrange(1, 20))
        for side in generator.sample([0, 1], 2):
            live.append(((router.prefill, router.decode)[side], sends[side]()))
            for _ in range(generator.randrange(4)):
                router.prefill.step()
                router.decode.step()
        if generator.random() < 0.2:
            instance, request = generator.choice(live[-6:])
            instance.abort(request)
    drain(router.prefill, router.decode)
    assert router.decode.stat("kvferry_connector_loaded_tokens_total", "connector=transfer") > 300


@pytest.mark.parametrize(
    ("request_id", "place"),
    [
        ("cmpl-a-1-12-0123abcd", ("a-1", 12, 0)),
        ("3_cmpl-a-0-0123abcd", ("a", 0, 3)),
        ("chatcmpl-a-7-0123abcd", ("a-7", 0, 0)),
        ("generate-tokens-a-0123abcd", ("a", 0, 0)),
        ("1_resp_a-0123abcd", ("resp_a", 0, 1)),
        ("cmpl-a-99999999999-0123abcd", ("cmpl-a-99999999999", 0, 0)),
        ("", ("", 0, 0)),
    ],
)
def test_a_requests_id_gives_its_call_prompt_and_sample(request_id, place):
    assert place_of(request_id) == place


def test_an_id_that_vllm_has_not_randomised_keeps_its_end():
    with mock.patch.object(envs, "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", True):
        assert place_of("chatcmpl-a-0123abcd").call == "a-0123abcd"

"""Context parallelism, under vLLM's scheduler and the mock model: see `instances`."""

import random

import pytest
from clients import PUSH, STACK, TIERS, Chat, Listener, Router
from instances import drain, flush, run
from servers import PORTS, new_prompt, store
from vllm.config import KVEventsConfig
from vllm.v1.request import RequestStatus

PULLED = "kvferry_pulled_bytes_total"
UNUSABLE = "kvferry_connector_unusable_tickets_total"
MLA, MLA_TOKEN_BYTES = ("mla", "mla"), 2 * 4 * 4
HYBRID = ("mamba", "full")
OFFLOAD = {"connectors": [{"kind": "offload", "size": "1MiB"}]}
# As with DeepSeek-V3.2, whose kernels have pages of 64 tokens.
SPARSE = {"block_size": 64, "max_model_len": 640}


def dcp(ranks, interleave=0, **flags):
    return {"tp": ranks, "dcp": ranks, "interleave": interleave} | flags


def hand_over(prefill, decode, lengths=(3, 64, 150)):
    """The mock model checks that each rank has each of its own tokens."""
    for prompt in map(new_prompt, lengths):
        assert decode.decode(prompt, prefill.prefill(prompt)) == 1
    drain(prefill, decode)


@pytest.mark.parametrize(("ours", "theirs"), [({}, dcp(4, 1)), (dcp(4, 16), dcp(2, 1))], ids=str)
def test_each_token_lands_once_on_its_owner_and_no_setting_is_changed(start, ours, theirs):
    prefill, decode = start("kv_producer", MLA, **ours), start("kv_consumer", MLA, **theirs)
    hand_over(prefill, decode)
    assert decode.stat(PULLED) == (3 + 64 + 150) * MLA_TOKEN_BYTES
    for instance, flags in (prefill, ours), (decode, theirs):
        interleave = instance.config.parallel_config.cp_kv_cache_interleave_size
        assert (interleave, instance.config.cache_config.block_size) == (
            flags.get("interleave", 1),
            16,
        )


@pytest.mark.parametrize(
    ("layers", "one", "other"),
    [
        (MLA, dcp(2, 4, pp=2), dcp(4, 2, block_size=32, layout="BLHNC")),
        (MLA, dcp(2, tp=4), {"pcp": 3, "dcp": 3}),
        (MLA, {"pcp": 2, "pp": 2}, {"tp": 2, "pcp": 2, "dcp": 4, "interleave": 8}),
        (MLA, {"tp": 2, "pcp": 2}, {"tp": 2, "pcp": 2, "dcp": 2}),
        (("full",), dcp(2, tp=4), {"layout": "LBNHC", "block_size": 32}),
        (("full",), dcp(2, 16, tp=4), {"tp": 2, "pcp": 2, "dcp": 2}),
        (HYBRID, {"pcp": 2, "dcp": 2}, {"tp": 2}),
        (("mla", "draft"), dcp(2), dcp(4, 4)),
        (("full", "draft_window"), dcp(2, tp=4), {}),
    ],
    ids=str,
)
def test_unlike_splits_hand_over_both_ways(start, layers, one, other):
    one, other = start("kv_both", layers, **one), start("kv_both", layers, **other)
    hand_over(one, other)
    hand_over(other, one)


def test_ranks_that_are_not_known_for_replicas_load_from_their_namesakes_only(start, monkeypatch):
    monkeypatch.setattr("kvferry.vllm.layers._kv_heads", lambda config: None)
    whole, sliced = start("kv_both", tp=4), start("kv_both", **dcp(2, tp=4))
    hand_over(whole, sliced)
    prompt = new_prompt(70)
    assert whole.decode(prompt, sliced.prefill(prompt)) == 70
    assert whole.stat(UNUSABLE, "reason=incompatible") == 1


def test_only_what_follows_a_prefix_hit_is_pulled(start):
    prefill, decode = start("kv_producer", MLA, **dcp(4, 4)), start("kv_consumer", MLA, **dcp(2))
    prompt = new_prompt(150)
    decode.decode(prompt[:110])
    assert decode.decode(prompt, prefill.prefill(prompt)) == 1
    assert decode.stat(PULLED) == (150 - 96) * MLA_TOKEN_BYTES


def test_a_hybrids_hit_may_end_within_a_block_that_ranks_share(start):
    prefill, decode = start("kv_producer", HYBRID), start("kv_consumer", HYBRID, pcp=2, dcp=2)
    prompt = new_prompt(150)
    decode.decode(prompt[:50], max_tokens=1)
    assert decode.decode([*prompt[:50], 5], max_tokens=1) == 3
    for tokens in (49, 150):
        assert decode.decode(prompt[:tokens], prefill.prefill(prompt[:tokens])) == 1
    drain(prefill, decode)


@pytest.mark.parametrize(
    ("layers", "one", "other"),
    [
        (("fp8_latent", "fp8_indexer"), {}, dcp(4)),
        (("fp4_latent", "fp4_indexer"), dcp(2, 64), dcp(4, 2)),
        (("fp8_latent", "pooled"), dcp(2, 4), dcp(4, 16)),
        (("unknown",), dcp(2), dcp(2)),
        (("unknown",), dcp(2, 64), {}),
    ],
    ids=str,
)
def test_packed_pages_are_regrouped_if_their_rows_are_known(start, layers, one, other):
    one, other = (start("kv_both", layers, **SPARSE | flags) for flags in (one, other))
    hand_over(one, other, (3, 256, 601))
    hand_over(other, one, (70, 333))


def test_an_unknown_packing_is_not_regrouped_and_decode_computes(start):
    prefill, decode = (
        start("kv_producer", ("unknown",)),
        start("kv_consumer", ("unknown",), **dcp(2)),
    )
    prompt = new_prompt(70)
    assert decode.decode(prompt, prefill.prefill(prompt)) == 70
    assert decode.stat(UNUSABLE, "reason=incompatible") == 1
    drain(prefill, decode)


@pytest.mark.parametrize("stream_layers", [False, True])
@pytest.mark.parametrize(
    ("layers", "ours", "theirs"),
    [
        (MLA, dcp(2, 4, pp=2), dcp(4)),
        (HYBRID, {"pcp": 2}, {"pcp": 2, "dcp": 2}),
        (("fp8_latent", "fp8_indexer"), dcp(2), dcp(4, 2)),
    ],
    ids=str,
)
def test_chunks_that_end_within_a_block_are_streamed(start, layers, ours, theirs, stream_layers):
    options = PUSH | {"stream_layers": stream_layers}
    prefill = start("kv_producer", layers, options=options, max_num_batched_tokens=23, **ours)
    router = Router(prefill, start("kv_consumer", layers, **theirs))
    computing, loading = router.begin_stream(new_prompt(150))
    assert not computing.is_finished()
    assert router.computed_by_decode(loading) == 1


def test_a_conversation_comes_back_from_decodes_slices(start):
    options = {"bidirectional_kv_xfer": True}
    chat = Chat(
        start("kv_producer", MLA, options=options, pcp=2),
        start("kv_consumer", MLA, options=options, **dcp(4)),
    )
    history, reply = chat.begin(new_prompt(70), 30)
    assert chat.loaded_back(history + new_prompt(20), reply) == 99


def test_offload_gives_every_rank_its_own_tokens_back(start):
    instance = start("kv_both", MLA, options=OFFLOAD, max_model_len=1024, **dcp(4))
    for length, loaded in (3, 0), (1000, 960):
        prompt = new_prompt(length)
        assert instance.decode(prompt) == length
        drain(instance)
        assert instance.scheduler.reset_prefix_cache()
        for rank in instance.ranks:
            rank.zero(slice(None))
        assert instance.decode(prompt) == length - loaded
    assert instance.sources == {"host": 960}


@pytest.mark.parametrize("kind", ["mamba", "mamba2", "draft_window"])
def test_a_hybrids_hit_in_a_store_ends_with_the_last_block_that_ranks_share(start, kind):
    instance = start("kv_both", (kind, "full"), options=OFFLOAD, pcp=2, dcp=2)
    for length in (140, 150):
        prompt = new_prompt(length)
        instance.decode(prompt)
        drain(instance)
        assert instance.scheduler.reset_prefix_cache()
        assert instance.decode(prompt) == length - 128


@pytest.mark.parametrize("source", ["disk", "p2p"])
@pytest.mark.parametrize(
    ("layers", "one", "other"),
    [
        (MLA, dcp(4), dcp(2, 8, block_size=32)),
        (MLA, dcp(2, 4), {"pcp": 2, "block_size": 32}),
        (MLA, {"pcp": 2, "block_size": 32}, dcp(2)),
        (HYBRID, {"pcp": 2, "dcp": 2}, {"tp": 2, "pcp": 2, "dcp": 2, "interleave": 4}),
        (("fp8_latent", "fp8_indexer"), dcp(2), dcp(2, 16)),
    ],
    ids=str,
)
def test_a_store_serves_other_slices_of_blocks_that_span_as_many_tokens(
    start, tmp_path, source, layers, one, other
):
    port, prompt = next(PORTS), new_prompt(129)
    stack = {"connectors": [store(tmp_path) if source == "disk" else store(peers=[port])]}
    one = start("kv_both", layers, options=stack | {"listen": f"127.0.0.1:{port}"}, **one)
    one.decode(prompt)
    flush(one)
    other = start("kv_both", layers, options=stack, **other)
    if source == "p2p":
        run([other], lambda: other.stat("kvferry_connector_usable_peers"))
    assert other.decode(prompt) == 1
    assert other.sources == {source: 128}


def test_replicas_are_all_known_before_the_first_step(start, tmp_path):
    stack, prompt = {"connectors": [store(tmp_path)]}, new_prompt(65)
    first = start("kv_both", MLA, options=stack)
    first.decode(prompt)
    flush(first)
    assert start("kv_both", MLA, options=stack, tp=2, pcp=2).decode(prompt) == 1


def test_routers_hear_of_a_stores_blocks_as_of_vllms_own(start, tmp_path):
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    stack = {"connectors": [store(tmp_path)]}
    router = Listener(start("kv_both", MLA, options=stack, kv_events_config=events, **dcp(2)))
    router.serve(new_prompt(100))
    assert [block.block_size for block in router.blocks["GPU"].values()] == [32] * 3
    assert [router.blocks[tier] for tier in TIERS] == [router.blocks["GPU"]] * 2


@pytest.mark.parametrize(("stated", "interleave"), [(0, 16), (1, 1)])
def test_under_nixls_name_the_interleave_is_what_vllm_makes_it(start, stated, interleave):
    prefill = start("kv_producer", MLA, as_nixl=True, **dcp(2, stated))
    assert prefill.config.parallel_config.cp_kv_cache_interleave_size == interleave
    hand_over(prefill, start("kv_consumer", MLA, **dcp(4)))


@pytest.mark.parametrize("layers", [MLA, HYBRID], ids=str)
def test_overlapping_steps_preemption_and_aborts_at_random(start, layers):
    flags = {"overlap": True, "max_num_batched_tokens": 48, "options": STACK, "pcp": 2, "dcp": 2}
    prefill = start("kv_producer", layers, interleave=4, **flags)
    decode = start("kv_consumer", layers, blocks=12, **flags)
    generator, stem, requests = random.Random(3), new_prompt(100), []
    for _ in range(16):
        prompt = stem[: generator.randrange(100)] + new_prompt(generator.randrange(2, 20))
        params = prefill.prefill(prompt) if generator.random() < 0.7 else None
        requests.append(decode.add(prompt, params, max_tokens=30))
        for _ in range(generator.randrange(4)):
            decode.step()
        if generator.random() < 0.3:
            decode.abort(generator.choice(requests[-3:]))
    drain(prefill, decode)
    ends = {RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ABORTED}
    assert {request.status for request in requests} == ends
    assert any(request.num_preemptions for request in requests)
    assert decode.sources["p2p"]
    assert decode.sources["host"]

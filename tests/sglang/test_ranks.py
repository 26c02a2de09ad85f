"""What servers on a CPU cannot show: many ranks, other pools, and faults at chosen moments."""

import contextlib
import ctypes
import json
import os
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from ranks import (
    ON_CPU,
    POISON,
    POOL_TOKENS,
    Llama,
    Pair,
    Share,
    finish,
    polls,
    reach,
    value_at,
    without_a_server,
)
from servers import eventually
from sglang.srt.configs import mamba_utils
from sglang.srt.disaggregation.base.conn import KVPoll, StateType
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.mem_cache import memory_pool
from sglang.srt.runtime_context import get_parallel

import kvferry
from kvferry.sglang import settings
from kvferry.sglang.transfers import Receiver, Sender
from kvferry.testing import Gate, Mock, Script


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_a_server())
        stack.enter_context(get_parallel().override(attn_dcp_size=1))

        def start(model, prefill=(), decode=()):
            pair = Pair(model, dict(prefill), dict(decode))
            return stack.enter_context(contextlib.closing(pair))

        yield start


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def configure(config):
        (file := tmp_path / "kvferry.json").write_text(json.dumps(config))
        monkeypatch.setenv("KVFERRY_CONFIG", str(file))

    return configure


class Latent(Llama):
    def latents(self, pool, layers, request, tokens):
        for tensor, layer in zip(pool.kv_buffer, layers, strict=True):
            values = value_at([layer], [request.seed], tokens, [0], range(tensor.shape[-1]))
            yield tensor, request.slots[tokens], values[0, 0]


class Sparse(Latent):
    """Its second layer uses the first one's choice of tokens, and has no index."""

    def pool(self, rank):
        shape = {
            "kv_lora_rank": 8,
            "qk_rope_head_dim": 4,
            "kv_cache_dim": 12,
            "index_head_dim": 128,
        }
        layers = {"layer_num": 4, "skip_topk_layers": [False, True, False, False]}
        return memory_pool.DSATokenToKVPool(POOL_TOKENS, 64, **shape, **layers, **ON_CPU)

    def contents(self, rank, request, tokens):
        yield from self.latents(rank.pool, rank.layers, request, tokens)
        pages = range(tokens.start // 64, -(-tokens.stop // 64))
        for layer in (0, 2, 3):
            values = value_at([layer], [request.seed], pages, range(64 * 132))[0, 0]
            yield (
                rank.pool.index_key_cache.buffer[layer],
                request.pages[pages.start : pages.stop],
                values,
            )


class Hybrid(Latent):
    """Layer 1 is MLA, and 0 and 2 are recurrent. `projections` are their conv states' channels."""

    def __init__(self, params, shape, projections, **config):
        super().__init__(layers=3)
        self.params, self.shape, self.projections = params, shape, projections
        self.hf_text_config = SimpleNamespace(**config)

    def pool(self, rank):
        dtype = mamba_utils.Mamba2StateDType(conv=torch.bfloat16, temporal=torch.float32)
        params = self.params(shape=self.shape(tp_world_size=rank.tp), layers=[0, 2], dtype=dtype)
        sizes = {"size": 3, "spec_state_size": 3, "mamba_layer_ids": [0, 2]}
        states = memory_pool.MambaPool(cache_params=params, device="cpu", **sizes)
        latent = {"use_mla": True, "kv_lora_rank": 8, "qk_rope_head_dim": 4}
        shape = {"page_size": rank.page, "head_num": 1, "head_dim": 12, "mamba_pool": states}
        return memory_pool.HybridLinearKVPool(
            POOL_TOKENS, full_attention_layer_ids=[1], **shape, **latent, **ON_CPU
        )

    def contents(self, rank, request, tokens):
        yield from self.latents(rank.pool.full_kv_pool, [1], request, tokens)
        if tokens.stop < request.tokens:
            return
        pool = rank.pool.mamba_pool
        channels, first = [], 0
        for total, groups in self.projections:
            pieces = min(groups, rank.tp)
            start = first + rank.tp_rank * pieces // rank.tp * (total // pieces)
            channels, first = [*channels, *range(start, start + total // pieces)], first + total
        for layer in (0, 1):
            conv = value_at([layer], [request.seed], channels, range(3))[0, 0]
            yield (
                pool.mamba_cache.conv[0][layer],
                request.state_slot,
                conv.movedim(0, pool.conv_slice_axis),
            )
            states = pool.mamba_cache.temporal[layer]
            count, *rest = states.shape[1:]
            heads = range(rank.tp_rank * count, (rank.tp_rank + 1) * count)
            yield (
                states,
                request.state_slot,
                value_at([layer], [request.seed], heads, *map(range, rest))[0, 0],
            )


def mamba2(channels, groups, state_size, conv_shard_groups=None, **config):
    def shape(**ranks):
        sizes = {"intermediate_size": channels, "num_heads": 8, "head_dim": channels // 8}
        sizes |= {"n_groups": groups, "state_size": state_size, "conv_kernel": 4}
        return mamba_utils.Mamba2StateShape.create(
            **sizes, **ranks, conv_shard_groups=conv_shard_groups
        )

    shared = (groups * state_size, groups)
    order = (
        [shared, shared, (channels, 8)] if conv_shard_groups else [(channels, 8), shared, shared]
    )
    return Hybrid(mamba_utils.Mamba2CacheParams, shape, order, **config)


def kimi():
    def shape(**ranks):
        return mamba_utils.KimiLinearStateShape.create(**ranks, num_heads=4, head_dim=8)

    return Hybrid(mamba_utils.KimiLinearCacheParams, shape, [(32, 4)] * 3)


@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [
        pytest.param(Llama(heads=2), {"tp": 4}, {}, id="replicated heads, sglang#19086"),
        pytest.param(Llama(heads=2), {}, {"tp": 4}, id="to replicated heads"),
        pytest.param(Llama(), {"page": 1}, {"tp": 4, "page": 1}, id="single tokens, sglang#18968"),
        pytest.param(Llama(), {"tp": 2, "pp": 2, "page": 64}, {"pp": 4, "page": 2}, id="stages"),
        pytest.param(
            mamba2(4096, 16, 128, [2048, 2048, 4096]), {}, {"tp": 4}, id="GDN, sglang#23746"
        ),
        pytest.param(mamba2(64, 2, 8, n_groups=2), {"tp": 4}, {"tp": 2}, id="replicated groups"),
        pytest.param(mamba2(64, 2, 8), {"tp": 2}, {"tp": 2}, id="an unknown conv state"),
        pytest.param(kimi(), {"tp": 2}, {}, id="KDA with MLA, sglang#32262"),
        pytest.param(Sparse(), {"page": 64}, {"tp": 2, "page": 64}, id="an indexer, sglang#18939"),
    ],
)
def test_every_element_arrives_where_it_belongs(start, model, prefill, decode):
    pair = start(model, prefill, decode)
    pair.hand_over(150)
    pair.hand_over(128)


def test_a_conv_state_that_nothing_describes_does_not_move_between_unequal_splits(start):
    _, receivers = start(mamba2(64, 2, 8), {"tp": 2}).ask(100)
    reach(receivers, KVPoll.Failed)
    assert "conv1 at TP1" in receivers[0].handoff.failure


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pools: pools.state_types.append(StateType.SWA_RING), "`swa_ring` state"),
        (lambda pools: setattr(pools.model, "heads", 2), "8 of 2 KV heads"),
        (lambda pools: setattr(pools.kv, "kv_cache_layout", "hnd"), "a hnd cache"),
        (lambda pools: setattr(pools.kv, "__class__", memory_pool.MHATokenToKVPoolFP4), "PoolFP4"),
    ],
)
def test_an_unknown_pool_or_state_is_refused_by_name(start, change, cause):
    """sgl-project/sglang#18939"""
    pools = start(Llama()).decode.ranks[0].manager.pools
    change(pools)
    with pytest.raises(kvferry.ConfigError, match=cause):
        pools.cache()


def test_decode_ends_only_when_every_prefill_rank_has(start):
    """sgl-project/sglang#22145, #37697"""
    senders, receivers = start(Llama(), {"tp": 4}, {"tp": 8}).begin(256)
    for share in senders[:3]:
        share.send(128)
        share.send(256)
    reach(receivers[:6], KVPoll.Success)
    assert polls(receivers[6:]) == {KVPoll.Transferring} and KVPoll.Success not in polls(senders)
    senders[3].send(128)
    senders[3].send(256)
    finish(senders, receivers)


def test_each_request_gets_its_own_first_token_from_the_last_stage(start):
    """sgl-project/sglang#22716"""
    pair = start(Llama(), {"pp": 4}, {"pp": 2})
    for _ in range(2):
        senders, receivers = pair.begin(40)
        for share in senders[:3]:
            share.send(40)
        reach(receivers[:1], KVPoll.Success)
        assert polls(receivers[1:]) == {KVPoll.Transferring}
        senders[3].send(40)
        finish(senders, receivers)


def test_pages_that_the_radix_cache_may_still_swap_do_not_go_early(start):
    (sender,), (receiver,) = start(Llama()).begin(100)
    sender.rank.scheduler.tree_cache.disable, sender.req.kv.cache_protected_len = False, 32
    sender.send(64)
    eventually(lambda: receiver.has(range(32)), True)
    assert receiver.has(range(32, 100), POISON)

    sender.write(range(32, 64), POISON)
    for first in (32, 48):
        sender.slots[first : first + 16] = 16 * sender.rank.free.pop() + torch.arange(16)
    sender.rank.scheduler.req_to_token_pool.req_to_token[0, :100] = sender.slots
    sender.write(range(32, 64))
    sender.send(100)
    finish([sender], [receiver])


@pytest.mark.parametrize("is_cached_prefix", [False, True])
def test_no_chunk_is_read_before_its_forward_pass_has_ended(start, monkeypatch, is_cached_prefix):
    """sgl-project/sglang#33970, with the events of a stand-in for CUDA's driver."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    driver, scratch = ctypes.CDLL(os.environ["KVFERRY_TEST_LIBCUDA"]), ctypes.c_uint64()
    context = ctypes.c_uint64()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    assert driver.cuMemAlloc_v2(ctypes.byref(scratch), ctypes.c_uint64(1)) == 0

    (sender,), (receiver,) = start(Llama()).begin(320)
    scheduler, sender.rank.pool.device = sender.rank.scheduler, "cuda"
    scheduler.forward_stream = SimpleNamespace(device_index=0, cuda_stream=0)
    scheduler.enable_overlap = is_cached_prefix
    for end in range(64, 320, 64):
        driver.standin_pause(0, True)
        driver.standin_launch_fill(0, ctypes.c_uint64(0), scratch, ctypes.c_uint64(1), 0)
        sender.transfer._early_send_wait_event = is_cached_prefix
        sender.send(end, is_computed=False)
        time.sleep(0.05)
        sender.write(range(end - 64, end))
        driver.standin_pause(0, False)
        eventually(lambda: receiver.has(range(sender.sent)), True, 10)
    sender.send(320)
    finish([sender], [receiver])


@pytest.mark.parametrize("ending", ["abort", "failure_exception"])
def test_nothing_writes_decodes_pages_once_they_may_be_freed(start, ending):
    """sgl-project/sglang#24527"""
    with Mock() as mock:
        (sender,), (receiver,) = start(Llama()).begin(100)
    gate = Gate()
    mock.next_read(Script().copy(64).wait(gate).ignoring_cancel())
    sender.send(100)
    assert gate.wait_for_arrivals(timeout=60)
    threading.Timer(0.2, gate.open).start()
    with contextlib.suppress(KVTransferError):
        getattr(receiver.transfer, ending)()
    assert mock.reads[0].outcome is not None, "the card was still writing"
    reach([sender, receiver], KVPoll.Failed)


def test_no_read_of_prefills_pages_succeeds_after_its_abort(start):
    with Mock() as mock:
        senders, (receiver,) = start(Llama(), {"tp": 2}).begin(100)
    gate = Gate()
    mock.every_read(Script().wait(gate))
    for share in senders:
        share.send(100)
    assert gate.wait_for_arrivals(2, timeout=60)
    # The rank that makes the offers has yet to hear of the abort.
    senders[1].transfer.abort()
    senders[1].write(range(100), POISON)
    gate.open()
    reach([receiver, *senders], KVPoll.Failed)
    assert "withdrew" in receiver.handoff.failure


def test_a_passing_fault_fails_one_request_only(start):
    """sgl-project/sglang#13054"""
    with Mock() as mock:
        pair = start(Llama())
    pair.hand_over(70)
    mock.every_read(Script().fail("the link is down"))
    senders, receivers = pair.begin(70)
    senders[0].send(70)
    reach(senders + receivers, KVPoll.Failed)
    with pytest.raises(KVTransferError, match="the link is down"):
        receivers[0].transfer.failure_exception()
    mock.every_read(Script())
    pair.hand_over(70)


def test_namesakes_neither_hear_nor_wait_for_each_others_events(start):
    pair = start(Llama())
    (prefill,), (decode,) = pair.prefill.ranks, pair.decode.ranks

    def share(rank, kind, rid):
        return Share(rank, kind, 7, 20, pair.port, rid)

    share(prefill, Sender, "x" * 200).transfer.abort()
    reach([share(decode, Receiver, "the aborted one's")], KVPoll.Failed)
    senders = [share(prefill, Sender, "x" * 200 + end) for end in "12"]
    receivers = [share(decode, Receiver, "x" * 200 + end) for end in "12"]
    reach(receivers, KVPoll.WaitingForInput)
    for receiver in receivers:
        receiver.pull()
    reach(senders, KVPoll.WaitingForInput)
    for sender in senders:
        sender.transfer.init(2, 0)
        sender.send(20)
    finish(senders, receivers)
    reach([share(prefill, Sender, "\ud800"), share(decode, Receiver, "\ud800")], KVPoll.Failed)


def test_what_is_computed_after_an_update_does_not_pass_for_the_old_weights(start):
    senders, receivers = start(Llama()).begin(100)
    senders[0].rank.manager.rank.set_fingerprint({"weights": "others"})
    senders[0].send(100)
    reach(senders + receivers, KVPoll.Failed)
    assert "the weights changed" in senders[0].handoff.failure


def test_a_server_goes_on_after_its_memory_was_released(start):
    pair = start(Llama(), {"tp": 2})
    pair.hand_over(70)
    for rank in pair.prefill.ranks + pair.decode.ranks:
        rank.manager.deregister_buffer_to_engine()
        rank.manager.register_buffer_to_engine()
    pair.hand_over(70)


def test_without_a_secret_it_stays_on_loopback_and_with_one_it_follows_sglang(
    start, configure, tmp_path, monkeypatch
):
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.9")
    assert settings.of_directory("0.0.0.0", 8998)["listen"] == "127.0.0.1:8998"
    assert settings.of_rank(0, 0)["listen"] == "127.0.0.1:0"

    (tmp_path / "secret").write_text("sixteen bytes or more")
    configure({"secret_file": "secret", "ports": [9000, 9020], "key_timeout": "30s"})
    assert settings.of_directory("0.0.0.0", 8998)["listen"] == "0.0.0.0:8998"
    config = settings.of_rank(0, 0)
    assert (config["listen"], config["key_timeout"], config["device_timeout"]) == (
        "127.0.0.9:0",
        "30s",
        "300s",
    )
    pair = start(Llama(), {"tp": 2})
    pair.hand_over(70)
    assert pair.prefill.ranks[1].manager.rank.engine.address.startswith("127.0.0.9:90")


def test_sglangs_flag_chooses_each_ranks_rdma_devices(start, configure, monkeypatch):
    configure({"transport": {"verbs": {"port": 1}}, "metrics_listen": "[::1]:9400"})
    flag = SimpleNamespace(disaggregation_ib_device='{"0": "mlx5_0", "1": "mlx5_1,mlx5_2"}')
    monkeypatch.setattr(settings, "get_disagg", lambda: flag)
    config = settings.of_rank(1, 3)
    assert config["transport"] == {"verbs": {"port": 1, "device": "mlx5_1,mlx5_2"}}
    assert config["metrics_listen"] == "[::1]:9403"


def test_a_wrong_key_is_named_with_its_file(configure):
    configure({"transprots": ["tcp"]})
    with pytest.raises(kvferry.ConfigError, match=r"kvferry\.json.*transprots"):
        settings.load()

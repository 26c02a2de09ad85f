"""The back end's ranks over SGLang's own pools, in one process and with no model.

Every element of a pool is a function of its logical coordinates, so any misplaced one shows.
"""

import itertools
import math
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from servers import PATIENCE_SECONDS, PORTS
from sglang.srt.disaggregation.base.conn import KVArgs, KVPoll, StateType
from sglang.srt.disaggregation.utils import (
    DisaggregationMode,
    MetadataBuffers,
    setup_state_kv_args,
)
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

from kvferry.sglang import identity, manager, pools, settings
from kvferry.sglang.transfers import Receiver, Sender

POOL_TOKENS = 1024
POISON = -1
ON_CPU = {"device": "cpu", "enable_memory_saver": False, "dtype": torch.float32}
ROOMS = itertools.count(1)


def value_at(*coordinates):
    """A grid with an axis for each range. Its values are below 251, so they fit any type."""
    grids = torch.meshgrid([torch.as_tensor(list(axis)) for axis in coordinates], indexing="ij")
    mixed = sum((grid + 1) ** 2 * prime for grid, prime in zip(grids, (7919, 6007, 131, 17, 3)))  # noqa: B905
    return mixed % 65521 % 251


class Llama:
    """A model's kind says which pools a rank has, and what lies in each."""

    def __init__(self, heads=8, layers=4):
        self.heads, self.layers = heads, layers
        self.vocab_size, self.hf_text_config = 1000, SimpleNamespace()

    def get_num_kv_heads(self, ranks):
        return max(1, self.heads // ranks)

    def pool(self, rank):
        shape = {"head_num": self.get_num_kv_heads(rank.tp), "head_dim": 4}
        stage = {"layer_num": len(rank.layers), "start_layer": rank.layers.start}
        return MHATokenToKVPool(POOL_TOKENS, rank.page, **shape, **stage, **ON_CPU)

    def contents(self, rank, request, tokens):
        """Each tensor, an index into it, and what belongs there."""
        count = rank.pool.head_num
        first = rank.tp_rank * self.heads // rank.tp
        for (index, layer), part in itertools.product(enumerate(rank.layers), (0, 1)):
            where = ([2 * layer + part], [request.seed], tokens, range(first, first + count))
            tensor = (rank.pool.k_buffer, rank.pool.v_buffer)[part][index]
            yield tensor, request.slots[tokens], value_at(*where, range(4))[0, 0]


class Rank:
    def __init__(self, side, stage, tp_rank):
        model, self.tp, self.tp_rank, self.page = side.model, side.tp, tp_rank, side.page
        per_stage = model.layers // side.pp
        self.layers = range(stage * per_stage, (stage + 1) * per_stage)
        self.model, self.pool = model, model.pool(self)
        self.is_last = stage == side.pp - 1
        # No two ranks hand out their pages in one order.
        self.free = (
            np.random.default_rng(next(ROOMS)).permutation(POOL_TOKENS // self.page) + 1
        ).tolist()
        self.buffers = MetadataBuffers(1, 16, torch.float32, 0)
        table = torch.zeros(8, POOL_TOKENS, dtype=torch.int32)
        self.scheduler = SimpleNamespace(
            tp_worker=SimpleNamespace(
                model_runner=SimpleNamespace(
                    layer_info=SimpleNamespace(
                        start_layer=self.layers.start, end_layer=self.layers.stop
                    )
                )
            ),
            req_to_token_pool=SimpleNamespace(
                req_to_token=table, mamba_pool=getattr(self.pool, "mamba_pool", None)
            ),
            spec_algorithm=SimpleNamespace(carries_draft_hidden_states=lambda: False),
            tree_cache=SimpleNamespace(disable=True),
            sliding_window_size=None,
            enable_overlap=False,
        )
        self.rows = itertools.count()
        arguments = KVArgs()
        arguments.gpu_id = 0
        setup_state_kv_args(arguments, self.pool)
        parallel = SimpleNamespace(
            attn_tp_rank=tp_rank,
            attn_tp_size=side.tp,
            pp_rank=stage,
            pp_size=side.pp,
            attn_dp_rank=0,
            attn_dp_size=1,
            dp_rank=None,
            pp_group=SimpleNamespace(is_last_rank=self.is_last),
            world_group=SimpleNamespace(all_gather_object=side.gather),
        )
        queue = SimpleNamespace(
            scheduler=self.scheduler,
            token_to_kv_pool=self.pool,
            draft_token_to_kv_pool=None,
            metadata_buffers=self.buffers,
        )
        port = SimpleNamespace(disaggregation_bootstrap_port=side.port)
        with (
            mock.patch.multiple(manager, get_parallel=lambda: parallel, get_disagg=lambda: port),
            mock.patch.multiple(identity, facets=lambda: {"weights": "any"}, watch=lambda _: None),
            mock.patch.multiple(pools, get_parallel=lambda: parallel, model_config=lambda: model),
        ):
            self.manager = manager.Manager(arguments, side.mode)
            self.manager.start(queue)


class Share:
    """One request on one rank."""

    def __init__(self, rank, kind, room, tokens, port, rid):
        self.rank, self.seed, self.tokens, self.sent = rank, room, tokens, 0
        self.pages = [rank.free.pop() for _ in range(math.ceil(tokens / rank.page))]
        slots = torch.tensor(self.pages)[:, None] * rank.page + torch.arange(rank.page)
        self.slots, row = slots.flatten()[:tokens], next(rank.rows)
        self.state_slot = 1 + (row + rank.tp_rank) % 3
        rank.scheduler.req_to_token_pool.req_to_token[row, :tokens] = self.slots
        self.req = SimpleNamespace(
            rid=rid,
            origin_input_ids=[room] * tokens,
            cache_salt=None,
            bootstrap_host="127.0.0.1",
            bootstrap_port=port,
            bootstrap_room=room,
            kv=SimpleNamespace(req_pool_idx=row, cache_protected_len=0),
        )
        self.write(range(tokens), POISON)
        self.transfer = kind(rank.manager)
        self.transfer.open(self.req)
        self.handoff = self.transfer.handoff

    def states(self):
        by_kind = {StateType.MAMBA: [np.array(self.state_slot)], StateType.DSA: self.pages}
        return [by_kind[kind] for kind in self.rank.manager.kv_args.state_types]

    def write(self, tokens, value=None):
        for tensor, index, values in self.rank.model.contents(self.rank, self, tokens):
            tensor[index] = (values if value is None else values * 0 + value).to(tensor.dtype)

    def has(self, tokens, value=None):
        return all(
            torch.equal(
                tensor[index], (values if value is None else values * 0 + value).to(tensor.dtype)
            )
            for tensor, index, values in self.rank.model.contents(self.rank, self, tokens)
        )

    def send(self, end, is_computed=True):
        """Only the last stage knows the first token, which here is the room."""
        if is_computed:
            self.write(range(self.sent, end))
        is_last = end == self.tokens
        if is_last:
            self.rank.buffers.output_ids[0, 0] = self.seed if self.rank.is_last else POISON
        self.transfer.send(None, self.states() if is_last else None, num_kv_tokens=end - self.sent)
        self.sent = end

    def pull(self):
        self.transfer.send_metadata(np.array(self.pages), 0, self.states(), decode_prefix_len=0)

    def is_loaded(self):
        return self.has(range(self.tokens)) and self.rank.buffers.output_ids[0, 0] == self.seed


class Side:
    def __init__(self, mode, model, port, tp=1, pp=1, page=16):
        self.mode, self.model, self.port = mode, model, port
        self.tp, self.pp, self.page, self.gathered = tp, pp, page, []
        # One after another, so the rank that the others wait for comes first.
        self.ranks = [
            Rank(self, stage, rank) for stage in reversed(range(pp)) for rank in range(tp)
        ]

    def gather(self, own):
        self.gathered.append(own)
        return [each for each in self.gathered if type(each) is type(own)]


class Pair:
    def __init__(self, model, prefill, decode):
        self.port = next(PORTS)
        self.directory = manager.Directory("127.0.0.1", self.port)
        self.prefill = Side(DisaggregationMode.PREFILL, model, self.port, **prefill)
        self.decode = Side(DisaggregationMode.DECODE, model, self.port, **decode)

    def close(self):
        self.directory.engine.shutdown()
        for rank in self.prefill.ranks + self.decode.ranks:
            for engine in {rank.manager.rank.engine, rank.manager.rank.leader} - {None}:
                engine.shutdown()

    def ask(self, tokens):
        """The shares of a request on each side, once decode has begun to pull."""
        room = next(ROOMS)
        senders, receivers = (
            [Share(rank, kind, room, tokens, self.port, f"request {room}") for rank in side.ranks]
            for side, kind in ((self.prefill, Sender), (self.decode, Receiver))
        )
        reach(receivers, KVPoll.WaitingForInput)
        assert polls(senders) == {KVPoll.Bootstrapping}, "decode has no pages yet"
        for share in receivers:
            share.pull()
        return senders, receivers

    def begin(self, tokens):
        senders, receivers = self.ask(tokens)
        reach(senders, KVPoll.WaitingForInput)
        for share in senders:
            share.transfer.init(len(share.pages), 0)
        return senders, receivers

    def hand_over(self, tokens):
        senders, receivers = self.begin(tokens)
        for end, share in itertools.product((64, tokens), senders):
            share.send(end)
        finish(senders, receivers)


def polls(shares):
    return {share.transfer.poll() for share in shares}


def reach(shares, state):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (found := polls(shares)) != {state}:
        failures = [share.handoff.failure for share in shares]
        assert state == KVPoll.Failed or KVPoll.Failed not in found, failures
        assert time.monotonic() < deadline, found
        time.sleep(0.002)


def finish(senders, receivers):
    reach(receivers + senders, KVPoll.Success)
    assert all(share.is_loaded() for share in receivers)
    for share in receivers + senders:
        share.transfer.clear()
        assert share.handoff not in share.rank.manager.rank._handoffs.values()


def without_a_server():
    """SGLang's flags are read from a process-wide context, which only a server fills."""
    return mock.patch.multiple(
        settings,
        refuse_what_is_not_carried=lambda: None,
        get_parallel=lambda: SimpleNamespace(nnodes=1),
        get_serving=lambda: SimpleNamespace(host="0.0.0.0"),
        get_disagg=lambda: SimpleNamespace(disaggregation_ib_device=None),
    )

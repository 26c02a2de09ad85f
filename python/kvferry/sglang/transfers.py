"""SGLang's sender and receiver of one request, as a handoff in lockstep."""

import time
from typing import Any

import numpy as np
from sglang.srt.disaggregation.base import conn
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.environ import envs

from kvferry import Wanted, digest
from kvferry.lockstep import Handoff, Receiving, Sending, Stage
from kvferry.sglang.manager import Manager

_POLLS = {
    Stage.FAILED: conn.KVPoll.Failed,
    Stage.MEETING: conn.KVPoll.Bootstrapping,
    Stage.READY: conn.KVPoll.WaitingForInput,
    Stage.MOVING: conn.KVPoll.Transferring,
    Stage.DONE: conn.KVPoll.Success,
}


class _Transfer:
    """SGLang frees a request's pages as soon as `abort` or `failure_exception` returns."""

    handoff: Handoff

    def __init__(self, mgr: Manager, *_: Any, **__: Any) -> None:
        self.kv_mgr = mgr

    def open(self, req: Any) -> None:
        self.req, self.tokens, room = req, len(req.origin_input_ids), req.bootstrap_room
        # Beyond the vocabulary lie hashes of media, which each server works out for itself.
        ids = np.minimum(req.origin_input_ids, self.kv_mgr.pools.model.vocab_size, dtype=np.int64)
        self.begin(str(room), digest(ids.tobytes() + repr(req.cache_salt).encode()))
        if not isinstance(room, int) or room < 0:
            self.handoff.fail(f"the room {room} is not a number from 0")
        elif not 0 < room < 2**63:
            # SGLang takes 0 for "not yet written", and torch cannot store the others.
            req.bootstrap_room = room % 2**62 + 2**62

    def begin(self, room: str, digest: bytes) -> None:
        raise NotImplementedError

    def abort(self) -> None:
        self.handoff.fail("the request was aborted")
        self.handoff.close()

    def clear(self) -> None:
        self.handoff.close()

    def failure_exception(self) -> None:
        is_anothers, handoff = self.handoff.failure is None, self.handoff
        handoff.fail("another rank has failed")
        handoff.close()
        raise KVTransferError(self.req.bootstrap_room, f"kvferry: {handoff.failure}", is_anothers)


class Sender(_Transfer, conn.BaseKVSender):
    handoff: Sending
    _early_send_wait_event: object = None

    def begin(self, room: str, digest: bytes) -> None:
        self.handoff = Sending(self.kv_mgr.producer, self.req.rid, room, self.tokens, digest)
        self.deadline = time.monotonic() + envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()

    def poll(self) -> Any:
        if (stage := self.handoff.poll()) == Stage.MEETING and time.monotonic() > self.deadline:
            self.handoff.fail("decode has not begun to pull within the bootstrap timeout")
        return _POLLS[stage]

    poll_pp_consensus = poll

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self.slot, self.sent = aux_index, 0

    def should_send_kv_chunk(self, num_pages: int, last_chunk: bool) -> bool:
        return num_pages > 0 or last_chunk

    def send(self, _pages: Any, states: list[Any] | None, num_kv_tokens: int) -> None:
        manager, scheduler, kv = self.kv_mgr, self.kv_mgr.scheduler, self.req.kv
        self.sent += num_kv_tokens
        # Pages that the radix cache does not own yet may be swapped for equal ones, and freed.
        is_final = states is not None or scheduler.tree_cache.disable
        tokens = self.sent if is_final else min(self.sent, kv.cache_protected_len)
        page, slots = manager.pools.kv.page_size, scheduler.req_to_token_pool.req_to_token
        pages = slots[kv.req_pool_idx, :tokens:page].cpu().numpy() // page
        tables = manager.pools.tables(tokens, pages, states)
        if states is not None:
            return self.handoff.complete(tables, lambda: manager.first_token(self.slot))
        # With overlap, a chunk is sent once its result is back, but a cached prefix is not.
        is_written = scheduler.enable_overlap and not self._early_send_wait_event
        self._early_send_wait_event = None
        return self.handoff.advance(tokens, tables, None if is_written else manager.step_event())

    def get_transfer_metric(self) -> Any:
        """Only decode knows how much it has loaded, and kvferry's own metrics say."""
        return conn.KVTransferMetric()


class Receiver(_Transfer, conn.BaseKVReceiver):
    handoff: Receiving
    slot: int | None = None

    def begin(self, room: str, digest: bytes) -> None:
        directory = (self.req.bootstrap_host or "", self.req.bootstrap_port)
        self.handoff = Receiving(self.kv_mgr.consumer, self.req.rid, directory, room, digest)

    def poll(self) -> Any:
        if (stage := self.handoff.poll()) == Stage.DONE and self.slot is not None:
            try:
                self.kv_mgr.take_first_token(self.slot, self.handoff.attachment)
            except ValueError as error:
                self.handoff.fail(f"the first token cannot be read: {error}")
            self.slot = None
        return _POLLS[Stage.FAILED if self.handoff.failure else stage]

    def init(self, prefill_dp_rank: int) -> None:
        """The room says which rank it is."""

    def send_metadata(self, pages: Any, slot: int, states: Any, decode_prefix_len: int) -> None:
        pools, self.slot = self.kv_mgr.pools, slot
        # A state is loaded whole, however much of the prompt decode has.
        starts = [decode_prefix_len * (it != conn.StateType.MAMBA) for it in (None, *pools.kinds())]
        tables = zip(starts, pools.tables(self.tokens, pages, states), strict=True)
        wanted = [Wanted(range(start, self.tokens), table) for start, table in tables]
        # A forward pass in flight may still write the pages of a request that has ended.
        self.handoff.pull(wanted, self.kv_mgr.step_event())

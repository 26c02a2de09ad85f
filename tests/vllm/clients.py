"""What stands in front of `instances`: a router, a chat's proxy and a listener to KV events."""

from unittest import mock

import msgspec
from instances import drain, flush, run
from servers import SERIAL, for_decode, new_prompt
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

FOR_PREFILL = {"do_remote_decode": True}
PUSH = {"transfer_mode": "push"}
STACK = {"connectors": [{"kind": "offload", "size": "1MiB"}, {"kind": "transfer"}]}
LOADED = "kvferry_connector_loaded_tokens_total"
TIERS = ("CPU", "STORAGE")


class Router:
    """Names and params as vllm-router gives them, once prefill has said that it pushes."""

    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode
        prompt = new_prompt(5)
        self.reply = prefill.prefill(prompt)
        decode.decode(prompt, self.reply)
        drain(prefill, decode)

    def requests(self, prompt, **fields):
        """Two functions, which send the request to prefill and to decode."""
        call = f"___prefill_addr_p___decode_addr_d_{next(SERIAL)}"
        names = (f"cmpl-{call}-0-{suffix * 8}" for suffix in "ab")
        params = for_decode(self.reply, call)
        return (
            lambda: self.prefill.add(prompt, FOR_PREFILL, max_tokens=1, name=next(names)),
            lambda: self.decode.add(prompt, params, name=next(names), **fields),
        )

    def send(self, prompt):
        return [send() for send in self.requests(prompt)]

    def begin_stream(self, prompt):
        """Prefill computes one chunk, and decode begins to load."""
        computing, loading = self.send(prompt)
        self.prefill.step()
        run([self.decode], lambda: loading.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
        return computing, loading

    def computed_by_decode(self, request):
        """Runs both until nothing is held. The mock model has checked what was loaded."""
        drain(self.prefill, self.decode)
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        return self.decode.computed[request.request_id] - (request.num_output_tokens - 1)


class Chat:
    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode

    def begin(self, prompt, answer_tokens, **fields):
        """Returns the prompt with its answer, and decode's reply."""
        params = self.prefill.prefill(prompt, **fields)
        request = self.decode.add(prompt, params, max_tokens=answer_tokens, **fields)
        run([self.decode], request.is_finished)
        drain(self.prefill)
        assert self.prefill.scheduler.reset_prefix_cache()
        return list(request.all_token_ids), self.decode.params[request.request_id]

    def loaded_back(self, prompt, reply, **fields):
        """Runs the next turn on both. The mock model has checked what each loaded."""
        before = self.prefill.stat(LOADED, "connector=transfer")
        request = self.prefill.add(list(prompt), reply, max_tokens=1, **fields)
        run([self.prefill, self.decode], request.is_finished)
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        drain(self.decode)
        params = self.prefill.params[request.request_id]
        assert self.decode.decode(prompt, params, **fields) == 1
        pause(self.decode)
        drain(self.prefill, self.decode)
        return self.prefill.stat(LOADED, "connector=transfer") - before


def pause(instance):
    instance.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    run([instance], lambda: not instance.scheduler.has_requests())
    instance.scheduler.set_pause_state(PauseState.UNPAUSED)


class Listener:
    """Knows each medium's blocks from the events alone, each as an event for it alone would be."""

    def __init__(self, instance):
        self.instance, self.blocks = instance, {medium: {} for medium in ("GPU", *TIERS)}
        instance.scheduler.kv_event_publisher = mock.Mock(publish=self.hear)

    def hear(self, batch):
        for event in batch.events:
            if isinstance(event, BlockStored):
                self.blocks[event.medium] |= one_by_one(event)
            elif isinstance(event, BlockRemoved) and event.medium in TIERS:
                for block_hash in event.block_hashes:
                    del self.blocks[event.medium][event.group_idx, block_hash]

    def serve(self, prompt, **fields):
        self.instance.decode(prompt, **fields)
        flush(self.instance)


def one_by_one(event):
    parents, size = [event.parent_block_hash, *event.block_hashes], event.block_size
    # vLLM's own events also have the tokens of the states and windows that it does not keep.
    assert len(event.token_ids) == size * len(event.block_hashes) or event.medium == "GPU"
    ahead = event.lookahead_token_ids
    return {
        (event.group_idx, block_hash): msgspec.structs.replace(
            event,
            medium=None,
            block_hashes=[block_hash],
            parent_block_hash=parents[at],
            token_ids=list(event.token_ids[at * size : (at + 1) * size]),
            extra_keys=[event.extra_keys[at]],
            lookahead_token_ids=ahead and [ahead[at]],
        )
        for at, block_hash in enumerate(event.block_hashes)
    }

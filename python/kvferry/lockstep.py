"""Handoffs for a host that has no scheduler: each of its ranks runs the same loop, polls its own
share of a request, and goes on once all its ranks agree.

One thread uses a rank and its handoffs. Only `close` waits, and only for a copy that is running.
"""

import abc
import enum
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvferry._engine import Engine
from kvferry._errors import Error
from kvferry._events import (
    Claimed,
    ClaimFailed,
    Demanded,
    EngineFailed,
    Event,
    Failed,
    Found,
    Pulled,
    Released,
)
from kvferry._layout import Wanted
from kvferry._native import CudaEvent, Resolver, Ticket

__all__ = ["Consumer", "Handoff", "Producer", "Rank", "Receiving", "Sending", "Stage"]

Tables = Sequence[Sequence[int]]

_ENDINGS = {
    "given_up": "decode has given the request up, has another prompt in its room, or never came",
    "peer_lost": "decode, or one of prefill's own ranks, was lost",
}
# An engine takes ids of 1,024 bytes, and a client may choose a longer one.
_ID_CHARACTERS = 200
_REMEMBERED_NAMES = 1 << 16


class Stage(enum.IntEnum):
    """How far a rank's share has come. The request has come as far as the least of them."""

    FAILED = 0
    MEETING = 1
    READY = 2
    """A consumer may now pull, and a producer compute."""
    MOVING = 3
    DONE = 4


class Rank:
    """The base of `Producer` and `Consumer`. Register the rank's cache with its `engine`."""

    def __init__(self, engine: Engine, leader: Engine | None) -> None:
        self.engine = engine
        self.leader = leader
        """The engine that makes offers or claims, if it is here."""
        self._handoffs: dict[str, Handoff] = {}
        self._early: dict[str, Demanded] = {}
        self._uses = functools.lru_cache(_REMEMBERED_NAMES)(lambda _name: itertools.count())

    def set_fingerprint(self, facets: dict[str, str]) -> None:
        """Says what computes the KV from now on. Handoffs that are under way fail."""
        if self.leader:
            self.leader.set_fingerprint(facets)
        for handoff in self._handoffs.values():
            if handoff._stage != Stage.DONE:
                handoff.fail("the weights changed while it was under way")

    def _take_events(self, wait: bool = False) -> None:
        event = self.engine.wait() if wait else self.engine.poll()
        while event is not None and not isinstance(event, EngineFailed):
            if handoff := self._handoffs.get(event.request):
                handoff._hear(event)
            elif isinstance(event, Demanded):
                self._early[event.request] = event
            else:
                self._early.pop(event.request, None)
            event = self.engine.poll()
        # A rank hears of its own share, so the events of its instance tell it nothing.
        while self.leader and self.leader is not self.engine and self.leader.poll():
            pass
        if error := self.engine.failure() or (self.leader and self.leader.failure()):
            raise error


class Producer(Rank):
    """One of the `ranks` that compute a request. Rank 0 makes the offers and their attachments.

    `directory` is the `IP:PORT` of any engine that both sides can reach. `broadcast` returns,
    on every rank, what rank 0 has given it.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        rank: int,
        ranks: int,
        directory: str,
        broadcast: Callable[[str | None], str],
    ) -> None:
        # One endpoint shows all that its process counts.
        unmetered = {**config, "metrics_listen": None}
        leader = Engine(unmetered, role="scheduler", ranks=ranks) if rank == 0 else None
        joining = {**config, "scheduler": broadcast(leader.address if leader else None)}
        super().__init__(Engine(joining, role="rank", rank=rank, ranks=ranks), leader)
        self.directory = directory


class Consumer(Rank):
    """One of the `ranks` that load a request."""

    def __init__(self, config: Mapping[str, Any], ranks: int) -> None:
        engine = Engine(config)
        super().__init__(engine, engine)
        self.ranks = ranks
        self._resolver = Resolver()


class Handoff(abc.ABC):
    """One rank's share of a request. It is the base of `Sending` and `Receiving`."""

    def __init__(self, rank: Rank, name: str) -> None:
        self.failure: str | None = None
        """Why it has failed."""
        # Each name is counted by itself, so ranks agree even if they take requests in other orders.
        self._rank, self._name = rank, f"{name} {next(rank._uses(name))}"
        self._stage, self._is_using_blocks = Stage.MEETING, False
        rank._handoffs[self._name] = self

    def poll(self) -> Stage:
        """Raises the engine's error if that has failed, after which no block is safe to reuse."""
        self._rank._take_events()
        return Stage.FAILED if self.failure else self._stage

    def fail(self, cause: str) -> None:
        """Ends it on both sides, without waiting. An earlier cause stays."""
        self.failure = self.failure or cause
        self._stop()

    def close(self) -> None:
        """Ends it if need be, and returns once its blocks may be reused. Call it in every case."""
        if self._stage != Stage.DONE or self.failure:
            self.fail("it was closed before its end")
        while self._is_using_blocks:
            self._rank._take_events(wait=True)
        self._rank._handoffs.pop(self._name, None)

    def _attempt(self, call: Callable[[], object]) -> None:
        try:
            if not self.failure:
                call()
        except (Error, UnicodeError) as error:
            self.fail(str(error))

    @abc.abstractmethod
    def _hear(self, event: Event) -> None: ...

    @abc.abstractmethod
    def _stop(self) -> None: ...


class Sending(Handoff):
    """It is `READY` once a consumer has begun to pull. Every rank gives the same arguments."""

    def __init__(self, rank: Producer, request: str, room: str, tokens: int, digest: bytes) -> None:
        super().__init__(rank, f"{request[:_ID_CHARACTERS]} {room[:64]} {digest.hex()[:32]}")
        self._offered: Ticket | None = None
        self._ticket: Ticket | None = None
        self._unsaid: list[Callable[[Ticket], None]] = []

        def offer() -> None:
            if rank.leader:
                where = (rank.directory, room)
                self._offered = rank.leader.offer(
                    self._name, tokens, digest, None, in_lockstep=True, room=where
                )

        self._attempt(offer)
        if event := rank._early.pop(self._name, None):
            self._hear(event)

    def advance(self, tokens: int, blocks: Tables, after: CudaEvent | None = None) -> None:
        """The first `tokens` are final, once `after` has completed."""
        self._say(lambda ticket: self._rank.engine.advance(ticket, tokens, blocks, after=after))

    def complete(self, blocks: Tables, attachment: Callable[[], bytes]) -> None:
        """All of it is in `blocks`. Only rank 0 is asked for the attachment."""
        self._stage = Stage.MOVING
        if (leader := self._rank.leader) and (ticket := self._offered):
            self._attempt(lambda: leader.complete(ticket, [], attachment=attachment()))
        self._say(lambda ticket: self._rank.engine.complete(ticket, blocks))

    def poll(self) -> Stage:
        stage = super().poll()
        if stage == Stage.MOVING and self._ticket and not self._is_using_blocks:
            stage = self._stage = Stage.DONE
        return stage

    def _say(self, word: Callable[[Ticket], None]) -> None:
        """A later pipeline stage may be told to begin by the first, before it has its ticket."""
        self._rank._take_events()
        if self._ticket:
            self._attempt(functools.partial(word, self._ticket))
        else:
            self._unsaid.append(word)

    def _hear(self, event: Event) -> None:
        if isinstance(event, Demanded):
            self._ticket, self._is_using_blocks = event.ticket, True
            self._stage = max(self._stage, Stage.READY)
            while self._unsaid:
                self._attempt(functools.partial(self._unsaid.pop(0), event.ticket))
            if self.failure:
                self._stop()
        elif isinstance(event, Released):
            self._is_using_blocks = False
            if event.cause != "read":
                self.fail(_ENDINGS.get(event.cause, f"the offer has ended as `{event.cause}`"))

    def _stop(self) -> None:
        if self._rank.leader and self._offered:
            self._rank.leader.withdraw(self._offered)
        if self._ticket:
            self._rank.engine.withdraw(self._ticket)


class Receiving(Handoff):
    """It is `READY` once the offer is kept for this rank. No rank may pull until all are.

    `request` must be the same on every rank. The directory's host may be a name.
    """

    def __init__(
        self, rank: Consumer, request: str, directory: tuple[str, int], room: str, digest: bytes
    ) -> None:
        super().__init__(rank, request[:_ID_CHARACTERS])
        self.attachment = b""
        """What the producer has attached, once it is `DONE`."""
        self._claim_id: str | None = None
        self._pull: int | None = None

        def seek() -> None:
            if not self._claim_id and (host := rank._resolver.resolve(directory[0])):
                address = f"[{host}]:{directory[1]}" if ":" in host else f"{host}:{directory[1]}"
                party = (request, rank.ranks)
                self._claim_id = rank.engine.claim_by_key(
                    self._name, address, room, digest, party=party
                )

        self._seek = seek
        self._attempt(seek)

    def pull(self, wanted: Sequence[Wanted], after: CudaEvent | None = None) -> None:
        """Starts to load. Nothing is written until `after` has completed."""

        def pull() -> None:
            engine = self._rank.engine
            self._pull = engine.pull(self._claim, wanted, after=after, wait_for_attachment=True)
            self._stage, self._is_using_blocks = Stage.MOVING, True

        self._attempt(pull)

    def poll(self) -> Stage:
        self._attempt(self._seek)
        return super().poll()

    def _hear(self, event: Event) -> None:
        match event:
            case Found(claim=claim):
                self._claim = claim
            case Claimed():
                self._stage = Stage.READY
            case ClaimFailed(error=error) if self._pull is None:
                self.fail(str(error))
            case Failed(error=error):
                self._is_using_blocks = False
                self.fail(str(error))
            case Pulled(attachment=attachment):
                self._stage, self._is_using_blocks = Stage.DONE, False
                self.attachment = attachment or b""

    def _stop(self) -> None:
        if self._pull is not None:
            self._rank.engine.cancel(self._pull)
        if self._claim_id:
            self._rank.engine.abandon(self._claim_id)

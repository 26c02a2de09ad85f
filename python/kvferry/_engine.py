"""The engine, with what is best said in Python: its config, `with` and `await`."""

import os
from typing import Literal, Self

from kvferry import _config, _logs, _native
from kvferry._events import Event


class Engine(_native.Engine):
    """One rank's kvferry, or a scheduler's. Any thread may call it.

    `config` has the keys of a config file, or is the path of one. An engine is `solo`, which is
    the scheduler and the only rank in one; or the `scheduler` of `ranks`; or one `rank` of them.

    Offers, claims and pulls return at once, and end with an event. The calls that wait release
    the GIL.
    """

    def __new__(
        cls,
        config: _config.Config | None = None,
        *,
        role: Literal["solo", "scheduler", "rank"] = "solo",
        rank: int = 0,
        ranks: int = 1,
        secret: bytes | None = None,
    ) -> Self:
        _logs.forward()
        return super().__new__(cls, config, role, rank, ranks, secret)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def counter(self, name: str, **labels: str) -> int:
        """The sum of the counters of that name that have these labels."""
        return sum(
            value
            for found, found_labels, value in self._counters()
            if found == name and labels.items() <= set(found_labels)
        )

    async def next_event(self) -> Event | None:
        """The next event, or `None` once the engine has stopped.

        Cancelling the wait loses no event.
        """
        while not self.has_stopped():
            if (event := self.poll()) is not None:
                return event
            await self._readable()
        return self.poll()

    async def _readable(self) -> None:
        import asyncio  # Slow to import, and most hosts never get here.

        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        # A loop keeps one reader for each descriptor, and several tasks may wait.
        descriptor = os.dup(self.fileno())
        try:
            loop.add_reader(descriptor, readable.set)
            await readable.wait()
        finally:
            loop.remove_reader(descriptor)
            os.close(descriptor)

"""From each rank's completions to the instance's."""

from kvferry.connectors._results import Completion


class Tally:
    """Counts the completions of `ranks`, for a host that does not do so itself."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._open: dict[str, tuple[int, Completion]] = {}

    def add(self, completion: Completion) -> Completion | None:
        """Takes one rank's completion, and gives the instance's with the last.

        A load has failed if it failed on any rank.
        """
        seen, so_far = self._open.pop(completion.request, (0, completion))
        if so_far.outcome == "load_failed":
            completion = so_far
        if seen + 1 >= self._ranks:
            return completion
        self._open[completion.request] = (seen + 1, completion)
        return None

    @property
    def is_empty(self) -> bool:
        """Whether no completion still waits for a rank."""
        return not self._open

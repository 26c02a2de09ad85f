"""Runs commands against a deadline, and saves each result as it comes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

ROOT = Path(__file__).resolve().parent.parent
NIXL_ARCHIVE = ROOT / f"nixl-{sysconfig.get_python_version()}.tar.xz"


@dataclass
class Result:
    step: str
    name: str
    verdict: Literal["passed", "FAILED", "not run"]
    detail: str = ""
    seconds: float = 0.0
    records: list[dict[str, Any]] = field(default_factory=list)
    """The lines of JSON that it printed."""


class Runner:
    def __init__(
        self,
        unpacked: Path,
        out: Path,
        is_rehearsal: bool,
        seconds: float,
        summarise: Callable[[list[Result], bool], str],
    ) -> None:
        self.bin, self.is_rehearsal = unpacked / "bin", is_rehearsal
        self.results: list[Result] = []
        self._out, self._summarise, self._deadline = out, summarise, time.monotonic() + seconds
        path = filter(None, [str(unpacked / "site"), os.environ.get("PYTHONPATH")])
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONUNBUFFERED": "1",
            "RUST_BACKTRACE": "0",
            "KVFERRY_TEST_SYSTEM_DRIVER": "1",
        }
        out.mkdir(parents=True, exist_ok=True)
        for name in ("results.jsonl", "log.txt"):
            (out / name).write_text("")

    def run(
        self,
        step: str,
        name: str,
        command: Sequence[str | Path],
        seconds: float,
        *,
        needs: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
        prints: Sequence[str] = ("{",),
    ) -> None:
        """Passes if the command succeeds in time, and has printed each of `prints`."""
        if lacking := [need for need in needs if not self._has(need)]:
            # Only a rehearsal may go without something.
            verdict: Literal["not run", "FAILED"] = "not run" if self.is_rehearsal else "FAILED"
            return self._save(Result(step, name, verdict, f"it needs {' and '.join(lacking)}"))
        start = time.monotonic()
        left = self._deadline - start
        if left < 1:
            return self._save(Result(step, name, "FAILED", "no time was left for it"))
        limit = left if self.is_rehearsal else min(seconds, left)
        trouble, output = self._execute(command, limit, variables or {})
        with (self._out / "log.txt").open("a") as log:
            log.write(f"\n== {step}, {name}: {' '.join(map(str, command))}\n{output}")
        if not trouble and (missing := [text for text in prints if text not in output]):
            trouble = f"it did not print {missing[0]!r}"
        last_words = output.strip().rpartition("\n")[2][-200:]
        detail = f"{trouble}: {last_words}" if trouble else ""
        seconds = round(time.monotonic() - start, 1)
        records = _records(output)
        return self._save(
            Result(step, name, "FAILED" if trouble else "passed", detail, seconds, records)
        )

    def _has(self, need: str) -> bool:
        match need:
            case "a GPU":
                return not self.is_rehearsal
            case "compute-sanitizer":
                return shutil.which(need) is not None
            case "NIXL for this Python":
                return NIXL_ARCHIVE.exists()
        return find_spec(need) is not None

    def _execute(
        self, command: Sequence[str | Path], seconds: float, variables: Mapping[str, str]
    ) -> tuple[str, str]:
        """What went wrong, if anything, and the output. No process of the command is left."""
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self._environment | dict(variables),
                process_group=0,
            )
            try:
                status = process.wait(seconds)
                trouble = f"exit status {status}" if status else ""
            except subprocess.TimeoutExpired:
                trouble = f"stopped after {seconds:.0f} s"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.poll()
            output.seek(0)
            return trouble, output.read()

    def _save(self, result: Result) -> None:
        self.results.append(result)
        with (self._out / "results.jsonl").open("a") as file:
            file.write(json.dumps(asdict(result)) + "\n")
        (self._out / "summary.md").write_text(self._summarise(self.results, self.is_rehearsal))
        line = (
            f"{result.step}, {result.name}: {result.verdict} ({result.seconds} s) {result.detail}"
        )
        print(line, file=sys.stderr, flush=True)


def _records(output: str) -> list[dict[str, Any]]:
    records = []
    for line in output.splitlines():
        # A command that was stopped may have left half a line.
        with contextlib.suppress(ValueError):
            records += [json.loads(line)] if line.startswith("{") else []
    return records

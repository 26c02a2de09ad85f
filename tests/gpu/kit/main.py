"""Checks and times kvferry on this machine's GPU, within eight minutes and with no network."""

import argparse
import sys
import tarfile
import tempfile
from pathlib import Path

from runner import NIXL_ARCHIVE, ROOT, Runner
from steps import STEPS
from summary import summarise

# Leaves time to unpack, and to end the last command.
SECONDS = 460


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    rehearse = "run all that needs no GPU, briefly; for use under tests/gpu/standin"
    parser.add_argument("--rehearse", action="store_true", help=rehearse)
    out = "where results.jsonl, summary.md and log.txt go (default: results, in the kit)"
    parser.add_argument("--out", type=Path, default=ROOT / "results", metavar="DIR", help=out)
    only = f"the steps to run, of: {', '.join(STEPS)} (default: all)"
    parser.add_argument(
        "--only", nargs="+", choices=STEPS, default=STEPS, metavar="STEP", help=only
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="kvferry-kit-") as unpacked:
        try:
            # A rehearsal is not short of time, but may have a slow machine.
            seconds = SECONDS * (8 if arguments.rehearse else 1)
            runner = Runner(Path(unpacked), arguments.out, arguments.rehearse, seconds, summarise)
            for archive in (ROOT / "kvferry.tar.xz", *filter(Path.exists, [NIXL_ARCHIVE])):
                with tarfile.open(archive) as files:
                    files.extractall(unpacked, filter="tar")
        except OSError as error:
            sys.exit(f"run: {error}")
        for name in arguments.only:
            STEPS[name](runner)
    print("\n" + summarise(runner.results, arguments.rehearse))
    return any(result.verdict == "FAILED" for result in runner.results)


if __name__ == "__main__":
    sys.exit(main())

"""Times kvferry beside NIXL, Mooncake and bare system calls, and prints tables in Markdown.

Every round runs each contender once on each workload, in fresh processes and in a new order. A
peer's setting that is far behind the best after two rounds is left out of the rest. Set
KVFERRY_WHEEL to time a wheel that is already built.
"""

import argparse
import json
import os
import platform
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

import chart
from contenders import CONTENDERS, CORES, Contender
from results import Results, figure
from workloads import ALL_WORKLOADS, WORKLOADS

RUN_TIMEOUT_S = 300


class RunError(Exception):
    """A contender did not move the right bytes."""


def measure(contender: Contender, workload: str) -> float:
    """GB/s at the median pull of one run."""
    command = contender.command(workload)
    try:
        run = subprocess.run(command, capture_output=True, text=True, timeout=RUN_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(error) from error
    lines = [line for line in run.stdout.splitlines() if line.startswith("{")]
    if run.returncode != 0 or not lines:
        raise RunError(f"exit status {run.returncode}: {run.stderr.strip()[-500:]}")
    result = json.loads(lines[-1])
    if not result["verified"] or result["bytes"] != ALL_WORKLOADS[workload].payload_bytes:
        raise RunError(f"wrong bytes: {result}")
    return float(result["bytes"] / result["median_ms"] / 1e6)


def chosen_from(known: Iterable[str]) -> Callable[[str], list[str]]:
    def parse(patterns: str) -> list[str]:
        for pattern in patterns.split(","):
            if not any(fnmatch(name, pattern) for name in known):
                raise argparse.ArgumentTypeError(f"{pattern!r} is none of {', '.join(known)}")
        return [name for name in known if any(fnmatch(name, p) for p in patterns.split(","))]

    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benches/compare", description=__doc__)
    for flag, known, default in (
        ("--workloads", ALL_WORKLOADS, ",".join(WORKLOADS)),
        ("--contenders", CONTENDERS, "*"),
    ):
        names = f"names or patterns, between commas, of: {', '.join(known)} (default: {default})"
        parser.add_argument(flag, type=chosen_from(known), default=default, help=names)
    parser.add_argument("--rounds", type=int, default=5, help="runs of each (default: 5)")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="also draw the results")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if arguments.chart and not arguments.chart.parent.is_dir():
        parser.error(f"there is no folder {arguments.chart.parent} for the chart")
    return arguments


def machine() -> str:
    fields = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    models = (value.strip() for key, _, value in fields if key.strip() == "model name")
    return (
        f"{CORES} cores of {next(models, platform.machine())}, Linux {platform.release()}; "
        f"TCP with {os.environ['CONGESTION_CONTROL']}; "
        f"NIXL {version('nixl-cu12')}, Mooncake {version('mooncake-transfer-engine-non-cuda')}"
    )


def main() -> int:
    arguments = parse_arguments()
    results, failures = Results(arguments.workloads), 0
    for number in range(1, arguments.rounds + 1):
        for workload in arguments.workloads:
            names = random.Random(number).sample(arguments.contenders, len(arguments.contenders))
            for name in names:
                contender = CONTENDERS[name]
                if workload not in contender.workloads or results.is_outrun(contender, workload):
                    continue
                began = time.monotonic()
                try:
                    speed = measure(contender, workload)
                    results.speeds[name, workload].append(speed)
                    outcome = f"{figure(speed)} GB/s, in {time.monotonic() - began:.1f} s"
                except RunError as error:
                    failures += 1
                    outcome = f"FAILED, {error}"
                print(f"round {number}, {workload}, {name}: {outcome}", file=sys.stderr)

    tables = [results.speed_table(), results.ratio_table(), results.settings_table()]
    print(f"Host memory, rounds: {arguments.rounds}. {machine()}.", *tables, sep="\n\n")
    if arguments.chart:
        arguments.chart.write_text(chart.svg(results))
    if failures:
        print(f"\nRuns that failed, and are left out above: {failures}.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

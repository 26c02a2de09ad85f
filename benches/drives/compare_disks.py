"""Times kvferry's disk tier beside fio and LMCache, or opens a store of a million blocks."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import opening

FIO_MIB = 1024
# An engine, MiB a call, its queue's depth, threads, and whether its buffers lie on huge pages.
# Drives differ in what they like, so the others are held against the best of these.
FIO_SETUPS = {
    "libaio, 32 x 1 MiB": ("libaio", 1, 32, 1, False),
    "libaio, 32 x 1 MiB, huge pages": ("libaio", 1, 32, 1, True),
    "4 threads x 4 MiB, huge pages": ("psync", 4, 1, 4, True),
}


class Shape(NamedTuple):
    """A workload's request in LMCache's chunks of 256 tokens, and how often a run times it."""

    chunks: int
    chunk_kib: int
    repeats: int


WORKLOADS = {"long": Shape(32, 32768, 1), "chat": Shape(8, 7168, 15)}


class Rates(NamedTuple):
    """In GB/s."""

    load: float
    save: float


def json_of(*command: object) -> Any:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return json.loads(done.stdout[done.stdout.index("{") :])


def fio(setup: str, folder: Path) -> Rates:
    """Writes a new file whose space is taken beforehand, and reads it back, as the store does."""
    engine, block_mib, depth, jobs, has_huge_pages = FIO_SETUPS[setup]
    share = FIO_MIB // jobs
    command = (
        f"env GLIBC_TUNABLES=glibc.malloc.hugetlb={has_huge_pages:d} fio --iomem_align=2M "
        f"--name=drive --direct=1 --ioengine={engine} --bs={block_mib}M "
        f"--iodepth={depth} --numjobs={jobs} --size={share}M --offset_increment={share}M --thread "
        "--group_reporting --output-format=json"
    ).split()
    with (folder / "fio").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, FIO_MIB << 20)
    # To fio, a colon separates two files.
    command.append("--filename=" + str(folder / "fio").replace(":", "\\:"))
    save, load = (
        json_of(*command, f"--rw={way}")["jobs"][0][way]["bw_bytes"] / 1e9
        for way in ("write", "read")
    )
    return Rates(load, save)


def kvferry(workload: str, folder: Path) -> Rates:
    flags = f"--workload {workload} --rounds {WORKLOADS[workload].repeats} --tier disk --json"
    result = json_of(os.environ["KVFERRY"], "bench", *flags.split(), "--dir", folder)
    return Rates(result["gb_per_s"], result["save_gb_per_s"])


def lmcache(workload: str, folder: Path) -> Rates:
    """Its native back end, with direct I/O. It keeps no checksums."""
    chunks, chunk_kib, repeats = WORKLOADS[workload]
    adapter = {"type": "fs_native", "base_path": str(folder), "use_odirect": True, "num_workers": 8}
    # It may report its use over the network, so it gets none.
    isolate = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
    flags = (
        f"--num-keys {chunks} --data-size-kb {chunk_kib} --rounds {repeats} "
        "--l1-align-bytes 4096 --format json"
    )
    command = ["lmcache", "bench", "l2", "--l2-adapter", json.dumps(adapter), *flags.split()]
    report = folder / "report.json"
    done = subprocess.run(
        [*isolate, *command, "--output", report], capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"LMCache failed; --no-lmcache leaves it out:\n{done.stdout}{done.stderr}")
    sections = json.loads(report.read_text())["metrics"].values()
    by_name = {section.get("operation"): section for section in sections}

    def rate(operation: str) -> float:
        section = by_name[operation]
        if section["total_success"] != section["total_keys"]:
            sys.exit(f"LMCache lost some chunks: {section}")
        return float(chunks * chunk_kib * 1024 / section["duration_p50_ms"] / 1e6)

    return Rates(rate("Load"), rate("Store"))


def compare(parent: Path, rounds: int, with_lmcache: bool) -> None:
    contenders: dict[str, Callable[[Path], Rates]] = {
        f"fio, {setup}": partial(fio, setup) for setup in FIO_SETUPS
    }
    for workload in WORKLOADS:
        contenders[f"kvferry, `{workload}`"] = partial(kvferry, workload)
        if with_lmcache:
            contenders[f"LMCache, `{workload}`"] = partial(lmcache, workload)
    runs = defaultdict(list)
    for index in range(rounds):
        for name in list(contenders)[:: -1 if index % 2 else 1]:
            with tempfile.TemporaryDirectory(prefix="kvferry-scratch-", dir=parent) as folder:
                runs[name].append(contenders[name](Path(folder)))
            print(f"round {index + 1}: {name}: {runs[name][-1]}", file=sys.stderr)

    def cells(name: str, way: int) -> str:
        rates = [run[way] for run in runs[name]]
        best = max(median(run[way] for run in runs[f"fio, {setup}"]) for setup in FIO_SETUPS)
        middle = median(rates)
        return f"{middle:.2f} ({min(rates):.2f} to {max(rates):.2f}) | {middle / best:.0%}"

    print("| | Load, GB/s | Of fio's best | Save, GB/s | Of fio's best |\n|---|---|---|---|---|")
    for name in contenders:
        print(f"| {name} | {cells(name, 0)} | {cells(name, 1)} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/disk", description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="on a drive with 5 GB free")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each (default: 5)")
    parser.add_argument("--no-lmcache", action="store_true", help="leave LMCache out")
    parser.add_argument("--open", action="store_true", help="open a store, and compare nothing")
    parser.add_argument("--blocks", type=int, default=1_000_000, help="in the store to open")
    args = parser.parse_args()
    if not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    if min(args.rounds, args.blocks) < 1:
        parser.error("--rounds and --blocks must be at least 1")
    if args.open:
        with tempfile.TemporaryDirectory(prefix="kvferry-scratch-", dir=args.folder) as folder:
            opening.measure(Path(folder).resolve(), args.blocks, args.rounds)
    else:
        compare(args.folder.resolve(), args.rounds, not args.no_lmcache)


if __name__ == "__main__":
    main()

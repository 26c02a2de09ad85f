"""How long a new process takes to load its first block from a large store, and in what memory."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

# A block takes one page on the disk.
MODEL = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 1}
BLOCK_TOKENS = 16
# A budget of 16 MiB makes files of 128 blocks, as many as a real one has of Llama-3.1-8B's. So the
# store has as many files to open, and is put together from many such folders.
PART_SIZE, PART_BLOCKS = "16MiB", 24 * 128


def replay(work: Path, store: Path, size: str, blocks: range) -> tuple[int, float, float]:
    """Serves one prompt. Returns its tokens from the disk, and the process's seconds and MiB."""
    prompt = {"input_length": len(blocks) * BLOCK_TOKENS, "hash_ids": list(blocks)}
    disk = {"path": str(store), "size": size}
    offload = {"kind": "offload", "size": "64MiB", "disk": disk, "load_timeout": "1m"}
    inputs = {"trace": prompt, "model.json": MODEL, "stack.json": {"connectors": [offload]}}
    for name, content in inputs.items():
        (work / name).write_text(json.dumps(content))
    flags = f"trace --model model.json --config stack.json --chunk-tokens {BLOCK_TOKENS} --json"
    command = [os.path.abspath(os.environ["KVFERRY"]), "replay", *flags.split()]
    start = time.monotonic()
    with subprocess.Popen(command, cwd=work, stdout=subprocess.PIPE) as process:
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start
        if status != 0:
            sys.exit("kvferry replay failed")
        tokens = json.loads(process.communicate()[0])["tokens"]
    return tokens["disk"], seconds, usage.ru_maxrss / 1024


def measure(work: Path, blocks: int, rounds: int) -> None:
    store, part = work / "store", work / "part"
    store.mkdir()
    for first in range(0, blocks, PART_BLOCKS):
        last = range(first, min(first + PART_BLOCKS, blocks))
        replay(work, part, PART_SIZE, last)
        for file in list(part.iterdir()):
            file.rename(store / file.name)
        print(f"\rwrote {last.stop:,} of {blocks:,} blocks", end="", file=sys.stderr)
    held = json.loads(subprocess.check_output([os.environ["KVFERRY"], "store", store, "--json"]))
    print(f"\nThe store has {held['blocks']:,} blocks in {held['files']:,} files.")
    for _ in range(rounds):
        # The store reads with direct I/O, so every round finds its tables on the drive.
        tokens, seconds, mebibytes = replay(work, store, "1TiB", last[:1])
        if tokens != BLOCK_TOKENS:
            sys.exit("the new process did not find its block")
        print(f"{seconds:.2f} s and {mebibytes:.0f} MiB")

"""Times `kvferry fingerprint` on a checkpoint with the tensors of DeepSeek-V3.

The files are sparse, so they take next to no room, and reading a hole costs the disk nothing.
With --solid every tensor is written, cut to a size that is sampled in as many reads.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FILES, LAYERS, DENSE_LAYERS, EXPERTS, HIDDEN, VOCABULARY = 163, 61, 3, 256, 7168, 129280
ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
SOLID_BYTES = 128 << 10
ROUNDS = 5

Tensor = tuple[str, str, list[int]]


def linear(name: str, rows: int, columns: int) -> Iterator[Tensor]:
    yield f"{name}.weight", "F8_E4M3", [rows, columns]
    yield f"{name}.weight_scale_inv", "F32", [math.ceil(rows / 128), math.ceil(columns / 128)]


def mlp(name: str, width: int) -> Iterator[Tensor]:
    yield from linear(f"{name}.gate_proj", width, HIDDEN)
    yield from linear(f"{name}.up_proj", width, HIDDEN)
    yield from linear(f"{name}.down_proj", HIDDEN, width)


def layer(name: str, dense: bool) -> Iterator[Tensor]:
    for norm in ("input_layernorm", "post_attention_layernorm"):
        yield f"{name}.{norm}.weight", "BF16", [HIDDEN]
    yield f"{name}.self_attn.q_a_layernorm.weight", "BF16", [1536]
    yield f"{name}.self_attn.kv_a_layernorm.weight", "BF16", [512]
    yield from linear(f"{name}.self_attn.q_a_proj", 1536, HIDDEN)
    yield from linear(f"{name}.self_attn.q_b_proj", 24576, 1536)
    yield from linear(f"{name}.self_attn.kv_a_proj_with_mqa", 576, HIDDEN)
    yield from linear(f"{name}.self_attn.kv_b_proj", 32768, 512)
    yield from linear(f"{name}.self_attn.o_proj", HIDDEN, 16384)
    if dense:
        yield from mlp(f"{name}.mlp", 18432)
        return
    yield f"{name}.mlp.gate.weight", "BF16", [EXPERTS, HIDDEN]
    yield f"{name}.mlp.gate.e_score_correction_bias", "F32", [EXPERTS]
    yield from mlp(f"{name}.mlp.shared_experts", 2048)
    for expert in range(EXPERTS):
        yield from mlp(f"{name}.mlp.experts.{expert}", 2048)


def tensors() -> Iterator[Tensor]:
    yield "model.embed_tokens.weight", "BF16", [VOCABULARY, HIDDEN]
    for index in range(LAYERS + 1):  # The last predicts a further token.
        yield from layer(f"model.layers.{index}", index < DENSE_LAYERS)
    yield "model.norm.weight", "BF16", [HIDDEN]
    yield "lm_head.weight", "BF16", [VOCABULARY, HIDDEN]


def write(path: Path, shard: list[Tensor], solid: bool) -> None:
    header, end = {}, 0
    for name, dtype, shape in shard:
        if solid and math.prod(shape) * ITEM_BYTES[dtype] > SOLID_BYTES:
            shape = [SOLID_BYTES // ITEM_BYTES[dtype]]
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        if solid:
            file.write(b"\x01" * end)
        file.truncate(8 + len(text) + end)


def write_checkpoint(folder: Path, solid: bool) -> None:
    everything = list(tensors())
    index: dict[str, str] = {}
    for number in range(FILES):
        shard = everything[
            len(everything) * number // FILES : len(everything) * (number + 1) // FILES
        ]
        name = f"model-{number + 1:05}-of-{FILES:06}.safetensors"
        write(folder / name, shard, solid)
        index |= {tensor[0]: name for tensor in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def evict(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kvferry", default="kvferry", help="the executable")
    parser.add_argument("--dir", help="a folder on the file system to measure")
    parser.add_argument("--solid", action="store_true", help="write 6 GB, and no holes")
    args = parser.parse_args()

    def run(folder: Path, cold: bool) -> Any:
        if cold:
            evict(folder)
        before = children_cpu_seconds()
        printed = subprocess.check_output([args.kvferry, "fingerprint", folder, "--json"])
        return json.loads(printed) | {"cpu": children_cpu_seconds() - before}

    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        write_checkpoint(Path(folder), args.solid)
        for cache, cold in (("cold", True), ("warm", False)):
            runs = [run(Path(folder), cold) for _ in range(ROUNDS)]
            seconds, first = [each["seconds"] for each in runs], runs[0]
            print(
                f"{cache}: median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s, "
                f"{statistics.median(each['cpu'] for each in runs):.2f} s of CPU; "
                f"{first['hashed_bytes'] / 1e6:.0f} MB of {first['bytes'] / 1e9:.1f} GB, "
                f"{first['tensors']} tensors in {first['files']} files"
            )


if __name__ == "__main__":
    main()

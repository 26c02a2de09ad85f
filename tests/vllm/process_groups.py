"""Prints what the adapter learns on each of four ranks that vLLM's own code has grouped."""

import json
import multiprocessing
import tempfile
from dataclasses import asdict
from types import SimpleNamespace

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state

from kvferry.vllm import parallel

RANKS, PCP = 4, 2


def answers(rank, meeting_place):
    found = {}
    with set_current_vllm_config(VllmConfig()):
        parallel_state.init_distributed_environment(RANKS, rank, meeting_place, rank, "gloo")
        for tp, dcp in (2, 1), (2, 2), (2, 4), (1, 1):
            sizes = SimpleNamespace(
                tensor_parallel_size=tp,
                prefill_context_parallel_size=PCP,
                decode_context_parallel_size=dcp,
            )
            parallel_state.initialize_model_parallel(tp, RANKS // tp // PCP, PCP, dcp)
            found[f"tp{tp} pcp{PCP} dcp{dcp}"] = asdict(parallel.own_coordinates(sizes)) | {
                "from_rank_0": parallel.from_rank_0(rank),
                "with_replicas": parallel.with_those_of_replicas(sizes, [rank]),
            }
            parallel_state.destroy_model_parallel()
    return found


if __name__ == "__main__":
    # Forked, so that vLLM is imported once.
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(RANKS) as pool:
        ranks = pool.starmap(
            answers, [(rank, f"file://{folder}/store") for rank in range(RANKS)], 1
        )
    print(json.dumps({name: [rank[name] for rank in ranks] for name in ranks[0]}))

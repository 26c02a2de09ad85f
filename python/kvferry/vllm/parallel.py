"""Where a rank stands among vLLM's process groups, and what the ranks tell each other."""

from dataclasses import dataclass

from vllm.config import ParallelConfig
from vllm.distributed import parallel_state


@dataclass(frozen=True)
class Coordinates:
    rank: int
    """Among all of the instance's ranks, in vLLM's order."""
    tp_rank: int
    dcp_rank: int


def count_ranks(parallel: ParallelConfig) -> int:
    """Prefill context parallelism adds ranks. Decode context parallelism uses those there are."""
    stage = parallel.prefill_context_parallel_size * parallel.tensor_parallel_size
    return int(parallel.pipeline_parallel_size * stage)


def own_coordinates(parallel: ParallelConfig) -> Coordinates:
    pcp_size, dcp_size = (
        parallel.prefill_context_parallel_size,
        parallel.decode_context_parallel_size,
    )
    stage = parallel_state.get_pp_group().rank_in_group
    pcp_rank = parallel_state.get_pcp_group().rank_in_group if pcp_size > 1 else 0
    tp_rank = parallel_state.get_tensor_model_parallel_rank()
    return Coordinates(
        rank=(stage * pcp_size + pcp_rank) * parallel.tensor_parallel_size + tp_rank,
        tp_rank=tp_rank,
        dcp_rank=parallel_state.get_dcp_group().rank_in_group if dcp_size > 1 else 0,
    )


def from_rank_0(value: object) -> object:
    """All ranks must call it."""
    within_replica = parallel_state.get_tp_group().broadcast_object(value)
    within_stage = parallel_state.get_pcp_group().broadcast_object(within_replica)
    return parallel_state.get_pp_group().broadcast_object(within_stage)


def with_those_of_replicas(parallel: ParallelConfig, messages: list[bytes]) -> list[bytes]:
    """Adds the messages of the prefill context ranks that hold the same KV. All must call it."""
    replicas = parallel.prefill_context_parallel_size
    if replicas == 1 or parallel.decode_context_parallel_size > 1:
        return messages
    group = parallel_state.get_pcp_group()
    return [each for src in range(replicas) for each in group.broadcast_object(messages, src)]

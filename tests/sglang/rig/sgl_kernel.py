"""Stands in for SGLang's compiled kernels. On a CPU it imports many, and calls only those here.

They are EAGLE's, for drafts that are a chain: `--speculative-eagle-topk 1`.
"""

import torch


def spans(rows, starts, ends):
    """The row and the column of each token."""
    columns = [torch.arange(start, end) for start, end in zip(starts, ends, strict=True)]
    return rows.repeat_interleave(ends - starts), torch.cat(columns)


def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, width):
    rows, columns = spans(rows, starts, ends)
    table[rows, columns] = slots[: len(rows)].to(table.dtype)


def assign_extend_cache_locs_cpu(rows, table, starts, ends, slots, width):
    rows, columns = spans(rows, starts, ends)
    slots[: len(rows)] = table[rows, columns]


def assign_draft_cache_locs_contiguous_cpu(rows, table, lengths, slots, width, topk, count):
    assign_extend_cache_locs_cpu(rows, table, lengths, lengths + topk * count, slots, width)


def build_tree_kernel_efficient_cpu(
    parents, chosen, lengths, mask, positions, index, child, sibling, topk, *_
):
    assert topk == 1
    chain = torch.arange(index.shape[1])
    positions[:] = (lengths[:, None] + chain).flatten()
    index[:] = torch.arange(index.numel()).view_as(index)
    child[:, :-1] = chain[1:]


def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, **rest):
    index, wanted = rest["retrive_index"], rest["target_predict"]
    accept_token_num[:] = (candidates[:, 1:] == wanted[:, :-1]).cumprod(1).sum(1)
    for request, accepted in enumerate(accept_token_num.tolist()):
        taken = index[request, : accepted + 1]
        accept_index[request, : accepted + 1] = taken
        predicts[taken] = wanted[request, : accepted + 1].to(predicts.dtype)


def fill_bonus_tokens_cpu(tokens, lengths, bonus, stride):
    bonus[:] = tokens.flatten()[torch.arange(len(lengths)) * stride + lengths - 1]


def copy_all_layer_kv_cache_cpu(pointers, strides, targets, sources):
    assert torch.equal(targets, sources), "the tokens of a chain are accepted where they lie"


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"the CPU rig has no kernel {name}")

    return missing

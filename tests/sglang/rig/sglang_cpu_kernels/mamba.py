"""The four kernels of a Mamba2 layer, a token at a time. They take no snapshots within a chunk."""

import itertools
import sys

import torch
from torch.nn import functional


def convolve(window, weight, bias):
    return functional.silu(functional.conv1d(window, weight[:, None], bias, groups=len(weight)))


def causal_conv1d_fn(
    x, weight, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **_
):
    outputs = []
    for request, (start, end) in enumerate(itertools.pairwise(query_start_loc.tolist())):
        state = conv_states[cache_indices[request]]
        if not has_initial_state[request]:
            state.zero_()
        window = torch.cat([state.to(x.dtype), x[:, start:end]], 1)
        outputs.append(convolve(window, weight, bias))
        state.copy_(window[:, -state.shape[1] :])
    return torch.cat(outputs, 1).T.contiguous().T


def causal_conv1d_update(x, states, weight, bias, activation, *, conv_state_indices):
    window = torch.cat([states[conv_state_indices].to(x.dtype), x[..., None]], -1)
    states[conv_state_indices] = window[..., 1:].to(states.dtype)
    return convolve(window, weight, bias)[..., 0]


def step(state, x, dt, a, b, c, d):
    """`state` is `[..., heads, dim, size]`, and `b` and `c` have a row for each group of heads."""
    b, c = (each.repeat_interleave(x.shape[-2] // each.shape[-2], -2) for each in (b, c))
    dt = functional.softplus(dt)[..., None]
    state = state * torch.exp(dt * a) + dt * x[..., None] * b[..., None, :]
    return state, (state * c[..., None, :]).sum(-1) + d * x


def mamba_chunk_scan_combined(x, dt, a, b, c, *, dt_bias, cu_seqlens, initial_states, out, **rest):
    states = []
    dt, a, d = (dt[0] + dt_bias)[..., None], a[:, None, None], rest["D"][:, None]
    for request, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        state = 0 if initial_states is None else initial_states[request]
        for at in range(start, end):
            state, out[0, at] = step(state, x[0, at], dt[at], a, b[0, at], c[0, at], d)
        states.append(state)
    return None, torch.stack(states).to(rest["state_dtype"]), None


def selective_state_update(states, x, dt, a, b, c, d, *, dt_bias, state_batch_indices, out, **_):
    state, out[:] = step(states[state_batch_indices], x, dt + dt_bias, a, b, c, d)
    states[state_batch_indices] = state.to(states.dtype)


def register():
    import sgl_kernel
    from sglang.srt.layers.attention.mamba import mamba

    # Other kinds of recurrent layer look their kernels up as soon as any kind is used.
    sys.modules["sgl_kernel.mamba"] = sgl_kernel
    for name in ("fused_gdn_gating_cpu", "fused_sigmoid_gating_delta_rule_update_cpu"):
        setattr(torch.ops.sgl_kernel, name, getattr(sgl_kernel, name))

    kernels = causal_conv1d_fn, causal_conv1d_update, selective_state_update
    for kernel in (*kernels, mamba_chunk_scan_combined):
        setattr(mamba, kernel.__name__, kernel)
    mamba.causal_conv1d_fn_triton = causal_conv1d_fn
    mamba.causal_conv1d_update_triton = causal_conv1d_update

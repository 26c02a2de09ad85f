"""Plain torch in place of the C++ kernels that vLLM's wheel on PyPI lacks on a CPU.

The scheduler, the cache manager, the model runner and the connectors stay stock. KV is stored as
the GPU back ends store it: `[blocks, heads, tokens, K then V]`, in any stride order.
"""

import contextlib
import itertools
import os
import time
from pathlib import Path

import torch
from torch.nn import functional

# Looked up when a layer is built, and never called, since the servers turn custom ops off.
UNUSED_OPS = (
    "silu_and_mul",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gelu_new",
    "gelu_fast",
    "gelu_quick",
    "mul_and_silu",
    "relu_squared",
    "relu2_no_mul",
)


def store_kv(self, layer, key, value, cache, slots):
    if cache.numel():
        rows = (slots >= 0).nonzero()[:, 0]
        slots, block_size = slots[rows], cache.shape[2]
        cache[slots // block_size, :, slots % block_size] = torch.cat([key[rows], value[rows]], -1)


def is_gated(layer, end):
    """The file that KVFERRY_TEST_GATE names holds a token and a layer, at which a step waits."""
    with contextlib.suppress(KeyError, FileNotFoundError):
        token, index = Path(os.environ["KVFERRY_TEST_GATE"]).read_text().split()
        return end > int(token) and f".layers.{index}." in layer.layer_name
    return False


def load_kv(self, cache, table, positions):
    """Under decode context parallelism, each token comes from the rank that has it."""
    from vllm.distributed import get_dcp_group

    block_size, ranks = cache.shape[2], self.dcp_world_size
    interleave = self.parallel_config.cp_kv_cache_interleave_size
    turns = positions // interleave
    own = turns // ranks * interleave + positions % interleave
    kv = cache[table[own // block_size], :, own % block_size]
    if ranks > 1:
        kv[turns % ranks != self.dcp_rank] = 0
        torch.distributed.all_reduce(kv, group=get_dcp_group().cpu_group)
    return kv


def with_parallel_config(initialize):
    from vllm.config import get_current_vllm_config

    def remembering(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        self.parallel_config = get_current_vllm_config().parallel_config

    return remembering


def attend(self, layer, query, key, value, cache, metadata, output, **_):
    if metadata is None:
        return output
    starts = metadata.query_start_loc.tolist()
    for request, length in enumerate(metadata.seq_lens.tolist()):
        start, end = starts[request], starts[request + 1]
        if start == end:
            continue
        while is_gated(layer, length):
            time.sleep(0.01)
        window = self.sliding_window if self.sliding_window > 0 else length
        first = length - (end - start)
        asking = torch.arange(first, length)[:, None]
        seen = torch.arange(max(0, first - window + 1), length)
        kv = load_kv(self, cache, metadata.block_table[request].long(), seen).transpose(0, 1)[None]
        attended = functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None],
            kv[..., : self.head_size],
            kv[..., self.head_size :],
            (seen <= asking) & (seen > asking - window),
            scale=self.scale,
            enable_gqa=True,
        )
        output[start:end] = attended[0].transpose(0, 1)
    return output


def mla_decode(output, query, cache, scale, tables, lengths):
    cache = cache.squeeze(1) if cache.dim() == 4 else cache
    block_size = cache.shape[1]
    for request, length in enumerate(lengths.tolist()):
        seen = torch.arange(length)
        latent = cache[tables[request].long()[seen // block_size], seen % block_size]
        weights = (query[request] @ latent.T * scale).softmax(-1)
        output[request] = weights @ latent[:, : output.shape[-1]]


def mamba_step(state, x, dt, a, b, c, d):
    """One token of Mamba2. `state` is `[heads, head size, state size]`."""
    heads = state.shape[0]
    b, c = (t.float().repeat_interleave(heads // t.shape[0], 0)[:, None] for t in (b, c))
    state = state * (dt[..., None] * a).exp() + (dt * x)[..., None] * b
    return state, (state * c).sum(-1) + (0 if d is None else x * d.reshape(heads, -1))


def mamba_scan(output, states, x, dt, a, b, c, d, z, starts):
    starts = starts.tolist()
    for request in range(len(starts) - 1):
        for t in range(starts[request], starts[request + 1]):
            states[request], output[t] = mamba_step(
                states[request], x[t], dt[t, :, None], a[:, None, None], b[t], c[t], d
            )


def with_chunk_states(scan):
    """vLLM's scan on a CPU ignores the call for each chunk's state, of which Mamba2 keeps one."""

    def by_chunks(x, dt, a, b, c, chunk_size, out, **options):
        if not options.pop("return_intermediate_states"):
            return scan(x, dt, a, b, c, chunk_size, out, **options)
        starts, initial = options["cu_seqlens"].tolist(), options["initial_states"]
        states = []
        for start, end in itertools.pairwise(options["cu_chunk_seqlens"].tolist()):
            if start not in starts:
                state = states[-1]
            else:
                state = None if initial is None else initial[starts.index(start)][None]
            options |= {"initial_states": state, "cu_seqlens": torch.tensor([0, end - start])}
            at = slice(start, end)
            states.append(scan(x[at], dt[at], a, b[at], c[at], chunk_size, out[at], **options))
        return torch.cat(states)

    return by_chunks


def mamba_update(states, x, dt, a, b, c, d, z, bias, softplus, sources, targets, null, output, *_):
    dt = dt.float() + (0 if bias is None else bias)
    dt = functional.softplus(dt) if softplus else dt
    targets = sources if targets is None else targets
    slots = zip(sources.flatten().tolist(), targets.flatten().tolist(), strict=True)
    for i, (source, target) in enumerate(slots):
        if source != null:
            states[target], output[i] = mamba_step(
                states[source].float(), x[i], dt[i], a, b[i], c[i], d
            )


def conv_update(x, states, weight, bias, activation, slots, starts, padding):
    output = torch.zeros_like(x)
    for i, slot in enumerate(slots.flatten().tolist()):
        if slot != padding:
            window = torch.cat([states[slot], x[i].reshape(-1, 1).to(states.dtype)], -1)
            states[slot] = window[:, 1:]
            y = (window * weight).sum(-1) + (0 if bias is None else bias)
            output[i] = (functional.silu(y) if activation else y).view_as(output[i])
    return output


def sample(logits, requests, temperatures, seeds, positions, apply_temperature, **_):
    """Triton's interpreter takes seconds a token for this."""
    tokens = logits.argmax(-1)
    for i, request in enumerate(requests.tolist()):
        if request >= 0 and temperatures[request] != 0:
            seed = (int(seeds[request]) + 7919 * int(positions[i])) % 2**63
            scaled = logits[i].float() / (temperatures[request] if apply_temperature else 1)
            generator = torch.Generator().manual_seed(seed)
            tokens[i] = torch.multinomial(scaled.softmax(-1), 1, generator=generator)
    return tokens


def register():
    ops = torch.ops._C
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu" or hasattr(ops, "init_cpu_memory_env"):
        return
    ops.init_cpu_memory_env = lambda nodes: None
    ops.get_scheduler_metadata = lambda *_: None
    ops.mla_decode_kvcache = mla_decode
    ops.mamba_chunk_scan_fwd_cpu = mamba_scan
    ops.selective_state_update_cpu = mamba_update
    ops.causal_conv1d_update_cpu_vec = conv_update
    for name in UNUSED_OPS:
        setattr(ops, name, None)

    import vllm_cpu_ray  # noqa: F401
    from vllm.model_executor.layers.mamba.ops.cpu import mamba_ssm
    from vllm.v1.attention.backends import cpu_attn
    from vllm.v1.kv_cache_layout import KVCacheLayout
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.gpu.sample import sampler

    scan = mamba_ssm._mamba_chunk_scan_combined_fwd_cpu
    mamba_ssm._mamba_chunk_scan_combined_fwd_cpu = with_chunk_states(scan)
    attention = cpu_attn.CPUAttentionBackendImpl
    attention.__init__ = with_parallel_config(attention.__init__)
    attention.do_kv_cache_update, attention.forward = store_kv, attend
    # What vLLM asks of a back end before it shares out the tokens.
    attention.supports_dcp = attention.can_return_lse_for_decode = True
    backend = cpu_attn.CPUAttentionBackend
    backend.get_supported_kernel_block_sizes = staticmethod(lambda *_: [cpu_attn.MultipleOf(16)])
    # Token-major first, as on a GPU, so that a connector's preference shows.
    layouts = sorted(KVCacheLayout, key=lambda layout: layout != KVCacheLayout.LBNHC)
    backend.supported_kv_cache_layouts = classmethod(lambda _: tuple(layouts))
    topk_topp_sampler.HAS_TRITON = False  # That kernel crashes in Triton's interpreter.
    sampler.gumbel_sample = sample

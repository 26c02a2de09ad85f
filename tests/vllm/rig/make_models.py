"""Writes tiny seeded models into the folder given, and a tokenizer for one. It downloads nothing.

vLLM's dummy weights repeat one token whatever the cache holds, so they cannot reveal a bad
transfer.
"""

import itertools
import string
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

COMMON = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}

TINY = {
    "llama": transformers.LlamaConfig(**COMMON, num_key_value_heads=2, num_hidden_layers=2),
    "window": transformers.Gemma3TextConfig(
        **COMMON,
        num_key_value_heads=2,
        num_hidden_layers=4,
        head_dim=32,
        sliding_window=32,
        layer_types=["sliding_attention", "full_attention"] * 2,
    ),
    "chunked": transformers.Llama4TextConfig(
        **COMMON,
        num_key_value_heads=2,
        num_hidden_layers=4,
        head_dim=32,
        intermediate_size_mlp=128,
        attention_chunk_size=32,
        no_rope_layers=[1, 0] * 2,
        interleave_moe_layer_step=8,  # So no layer has experts.
    ),
    "mla": transformers.DeepseekV2Config(
        **COMMON,
        num_key_value_heads=4,
        num_hidden_layers=2,
        first_k_dense_replace=2,
        kv_lora_rank=512,
        q_lora_rank=None,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        n_routed_experts=4,
        num_experts_per_tok=2,
    ),
    "mamba": transformers.GraniteMoeHybridConfig(
        **COMMON,
        num_key_value_heads=2,
        num_hidden_layers=4,
        layer_types=["mamba", "attention"] * 2,
        shared_intermediate_size=128,
        num_local_experts=0,
        num_experts_per_tok=0,
        mamba_n_heads=8,
        mamba_d_head=32,
        mamba_d_state=16,
        mamba_n_groups=2,
        mamba_chunk_size=16,
        position_embedding_type="rope",
    ),
}


def tokenizer():
    """Bytes, and enough pairs of letters that each of the models' token ids has a text."""
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    singles = [*specials.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    pairs = list(itertools.product(string.ascii_lowercase, repeat=2))
    merges = pairs[: COMMON["vocab_size"] - len(singles)]
    ids = {text: index for index, text in enumerate([*singles, *map("".join, merges)])}
    encoder = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
    encoder.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    encoder.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }} {% endfor %}reply:"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=encoder, chat_template=template, **specials
    )


def main(folder):
    for name, config in TINY.items():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
    tokenizer().save_pretrained(folder / "llama")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

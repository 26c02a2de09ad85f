"""Writes tiny seeded models with a tokenizer of bytes into the folder given. It downloads nothing.

The weights are so large that one wrong page of KV moves the log-probabilities of an answer.
"""

import sys
from pathlib import Path

import tokenizers
import torch
import transformers

SPECIALS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
WORDS = [*SPECIALS.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]

COMMON = {
    "vocab_size": len(WORDS),
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "max_position_embeddings": 8192,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}
HEADS = {"num_key_value_heads": 2, "head_dim": 32}

TINY = {
    "llama": transformers.LlamaConfig(**COMMON, **HEADS, num_hidden_layers=4),
    "retrained": transformers.LlamaConfig(**COMMON, **HEADS, num_hidden_layers=4),
    "qwen": transformers.Qwen3Config(**COMMON, **HEADS, num_hidden_layers=4),
    "window": transformers.Gemma3TextConfig(
        **COMMON,
        **HEADS,
        num_hidden_layers=4,
        query_pre_attn_scalar=32,
        sliding_window=32,
        layer_types=["sliding_attention", "full_attention"] * 2,
        # These two give the window layers a pool of their own.
        is_hybrid_swa=True,
        hybrid_layer_pattern=[1, 0] * 2,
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
        moe_layer_freq=1,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 2.0,
            "original_max_position_embeddings": 4096,
        },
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
    ids = {word: index for index, word in enumerate(WORDS)}
    encoder = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    encoder.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    encoder.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }} {% endfor %}reply:"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=encoder, chat_template=template, **SPECIALS
    )


def save_draft(folder):
    """An EAGLE head for `llama`."""
    torch.manual_seed(2)
    config = transformers.LlamaConfig(**COMMON, **HEADS, num_hidden_layers=1)
    head = transformers.LlamaModel(config)
    head.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size)
    del head.norm, head.layers[0].input_layernorm
    head.save_pretrained(folder)
    config.architectures = ["LlamaForCausalLMEagle"]
    config.save_pretrained(folder)


def main(folder):
    for name, config in TINY.items():
        torch.manual_seed(name == "retrained")
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        tokenizer().save_pretrained(folder / name)
    save_draft(folder / "eagle")
    # See sglang_cpu_kernels/models.py.
    file = folder / "window/config.json"
    file.write_text(file.read_text().replace("Gemma3ForCausalLM", "TwoPoolForCausalLM"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

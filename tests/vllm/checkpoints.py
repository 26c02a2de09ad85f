"""Copies of the test model with other weights, and adapters for it."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from servers import MODELS


def copy_of_llama(folder, seed=None):
    """With a seed, its values are projected otherwise. Names, config and sizes stay as they are."""
    shutil.copytree(MODELS / "llama", folder)
    if seed is not None:
        tensors, generator = load_file(folder / "model.safetensors"), torch.manual_seed(seed)
        for name in filter(lambda name: "v_proj" in name, tensors):
            tensors[name] = torch.randn(tensors[name].shape, generator=generator) / 5
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    generator = torch.manual_seed(seed)
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{side}.weight": (
            torch.randn(shape, generator=generator) / 4
        )
        for layer in range(2)
        for side, shape in (("A", (8, 128)), ("B", (64, 8)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)

"""Importing this lets vLLM's Ray executor run on a CPU, by naming a device to ask Ray for.

Ray takes a node's word for how many of those it has. The executor and its workers stay stock.
"""

from vllm.platforms.cpu import CpuPlatform

# For a GPU, Ray would set CUDA_VISIBLE_DEVICES, and vLLM would then turn Triton's interpreter off.
CpuPlatform.ray_device_key = "NPU"

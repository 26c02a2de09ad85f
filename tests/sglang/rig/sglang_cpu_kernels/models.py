"""The architectures of the tiny models. Naming them here spares the import of all the others."""

from sglang.srt.models.deepseek_common.attention_backend_handler import (
    AttentionBackendRegistry,
    AttnForwardMethod,
)
from sglang.srt.models.deepseek_v2 import DeepseekV2ForCausalLM
from sglang.srt.models.gemma3_causal import Gemma3ForCausalLM
from sglang.srt.models.granitemoehybrid import GraniteMoeHybridForCausalLM
from sglang.srt.models.llama import LlamaForCausalLM
from sglang.srt.models.llama_eagle import LlamaForCausalLMEagle
from sglang.srt.models.qwen3 import Qwen3ForCausalLM


class TwoPoolForCausalLM(Gemma3ForCausalLM):
    """Gemma 3 under another name, since SGLang gives Gemma's window layers no pool of their own."""


# Plain torch attention reads K and V from the cache, which suits only the absorbed form of MLA.
AttentionBackendRegistry.register("torch_native", lambda attention, batch: AttnForwardMethod.MLA)
EntryClass = [
    LlamaForCausalLM,
    DeepseekV2ForCausalLM,
    TwoPoolForCausalLM,
    GraniteMoeHybridForCausalLM,
    LlamaForCausalLMEagle,
    Qwen3ForCausalLM,
]

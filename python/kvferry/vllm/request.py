"""A vLLM request, as a connector asks about it."""

import hashlib
import re
from typing import Any

import torch
from vllm.v1.request import Request

_CHILD_ID = re.compile(r"\d+_(.+)", re.DOTALL)


class Prompt:
    """Rust calls these methods, and only when it needs the answer."""

    def __init__(self, request: Request) -> None:
        self.id: str = request.request_id
        self._request = request

    @property
    def tokens(self) -> int:
        return int(self._request.num_tokens)

    def digest(self, tokens: int) -> bytes | None:
        """Covers all that determines the KV of the first `tokens`, and nothing after them."""
        request = self._request
        if tokens > request.num_prompt_tokens:
            return None
        lora, embeddings = request.lora_request, request.prompt_embeds
        media = [
            (item.identifier, item.mm_position.offset, item.mm_position.length)
            for item in request.mm_features
            if item.mm_position.offset < tokens
        ]
        is_token = request.prompt_is_token_ids
        context = (
            tokens,
            request.cache_salt or None,
            lora and (lora.lora_name, lora.lora_path),
            media,
            is_token and list(is_token[:tokens]),
            embeddings is not None and str(embeddings.dtype),
        )
        digest = hashlib.sha256(ascii(context).encode())
        # Embedded positions show as zeros here.
        with memoryview(request._all_token_ids) as ids:
            digest.update(ids[:tokens])
        if embeddings is not None:
            digest.update(embeddings[:tokens].cpu().contiguous().view(torch.uint8).numpy())
        return digest.digest()

    def block_hashes(self, first: int) -> Any:
        return self._request.block_hashes[first:]

    def family(self) -> str | None:
        """The samples of one prompt are named `{i}_{parent}`, and are copies of one request.

        A client can choose such an id too. The parent's random suffix keeps it out, and where
        that is switched off, the time of arrival does.
        """
        child = _CHILD_ID.fullmatch(self.id)
        return child and f"{child[1]} {self._request.arrival_time!r}"


def can_be_cut(request: Request, tokens: int) -> bool:
    """Whether prefill may drop the prompt's last `tokens`."""
    kept = request.num_prompt_tokens - tokens
    ends = (item.mm_position.offset + item.mm_position.length for item in request.mm_features)
    # A request for prompt log-probabilities computes its whole prompt on both sides.
    return not request.skip_reading_external_kv and all(end <= kept for end in ends)


def cut(request: Request, tokens: int, hash_tokens: int, hash_lookahead: int) -> None:
    """Makes prefill stop `tokens` before the prompt's end, and go no further."""
    kept = request.num_prompt_tokens - tokens
    for sequence in (request.prompt_token_ids, request._all_token_ids):
        if sequence is not None:
            del sequence[kept:]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:kept]
    if request.prompt_is_token_ids is not None:
        request.prompt_is_token_ids = request.prompt_is_token_ids[:kept]
    request.num_prompt_tokens = kept
    request.max_tokens = 1
    request.truncate_block_hashes(hash_tokens, hash_lookahead)

"""A vLLM request, as a connector asks about it."""

import hashlib
import itertools
import json
import math
import re
import secrets
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.utils import MROPE_POSITION_DELTA_KEY
from vllm.v1.request import Request

from kvferry import connectors
from kvferry.vllm.identity import Identity
from kvferry.vllm.routing import place_of

_CHILD_ID = re.compile(r"\d+_(.+)", re.DOTALL)
# The transfer param that lists a prompt's media, for a decode that gets only their placeholders.
_MEDIA_KEY = "kvferry_media"
# Keeps a client from choosing a `cache_salt` that is one of ours.
_PEPPER = secrets.token_hex(16)

Medium = tuple[str, int, int]
"""An item's identifier, first token and length."""


class Prompt(connectors.Request):
    def __init__(self, request: Request, identity: Identity) -> None:
        self.id = request.request_id
        self._request, self._identity = request, identity
        self._clients_salt = request.cache_salt or None
        self._absent_media: list[Medium] = []
        self.absent_until: float = 0
        """Tokens before this one cannot be computed here, since their media did not come."""

        params = request.kv_transfer_params or {}
        if not request.mm_features and (
            params.get(_MEDIA_KEY) or params.get(MROPE_POSITION_DELTA_KEY)
        ):
            # A list that is not prefill's does not give the ticket's digest.
            self._absent_media = _media_in(params.get(_MEDIA_KEY))
            ends = (offset + length for _, offset, length in self._absent_media)
            self.absent_until = max(ends, default=math.inf)
        adapter = request.lora_request
        namesake = adapter and identity.has_namesake(adapter) and adapter.lora_int_id
        # What determines its KV, and is not in vLLM's block hashes.
        self._unhashed = (self._absent_media, namesake)
        if any(self._unhashed):
            self._salt(self._unhashed)
        self._is_isolated = False

    def isolate(self) -> None:
        """No other request will hit the blocks that it fills."""
        self._is_isolated = True
        self._salt(secrets.token_hex(16))

    def preempted(self) -> None:
        if self._is_isolated:
            self._is_isolated = False
            self._salt(self._unhashed if any(self._unhashed) else None)

    def _salt(self, salt: object) -> None:
        salted = hashlib.sha256(ascii((_PEPPER, self._clients_salt, salt)).encode())
        self._request.cache_salt = salted.hexdigest() if salt else self._clients_salt
        self._request.block_hashes.clear()
        self._request.update_block_hashes()

    def media_params(self) -> dict[str, str]:
        # As text, since some proxies turn every number into a float.
        return {_MEDIA_KEY: json.dumps(media)} if (media := self._media()) else {}

    def _media(self) -> list[Medium]:
        return self._absent_media or [
            (item.identifier, item.mm_position.offset, item.mm_position.length)
            for item in self._request.mm_features
        ]

    @property
    def tokens(self) -> int:
        return int(self._request.num_tokens)

    @property
    def place(self) -> connectors.Place:
        return place_of(self.id)

    def digest(self, tokens: int) -> bytes | None:
        """Covers the request's part in the KV of its first `tokens`, and nothing after them.

        Servers of every release must agree on it, so what it lacks goes into `facets`.
        """
        request = self._request
        if tokens > request.num_prompt_tokens:
            return None
        lora, embeddings = request.lora_request, request.prompt_embeds
        media = [medium for medium in self._media() if medium[1] < tokens]
        is_token = request.prompt_is_token_ids
        context = (
            tokens,
            self._clients_salt,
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

    def prefix_digests(self, ends: list[int]) -> list[bytes]:
        """Covers what `digest` does, and generated tokens too. Every release must agree on it."""
        request, all_media = self._request, self._media()
        lora, embeddings = request.lora_request, request.prompt_embeds
        is_token = request.prompt_is_token_ids
        context = (self._clients_salt, lora and (lora.lora_name, lora.lora_path))
        running, digests = hashlib.sha256(ascii(context).encode()), []
        for start, end in itertools.pairwise([0, *(end for end in ends if end <= self.tokens)]):
            media = [medium for medium in all_media if start <= medium[1] < end]
            rows = range(start, 0 if embeddings is None else min(end, len(embeddings)))
            embedded = [row for row in rows if not (is_token and is_token[row])]
            running.update(ascii((end, media, embedded, embedded and embeddings.dtype)).encode())
            with memoryview(request._all_token_ids) as ids:
                running.update(ids[start:end])
            if embedded:
                running.update(embeddings[embedded].cpu().view(torch.uint8).numpy())
            digests.append(running.digest())
        return digests

    def facets(self) -> dict[str, str] | None:
        adapter = self._request.lora_request
        return {"adapter": self._identity.of_adapter(adapter)} if adapter else None

    def block_hashes(self, first: int) -> list[bytes]:
        hashes: list[bytes] = self._request.block_hashes[first:]
        secret = self._identity.secret_for(self._request.lora_request)
        return [hashlib.sha256(secret + each).digest() for each in hashes] if secret else hashes

    def family(self) -> str | None:
        """The samples of one prompt are named `{i}_{parent}`, and are copies of one request.

        A client can choose such an id too. The parent's random suffix keeps it out, and where
        that is switched off, the time of arrival does.
        """
        child = _CHILD_ID.fullmatch(self.id)
        return child and f"{child[1]} {self._request.arrival_time!r}"


def _media_in(param: Any) -> list[Medium]:
    """Nothing, if it is not what `Prompt.media_params` gave."""
    try:
        return [(str(name), int(offset), int(length)) for name, offset, length in json.loads(param)]
    except (TypeError, ValueError, OverflowError, RecursionError):
        return []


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

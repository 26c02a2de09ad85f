"""Keeps an instance's fingerprint true while its weights and adapters change."""

import hashlib
import secrets
from collections.abc import Callable

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from kvferry._errors import Error
from kvferry._logs import logger
from kvferry._native import SchedulerSide
from kvferry.vllm import facets
from kvferry.vllm.settings import Settings

Checksums = Callable[[], list[dict[str, str]]]

# What has been written over the weights in the files, and over the drafter's.
_UPDATE, _DRAFTERS_UPDATE = "weight_update", "draft.weight_update"


class Identity:
    """`forget` must make vLLM's own cache forget the KV that has been computed so far."""

    def __init__(
        self,
        config: VllmConfig,
        settings: Settings,
        side: SchedulerSide,
        forget: Callable[[], None],
    ) -> None:
        self._config, self._settings, self._side, self._forget = config, settings, side, forget
        self._facets = facets.of_config(config, settings)
        self._facets["weights"] = facets.of_weights(config, settings)
        # The ranks remember where they last reloaded from, but only in their own configs.
        self._reloaded_from: str | None = None
        self._checksums: Checksums | None = None
        self._adapters: dict[int, str] = {}
        self._first_ids: dict[tuple[str, str], int] = {}
        side.identify(self._facets)

    def weights_changed(self, of_drafter: bool = False) -> None:
        """They match no other instance's until more is known."""
        self._facets[_DRAFTERS_UPDATE if of_drafter else _UPDATE] = _unknown()
        self._checksums = None
        self._begin_anew()

    def weights_settled(self, checksums: Checksums) -> None:
        """Summing them is slow, and needless if a version follows."""
        self._checksums = checksums

    def weights_reloaded(self, path: str | None) -> None:
        self._reloaded_from = path or self._reloaded_from
        digest = _read(lambda: facets.of_weights(self._config, self._settings, self._reloaded_from))
        self._facets["weights"] = digest
        del self._facets[_UPDATE]
        self._begin_anew()

    def weights_named(self, version: str) -> None:
        """A new version may stand for an update that nothing else has shown."""
        update = f"version {version}"
        if self._facets.pop(_DRAFTERS_UPDATE, None) or self._facets.get(_UPDATE) != update:
            self._facets[_UPDATE], self._checksums = update, None
            self._begin_anew()

    def resolve(self) -> None:
        """Identifies weights that were updated and given no version, before a handoff needs it."""
        checksums, self._checksums = self._checksums, None
        if checksums is not None:
            logger.warning(
                "summing the updated weights, which then match only under an equal parallel "
                "split; give each update a `weight_version` to spare this"
            )
            self._facets[_UPDATE] = _read(lambda: _summed(checksums()))
            self._side.identify(self._facets)

    def adapter_loaded(self, adapter: LoRARequest) -> None:
        digest = _read(lambda: facets.of_adapter(adapter, self._settings))
        self._first_ids.setdefault((adapter.lora_name, adapter.lora_path), adapter.lora_int_id)
        if self._adapters.setdefault(adapter.lora_int_id, digest) != digest:
            # Unless they are told to replace it, only the ranks that lack an adapter read it.
            self._adapters[adapter.lora_int_id] = digest if adapter.load_inplace else _unknown()
            self._begin_anew()

    def adapter_used(self, adapter: LoRARequest) -> bool:
        """Returns whether another adapter has had its name and path, all that vLLM's hashes see."""
        if adapter.load_inplace or adapter.lora_int_id not in self._adapters:
            self.adapter_loaded(adapter)
        key = (adapter.lora_name, adapter.lora_path)
        return bool(self._first_ids.setdefault(key, adapter.lora_int_id) != adapter.lora_int_id)

    def of_adapter(self, adapter: LoRARequest) -> str:
        return self._adapters[adapter.lora_int_id]

    def _begin_anew(self) -> None:
        self._forget()
        self._side.reset()
        self._side.identify(self._facets)


def _unknown() -> str:
    return f"unknown ({secrets.token_hex(8)})"


def _read(digest: Callable[[], str]) -> str:
    try:
        return digest()
    except (Error, OSError, RuntimeError) as error:
        logger.error("cannot identify new weights, so their KV will not be exchanged: %s", error)
        return _unknown()


def _summed(ranks: list[dict[str, str]]) -> str:
    """The tensors' names are left out, since they begin with the data-parallel rank."""
    sums = (checksum for rank in ranks for _, checksum in sorted(rank.items()))
    return f"checksum {hashlib.sha256(' '.join(sums).encode()).hexdigest()[:32]}"

"""Keeps an instance's fingerprint true while its weights and adapters change."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Callable

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from kvferry._errors import Error
from kvferry._facets import is_unread, unknown, warn_once
from kvferry._logs import logger
from kvferry.connectors import SchedulerSide
from kvferry.vllm import facets
from kvferry.vllm.settings import Settings

Checksums = Callable[[], list[dict[str, str]]]

# What has been written over the weights in the files, and over the drafter's.
_UPDATE, _DRAFTERS_UPDATE = "weight_update", "draft.weight_update"
_VERSION = "version "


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
        self._has_reloaded = self._had_unknown_call = self._may_have_changed = False
        self._secret = secrets.token_bytes(16)
        self._checksums: Checksums | None = None
        self.is_updating_drafter = False
        self._adapters: dict[int, str] = {}
        self._removed_adapters: set[int] = set()
        self._reloads: Counter[int] = Counter()
        self._first_ids: dict[tuple[str, str], int] = {}
        side.identify(self._facets)

    def weights_changed(self, of_drafter: bool = False) -> None:
        """They match no other instance's until more is known."""
        self.is_updating_drafter = of_drafter
        if of_drafter:
            self._facets[_DRAFTERS_UPDATE] = unknown()
        else:
            self._facets[_UPDATE], self._checksums = unknown(), None
        self._begin_anew()

    def weights_settled(self, checksums: Checksums) -> None:
        """Summing them is slow, and needless if a version follows. It leaves a drafter out."""
        if not self.is_updating_drafter:
            self._checksums = checksums
        self.is_updating_drafter = False

    def weights_reloaded(self, path: str | None) -> None:
        self._reloaded_from, self._has_reloaded = path or self._reloaded_from, True
        digest = _read(lambda: facets.of_weights(self._config, self._settings, self._reloaded_from))
        self._facets["weights"] = digest
        del self._facets[_UPDATE]
        self._had_unknown_call = self._may_have_changed = False
        self._begin_anew()

    def weights_named(self, version: str) -> None:
        """A new version may stand for an update that nothing else has shown."""
        update = f"{_VERSION}{version}"
        if self._facets.pop(_DRAFTERS_UPDATE, None) or self._facets.get(_UPDATE) != update:
            self._facets[_UPDATE], self._checksums = update, None
            self._had_unknown_call = self._may_have_changed = False
            self._begin_anew()

    def unknown_call_made(self) -> None:
        """The ranks have run code that is not vLLM's, under a name that tells nothing."""
        self._had_unknown_call = True

    def cache_reset(self) -> None:
        """A pause or a sleep does this too, so by itself it is no sign of other weights."""
        if self._had_unknown_call:
            self._had_unknown_call, self._may_have_changed = False, True
            self._secret = secrets.token_bytes(16)
        self._side.reset()
        self._side.identify(self._facets)

    def resolve(self) -> None:
        """Identifies weights that were updated and given no version. They must not be asleep."""
        checksums, self._checksums = self._checksums, None
        if checksums is not None:
            logger.warning(
                "summing the updated weights, which then match only under an equal parallel "
                "split; give each update a `weight_version` to spare this"
            )
            self._facets[_UPDATE] = _read(lambda: _summed(checksums()))
            self._side.identify(self._facets)

    def adapter_loaded(self, adapter: LoRARequest) -> None:
        number, digest = (
            adapter.lora_int_id,
            _read(lambda: facets.of_adapter(adapter, self._settings)),
        )
        self._first_ids.setdefault((adapter.lora_name, adapter.lora_path), number)
        replaces = adapter.load_inplace or number in self._removed_adapters
        self._removed_adapters.discard(number)
        if is_unread(digest):
            # Its files may have changed at any reload.
            self._reloads[number] += replaces and number in self._adapters
            digest += f" (reload {self._reloads[number]})"
        if self._adapters.setdefault(number, digest) != digest:
            # Unless they are told to replace it, only the ranks that lack an adapter read it.
            self._adapters[number] = digest if replaces else unknown()
            self._begin_anew()

    def adapter_removed(self, number: int) -> None:
        self._removed_adapters.add(number)

    def adapter_requested(self, adapter: LoRARequest) -> None:
        """A request loads its adapter by itself, if the ranks lack it or it says so."""
        number = adapter.lora_int_id
        if adapter.load_inplace or number in self._removed_adapters or number not in self._adapters:
            self.adapter_loaded(adapter)

    def has_namesake(self, adapter: LoRARequest) -> bool:
        """Whether an earlier adapter had its name and path, which is all that vLLM's hashes see."""
        first = self._first_ids.get((adapter.lora_name, adapter.lora_path), adapter.lora_int_id)
        return bool(first != adapter.lora_int_id)

    def of_adapter(self, adapter: LoRARequest) -> str:
        number = adapter.lora_int_id
        return unknown() if number in self._removed_adapters else self._adapters[number]

    def secret_for(self, adapter: LoRARequest | None) -> bytes | None:
        """What a store must mix into its keys, if only a name says what computes the KV.

        No other process has it, and this one has it only until its weights next change.
        """
        doubt = self._doubt(adapter)
        if doubt and self._settings.has_tiers:
            warn_once(f"no other server's or earlier run's KV is loaded, since {doubt}")
        return self._secret if doubt else None

    def _doubt(self, adapter: LoRARequest | None) -> str | None:
        are_unread = any(
            is_unread(self._facets.get(name, "")) for name in ("weights", "draft.weights")
        )
        number = adapter.lora_int_id if adapter else 0
        is_adapter_unread = is_unread(self._adapters.get(number, ""))
        update = self._facets.get(_UPDATE, "")
        if (are_unread and self._has_reloaded and not update) or (
            is_adapter_unread and self._reloads[number]
        ):
            return "weights that cannot be read have been reloaded, and may have changed"
        if self._may_have_changed:
            return "an extension may have changed the weights; give them a new `weight_version`"
        if self._settings.model_name:
            return None
        if are_unread or is_adapter_unread:
            return "weights are known only by name; set `model_name` to vouch for them"
        if self._settings.has_disk and update.startswith(_VERSION):
            return "another training run may have used this version; give each its `model_name`"
        return None

    def _begin_anew(self) -> None:
        self._secret = secrets.token_bytes(16)
        self._forget()
        self._side.reset()
        self._side.identify(self._facets)


def _read(digest: Callable[[], str]) -> str:
    try:
        return digest()
    except (Error, OSError, RuntimeError) as error:
        logger.error("cannot identify new weights, so their KV will not be exchanged: %s", error)
        return unknown()


def _summed(ranks: list[dict[str, str]]) -> str:
    """The tensors' names are left out, since they begin with the data-parallel rank."""
    sums = (checksum for rank in ranks for _, checksum in sorted(rank.items()))
    return f"checksum {hashlib.sha256(' '.join(sums).encode()).hexdigest()[:32]}"

"""From `--kv-transfer-config` and the environment to a stack's config."""

import json
import os
from typing import Any

from vllm import envs
from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.platforms import current_platform

from kvferry._config import plain
from kvferry._errors import of_kind
from kvferry._native import Stack

# NixlConnector's options that kvferry lacks: the value that asks for nothing, and what to do.
_NIXL_OPTIONS: dict[str, tuple[object, str]] = {
    "transfer_mode": ("pull", "kvferry has no push mode yet"),
    "push_registration_timeout": (None, "kvferry has no push mode yet"),
    "bidirectional_kv_xfer": (False, "kvferry has no bidirectional transfer yet"),
    "decoder_kv_blocks_ttl": (None, "kvferry has no bidirectional transfer yet"),
    "kv_recompute_threshold": (None, "kvferry has no bidirectional transfer yet"),
    "mamba_checkpoint_backoff": (False, "kvferry hands a state over one token early"),
    "enforce_handshake_compat": (True, "kvferry always checks; see `model_name`"),
    "backends": (["UCX"], "kvferry chooses by `transports`"),
    "num_threads": (None, "kvferry keeps a transport's options under `transport`"),
    "ucx_backend_params": (None, "kvferry reads UCX's environment and `transport.ucx`"),
}

# The transports that map a GPU's cache into a peer on the same node.
_IPC_TRANSPORTS = {"cuda_ipc", "ucx"}


def config_error(message: str) -> Exception:
    return of_kind("config", "fix_config", f"KvFerryConnector: {message}")


class Settings:
    """The adapter's own options, and the rest, which Rust reads and checks."""

    def __init__(self, config: KVTransferConfig) -> None:
        self._role, self._engine_id = config.kv_role, config.engine_id
        self._options = plain(config.kv_connector_extra_config)
        for name, (harmless, advice) in _NIXL_OPTIONS.items():
            if (value := self._options.pop(name, harmless)) != harmless:
                raise config_error(f"`{name}` is {json.dumps(value)}, but {advice}")
        if (seconds := self._take("engine_ttl", int | float, "seconds")) is not None:
            self._options.setdefault("idle_timeout", f"{round(seconds * 1000)}ms")

        self.model_name: str | None = self._take("model_name", str, "a string")
        self.hash_all_weights: bool = self._take("hash_all_weights", bool, "true or false") or False
        self._export_fd: bool = self._take("export_fd", bool, "true or false") or False
        kvcached = os.environ.get("ENABLE_KVCACHED", "").lower() in ("1", "true")
        self.elastic: bool = self._take("elastic", bool, "true or false") or kvcached
        # Through host buffers, as for an elastic cache, the device's memory is never pinned.
        buffered = config.kv_buffer_device == "cpu" and current_platform.device_type != "cpu"
        if config.kv_buffer_device not in ("cpu", "cuda"):
            raise config_error(f"`kv_buffer_device` is {config.kv_buffer_device}; use cuda or cpu")
        self.unpinned: bool = self.elastic or buffered

    def _take(self, name: str, kind: Any, expected: str) -> Any:
        value = self._options.pop(name, None)
        if value is not None and not isinstance(value, kind):
            raise config_error(f"`{name}` is {json.dumps(value)}; it must be {expected}")
        return value

    def cache_access(self) -> KVCacheAccess:
        """Asks for no more than the transports use, since an export can cost vLLM its allocator."""
        stack = self._stack({**self._options, "stable_pool": True})
        pinned = stack.pins_memory and not self.unpinned
        mapped = pinned and not _IPC_TRANSPORTS.isdisjoint(stack.transports)
        if self._export_fd and not mapped:
            raise config_error(
                "`export_fd` needs `cuda_ipc` or `ucx` in `transports`, and a cache that is "
                "neither elastic nor behind a `kv_buffer_device` of cpu"
            )
        if not mapped:
            return KVCacheAccess.REGISTERS if pinned else KVCacheAccess.IN_PROCESS
        # A cache on the host has no such descriptor, and vLLM would refuse to start.
        if self._export_fd and current_platform.device_type != "cpu":
            return KVCacheAccess.REGISTERS | KVCacheAccess.EXPORTS_FD
        return KVCacheAccess.REGISTERS | KVCacheAccess.EXPORTS_FABRIC

    def stack(self, config: VllmConfig) -> Stack:
        """Checks the whole config, and the allocator."""
        # Ranks start first. By this name they join no other server that has the same address.
        options = {"instance": self._engine_id, **self._options}
        model, parallel = config.model_config, config.parallel_config
        if self.unpinned or model.enable_sleep_mode or model.enable_cumem_allocator:
            options["stable_pool"] = True
        options["listen"] = self._address("listen", parallel.data_parallel_index)
        port = options["listen"].rpartition(":")[2]
        if "scheduler" in options:
            options["scheduler"] = self._address("scheduler", parallel.data_parallel_index)
        elif parallel.nnodes > 1 and parallel.data_parallel_size == 1:
            options["scheduler"] = f"{_bracketed(parallel.master_addr)}:{port}"
        return self._stack(options)

    def _address(self, name: str, data_parallel_index: int) -> str:
        """Each data-parallel rank is an instance of its own, on the next port."""
        address = self._options.get(name)
        if address is None:
            # Nobody dials a consumer, so it takes a free port unless it is told otherwise.
            fixed = self._role != "kv_consumer" or "VLLM_NIXL_SIDE_CHANNEL_PORT" in os.environ
            default_port = envs.VLLM_NIXL_SIDE_CHANNEL_PORT if fixed else 0
            address = f"{_bracketed(envs.VLLM_NIXL_SIDE_CHANNEL_HOST)}:{default_port}"
        host, _, port = str(address).rpartition(":")
        if not host or not port.isdecimal():
            raise config_error(f"`{name}` is {json.dumps(address)}; it must be HOST:PORT")
        if int(port) == 0 and self._role != "kv_consumer":
            raise config_error(f"`{name}` needs a port other than 0, for the ranks to find it")
        return f"{host}:{int(port) and int(port) + data_parallel_index}"

    def _stack(self, options: dict[str, Any]) -> Stack:
        config = {
            "kv_connector": "KvFerryConnector",
            "kv_role": self._role,
            "kv_connector_extra_config": options,
        }
        return Stack(json.dumps(config))


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host and not host.startswith("[") else host

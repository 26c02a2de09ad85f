"""From the file in `KVFERRY_CONFIG` and the server's own flags to each engine's config."""

import os
from typing import Any

from sglang.srt.distributed.device_communicators import mooncake_transfer_engine as cards
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_disagg, get_lora, get_memory, get_parallel, get_serving
from sglang.srt.utils.network import NetworkAddress, get_local_ip_auto

import kvferry
from kvferry._errors import of_kind

Config = dict[str, Any]

_LOOPBACK = "127.0.0.1"
_DIRECTORY_KEYS = {"secret_file", "secret_overlap", "insecure", "limits", "peer_timeout"}


def config_error(message: str) -> Exception:
    return of_kind("config", "fix_config", f"kvferry in SGLang: {message}")


def load() -> Config:
    """The keys that the user's file sets."""
    path = os.environ.get("KVFERRY_CONFIG")
    return kvferry.read_config(path) if path else {}


def refuse_what_is_not_carried() -> None:
    parallel, disagg = get_parallel(), get_disagg()
    asked = {
        "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
        "--enable-lora": get_lora().enable_lora,
        "--enable-hisparse": get_memory().enable_hisparse,
        "--enable-pd-role-switch": disagg.enable_pd_role_switch,
        "--disaggregation-enable-kv-checksum": disagg.disaggregation_enable_kv_checksum,
    }
    if names := [name for name, is_asked in asked.items() if is_asked]:
        raise config_error(f"the transfer back end does not work with {' or '.join(names)}")


def of_rank(gpu_id: int, metrics_offset: int) -> Config:
    bootstrap = envs.SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT.get()
    waiting = envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get()
    times = {"key_timeout": bootstrap, "device_timeout": waiting, "max_lease": bootstrap + waiting}
    config: Config = {key: f"{seconds}s" for key, seconds in times.items()} | load()
    host = str(config.get("listen", "")).rpartition(":")[0].strip("[]")
    host = host or (get_local_ip_auto() if _is_networked(config) else _LOOPBACK)
    config |= {"listen": _join(host, 0), "connectors": []}
    if devices := cards.get_ib_devices_for_gpu(get_disagg().disaggregation_ib_device, gpu_id):
        config.setdefault("transport", {}).setdefault("verbs", {})["device"] = devices
    if listen := config.get("metrics_listen"):
        metrics = NetworkAddress.parse(listen)
        config["metrics_listen"] = _join(metrics.host, metrics.port + metrics_offset)
    return config


def of_directory(host: str, port: int) -> Config:
    """It makes no offers, so nobody is told its address. It waits as long as its callers ask."""
    config = load()
    listen = _join(host if _is_networked(config) else _LOOPBACK, port)
    own = {"listen": listen, "advertise": _LOOPBACK, "max_lease": "1d", "transports": ["tcp"]}
    return {key: config[key] for key in _DIRECTORY_KEYS & config.keys()} | own


def directory_address(port: int) -> str:
    """Where a prefill's own ranks reach its bootstrap port."""
    parallel, host = get_parallel(), get_serving().host
    if not _is_networked(load()):
        host = _LOOPBACK
    elif parallel.nnodes > 1:
        host = NetworkAddress.parse(parallel.dist_init_addr).host
    host = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(host, host)
    return str(NetworkAddress(host, port).resolved().to_host_port_str())


def _is_networked(config: Config) -> bool:
    """Without a secret, kvferry stays on loopback even where SGLang itself does not."""
    is_trusting = config.get("secret_file") or config.get("insecure")
    return bool(is_trusting or os.environ.get("KVFERRY_SECRET") or get_parallel().nnodes > 1)


def _join(host: str, port: int) -> str:
    return str(NetworkAddress(host, port).to_host_port_str())

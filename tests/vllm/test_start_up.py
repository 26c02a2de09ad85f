"""What is refused when a server starts, and what vLLM is told."""

import logging
import subprocess
import sys
from dataclasses import dataclass

import instances
import pytest
from servers import eventually
from vllm.config import KVTransferConfig, ModelConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.utils import get_kv_connector_cache_layout
from vllm.v1.kv_cache_interface import AttentionSpec

from kvferry import ConfigError, Engine
from kvferry.vllm.connector import KvFerryConnector
from kvferry.vllm.settings import Settings

EXPANDABLE = "max_split_size_mb:64, expandable_segments : True"
FABRIC = KVCacheAccess.REGISTERS | KVCacheAccess.EXPORTS_FABRIC
OFFLOAD = {"kind": "offload", "size": "1MiB"}
VERBS_IN_VLLMS_SHAPE = {
    "kv_connector": "KvFerryConnector",
    "kv_connector_extra_config": {"transports": ["verbs"]},
}


def transfer(*transports):
    return {"kind": "transfer", "transports": transports}


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"transfer_mode": "shove"}, "`transfer_mode`.*pull.*push"),
        ({"stream_layers": True}, "`stream_layers` needs a `transfer_mode` of push"),
        ({"bidirectional_kv_xfer": "yes"}, "`bidirectional_kv_xfer`.*true or false"),
        ({"decoder_kv_blocks_ttl": -1}, "`decoder_kv_blocks_ttl` is -1.*seconds"),
        ({"kv_recompute_threshold": -1}, "`kv_recompute_threshold`"),
        ({"backends": ["LIBFABRIC"]}, "`backends`.*`transports`"),
        ({"transprots": ["tcp"]}, "transprots.*transports"),
        ({"transports": ["pigeon"]}, "pigeon"),
        ({"listen": "5600"}, "HOST:PORT"),
        ({"listen": "localhost:0"}, "other than 0"),
        ({"elastic": "yes"}, "true or false"),
        ({"export_fd": "yes"}, "`export_fd`.*true or false"),
        ({"export_fd": True, "transports": ["verbs"]}, "`export_fd` needs `cuda_ipc` or `ucx`"),
        ({"export_fd": True, "elastic": True}, "`export_fd` needs.*neither elastic"),
        ({"kv_lease_duration": -1}, "kv_lease_duration"),
    ],
)
def test_a_wrong_option_is_refused_by_name(start, options, complaint):
    # Most come as vLLM builds its config, wrapped in pydantic's error.
    with pytest.raises(ValueError, match=complaint):
        start("kv_producer", options=options)


def test_nixls_options_that_ask_for_nothing_are_accepted(start):
    options = {"transfer_mode": "pull", "backends": ["UCX"], "engine_ttl": 60}
    assert start("kv_producer", options=options).prefill([5, 6])["do_remote_prefill"]


def test_a_ranks_metrics_port_may_not_lie_among_the_engines_ports(start):
    options = {"listen": None, "ports": [19901, 19909], "metrics_listen": "127.0.0.1:19900"}
    with pytest.raises(ConfigError, match=r"`metrics_listen` needs 127\.0\.0\.1:19901.*`ports`"):
        start("kv_producer", options=options)


def test_a_dict_may_name_environment_variables(monkeypatch):
    monkeypatch.setenv("POD_IP", "127.0.0.3")
    with Engine({"listen": "${POD_IP}:0", "transports": ["tcp"]}) as engine:
        assert engine.address.startswith("127.0.0.3:")
    monkeypatch.delenv("POD_IP")
    with pytest.raises(ConfigError, match="`advertise` names the environment variable POD_IP"):
        Engine({"advertise": "${POD_IP}"})


def test_rocm_is_refused(monkeypatch):
    monkeypatch.setattr("kvferry.vllm.settings.current_platform.is_rocm", lambda: True)
    with pytest.raises(ConfigError, match="ROCm is not supported"):
        access({})


def test_the_plugin_imports_the_connector_only_when_it_is_asked_for():
    script = "import sys, kvferry.vllm; assert not {'torch', 'vllm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_store_larger_than_memory_is_warned_of_once_and_works(start, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("kvferry"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("kvferry"), "propagate", False)
    instance = start("kv_both", options={"connectors": [OFFLOAD | {"size": "900TiB"}]}, tp=2)
    assert instance.decode(list(range(3, 43))) == 40
    eventually(lambda: caplog.text.count("900.00 TiB in all, is more than"), 1)


def test_an_unknown_spec_is_refused(start, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class NovelSpec(AttentionSpec):
        pass

    monkeypatch.setattr(instances, "AttentionSpec", NovelSpec)
    with pytest.raises(ConfigError, match="NovelSpec is not supported"):
        start("kv_producer")


def test_offload_is_refused_where_a_state_is_written_after_its_step(start, monkeypatch):
    monkeypatch.setattr(VllmConfig, "use_replayssm_trackers", True)
    with pytest.raises(ConfigError, match="use-replayssm writes its states too late"):
        start("kv_both", options={"connectors": [OFFLOAD]})


def test_expandable_segments_are_refused_if_a_transport_pins(start, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", EXPANDABLE)
    with pytest.raises(ConfigError, match="expandable_segments"):
        start("kv_producer")


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"transports": ["shm", "tcp"]}, None),
        ({"elastic": True}, None),
        ({}, "enable_sleep_mode"),
        ({}, "enable_cumem_allocator"),
    ],
)
def test_expandable_segments_are_allowed_where_they_are_harmless(monkeypatch, options, flag):
    config = instances.make_config("kv_producer", options)
    if flag:
        setattr(config.model_config, flag, True)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", EXPANDABLE)
    stack = Settings(config.kv_transfer_config).stack(config)
    assert stack.pins_memory == ("transports" not in options)


def access(options, buffer="cuda"):
    config = KVTransferConfig(
        kv_role="kv_both", kv_buffer_device=buffer, kv_connector_extra_config=options
    )
    return KvFerryConnector.kv_cache_access(config)


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr("kvferry.vllm.settings.current_platform.device_type", "cuda")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, FABRIC),
        ({"transports": ["UCX", "tcp"]}, FABRIC),
        ({"transports": ["cuda_ipc", "tcp"]}, FABRIC),
        ({"transports": ["verbs", "tcp"]}, KVCacheAccess.REGISTERS),
        ({"transports": ["tcp"]}, KVCacheAccess.IN_PROCESS),
        ({"elastic": True}, KVCacheAccess.IN_PROCESS),
        ({"connectors": [OFFLOAD]}, KVCacheAccess.IN_PROCESS),
        ({"connectors": [OFFLOAD, transfer("verbs")]}, KVCacheAccess.REGISTERS),
        ({"transports": ["verbs"], "connectors": [{"kind": "transfer"}]}, KVCacheAccess.REGISTERS),
        ({"transports": ["verbs"], "connectors": [OFFLOAD, transfer("ucx")]}, FABRIC),
        ({"transports": ["verbs"], "connectors": [transfer()]}, FABRIC),
        ({"connectors": [VERBS_IN_VLLMS_SHAPE]}, KVCacheAccess.REGISTERS),
        ({"export_fd": True}, KVCacheAccess.REGISTERS | KVCacheAccess.EXPORTS_FD),
    ],
)
def test_vllm_is_asked_for_only_what_the_transports_use(on_a_gpu, options, expected):
    assert access(options) == expected


def test_a_cache_behind_host_buffers_is_never_registered(on_a_gpu):
    assert access({}, buffer="cpu") == KVCacheAccess.IN_PROCESS


def test_a_cpu_server_starts_with_the_options_of_one_that_exports_descriptors(start):
    assert start("kv_producer", options={"export_fd": True}).prefill([5, 6])["do_remote_prefill"]


@pytest.mark.parametrize(
    ("mla", "dtype", "expected"),
    [
        (False, "auto", "LBHNC"),
        (False, "fp8", "LBHNC"),
        (False, "nvfp4", None),
        (True, "auto", None),
    ],
)
def test_head_major_pages_are_preferred_where_any_peer_can_read_them(
    monkeypatch, mla, dtype, expected
):
    config = instances.make_config("kv_producer", {})
    config.cache_config.cache_dtype = dtype
    monkeypatch.setattr(ModelConfig, "use_mla", mla)
    assert get_kv_connector_cache_layout(config) == expected

"""What is refused when a server starts, and what vLLM is told."""

from dataclasses import dataclass

import instances
import pytest
from vllm.config import KVTransferConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.v1.kv_cache_interface import AttentionSpec

from kvferry import ConfigError
from kvferry.vllm.connector import KvFerryConnector
from kvferry.vllm.settings import Settings

EXPANDABLE = "max_split_size_mb:64, expandable_segments : True"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"transfer_mode": "push"}, "`transfer_mode`.*no push mode"),
        ({"bidirectional_kv_xfer": True}, "`bidirectional_kv_xfer`.*no bidirectional"),
        ({"backends": ["LIBFABRIC"]}, "`backends`.*`transports`"),
        ({"transprots": ["tcp"]}, "transprots.*transports"),
        ({"transports": ["pigeon"]}, "pigeon"),
        ({"listen": "5600"}, "HOST:PORT"),
        ({"listen": "localhost:0"}, "other than 0"),
        ({"elastic": "yes"}, "true or false"),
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


def test_an_unknown_spec_is_refused(start, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class NovelSpec(AttentionSpec):
        pass

    monkeypatch.setattr(instances, "AttentionSpec", NovelSpec)
    with pytest.raises(ConfigError, match="NovelSpec is not supported"):
        start("kv_producer")


def test_offload_is_refused_where_blocks_are_freed_a_chunk_at_a_time(start):
    options = {"connectors": [{"kind": "offload", "size": "1MiB"}]}
    with pytest.raises(ConfigError, match="chunked local attention cannot offload"):
        start("kv_both", ("chunked", "full"), options=options)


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


@pytest.mark.parametrize(
    ("options", "buffer", "registers"),
    [
        ({}, "cuda", True),
        ({}, "cpu", False),
        ({"transports": ["tcp"]}, "cuda", False),
        ({"elastic": True}, "cuda", False),
    ],
)
def test_vllm_learns_whether_a_gpus_cache_is_registered(monkeypatch, options, buffer, registers):
    monkeypatch.setattr("kvferry.vllm.settings.current_platform.device_type", "cuda")
    config = KVTransferConfig(
        kv_role="kv_both", kv_buffer_device=buffer, kv_connector_extra_config=options
    )
    assert (KVCacheAccess.REGISTERS in KvFerryConnector.kv_cache_access(config)) == registers

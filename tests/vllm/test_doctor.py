"""`kvferry doctor --config` and a server, given the same config, come to the same verdict."""

import dataclasses
import json
import re
import subprocess
import sys

import instances
import pytest
from servers import PORTS, ferry
from vllm.config import KVTransferConfig

from kvferry import Error

ALIAS = {"kv_connector": "NixlConnector", "kv_connector_module_path": "kvferry.vllm"}
OFFLOAD = {"kind": "offload", "size": "1MiB"}


def both(**options):
    return ferry("kv_both", **options)


def multi(*children):
    return both(connectors=list(children)) | {"kv_connector": "MultiConnector"}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(next(PORTS)))
    monkeypatch.setenv("POD_IP", "127.0.0.2")
    monkeypatch.delenv("NODE_IP", raising=False)


@pytest.fixture
def doctor(tmp_path):
    def doctor(config):
        (file := tmp_path / "config.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "kvferry", "doctor", "--config", file]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode in (0, 2), done.stderr
        return done.stderr if done.returncode else None

    return doctor


@pytest.fixture
def server(start, monkeypatch):
    def server(config):
        monkeypatch.setattr(instances, "KVTransferConfig", lambda **_: KVTransferConfig(**config))
        try:
            start("kv_both")
        except (ValueError, Error) as refusal:
            return str(refusal)
        return None

    return server


@pytest.mark.parametrize(
    "config",
    [
        both(model_name="llama", elastic=True, hash_all_weights=True, export_fd=None),
        both(export_fd=True, engine_ttl=0.5),
        both(transfer_mode="push", stream_layers=True, push_registration_timeout=60) | ALIAS,
        both(transfer_mode="pull", backends=["UCX"], bidirectional_kv_xfer=False, num_threads=None),
        both(bidirectional_kv_xfer=True, decoder_kv_blocks_ttl=60, kv_recompute_threshold=0),
        both(listen="${POD_IP}:19990", model_name="${POD_IP}"),
        both(listen="0.0.0.0:19991", connectors=[OFFLOAD]),
        both(connectors=[OFFLOAD | {"size": "900TiB"}]),
        ferry("kv_consumer", listen="localhost:0") | {"kv_buffer_device": "cpu"},
        both(connectors=[{"kind": "transfer", "advertise": None}]),
        both(ports=[19980, 19982], metrics_listen="127.0.0.1:19983"),
        both(model_name="llama") | ALIAS,
        both() | {"kv_connector_module_path": "kvferry.vllm"},
        multi(both(connectors=[OFFLOAD], elastic=True), both(model_name="llama") | ALIAS),
    ],
    ids=json.dumps,
)
def test_both_accept(doctor, server, config):
    assert (doctor(config), server(config)) == (None, None)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (both(model_nmae="llama"), "did you mean `model_name`"),
        (both(model_name=5), "`model_name`.*string"),
        (both(hash_all_weights="yes"), "`hash_all_weights`.*true or false"),
        (both(engine_ttl="1m"), "`engine_ttl`.*seconds"),
        (both(engine_ttl=-1), "`engine_ttl`.*above 0"),
        (both(stream_layers=True) | ALIAS, "`stream_layers` needs"),
        (both(push_registration_timeout=0), "`push_registration_timeout`.*above 0"),
        (both(export_fd=True, transports=["tcp"]), "`export_fd` needs"),
        (both(listen="localhost:0"), "other than 0"),
        (both(listen="0.0.0.0:19992"), "needs a shared secret"),
        (both(advertise="${NODE_IP}"), "`advertise` names the environment variable NODE_IP"),
        (both(metrics_listen="192.0.2.9:9400"), "`metrics_listen`: cannot serve on 192.0.2.9"),
        (both(connectors=[{"kind": "transfer", "lease": "0s"}]), "`lease` is 0"),
        (both(connectors=[both(model_name="llama")]), "unknown key `model_name`"),
        (multi(both(), both()), "cannot listen on 127.0.0.1"),
        (both(ports=[19970, 19979], listen="127.0.0.1:19969"), "`ports`"),
        (multi(both(elastic=1)), "`elastic`.*true or false"),
        (multi({"kv_connector": "KvFerryConnector"}), "kv_role"),
        (both() | {"kv_buffer_device": "xpu"}, "`kv_buffer_device`.*cuda or cpu"),
        (both() | {"kv_load_failure_policy": "retry"}, "kv_load_failure_policy"),
        (both() | {"transports": ["tcp"]}, "transports"),
        (ferry("producer"), "kv_role"),
    ],
    ids=json.dumps,
)
def test_both_refuse(doctor, server, config, complaint):
    for refusal in doctor(config), server(config):
        assert re.search(complaint, refusal or "it was accepted"), refusal


def test_doctor_knows_all_of_vllms_own_keys(doctor):
    assert doctor(dataclasses.asdict(KVTransferConfig(**both()))) is None

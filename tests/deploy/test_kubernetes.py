"""The Kubernetes example, as kustomize renders it, against the API's schema and `doctor`."""

import json
import os
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

EXAMPLE = Path(__file__).parents[2] / "deploy/kubernetes"
VARIANTS = {"base": "tcp", "rdma": "verbs", "cuda-ipc": "cuda_ipc", "reuse": "tcp"}
SERVERS = ("prefill", "decode")


@pytest.fixture(params=VARIANTS)
def variant(request):
    return request.param


@pytest.fixture
def resources(variant):
    text = subprocess.check_output(["kustomize", "build", EXAMPLE / variant])
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text)}


def pod_of(resources, server):
    pod = resources["Deployment", server]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return pod, container


def mounted_at(resources, server, folder):
    pod, container = pod_of(resources, server)
    (mount,) = (each for each in container["volumeMounts"] if each["mountPath"] == str(folder))
    assert "subPath" not in mount
    return next(volume for volume in pod["volumes"] if volume["name"] == mount["name"])


def config_of(resources, server):
    """What vLLM is given, which the pod's commands must find in their file too."""
    _, container = pod_of(resources, server)
    (variable,) = (each for each in container["env"] if each["name"] == "KV_TRANSFER_CONFIG")
    source = variable["valueFrom"]["configMapKeyRef"]
    assert mounted_at(resources, server, "/etc/kvferry")["configMap"]["name"] == source["name"]
    return json.loads(resources["ConfigMap", source["name"]]["data"][source["key"]])


def test_every_variant_is_tested():
    assert {folder.name for folder in EXAMPLE.iterdir()} == set(VARIANTS)


def test_the_docs_show_the_examples_config():
    page = (EXAMPLE.parents[1] / "docs/fleet.md").read_text()
    assert (EXAMPLE / "base/config.json").read_text() in page


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_every_resource_fits_the_schema(resources, version):
    assert {("Deployment", name) for name in (*SERVERS, "router")} <= resources.keys()
    for resource in resources.values():
        assert kubernetes_validate.validate(resource, version, strict=True) == version


def test_the_schema_catches_a_misspelt_field(resources):
    _, container = pod_of(resources, "prefill")
    container["lifecycle"]["prestop"] = container["lifecycle"].pop("preStop")
    with pytest.raises(kubernetes_validate.ValidationError, match="'prestop' was unexpected"):
        kubernetes_validate.validate(resources["Deployment", "prefill"], "1.37", strict=True)


@pytest.mark.parametrize("server", SERVERS)
def test_doctor_passes_the_config(resources, variant, server, tmp_path):
    config = config_of(resources, server)
    options = config["kv_connector_extra_config"]
    assert options["transports"][0] == VARIANTS[variant]
    secret = Path(options["secret_file"])
    assert mounted_at(resources, server, secret.parent)["secret"] == {"secretName": "kvferry"}

    options["secret_file"] = str(tmp_path / secret.name)
    for store in (each for each in options.get("connectors", ()) if "disk" in each):
        assert "hostPath" in mounted_at(resources, server, store["disk"]["path"])
        store |= {"size": "1MiB", "peers": ["127.0.0.7:5600"]}
        store["disk"] = {"path": str(tmp_path / "kv"), "size": "16MiB"}
    (tmp_path / secret.name).write_text(os.urandom(32).hex())
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = ["kvferry", "doctor", "--config", tmp_path / "config.json"]
    report = subprocess.check_output(command, env=os.environ | {"POD_IP": "127.0.0.7"}, text=True)
    assert "127.0.0.7" in report


def test_the_policy_opens_just_the_ports_that_prefill_listens_on(resources):
    (rule,) = resources["NetworkPolicy", "kv"]["spec"]["ingress"]
    (opened,) = rule["ports"]
    options = config_of(resources, "prefill")["kv_connector_extra_config"]
    assert [opened["port"], opened["endPort"]] == options["ports"]


@pytest.mark.parametrize("variant", ["reuse"])
def test_the_peers_are_the_prefills_and_may_reach_each_other(resources):
    options = config_of(resources, "prefill")["kv_connector_extra_config"]
    (peers,) = options["connectors"][0]["peers"]
    name, port = peers.split(":")
    service, prefills = resources["Service", name]["spec"], {"app": "prefill"}
    assert (service["clusterIP"], service["selector"]) == ("None", prefills)
    assert options["listen"].endswith(f":{port}")
    (rule,) = resources["NetworkPolicy", "kv"]["spec"]["ingress"]
    assert {"podSelector": {"matchLabels": prefills}} in rule["from"]


def test_only_pods_that_share_the_nodes_dev_shm_lack_their_own(resources, variant):
    for server in SERVERS:
        pod, container = pod_of(resources, server)
        has_own = any(mount["mountPath"] == "/dev/shm" for mount in container["volumeMounts"])
        assert pod.get("hostIPC", False) == (not has_own) == (variant == "cuda-ipc")

"""The files in deploy/, on two real servers that Prometheus scrapes while things go wrong."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from string import Template

import psutil
import pytest
import requests
import yaml
from monitoring import DEPLOY, Prometheus
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file
from servers import (
    LOGS,
    MODELS,
    PATIENCE_SECONDS,
    PORTS,
    Server,
    eventually,
    grows,
    loads,
    new_prompt,
    running,
    store,
)
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_router.launch_router import parse_router_args

EXAMPLE = DEPLOY / "kubernetes/base"
DASHBOARD = json.loads((DEPLOY / "dashboard.json").read_text())
CONFIG = LOGS / "config.json"
DISK = LOGS / "disk"
POD = os.environ | {"POD_IP": "127.0.0.1"}
TOKEN_BYTES = 2 * 2 * 2 * 32 * 4


def container(file):
    """That of the file's first resource."""
    deployment = next(yaml.safe_load_all((EXAMPLE / file).read_text()))
    return deployment["spec"]["template"]["spec"]["containers"][0]


def in_pod(*command, **env):
    command = [word.replace("/etc/kvferry/config.json", str(CONFIG)) for word in command]
    return subprocess.run(command, env=POD | env, stdout=subprocess.PIPE, timeout=PATIENCE_SECONDS)


def example_config(**changes):
    config = json.loads((EXAMPLE / "config.json").read_text())
    secret = {"secret_file": str(LOGS / "secret")}
    config["kv_connector_extra_config"] |= secret | {"transports": ["tcp", "shm"]} | changes
    return config


def prefills_ports():
    listening = {each.laddr.port for each in psutil.net_connections() if not each.raddr}
    return listening & set(range(5600, 5632))


class Fleet:
    """Each fault is a method, and leaves the servers fit for those that follow it."""

    def __init__(self):
        (LOGS / "secret").write_text(os.urandom(32).hex())
        # A ticket that nobody claims first becomes an old hold, and then expires.
        prefill = example_config(
            lease="75s", peer_timeout="10m", connectors=[store(peers=[5700]), {"kind": "transfer"}]
        )
        CONFIG.write_text(json.dumps(prefill))
        self.own_port = next(PORTS)
        decode = example_config(
            listen="0.0.0.0:5700",
            ports=[5700, 5731],
            peer_timeout="10m",
            stall_timeout="10m",
            metrics_listen=f"127.0.0.1:{self.own_port}",
            connectors=[store(DISK, size="1MiB"), {"kind": "transfer"}],
        ) | {"kv_role": "kv_consumer"}
        self.prefill = Server("llama", prefill, env=POD, default_port=True)
        # Several API servers share their metrics through files.
        self.decode = Server("llama", decode, "--api-server-count", 2, env=POD, default_port=True)
        self.prometheus = Prometheus(self.prefill, self.decode)

    def ticket(self):
        prompt = new_prompt(40)
        return prompt, self.prefill.prefill(prompt)

    def redeem(self, prompt, params):
        self.decode.complete(prompt, kv_transfer_params=params)

    def status(self, port):
        command = ("kvferry", "status", f"127.0.0.1:{port}", "--config", str(CONFIG), "--json")
        return json.loads(in_pod(*command).stdout)

    def is_ready(self):
        probe = container("server-pod.yaml")["readinessProbe"]["exec"]["command"]
        return in_pod(*probe).returncode == 0

    @contextlib.contextmanager
    def tcp_filtered(self, verdict):
        """No packet reaches the port of prefill's `tcp`. Its control links work."""
        assert socket.if_nameindex() == [(1, "lo")], "this needs a network of its own"
        hook = "type filter hook input priority 0"
        table = f"table ip fleet {{ chain in {{ {hook}; tcp dport {self.tcp_port} {verdict}; }}; }}"
        subprocess.check_call(["nft", table])
        try:
            yield
        finally:
            subprocess.check_call(["nft", "delete table ip fleet"])

    @contextlib.contextmanager
    def pulls_stuck(self, count):
        tickets = [self.ticket() for _ in range(count)]
        with ThreadPoolExecutor(count) as pool, self.tcp_filtered("drop"):
            answers = [pool.submit(self.redeem, *ticket) for ticket in tickets]
            stages = lambda: [pull["stage"] for pull in self.status(5700)["ranks"][0]["pulls"]]  # noqa: E731
            eventually(stages, ["reading"] * count)
            yield
        for answer in answers:
            answer.result()

    def all_is_well(self):
        """Just the pulls that show what is usual, so a loaded machine makes none of them slow."""
        self.prefill.wait_for_peers(1)
        before_any_read = prefills_ports()
        for _ in range(3):
            for _ in range(3):
                prompt, params = self.ticket()
                with loads(self.decode, 40, 40 * TOKEN_BYTES):
                    self.redeem(prompt, params)
            self.decode.forget_local_prefixes()
            with loads(self.decode, 32, 0):
                self.decode.complete(prompt)
            self.prometheus.catch_up()
        (self.tcp_port,) = prefills_ports() - before_any_read
        assert self.is_ready()

    def load_from_a_peer(self):
        prompt = new_prompt(40)
        self.decode.complete(prompt)
        with grows(self.prefill.external_tokens, 32):
            self.prefill.complete(prompt)
        eventually(lambda: self.decode.fresh_metric("kvferry_connector_shared_blocks_total"), 2)

    def lose_tickets(self):
        self.lost = [self.ticket() for _ in range(3)]

    def delay_packets(self):
        usual = self.decode.metric("kvferry_pull_seconds_sum") / 9
        slow = lambda: self.decode.metric("kvferry_slow_pulls_total", stage="reading")  # noqa: E731
        with grows(slow, 3), self.pulls_stuck(3):
            time.sleep(1 + 8 * usual)
        line = re.compile(r"far slower.* (producer=\S+ stage=\S+)")
        expected = ['producer=127.0.0.1:5600 stage="reading"']
        eventually(lambda: line.findall(self.decode.log_tail()), expected)

    def release_a_hold_in_mid_pull(self):
        with self.pulls_stuck(1):
            (hold,) = (each for each in self.status(5600)["holds"] if each["grants"])
            command = ("kvferry", "release", "127.0.0.1:5600", hold["request"])
            in_pod(*command, "--config", str(CONFIG)).check_returncode()

    def block_a_transport(self):
        with self.tcp_filtered("reject with tcp reset"), loads(self.decode, 40, 40 * TOKEN_BYTES):
            self.redeem(*self.ticket())

    def drop_tickets_at_the_router(self):
        for _ in range(3):
            self.redeem(new_prompt(40), {"do_remote_prefill": True})

    def prefill_on_decode(self):
        for _ in range(3):
            assert not self.decode.prefill(new_prompt(20))

    def knock_with_another_secret(self):
        knock = in_pod("kvferry", "status", "127.0.0.1:5600", KVFERRY_SECRET=os.urandom(32).hex())
        assert knock.returncode
        self.prefill.complete(new_prompt(2))  # An idle server reports nothing.

    def never_repeat_a_prompt(self):
        for batch in (3, 9):
            for _ in range(batch):
                self.decode.complete(new_prompt(480), max_tokens=1)
            self.prometheus.catch_up()

    def damage_the_disk(self):
        prompt = new_prompt(40)
        self.decode.complete(prompt)
        self.decode.forget_host_memory_too()
        for file in DISK.iterdir():
            file.write_bytes(os.urandom(file.stat().st_size))
        self.decode.complete(prompt)

    def take_the_disk_away(self):
        self.decode.flush()
        shutil.rmtree(DISK)
        DISK.touch()

        def has_skipped():
            self.decode.complete(new_prompt(40))
            return self.decode.metric("kvferry_connector_disk_skipped_blocks_total") > 0

        eventually(has_skipped, True)

    def give_decode_other_weights(self):
        other = shutil.copytree(MODELS / "llama", LOGS / "other-weights")
        weights = load_file(other / "model.safetensors")
        save_file({name: 2 * each for name, each in weights.items()}, other / "model.safetensors")
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(other)}}
        assert self.decode.post("/collective_rpc", call).ok
        self.redeem(*self.ticket())

    def drain_as_kubernetes_would(self):
        eventually(lambda: self.prefill.metric("kvferry_holds"), 0)
        hook = container("servers.yaml")["lifecycle"]["preStop"]["exec"]["command"]
        in_pod(*(word.replace("sleep 10;", "") for word in hook)).check_returncode()
        assert not self.is_ready()
        assert not self.ticket()[1]

    def kill_prefill(self):
        self.prefill.kill()
        self.redeem(*self.lost[0])


# In the order in which they happen, each with the alerts that it is the first to raise.
STEPS = {
    Fleet.all_is_well: set(),
    Fleet.load_from_a_peer: set(),
    Fleet.lose_tickets: set(),
    Fleet.delay_packets: {("KvferryPullsSlow", "firing")},
    Fleet.release_a_hold_in_mid_pull: {("KvferryLoadsFail", "firing")},
    Fleet.block_a_transport: {("KvferryFallback", "firing")},
    Fleet.drop_tickets_at_the_router: {("KvferryTicketsUnusable", "firing")},
    Fleet.prefill_on_decode: {("KvferryOffersRefused", "firing")},
    Fleet.knock_with_another_secret: {("KvferryLinksRefused", "firing")},
    Fleet.never_repeat_a_prompt: {("KvferryOffloadChurns", "firing")},
    Fleet.damage_the_disk: {("KvferryDiskDamaged", "firing")},
    Fleet.take_the_disk_away: {("KvferryDiskFails", "firing")},
    Fleet.give_decode_other_weights: {
        ("KvferryIncompatible", "firing"),
        ("KvferryNoPeers", "pending"),
    },
    Fleet.drain_as_kubernetes_would: {("KvferryDrainForgotten", "pending")},
    Fleet.kill_prefill: {("KvferryPrefillUnreachable", "firing")},
}
# These come with time, during whichever step.
OF_LOST_TICKETS = {("KvferryHoldIsOld", "firing"), ("KvferryHoldsExpire", "firing")}


@pytest.fixture(scope="module")
def fleet():
    fleet = Fleet()
    with running(fleet.prefill, fleet.decode), running(fleet.prometheus):
        yield fleet


@pytest.fixture(scope="module")
def history(fleet):
    """Takes every step, and returns the alerts that were new after each."""
    raised, seen = {}, set()
    for step, expected in STEPS.items():
        step(fleet)
        eventually(lambda expected=expected: expected - fleet.prometheus.raised(), set())
        fleet.prometheus.catch_up()
        raised[step] = fleet.prometheus.raised() - seen
        seen |= raised[step]
    return raised


def test_no_alert_is_raised_while_all_is_well(history):
    assert history[Fleet.all_is_well] == set()


def test_each_fault_raises_only_its_own_alert_and_every_alert_has_a_fault(fleet, history):
    assert {step: alerts - OF_LOST_TICKETS for step, alerts in history.items()} == STEPS
    raised = fleet.prometheus.raised()
    assert raised >= OF_LOST_TICKETS
    assert {name for name, _ in raised} == fleet.prometheus.alerts()


@pytest.mark.parametrize(
    "query",
    [
        pytest.param(target["expr"], id=f"{panel['title']} {target['refId']}")
        for panel in DASHBOARD["panels"]
        if panel["type"] != "row"
        for target in panel["targets"]
    ],
)
@pytest.mark.usefixtures("history")
def test_every_line_of_the_dashboard_rises_above_zero(fleet, query):
    query = Template(query).substitute(model="m", instance=".*", __rate_interval="1m")
    assert fleet.prometheus.peak(query) > 0


@pytest.mark.usefixtures("history")
def test_the_dashboards_menus_list_the_model_and_both_servers(fleet):
    menus = {}
    for menu in DASHBOARD["templating"]["list"][1:]:
        query = Template(menu["query"]).substitute(model="m")
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        menus[menu["name"]] = fleet.prometheus.get(f"label/{label}/values", **{"match[]": series})
    servers = [f"127.0.0.1:{server.port}" for server in (fleet.prefill, fleet.decode)]
    assert menus == {"model": ["m"], "instance": servers}


@pytest.mark.usefixtures("history")
@pytest.mark.parametrize("name", ["seconds", "moving_seconds", "waiting_seconds", "bytes"])
def test_vllm_shows_the_same_histogram_as_the_ranks_own_endpoint(fleet, name):
    def histogram(port, name):
        page = requests.get(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE_SECONDS).text
        (family,) = (each for each in text_string_to_metric_families(page) if each.name == name)
        assert family.type == "histogram"
        return {
            (series.removeprefix(name), labels["transport"], float(labels.get("le", 0))): value
            for series, labels, value, *_ in family.samples
        }

    own = histogram(fleet.own_port + 1, f"kvferry_pull_{name}")
    assert (own["_count", "tcp", 0], own["_count", "shm", 0]) == (12, 1)
    assert histogram(fleet.decode.port, f"vllm:kvferry_pull_{name}") == pytest.approx(own)


def test_vllm_and_its_router_take_the_examples_arguments():
    config = (EXAMPLE / "config.json").read_text()
    words = container("server-pod.yaml")["args"]
    words = [word.replace("$(KV_TRANSFER_CONFIG)", config) for word in words]
    server = make_arg_parser(FlexibleArgumentParser()).parse_args(words)
    assert server.kv_transfer_config.kv_connector == "KvFerryConnector"

    router = parse_router_args(container("router.yaml")["args"])
    assert router.service_discovery_port == server.port
    deployments = yaml.safe_load_all((EXAMPLE / "servers.yaml").read_text())
    labels = [each["spec"]["template"]["metadata"]["labels"] for each in deployments]
    assert labels == [router.prefill_selector, router.decode_selector]

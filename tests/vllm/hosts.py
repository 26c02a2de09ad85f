"""A second host for the suite's network, and servers whose ranks lie on both."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from servers import PORTS, START_SECONDS, Process, eventually

HERE, THERE = "192.0.2.1", "192.0.2.2"
LINK = "ferry0"


def sh(script, enter=()):
    subprocess.run([*enter, "sh", "-ec", script], check=True)


@contextlib.contextmanager
def second_host():
    """Yields the words that run a command there. Neither host has a route to anything else."""
    devices = [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup]
    assert devices == ["lo"], "this needs a network of its own, as tests/suites/vllm makes"
    # The namespace lasts until its keeper's input is closed.
    command = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        assert keeper.stdout.readline()
        enter = ["nsenter", "--net", "--target", str(keeper.pid)]
        sh(f"ip link add {LINK} type veth peer name {LINK} netns {keeper.pid}")
        try:
            for address, where in [(HERE, ()), (THERE, enter)]:
                sh(f"ip address add {address}/24 dev {LINK}; ip link set {LINK} up", where)
            sh("ip link set lo up", enter)
            yield enter
        finally:
            sh(f"ip link delete {LINK}")


def on(address):
    """The environment of a pod at that address."""
    return {"POD_IP": address, "VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": LINK}


class Helper(Process):
    """A process that a server needs, and that has no HTTP port."""

    def __init__(self, name, command, env):
        super().__init__(name, next(PORTS), [], env)
        self.command = list(map(str, command))

    def healthy(self):
        return True

    def kill(self):
        # Ray's workers leave their parent's process group.
        if self in Process.live and self.process.poll() is None:
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        super().kill()


def follower(server, enter, env):
    """Runs the second half of a server that has `--nnodes 2` on the second host."""
    command = [*enter, *server.command, "--headless", "--node-rank", 1]
    return Helper("follower", command, server.env | env)


RAY_ADDRESS = f"{HERE}:6379"
RAY = {
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(sys.prefix, "ray")), os.environ.get("PYTHONPATH")])
    ),
    "RAY_ADDRESS": RAY_ADDRESS,
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_preload_python_modules": "vllm_cpu_ray",
    # A loaded machine is not a dead node.
    "RAY_worker_register_timeout_seconds": str(START_SECONDS),
    "RAY_raylet_start_wait_time_s": str(START_SECONDS),
    "RAY_agent_register_timeout_ms": str(START_SECONDS * 1000),
    "RAY_health_check_failure_threshold": "100",
    "RAY_memory_monitor_refresh_ms": "0",
}


@contextlib.contextmanager
def ray_cluster(enter):
    """Real Ray, with a node on each host that has room for one rank."""

    def node(address, where, *flags):
        command = [*where, sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *flags]
        command += ["--node-ip-address", address, "--num-cpus=0", '--resources={"NPU":1}']
        command += ["--object-store-memory=100000000", "--disable-usage-stats"]
        env = RAY | on(address) | {"PYTHONUNBUFFERED": "1"}
        process = Helper("ray", command, env)
        process.start()
        stack.callback(process.kill)
        started = lambda: "Ray runtime started" in process.log.read_text()  # noqa: E731
        eventually(lambda: started() or process.process.poll() is not None, True, START_SECONDS)
        assert started(), process.log_tail()

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        node(HERE, [], "--head", "--include-dashboard=false", "--temp-dir", folder)
        node(THERE, enter, "--address", RAY_ADDRESS)
        yield

"""Real SGLang servers and the real router, on a CPU.

The models are `llama`, `retrained` (other weights), `qwen`, `mla`, `window` and `mamba`. These run:

| What | Flags |
|---|---|
| The overlap scheduler | On by default, though a CPU's steps are synchronous |
| Page size 1 | `--page-size 1` |
| Tensor parallelism | `--tp-size 2` |
| Pipeline stages | `--pp-size 2` |
| Data-parallel attention | `qwen` or `mla` with `--tp-size 2 --attn-dp-size 2` |
| Data-parallel replicas | `--dp-size 2` |
| Mamba2 states | `mamba` with `--disable-radix-cache`, or with `MAMBA_RADIX` |
| A draft model with its own cache | `llama` with `EAGLE` |

These lack stand-ins: Mamba's `extra_buffer` snapshots, GDN, and drafts of more than one step.
"""

import contextlib
import functools
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import ClassVar

import psutil
import pytest
import requests

MODELS = Path(os.environ["KVFERRY_TEST_MODELS"])
LOGS = Path(tempfile.mkdtemp(prefix="kvferry-sglang-"))

START_SECONDS = 600
PATIENCE_SECONDS = 120

POOL_TOKENS = 8192

MAMBA_RADIX = (
    *("--page-size", 1, "--mamba-radix-cache-strategy", "no_buffer"),
    "--disable-overlap-schedule",
)
EAGLE = (
    *("--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", MODELS / "eagle"),
    *("--speculative-num-steps", 1, "--speculative-eagle-topk", 1),
    *("--speculative-num-draft-tokens", 2),
)

# The suite has a network namespace to itself. These lie below the ports that the kernel hands out,
# and far enough apart for those that SGLang derives from a server's port.
PORTS = itertools.count(10000, 300)
SERIAL = itertools.count()


def eventually(read, expected, seconds=PATIENCE_SECONDS):
    """Waits for `read()` to equal `expected`."""
    deadline = time.monotonic() + seconds
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert found == expected


def new_prompt(tokens):
    """Token ids that no cache has seen."""
    generator = random.Random(next(SERIAL))
    return [generator.randrange(3, 259) for _ in range(tokens)]


def generation(prompt, max_tokens=3, sampling=None, **fields):
    greedy = {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    request = {"input_ids": prompt, "sampling_params": greedy | (sampling or {})}
    return request | {"return_logprob": True} | fields


def assert_same(answer, reference, tolerance=1e-3):
    found, expected = (each["meta_info"]["output_token_logprobs"] for each in (answer, reference))
    assert [token[1] for token in found] == [token[1] for token in expected]
    logprobs = [token[0] for token in expected]
    assert [token[0] for token in found] == pytest.approx(logprobs, abs=tolerance)


@functools.cache
def launcher():
    """It ends with this process, when its input closes."""
    command = [sys.executable, Path(__file__).with_name("launcher.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (LOGS / "launcher.log").open("w") as log:
        return subprocess.Popen(command, **pipes, stderr=log, cwd=LOGS, text=True)


class Process:
    """An HTTP server in a process group of its own. It can be killed and started again."""

    live: ClassVar[list["Process"]] = []

    def __init__(self, name, port, command, env=None):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        self.env = {key: str(value) for key, value in (env or {}).items()}
        self.log = LOGS / f"{name}-{port}.log"

    def launch(self):
        with self.log.open("a") as log:
            options = {"stdout": log, "stderr": log, "cwd": LOGS, "start_new_session": True}
            return psutil.Popen(self.command, env=os.environ | self.env, **options)

    def start(self):
        self.log.touch()
        self.process = self.launch()
        Process.live.append(self)

    def is_running(self):
        return is_running(self.process)

    def wait_until_ready(self):
        deadline = time.monotonic() + START_SECONDS
        while not self.healthy():
            waiting = self.is_running() and time.monotonic() < deadline
            assert waiting, f"{self.log.name} did not start:\n{self.log_tail()}"
            time.sleep(0.1)

    def healthy(self):
        try:
            return self.get("/health").ok
        except requests.ConnectionError:
            return False

    def processes(self):
        """Its own, and those of its schedulers and its detokenizer."""
        try:
            return [self.process, *self.process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        """As `kill -9`. Its ports are free on return."""
        if self in Process.live:
            processes = self.processes()
            self.signal(signal.SIGKILL)
            eventually(lambda: any(map(is_running, processes)), False)
            Process.live.remove(self)

    def restart(self):
        self.kill()
        self.start()
        self.wait_until_ready()

    @contextlib.contextmanager
    def frozen(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def cpu_seconds(self):
        return sum(sum(each.cpu_times()[:2]) for each in self.processes())

    def log_text(self):
        return self.log.read_text(errors="replace")

    def log_tail(self):
        return "\n".join(line[:500] for line in self.log_text().splitlines()[-80:])

    def get(self, path):
        return requests.get(self.url + path, timeout=PATIENCE_SECONDS)

    def post(self, path, body=None):
        return requests.post(self.url + path, json=body, timeout=PATIENCE_SECONDS)

    def generate(self, prompt, **fields):
        response = self.post("/generate", generation(prompt, **fields))
        assert response.ok, response.text
        return response.json()

    def send(self, prompt, **fields):
        """Sends a request and returns its socket. Closing that aborts the request."""
        body = json.dumps(generation(prompt, **fields)).encode()
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS)
        connection.sendall(
            b"POST /generate HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        return connection


def is_running(process):
    """A zombie's files stay open until its last thread has ended."""
    try:
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return process.is_running() and not is_zombie
    except psutil.NoSuchProcess:
        return False


class Server(Process):
    """A later flag overrides an earlier one. `config` becomes the file in `KVFERRY_CONFIG`.

    It is forked from launcher.py, and forks its own processes. With `stock`, it is `sglang serve`
    itself, whose processes each import SGLang and load their plugins, which takes far longer.
    """

    def __init__(self, model, *flags, env=None, config=None, stock=False):
        port = next(PORTS)
        self.bootstrap_port, self.spare_port, self.stock = port + 1, port + 10, stock
        command = [
            *("sglang", "serve", "--model-path", MODELS / model, "--served-model-name", "m"),
            *("--device", "cpu", "--dtype", "float32", "--attention-backend", "torch_native"),
            *("--context-length", 4096, "--max-total-tokens", POOL_TOKENS),
            *("--max-running-requests", 16, "--page-size", 16, "--chunked-prefill-size", 256),
            *("--disaggregation-bootstrap-port", self.bootstrap_port, "--max-mamba-cache-size", 64),
            *("--grammar-backend", "none", "--skip-server-warmup", "--sleep-on-idle", *flags),
        ]
        # A health check would otherwise be a request, and take a second.
        env = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"} | (env or {})
        super().__init__(Path(model).name, port, command, env)
        if config is not None:
            self.configure(config)

    def configure(self, config):
        """For its next start."""
        file = self.log.with_suffix(".json")
        file.write_text(json.dumps(config))
        self.env["KVFERRY_CONFIG"] = str(file)

    def launch(self):
        if self.stock:
            return super().launch()
        order = {"arguments": self.command[2:], "env": self.env, "log": str(self.log)}
        print(json.dumps(order), file=launcher().stdin, flush=True)
        pid = launcher().stdout.readline()
        assert pid, (LOGS / "launcher.log").read_text()
        return psutil.Process(int(pid))

    def alone(self, prompt, **fields):
        """Its answer with nothing cached. A server in a disaggregated mode cannot give one."""
        return self.generate(prompt, cache_salt=f"alone-{next(SERIAL)}", **fields)

    def loads(self):
        """One for each data-parallel rank."""
        return self.get("/v1/loads").json()["loads"]

    def used_tokens(self):
        """Those in pages that are neither free nor evictable."""
        return sum(load["num_used_tokens"] for load in self.loads())

    def flush_cache(self):
        """Empties the radix cache and the host pool. SGLang refuses while it is busy."""
        eventually(lambda: self.post("/flush_cache").ok, True)


class Router(Process):
    """It never retries, so that no failure is hidden. Each side is a server or a list of them."""

    def __init__(self, prefill, decode, *flags):
        port = next(PORTS)
        command = [sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
        for server in prefill if isinstance(prefill, list) else [prefill]:
            command += ["--prefill", server.url, server.bootstrap_port]
        for server in decode if isinstance(decode, list) else [decode]:
            command += ["--decode", server.url]
        command += [
            *("--policy", "round_robin", "--worker-startup-check-interval", 1),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", port + 1),
            *("--disable-retries", "--disable-circuit-breaker", "--disable-health-check", *flags),
        ]
        self.workers = command.count("--prefill") + command.count("--decode")
        super().__init__("router", port, command)

    def healthy(self):
        return super().healthy() and len(self.get("/workers").json()["workers"]) == self.workers


@contextlib.contextmanager
def running(*processes):
    """Starts them all at once."""
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.wait_until_ready()
        yield processes
    finally:
        for process in processes:
            process.kill()

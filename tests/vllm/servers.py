"""Real vLLM servers, and the checks that every handoff between them must pass."""

import contextlib
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import ClassVar

import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

MODELS = Path(os.environ["KVFERRY_TEST_MODELS"])
LOGS = Path(tempfile.mkdtemp(prefix="kvferry-vllm-"))

# Of the seeded Llama.
TOKEN_BYTES = 2 * 2 * 2 * 32 * 4

START_SECONDS = 900
PATIENCE_SECONDS = 120

# The suite has a network namespace to itself. These lie below the ports that the kernel hands out.
PORTS = itertools.count(20000, 10)
SERIAL = itertools.count()

FOR_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}


def eventually(read, expected, seconds=PATIENCE_SECONDS):
    """Waits for `read()` to equal `expected`."""
    deadline = time.monotonic() + seconds
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert found == expected


def new_prompt(tokens):
    """Token ids that no cache has seen."""
    generator = random.Random(next(SERIAL))
    return [generator.randrange(3, 512) for _ in range(tokens)]


def ferry(role, **options):
    config = {"kv_connector": "KvFerryConnector", "kv_role": role}
    return config | ({"kv_connector_extra_config": options} if options else {})


def store(folder=None, peers=(), size="16MiB", disk_size="64MiB"):
    """An offload connector whose timeouts are so long that a loaded machine causes no miss."""
    tiers = {"disk": {"path": str(folder), "size": disk_size}} if folder else {}
    tiers |= {"peers": [f"127.0.0.1:{port}" for port in peers]} if peers else {}
    return {"kind": "offload", "size": size, "ask_timeout": "1m", "load_timeout": "1m"} | tiers


def for_decode(reply, call):
    """What vllm-router gives decode, once a `reply` of prefill's has said that it pushes."""
    copied = {key: reply[key] for key in ("remote_engine_id", "remote_host", "remote_port")}
    flags = {"do_remote_prefill": True, "do_remote_decode": False}
    return flags | copied | {"tp_size": reply["tp_size"], "remote_request_id": call}


class Process:
    """An HTTP server in a process group of its own."""

    live: ClassVar[list["Process"]] = []

    def __init__(self, name, port, command, env=None):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        self.env = os.environ | (env or {})
        self.log = LOGS / f"{name}-{port}.log"

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, env=self.env, stdout=log, stderr=log, cwd=LOGS, start_new_session=True
            )
        Process.live.append(self)

    def wait_until_ready(self):
        deadline = time.monotonic() + START_SECONDS
        while not self.healthy():
            running = self.process.poll() is None and time.monotonic() < deadline
            assert running, f"{self.log.name} did not start:\n{self.log_tail()}"
            time.sleep(0.25)

    def healthy(self):
        try:
            return requests.get(f"{self.url}/health", timeout=PATIENCE_SECONDS).ok
        except requests.ConnectionError:
            return False

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        if self in Process.live:
            self.signal(signal.SIGKILL)
            self.process.wait()
            Process.live.remove(self)

    @contextlib.contextmanager
    def frozen(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)

    def cpu_seconds(self):
        parent = psutil.Process(self.process.pid)
        return sum(sum(each.cpu_times()[:2]) for each in [parent, *parent.children(recursive=True)])

    def log_tail(self):
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-80:])

    def post(self, path, body=None, headers=None):
        return requests.post(self.url + path, json=body, headers=headers, timeout=PATIENCE_SECONDS)

    def complete(self, prompt, headers=None, **fields):
        response = self.post("/v1/completions", completion(prompt, **fields), headers)
        assert response.ok, response.text
        return response.json()

    def send(self, prompt, **fields):
        """Sends a request and returns its socket. Closing that aborts the request."""
        body = json.dumps(completion(prompt, **fields)).encode()
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS)
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        return connection


def completion(prompt, **fields):
    greedy = {"model": "m", "max_tokens": 3, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    return greedy | {"prompt": prompt, "return_tokens_as_token_ids": True} | fields


class Server(Process):
    def __init__(
        self, model, transfer, *flags, block_size=16, env=None, default_port=False, text=False
    ):
        port = next(PORTS)
        self.ferry_port = 5600 if default_port else port + 1
        env = {"VLLM_SERVER_DEV_MODE": "1"} | (env or {})
        if not default_port:
            env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(self.ferry_port)
        command = [
            *("vllm", "serve", MODELS / model, "--served-model-name", "m", "--dtype", "float32"),
            *("--max-model-len", 512, "--max-num-seqs", 16, "--block-size", block_size),
            *("--kv-cache-memory-bytes", "50M", "--enforce-eager"),
            *("--kernel-config", '{"enable_jit_warmup":false}', '-cc.custom_ops=["none"]'),
            *([] if text else ["--skip-tokenizer-init"]),
            *("--kv-transfer-config", json.dumps(transfer), *flags),
        ]
        super().__init__(Path(model).name, port, command, env)

    def prefill(self, prompt, headers=None, **fields):
        """What a proxy asks of prefill. Returns the params for decode."""
        fields = {"max_tokens": 1, "kv_transfer_params": FOR_PREFILL} | fields
        return self.complete(prompt, headers, **fields)["kv_transfer_params"]

    def alone(self, prompt, **fields):
        """Its answer with nothing loaded and nothing cached."""
        return self.complete(prompt, cache_salt=f"alone-{next(SERIAL)}", **fields)

    def metrics_text(self):
        return requests.get(f"{self.url}/metrics", timeout=PATIENCE_SECONDS).text

    def metric(self, name, **labels):
        text = self.metrics_text()
        lines = (line for line in text.splitlines() if line.startswith(f"vllm:{name}{{"))
        return sum(
            sample.value
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if labels.items() <= sample.labels.items()
        )

    def external_tokens(self):
        return self.metric("prompt_tokens_by_source_total", source="external_kv_transfer")

    def pulled_bytes(self):
        return self.metric("kvferry_pulled_bytes_total")

    def unusable_tickets(self, **labels):
        return self.metric("kvferry_connector_unusable_tickets_total", **labels)

    def cache_usage(self):
        return self.metric("kv_cache_usage_perc")

    def forget_local_prefixes(self):
        eventually(self.cache_usage, 0)
        assert self.post("/reset_prefix_cache").ok

    def forget_host_memory_too(self):
        self.flush()
        assert self.post("/reset_prefix_cache?reset_external=true").ok

    def flush(self):
        """Waits until its disk has all that it will get."""
        eventually(self.cache_usage, 0)
        eventually(lambda: self.fresh_metric("kvferry_connector_disk_unsaved_blocks"), 0)

    def fresh_metric(self, name, **labels):
        self.complete(new_prompt(2), max_tokens=1)  # An idle server reports nothing.
        return self.metric(name, **labels)

    def wait_for_peers(self, count):
        eventually(lambda: self.fresh_metric("kvferry_connector_usable_peers"), count)

    def pause(self):
        """Requests still arrive, and their tickets are claimed, but none is scheduled."""
        assert self.post("/pause?mode=keep&clear_cache=false").ok

    def resume(self):
        assert self.post("/resume").ok

    def expect_no_next_turn(self, answer):
        """A pause ends what a bidirectional decode has kept."""
        if answer["kv_transfer_params"]:
            self.pause()
            eventually(self.cache_usage, 0)
            self.resume()


class Router(Process):
    def __init__(self, prefill, decode, *flags, is_disaggregated=True):
        port, workers = next(PORTS), ["--worker-urls", prefill.url, decode.url]
        if is_disaggregated:
            workers = ["--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url]
        command = [
            *("vllm-router", "--worker-startup-check-interval", 1, *workers, *flags),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", port + 1),
        ]
        super().__init__("router", port, command)


@contextlib.contextmanager
def running(*processes):
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.wait_until_ready()
        yield processes
    finally:
        for process in processes:
            process.kill()


@contextlib.contextmanager
def grows(read, amount):
    before = read()
    yield
    eventually(lambda: read() - before, amount)


@contextlib.contextmanager
def loads(server, tokens, pulled_bytes):
    """Right answers prove little, since a server that loads nothing computes the prompt."""
    with grows(server.pulled_bytes, pulled_bytes), grows(server.external_tokens, tokens):
        yield


def assert_same(answer, reference):
    expected = reference["choices"][0]["logprobs"]
    for choice in answer["choices"]:
        found = choice["logprobs"]
        assert found["tokens"] == expected["tokens"]
        assert found["token_logprobs"] == pytest.approx(expected["token_logprobs"], abs=1e-3)


def assert_nothing_held(*servers):
    """Well within the lease that the servers are given, so it is not expiry that frees them."""
    for server in servers:
        assert server.healthy()
        eventually(server.cache_usage, 0)


def hand_over(prefill, decode, prompt, tokens, pulled_bytes):
    params = prefill.prefill(prompt)
    with loads(decode, tokens, pulled_bytes):
        answer = decode.complete(prompt, kv_transfer_params=params)
    assert_same(answer, decode.alone(prompt))
    decode.expect_no_next_turn(answer)
    assert_nothing_held(prefill, decode)


class Chat:
    """A proxy for one conversation, which gives decode's reply to the next turn's prefill."""

    def __init__(self, prefill, decode, withheld=0):
        self.prefill, self.decode, self.withheld = prefill, decode, withheld
        self.kept = FOR_PREFILL

    def transferred_to_prefill(self):
        return self.prefill.metric("kvferry_connector_loaded_tokens_total", connector="transfer")

    def turn(self, prompt, max_tokens, loaded_back):
        """Returns the answer's tokens."""
        with grows(self.transferred_to_prefill, loaded_back):
            first = self.prefill.complete(prompt, max_tokens=1, kv_transfer_params=self.kept)
        assert_same(first, self.prefill.alone(prompt[: len(prompt) - self.withheld], max_tokens=1))
        assert_nothing_held(self.decode)
        params = first["kv_transfer_params"]
        answer = self.decode.complete(prompt, kv_transfer_params=params, max_tokens=max_tokens)
        assert_same(answer, self.decode.alone(prompt, max_tokens=max_tokens))
        self.answer, self.kept = answer, answer["kv_transfer_params"]
        return [int(token.split(":")[1]) for token in answer["choices"][0]["logprobs"]["tokens"]]

    def end(self):
        self.decode.expect_no_next_turn(self.answer)
        assert_nothing_held(self.prefill, self.decode)


def hand_over_a_batch(prefill, decode):
    """Decode gets the first prompt's ticket and nothing else, under another request id."""
    prompts = [new_prompt(length) for length in (150, 9, 70)]
    params = {"kvferry_ticket": prefill.prefill(prompts)["kvferry_ticket"]}
    with loads(decode, 229, 229 * TOKEN_BYTES):
        answer = decode.complete(prompts, kv_transfer_params=params)
    eventually(prefill.cache_usage, 0, seconds=1)
    for choice, prompt in zip(answer["choices"], prompts, strict=True):
        assert_same({"choices": [choice]}, decode.alone(prompt))


def computes_locally(decode, prompt, params, reason, **fields):
    """The failure policy is `fail`, which an unusable ticket must not reach."""
    with loads(decode, 0, 0), grows(lambda: decode.unusable_tickets(reason=reason), 1):
        answer = decode.complete(prompt, kv_transfer_params=params, **fields)
    assert_same(answer, decode.alone(prompt, model=fields.get("model", "m")))


def reuses(server, prompt, source=None, tokens=0, **fields):
    """It loads so many tokens from that one of vLLM's sources, and answers as it does alone."""
    by_source = lambda: server.metric("prompt_tokens_cached_by_source_total", source=source)  # noqa: E731
    with grows(server.external_tokens, tokens), grows(by_source, tokens):
        answer = server.complete(prompt, **fields)
    assert_same(answer, server.alone(prompt))
    return answer


def sample_eight(prefill, decode, prompt, tokens, pulled_bytes):
    """Prefill holds eight siblings, and decode gets the ticket of one."""
    sampling = {"n": 8, "temperature": 1.0, "top_k": 1}
    params = prefill.prefill(prompt, **sampling)
    eventually(lambda: prefill.cache_usage() > 0, True)
    before = decode.external_tokens(), decode.pulled_bytes()
    answer = decode.complete(prompt, kv_transfer_params=params, **sampling)
    eventually(prefill.cache_usage, 0, seconds=1)

    assert len(answer["choices"]) == 8
    assert_same(answer, decode.alone(prompt))
    # A sibling that arrives once the first has loaded finds the prefix cached, or the ticket spent.
    assert tokens <= decode.external_tokens() - before[0] <= 8 * tokens
    assert pulled_bytes <= decode.pulled_bytes() - before[1] <= 8 * pulled_bytes
    decode.expect_no_next_turn(answer)
    assert_nothing_held(prefill, decode)

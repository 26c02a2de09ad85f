"""Processes of the last release hand over to this build's, and back."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = Path(os.environ["KVFERRY_TEST_RELEASE"])
BUILDS = {
    "old": ([RELEASE / "kvferry"], RELEASE),
    "new": ([sys.executable, "-m", "kvferry"], Path(os.environ["KVFERRY_TEST_LIBCUDA"]).parent),
}
REQUEST = ["--model=qwen3-0.6b", "--tokens=100", "--prefill-tp=2", "--decode-tp=1", "--json"]


@pytest.fixture
def bench(tmp_path):
    processes, config = [], tmp_path / "kvferry.toml"

    def bench(build, transports, *arguments, settings=""):
        config.write_text(
            f"{settings}\ntransports = {json.dumps(transports)}\n"
            "allow_fallback = false\ntransport.shm.allow_ptrace = true\n"
        )
        command, driver = BUILDS[build]
        variables = {"LD_LIBRARY_PATH": str(driver), "KVFERRY_SECRET": "a secret for both releases"}
        process = subprocess.Popen(
            [*command, "bench", *REQUEST, f"--config={config}", *arguments],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
        )
        processes.append(process)
        return json.loads(process.stdout.readline() or "null")

    yield bench
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("memory", ["host", "cuda"])
@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize(("producer", "consumer"), [("old", "new"), ("new", "old")])
def test_every_byte_arrives(bench, producer, consumer, transport, memory):
    listener = bench(producer, [transport], f"--memory={memory}", "--listen=127.0.0.1:0")
    flags = [f"--memory={memory}", f"--connect={listener['listening']}", "--rounds=1"]
    result = bench(consumer, [transport], *flags)
    assert (result["verified"], result["transport"]) == (True, transport)
    assert ("staged at both ends" in (result["path"] or "")) == (memory == "cuda")


def test_cuda_ipc_is_no_fallback_towards_a_producer_that_predates_it(bench):
    listener = bench("old", ["tcp"], "--memory=cuda", "--listen=127.0.0.1:0")
    flags = ["--memory=cuda", f"--connect={listener['listening']}", "--rounds=1"]
    result = bench("new", ["cuda_ipc", "tcp"], *flags)
    assert (result["verified"], result["transport"]) == (True, "tcp")


@pytest.mark.parametrize(("producer", "consumer"), [("old", "new"), ("new", "old")])
@pytest.mark.parametrize("required", [False, True])
def test_a_peer_without_fingerprints_is_warned_of_or_refused(
    bench, capfd, producer, consumer, required
):
    settings = {"old": "", "new": f"require_fingerprint = {json.dumps(required)}"}
    listener = bench(producer, ["tcp"], "--listen=127.0.0.1:0", settings=settings[producer])
    flags = [f"--connect={listener['listening']}", "--rounds=1"]
    result = bench(consumer, ["tcp"], *flags, settings=settings[consumer])
    log = capfd.readouterr().err
    if required:
        assert result is None
        assert "`require_fingerprint`" in log
    else:
        assert result["verified"]
        # Each process warns once, and prefill has two ranks.
        warning, count = ("the model's name", 2) if producer == "new" else ("has no fingerprint", 1)
        assert log.count(warning) == count


@pytest.mark.parametrize(
    ("producer", "consumer", "refusal"),
    [("old", "new", "the producer cannot encrypt"), ("new", "old", "this consumer cannot encrypt")],
)
def test_a_peer_that_cannot_encrypt_is_refused_by_name(bench, capfd, producer, consumer, refusal):
    settings = {"old": "", "new": "encrypt = true"}
    listener = bench(producer, ["tcp"], "--listen=127.0.0.1:0", settings=settings[producer])
    flags = [f"--connect={listener['listening']}", "--rounds=1"]
    assert bench(consumer, ["tcp"], *flags, settings=settings[consumer]) is None
    assert refusal in capfd.readouterr().err

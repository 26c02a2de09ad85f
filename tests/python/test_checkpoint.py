"""The digest of a checkpoint's weights."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest

import kvferry


def write(path, size):
    header = json.dumps({"a": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + size)
    return path


@pytest.mark.parametrize("full", [False, True])
def test_the_digest_is_the_one_that_the_command_prints(tmp_path, full):
    file = write(tmp_path / "model.safetensors", 100_000)
    command = [sys.executable, "-m", "kvferry", "fingerprint", tmp_path, *["--full"] * full]
    printed = subprocess.check_output(command, text=True).splitlines()[0]
    assert printed.startswith("full-v1:" if full else "sample-v1:")
    assert kvferry.checkpoint_digest(file, full=full) == printed
    assert kvferry.checkpoint_digest(str(tmp_path), full=full) == printed


def test_what_is_not_a_checkpoint_raises(tmp_path):
    os.truncate(write(tmp_path / "model.safetensors", 1000), 500)
    with pytest.raises(kvferry.ConfigError, match=r"model\.safetensors: cut short"):
        kvferry.checkpoint_digest(tmp_path)
    with pytest.raises(kvferry.ConfigError, match="no weight files"):
        kvferry.checkpoint_digest()


def test_other_threads_run_during_a_hash_and_can_interrupt_it(tmp_path):
    """The hash would take many minutes, so it is left to a process of its own."""
    endless = write(tmp_path / "model.safetensors", 1 << 41)
    run = subprocess.run([sys.executable, __file__, endless], timeout=120)
    assert run.returncode == 3


def interrupt_once_hashing():
    def hashing():
        with os.scandir("/proc/self/task") as tasks:
            return len(list(tasks)) > 32

    while not hashing():
        pass
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_once_hashing, daemon=True).start()
    try:
        kvferry.checkpoint_digest(sys.argv[1], full=True)
    except KeyboardInterrupt:
        sys.exit(3)

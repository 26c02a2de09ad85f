"""The example that opens docs/python.md. It is here for the model, torch and `transformers`."""

import subprocess
import sys
from pathlib import Path

from servers import MODELS

EXAMPLE = Path(__file__).parents[2] / "examples" / "transformers_handoff.py"
# DistilGPT2 has 6 layers of 768 floats, for keys and for values.
TOKEN_BYTES = 6 * 768 * 4 * 2


def test_two_processes_give_the_tokens_of_one():
    assert (MODELS / "distilgpt2").is_dir(), "tests/suites/vllm could not download DistilGPT2"
    command = [sys.executable, EXAMPLE, MODELS / "distilgpt2"]
    pulled, _, verdict = subprocess.check_output(command, text=True, timeout=600).splitlines()
    assert pulled.startswith(f"pulled 22 tokens, {22 * TOKEN_BYTES} bytes, over ")
    assert verdict == "one process gives the same tokens"

"""The programs in the manual are the real ones, and print what it says."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from handoffs import PATIENCE_SECONDS

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def output_of(program):
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, text=True, timeout=5 * PATIENCE_SECONDS)


def test_the_manual_opens_with_the_example_that_the_vllm_suite_runs():
    example = (ROOT / "examples" / "transformers_handoff.py").read_text()
    assert blocks("python.md", "python")[0] == example
    assert not re.search(r"\._[a-z]|import _", example), "it uses a private name"


def test_the_event_loop_in_the_manual_runs():
    _, event_loop = blocks("python.md", "python")
    assert output_of(event_loop).startswith("40960 bytes over ")


@pytest.mark.parametrize(
    "page", ["python/connectors.md", "python/keyed-store.md", "python/testing.md"]
)
def test_a_pages_program_prints_what_the_page_shows(page):
    assert list(map(output_of, blocks(page, "python"))) == blocks(page, "console")

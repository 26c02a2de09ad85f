"""What the kit runs. Checks come before speeds, since the deadline cuts off the end."""

import sys
from collections.abc import Callable
from pathlib import Path

from contenders import GPU_PEERS
from runner import Runner
from workloads import WORKLOADS

KVFERRY = [sys.executable, "-m", "kvferry"]
# The test harness also succeeds when no test has the name that it was given.
A_TEST_PASSED = [" ... ok"]
KERNEL_TESTS = ["any_gpu::kernel", "any_gpu::placements"]


def script(name: str) -> list[str | Path]:
    return [sys.executable, "-B", Path(__file__).with_name(name)]


def torch_device(runner: Runner) -> str:
    return "cpu" if runner.is_rehearsal else "cuda"


def bench(runner: Runner, workload: str, transport: str, memory: str = "cuda") -> list[str]:
    rounds = 1 if runner.is_rehearsal else WORKLOADS[workload].pulls
    flags = [f"--workload={workload}", f"--transport={transport}", f"--memory={memory}"]
    return [*KVFERRY, "bench", *flags, f"--rounds={rounds}", "--json"]


def gpu_bench(runner: Runner, *arguments: str) -> list[str | Path]:
    rounds = 1 if runner.is_rehearsal else 10
    return [runner.bin / "kvferry-gpu-bench", *arguments, f"--rounds={rounds}"]


def doctor(runner: Runner) -> None:
    runner.run("doctor", "self-test", [*KVFERRY, "doctor", "--self-test", "--json"], 45)


def conformance(runner: Runner) -> None:
    for name, filters, seconds in [
        ("kernel", KERNEL_TESTS, 30),
        ("legacy handles", ["any_gpu::conformance::legacy_handles"], 60),
        ("virtual memory", ["any_gpu::conformance::virtual_memory"], 60),
        ("producer killed and deregistered", ["any_gpu::endings"], 45),
    ]:
        command = [str(runner.bin / "cuda"), "--test-threads=4", *filters]
        runner.run("conformance", name, command, seconds, prints=A_TEST_PASSED)


def tensors(runner: Runner) -> None:
    command = [*script("tensors.py"), torch_device(runner)]
    for name, settings in [("ordinary", ""), ("expandable segments", "expandable_segments:True")]:
        variables = {"PYTORCH_CUDA_ALLOC_CONF": settings}
        runner.run("tensors", name, command, 40, needs=["torch"], variables=variables)


def sanitizer(runner: Runner) -> None:
    # The tests provoke refusals, which are no fault of a kernel.
    flags = ["--target-processes=all", "--report-api-errors=no", "--error-exitcode=1"]
    command = ["compute-sanitizer", *flags, str(runner.bin / "cuda"), *KERNEL_TESTS]
    needs = ["a GPU", "compute-sanitizer"]
    runner.run("sanitizer", "memcheck", command, 60, needs=needs, prints=A_TEST_PASSED)


def race(runner: Runner) -> None:
    for workload in WORKLOADS:
        command, unstaged = bench(runner, workload, "cuda_ipc"), ['"path":"legacy handles"']
        runner.run("race", f"{workload} kvferry", command, 30, prints=unstaged)
    needs = ["numpy", "torch", "NIXL for this Python"]
    # Beating a NIXL that has taken a slow lane would prove nothing.
    prints = ['"verified": true', *([] if runner.is_rehearsal else ["cuda_ipc"])]
    for peer in GPU_PEERS:
        for workload in ["short"] if runner.is_rehearsal else WORKLOADS:
            nixl = [*script("peer.py"), peer, workload, torch_device(runner)]
            runner.run("race", f"{workload} {peer}", nixl, 30, needs=needs, prints=prints)


def offload(runner: Runner) -> None:
    runner.run("offload", "all workloads", gpu_bench(runner, "offload"), 40)


def tcp(runner: Runner) -> None:
    for workload in ["short"] if runner.is_rehearsal else ["chat", "long"]:
        for memory in ("cuda", "host"):
            runner.run("tcp", f"{workload} {memory}", bench(runner, workload, "tcp", memory), 25)


def beside(runner: Runner) -> None:
    command = [*script("beside.py"), torch_device(runner)]
    runner.run("beside", "matrix product", command, 40, needs=["torch"])


def sweep(runner: Runner) -> None:
    command = gpu_bench(runner, "sweep", f"--mebibytes={2 if runner.is_rehearsal else 32}")
    runner.run("sweep", "copy engines", command, 20, variables={"KVFERRY_CUDA_KERNEL_BELOW": "0"})
    for blocks in (8, 16, 32, 128):
        variables = {
            "KVFERRY_CUDA_KERNEL_BELOW": str(1 << 30),
            "KVFERRY_CUDA_KERNEL_BLOCKS": str(blocks),
        }
        runner.run("sweep", f"{blocks} blocks", command, 10, variables=variables)


STEPS: dict[str, Callable[[Runner], None]] = {
    step.__name__: step
    for step in (doctor, conformance, tensors, sanitizer, offload, sweep, beside, tcp, race)
}

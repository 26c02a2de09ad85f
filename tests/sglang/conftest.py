import os
import signal

import pytest

# For this process, before it imports SGLang, and for every server.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    CUDA_VISIBLE_DEVICES="",
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    SGLANG_CPU_OMP_THREADS_BIND="|".join(
        "0" * 8
    ),  # It wants an entry for each rank, and binds none.
    SGLANG_EXTERNAL_MODEL_PACKAGE="sglang_cpu_kernels",
    SGLANG_HOST_IP="127.0.0.1",
    SGLANG_MAMBA_CONV_DTYPE="float32",
    SGLANG_NCCL_SO_PATH=os.devnull,  # Ranks then use Gloo.
    SGLANG_USE_CPU_ENGINE="1",
    TORCHDYNAMO_DISABLE="1",
)

# So that fixtures still stop their servers.
signal.signal(signal.SIGTERM, signal.default_int_handler)

pytest.register_assert_rewrite("servers")

from servers import Process  # noqa: E402


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [(process.log.name, process.log_tail()) for process in Process.live]
    return report

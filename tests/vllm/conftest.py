import os
import signal

import pytest

# For this process, before it imports vLLM, and for every server.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    CUDA_VISIBLE_DEVICES="",
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    # Under TP, a first request would wait for minutes on a busy machine while C++ is compiled.
    TORCHDYNAMO_DISABLE="1",
    TRITON_INTERPRET="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",  # A lone rank then shares its scheduler's process.
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    # The default, which a config that names NixlConnector would change for the rest of the process.
    VLLM_SSM_CONV_STATE_LAYOUT="SD",
    VLLM_TARGET_DEVICE="cpu",
)

# So that fixtures still stop their servers.
signal.signal(signal.SIGTERM, signal.default_int_handler)

pytest.register_assert_rewrite("servers", "instances", "clients")

from servers import Process  # noqa: E402


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [(process.log.name, process.log_tail()) for process in Process.live]
    return report


@pytest.fixture
def start():
    """Starts instances in this process, and shuts them down after the test."""
    from instances import Instance

    started = []

    def start(*args, **kwargs):
        started.append(Instance(*args, **kwargs))
        return started[-1]

    yield start
    for instance in started:
        instance.shutdown()

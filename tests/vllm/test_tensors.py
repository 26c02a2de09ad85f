"""Torch tensors: on the CPU, and on a stand-in for a GPU whose streams run late."""

import contextlib
import ctypes
import gc
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from instances import drain, run
from servers import new_prompt
from vllm.v1.request import RequestStatus

import kvferry


def test_tensors_of_types_that_numpy_lacks_are_pulled_in_place():
    source = torch.rand(4, 16, 2, 8).to(torch.bfloat16).transpose(1, 2)
    expected, target = source[2].clone(), torch.zeros(4, 2, 16, 8, dtype=torch.bfloat16)
    digest = kvferry.digest(b"prompt")
    with kvferry.Engine() as producer, kvferry.Engine() as consumer:
        for engine, tensor in ((producer, source), (consumer, target)):
            engine.register(
                kvferry.Cache("m", [kvferry.Group([kvferry.Attention("0", tensor)], 16)])
            )
        del source
        gc.collect()
        claim = consumer.claim("d", producer.offer("p", 16, digest, [[2]]), digest)
        consumer.pull(claim, [kvferry.Wanted(range(16), [1])])
        while isinstance(event := consumer.wait(60), kvferry.Claimed):
            pass
    assert isinstance(event, kvferry.Pulled)
    assert torch.equal(target[1], expected)


def exporter_of(tensor):
    return SimpleNamespace(__dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__)


def pull_block(source, target):
    digest = kvferry.digest(b"prompt")
    with kvferry.Engine() as producer, kvferry.Engine() as consumer:
        for engine, array in ((producer, source), (consumer, target)):
            engine.register(
                kvferry.Cache("m", [kvferry.Group([kvferry.Attention("0", array)], 16)])
            )
        claim = consumer.claim("d", producer.offer("p", 16, digest, [[2]]), digest)
        consumer.pull_and_wait(claim, [kvferry.Wanted(range(16), [1])])


@pytest.mark.parametrize(
    "dtype",
    [
        "bfloat16",
        "float16",
        "int8",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
        "float4_e2m1fn_x2",
    ],
)
def test_a_tensor_and_a_dlpack_export_of_its_type_are_alike(dtype):
    source = torch.randint(1, 256, (4, 2, 16, 8), dtype=torch.uint8)
    target = torch.zeros(5, 16, 2, 8, dtype=torch.uint8)[1:].transpose(1, 2)
    dtype = getattr(torch, dtype)
    pull_block(source.view(dtype), exporter_of(target.view(dtype)))
    assert torch.equal(target[1], source[2])
    with pytest.raises(kvferry.IncompatibleError, match="uint8"):
        pull_block(source, exporter_of(target.view(dtype)))


def test_a_tensor_with_no_memory_behind_it_is_refused():
    freed = torch.zeros(4, 2, 16, 8)
    freed.untyped_storage().resize_(0)
    for tensor, complaint in ((freed, "its storage"), (torch.zeros(1, device="meta"), "meta")):
        with pytest.raises(kvferry.ConfigError, match=complaint):
            kvferry.Cache("m", [kvferry.Group([kvferry.Attention("0", tensor)], 16)])


class Gpu:
    """Device 0 of the stand-in driver. The CPU cannot touch its addresses."""

    def __init__(self):
        self.driver = ctypes.CDLL(os.environ["KVFERRY_TEST_LIBCUDA"])
        assert self.driver.cuInit(0) == 0
        self.enter(0)

    def enter(self, ordinal):
        context = ctypes.c_size_t()
        assert self.driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal) == 0
        self.call("cuCtxSetCurrent", context.value)

    def call(self, name, *arguments):
        assert getattr(self.driver, name)(*map(ctypes.c_uint64, arguments)) == 0

    def tensor_like(self, host):
        """As much of a CUDA tensor as kvferry uses, holding a copy of `host`."""
        address = ctypes.c_uint64()
        self.call("cuMemAlloc_v2", ctypes.addressof(address), host.nbytes)
        self.call("cuMemcpy", address.value, host.data_ptr(), host.nbytes)
        storage = SimpleNamespace(data_ptr=lambda: address.value, nbytes=lambda: host.nbytes)
        return SimpleNamespace(
            **{name: getattr(host, name) for name in ("shape", "stride", "dtype", "element_size")},
            device=SimpleNamespace(type="cuda", index=0),
            is_cuda=True,
            is_cpu=False,
            data_ptr=storage.data_ptr,
            untyped_storage=lambda: storage,
        )

    def host(self, instance):
        """Registers a copy of the instance's one layer in its place, and returns that."""
        (rank,) = instance.ranks
        ((name, tensor),) = rank.tensors.items()
        copy = self.tensor_like(tensor)
        rank.connector.register_kv_caches({name: copy})
        return copy

    @contextlib.contextmanager
    def stuck(self):
        """Events that are recorded within do not complete. Those from before it do."""
        self.call("cuStreamSynchronize", 0)
        other = self.driver.standin_add_gpu()
        self.enter(other)
        scratch = self.tensor_like(torch.zeros(1))
        self.enter(0)
        self.driver.standin_pause(other, True)
        self.driver.standin_launch_fill(other, *map(ctypes.c_uint64, (0, scratch.data_ptr(), 1)), 0)
        stream = SimpleNamespace(device_index=other, cuda_stream=0)
        try:
            with mock.patch.object(torch.cuda, "current_stream", lambda device: stream):
                yield
        finally:
            self.driver.standin_pause(other, False)

    def fill_late(self, tensor, value):
        """Queues a slow kernel on the default stream that sets every byte."""
        size = tensor.untyped_storage().nbytes()
        self.driver.standin_launch_fill(
            0, *map(ctypes.c_uint64, (300_000, tensor.data_ptr(), size)), value
        )


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    stream = SimpleNamespace(device_index=0, cuda_stream=0)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    return Gpu()


def test_the_adapter_waits_for_the_producers_kernels_and_the_consumers_zeroing(
    start, gpu, monkeypatch
):
    prefill, decode = start("kv_producer"), start("kv_consumer")
    on_gpu = {instance: gpu.host(instance) for instance in (prefill, decode)}
    (host,) = decode.ranks[0].tensors.values()

    prompt = new_prompt(32)
    gpu.fill_late(on_gpu[prefill], 7)
    request = decode.add(prompt, prefill.prefill(prompt))
    execute = decode.execute

    def zero_new_blocks_and_execute(step):
        if step.kv_connector_metadata.message:
            gpu.fill_late(on_gpu[decode], 0)
        return execute(step)

    monkeypatch.setattr(decode, "execute", zero_new_blocks_and_execute)
    run([decode], lambda: decode.scheduler.finished_recving_kv_req_ids)
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS

    gpu.call("cuStreamSynchronize", 0)
    gpu.call("cuMemcpy", host.data_ptr(), on_gpu[decode].data_ptr(), host.nbytes)
    (blocks,) = decode.scheduler.kv_cache_manager.get_block_ids(request.request_id)
    assert host[blocks].view(torch.uint8).unique().tolist() == [7]
    decode.abort(request)
    drain(prefill, decode)


def test_an_offer_does_not_wait_for_a_later_step_in_the_middle_of_another_prompt(start, gpu):
    stack = {"connectors": [{"kind": "offload", "size": "1MiB"}, {"kind": "transfer"}]}
    prefill = start("kv_producer", options=stack, overlap=True, max_num_batched_tokens=32)
    decode, prompt = start("kv_consumer"), new_prompt(32)
    gpu.host(prefill)
    first, _ = (
        prefill.add(tokens, {"do_remote_decode": True}, max_tokens=1)
        for tokens in (prompt, new_prompt(100))
    )
    prefill.step()
    assert not first.is_finished()
    with gpu.stuck():
        prefill.step()
        request = decode.add(prompt, prefill.params[first.request_id])
        run([decode], lambda: decode.scheduler.finished_recving_kv_req_ids)
    decode.abort(request)
    # vLLM polls once more after it has taken a step's statistics, so they may come a step late.
    decode.step()
    assert decode.stat("kvferry_pulled_bytes_total") > 0

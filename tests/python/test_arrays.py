"""Caches over DLPack and the CUDA array interface, in host memory and on the stand-in driver."""

import ctypes
import gc
import os
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from handoffs import DIGEST, cache_of, eventually, hand_over, random

import kvferry

KV = random(4, 2, 16, 4)
CPU, CUDA, PINNED, ROCM = 1, 2, 3, 10
READ_ONLY, IS_COPIED = 1, 2


class Export(ctypes.Structure):
    """`DLManagedTensorVersioned`, flattened."""

    _fields_ = (
        *(("major", ctypes.c_uint32), ("minor", ctypes.c_uint32)),
        *(("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p), ("flags", ctypes.c_uint64)),
        *(("data", ctypes.c_uint64), ("device_type", ctypes.c_int), ("device_id", ctypes.c_int)),
        *(("ndim", ctypes.c_int), ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8)),
        *(("lanes", ctypes.c_uint16), ("shape", ctypes.c_void_p), ("strides", ctypes.c_void_p)),
        ("byte_offset", ctypes.c_uint64),
    )


pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLPack:
    """Has no protocol but DLPack. numpy makes the export, in which `fields` are then replaced."""

    def __init__(self, array, **fields):
        self.array, self.fields = array, fields

    def __dlpack_device__(self):
        return self.fields.get("device_type", CPU), self.fields.get("device_id", 0)

    def __dlpack__(self, *, stream=None, **options):
        self.stream, capsule = stream, self.array.__dlpack__(**options)
        export = Export.from_address(pointer_in(capsule, b"dltensor_versioned"))
        for name, value in self.fields.items():
            setattr(export, name, value)
        return capsule


class OldDLPack(DLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.fixture
def moves(start):
    """Pulls block 2 of one cache into block 1 of another."""

    def moves(source, target):
        hand_over(start(source), start(target), 16, [[2]], [[1]])

    return moves


@pytest.mark.parametrize("protocol", [DLPack, OldDLPack])
@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "uint16", "complex64", "bool"])
def test_a_strided_export_is_pulled_into_in_place_from_an_array_of_its_type(moves, protocol, dtype):
    source = (random(4, 2, 16, 4) * 2).astype(int).astype(dtype)
    memory = np.zeros((5, 16, 2, 4), dtype)
    target = memory[1:].transpose(0, 2, 1, 3)
    moves(cache_of(source), cache_of(protocol(target)))
    assert np.array_equal(target[1], source[2])
    assert np.count_nonzero(memory) == np.count_nonzero(source[2]) > 0


@pytest.mark.parametrize(
    "fields",
    [
        {"data": KV.ctypes.data - 256, "byte_offset": 256},
        {"strides": None, "minor": 0},
        {"device_type": PINNED},
    ],
    ids=["byte offset", "no strides", "pinned"],
)
def test_each_form_of_an_export_is_read(moves, fields):
    target = np.zeros_like(KV)
    moves(cache_of(DLPack(KV, **fields)), cache_of(target))
    assert np.array_equal(target[1], KV[2])


@pytest.mark.parametrize(
    ("array", "complaint"),
    [
        (DLPack(np.broadcast_to(KV, KV.shape)), "is read-only"),
        (OldDLPack(np.broadcast_to(KV, KV.shape)), "cannot be exported.*readonly"),
        (DLPack(KV, flags=IS_COPIED), "as a copy"),
        (DLPack(KV[::-1]), "negative stride"),
        (DLPack(KV[:0]), "is empty"),
        (DLPack(KV, data=0, byte_offset=64), "no memory"),
        (DLPack(KV, byte_offset=2**64 - 1), "lies past the end of any memory"),
        (DLPack(KV, device_type=ROCM), "device type 10"),
        (DLPack(KV, code=17, bits=4), "4 bits; view it as uint8"),
        (DLPack(KV, code=3), "type 3"),
        (DLPack(KV, lanes=0), "malformed"),
        (DLPack(KV, major=2), "cannot be exported.*version"),
        (DLPack(KV.astype(object)), "cannot be exported"),
        (SimpleNamespace(__dlpack__=KV.__dlpack__), "__dlpack_device__"),
        (SimpleNamespace(__dlpack__=lambda **_: 1, __dlpack_device__=lambda: (CPU, 0)), "DLPack"),
        (
            SimpleNamespace(
                __dlpack__=lambda stream, **options: KV.__dlpack__(**options),
                __dlpack_device__=lambda: (CUDA, 0),
            ),
            "another device",
        ),
    ],
)
def test_an_export_that_cannot_be_a_cache_is_refused(array, complaint):
    with pytest.raises(kvferry.ConfigError, match=f"`kv`.*({complaint})"):
        cache_of(array)


def test_an_export_is_given_back_when_it_is_deregistered_or_refused(start):
    def exporter(array):
        # Only the export keeps the array alive.
        capsules = [array.__dlpack__(max_version=(1, 0))]
        return SimpleNamespace(
            __dlpack__=lambda **_: capsules.pop(), __dlpack_device__=lambda: (CPU, 0)
        )

    array = random(4, 2, 16, 4)
    alive, engine = weakref.ref(array), start(cache_of(exporter(array)))
    del array
    gc.collect()
    assert alive() is not None
    engine.deregister()
    assert alive() is None

    array = random(4, 2, 16, 4)
    alive, backwards = weakref.ref(array), exporter(array[::-1])
    del array
    with pytest.raises(kvferry.ConfigError):
        cache_of(backwards)
    assert alive() is None


def test_an_exports_deleter_runs_on_a_thread_of_pythons(start):
    threads = []
    deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        lambda _: threads.append(threading.current_thread())
    )
    start(cache_of(DLPack(KV, deleter=ctypes.cast(deleter, ctypes.c_void_p)))).shutdown()
    eventually(lambda: threads)
    assert [thread.name for thread in threads] in (["MainThread"], ["kvferry-log"])


class CudaArray:
    """Has no protocol but the CUDA array interface."""

    def __init__(self, address, like=KV, **entries):
        strides = None if like.flags.c_contiguous else like.strides
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": like.shape,
            "strides": strides,
            "typestr": like.dtype.str,
            "data": (address, False),
        } | entries


class Gpu:
    """A device of the stand-in driver, and not its first. The CPU cannot touch its addresses."""

    def __init__(self):
        self.driver = ctypes.CDLL(os.environ["KVFERRY_TEST_LIBCUDA"])
        self.driver.standin_alias()
        assert self.driver.cuInit(0) == 0
        self.ordinal, context = self.driver.standin_add_gpu(), ctypes.c_size_t()
        self.call("cuDevicePrimaryCtxRetain", ctypes.addressof(context), self.ordinal)
        self.call("cuCtxSetCurrent", context.value)

    def call(self, name, *arguments):
        assert getattr(self.driver, name)(*map(ctypes.c_uint64, arguments)) == 0

    def make(self, name, *arguments):
        made = ctypes.c_uint64()
        self.call(name, ctypes.addressof(made), *arguments)
        return made.value

    def upload(self, array):
        address = self.make("cuMemAlloc_v2", array.nbytes)
        self.call("cuMemcpy", address, array.ctypes.data, array.nbytes)
        self.call("cuStreamSynchronize", 0)
        return address

    def download(self, address):
        array = np.empty_like(KV)
        self.call("cuMemcpy", array.ctypes.data, address, array.nbytes)
        return array

    def fill_late(self, address, value):
        """Queues a slow kernel on the default stream that sets every byte."""
        arguments = map(ctypes.c_uint64, (300_000, address, KV.nbytes))
        self.driver.standin_launch_fill(self.ordinal, *arguments, value)

    def dlpack(self, address, like=KV):
        return DLPack(like, data=address, device_type=CUDA, device_id=self.ordinal)


@pytest.fixture(scope="module")
def gpu():
    return Gpu()


@pytest.fixture(params=["DLPack", "CUDA array interface"])
def on_gpu(request, gpu):
    if request.param == "DLPack":
        return gpu.dlpack
    return lambda address, like=KV: CudaArray(address, like, stream=1)


def test_a_strided_array_on_a_gpu_is_pulled_into(moves, gpu, on_gpu):
    address = gpu.upload(np.zeros_like(KV))
    token_major = lambda memory: memory.reshape(4, 16, 2, 4).transpose(0, 2, 1, 3)  # noqa: E731
    moves(cache_of(KV), cache_of(on_gpu(address, token_major(KV))))
    landed = token_major(gpu.download(address))
    assert np.array_equal(landed[1], KV[2])
    assert np.count_nonzero(landed) == KV[2].size


def test_work_that_was_queued_before_the_cache_was_made_is_waited_for(moves, gpu, on_gpu):
    address, target = gpu.upload(KV), np.zeros_like(KV)
    gpu.fill_late(address, 7)
    moves(cache_of(on_gpu(address)), cache_of(target))
    assert (target[1].view(np.uint8) == 7).all()


def test_a_cuda_producer_is_told_which_stream_will_be_waited_for(gpu):
    on_host, on_device = DLPack(KV), gpu.dlpack(gpu.upload(KV))
    cache_of(on_host), cache_of(on_device)
    assert (on_host.stream, on_device.stream) == (None, 1)


@pytest.mark.parametrize(
    "stream", [0, SimpleNamespace(__cuda_stream__=lambda: (0, 0))], ids=["handle", "protocol"]
)
def test_an_offer_waits_for_a_stream_that_is_not_torchs(start, gpu, stream):
    address, target = gpu.upload(KV), np.zeros_like(KV)
    producer, consumer = start(cache_of(CudaArray(address))), start(cache_of(target))
    gpu.fill_late(address, 7)
    written = kvferry.CudaEvent(stream, device=gpu.ordinal)
    claim = consumer.claim("d", producer.offer("p", 16, DIGEST, [[2]], after=written), DIGEST)
    consumer.pull_and_wait(claim, [kvferry.Wanted(range(16), [1])])
    assert (target[1].view(np.uint8) == 7).all()
    with pytest.raises(kvferry.InvalidRequestError, match="needs `device`"):
        kvferry.CudaEvent(stream)


def test_a_type_that_the_interface_cannot_name_is_the_arrays_own(moves, gpu):
    halves = KV.view(np.uint16)
    source = CudaArray(gpu.upload(KV), halves, typestr="<V2")
    source.dtype, target = "bfloat16", np.zeros_like(halves)
    moves(cache_of(source), cache_of(DLPack(target, code=4)))
    assert np.array_equal(target[1], halves[2])


def test_a_cuda_array_lives_as_long_as_it_is_registered(start, gpu):
    array = CudaArray(gpu.upload(KV))
    alive, engine = weakref.ref(array), start(cache_of(array))
    del array
    assert alive() is not None
    engine.deregister()
    assert alive() is None


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ({"data": (1, True)}, "is read-only"),
        ({"data": (KV.ctypes.data, False)}, "not an address in a GPU's memory"),
        ({"data": (0, False), "shape": (0, 2, 16, 4)}, "is empty"),
        ({"data": None}, "TypeError"),
        ({"shape": (2**30, 2, 16, 4)}, "past the end"),
        ({"shape": (-4, 2, 16, 4)}, "negative length"),
        ({"strides": (-512, 256, 16, 4)}, "negative stride"),
        ({"strides": (4,)}, "4 axes and 1 strides"),
        ({"typestr": "|O8"}, "must hold numbers"),
        ({"mask": KV}, "has a mask"),
        ({"stream": 0}, "stream is 0"),
    ],
)
def test_an_interface_that_cannot_be_a_cache_is_refused(gpu, entries, complaint):
    with pytest.raises(kvferry.ConfigError, match=f"`kv`.*{complaint}"):
        cache_of(CudaArray(gpu.upload(KV), **entries))


def test_a_cuda_array_without_a_gpu_is_refused():
    program = (
        "from types import SimpleNamespace; from kvferry import Attention, Cache, Group;"
        "entries = {'shape': (1, 1, 16, 1), 'typestr': '<f4', 'data': (4096, False)};"
        "array = SimpleNamespace(__cuda_array_interface__=entries);"
        "Cache('m', [Group([Attention('kv', array)], 16)])"
    )
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ran = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert b"ConfigError: the array of `kv`" in ran.stderr
    assert b"libcuda.so.1" in ran.stderr or b"cuInit" in ran.stderr

"""Lets vLLM's OffloadingConnector run on a CPU. Only its copies, which need CUDA, are replaced."""

import ctypes

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class HostOffloadingSpec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        return HostWorker()


class HostWorker(OffloadingWorker):
    """Copies at once. It serves one cache group, with one block in a chunk."""

    def __init__(self):
        self.stored = {}
        self.finished = []

    def submit_store(self, job_id, device_ptrs, dst_spec):
        for key, address, size in pages(device_ptrs, dst_spec):
            self.stored[key] = ctypes.string_at(address, size)
        self.finished.append(TransferResult(job_id, success=True))
        return True

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        for key, address, size in pages(device_ptrs, src_spec):
            ctypes.memmove(address, self.stored[key], size)
        self.finished.append(TransferResult(job_id, success=True))
        return True

    def get_finished(self):
        finished, self.finished = self.finished, []
        return finished

    def wait(self, job_ids):
        """Every job has ended by the time it is submitted."""


def pages(pointers, spec):
    (layers,) = pointers.group_data_ref_counts
    keys = [(layer, chunk) for layer in range(layers) for chunk in spec.block_ids.tolist()]
    return zip(keys, pointers.ptrs.tolist(), pointers.sizes.tolist(), strict=True)

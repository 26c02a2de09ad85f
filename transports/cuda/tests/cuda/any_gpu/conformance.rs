//! The conformance suite over `cuda_ipc`.

use kvferry_cuda::CudaIpc;
use kvferry_engine::testing::conformance::Subject;

use super::{device, second_process, uses_system_driver};
use crate::second_process::Kind;

fn sized(subject: Subject) -> Subject {
    let is_real = uses_system_driver() && std::env::var_os("KVFERRY_TEST_LIBCUDA").is_none();
    if is_real { subject.overtaken_bytes(256 << 30) } else { subject.large_bytes(2 << 20) }
}

fn in_one_process() -> Subject {
    let device = device();
    sized(Subject::new(CudaIpc)).allocator(move |bytes| device.allocate(bytes).unwrap())
}

fn between_processes(kind: Kind) -> Subject {
    in_one_process().producer(sized(second_process().subject(kind)))
}

mod one_process {
    kvferry_engine::conformance!(super::in_one_process());
}

mod legacy_handles {
    kvferry_engine::conformance!(super::between_processes(super::Kind::Ordinary));
}

mod virtual_memory {
    kvferry_engine::conformance!(super::between_processes(super::Kind::Descriptor));
}

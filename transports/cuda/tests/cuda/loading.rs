//! Other drivers than the usual one. A process loads one only, so each case runs in a child.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};

use kvferry_cuda::{CudaError, CudaIpc, Device, probe};

use crate::copies::check_shapes;
use crate::new_gpu;
use crate::rig::*;

const CHILD: &str = "KVFERRY_TEST_CHILD";

/// Runs `body` in a child that repeats this test with `variables` set. Only the parent returns.
fn run_in_child(variables: &[(&str, &str)], body: impl FnOnce()) -> Output {
    if std::env::var_os(CHILD).is_some() {
        body();
        std::process::exit(42);
    }
    Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .env(CHILD, "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap()
}

pub fn passes_with(variables: &[(&str, &str)], body: impl FnOnce()) {
    let output = run_in_child(variables, body);
    assert_eq!(output.status.code(), Some(42), "{}", String::from_utf8_lossy(&output.stderr));
}

fn copies_are_right_and_batched(batched: bool) {
    let (gpu, device) = new_gpu();
    check_shapes(|bytes| device.allocate(bytes).unwrap());
    assert_eq!(probe().unwrap().batched_copies, batched);
    for (many, single) in [("cuMemcpyBatch", "cuMemcpyAsync"), ("cuMemcpy3D", "cuMemcpy2D")] {
        assert_eq!((gpu.calls(many) > 0, gpu.calls(single) > 0), (batched, !batched));
    }
}

#[test]
fn a_driver_for_cuda_12_8_gets_the_batch_calls_of_its_time() {
    passes_with(&[("KVFERRY_STANDIN_VERSION", "12080")], || copies_are_right_and_batched(true));
}

#[test]
fn a_driver_for_cuda_11_copies_piece_by_piece_and_exports_no_dmabuf() {
    passes_with(&[("KVFERRY_STANDIN_VERSION", "11040")], || {
        copies_are_right_and_batched(false);
        assert!(!probe().unwrap().devices[0].dmabuf);
    });
}

fn registers_without_the_kernel_and_without_a_fallback() {
    let mut strict = config();
    strict.allow_fallback = false;
    let side = || Side::new(engine(strict.clone(), CudaIpc), Memory::Gpu, Order::HeadMajor);
    let (producer, consumer) = (side(), side());
    consumer.pull(&producer.offer(&OFFERED, 1), &WANTED).unwrap();
    assert!(holds(&consumer.cache, &WANTED, 1));
    assert_eq!(consumer.gpu.calls("cuLaunchKernel"), 0);
}

#[test]
fn a_driver_or_gpu_that_is_too_old_for_the_kernel_is_not_refused() {
    for old in [("KVFERRY_STANDIN_VERSION", "11080"), ("KVFERRY_STANDIN_CAPABILITY", "7.0")] {
        passes_with(&[old], registers_without_the_kernel_and_without_a_fallback);
    }
}

#[test]
fn the_kernel_can_be_turned_off() {
    let off = ("KVFERRY_CUDA_KERNEL_BELOW", "0");
    passes_with(&[off], registers_without_the_kernel_and_without_a_fallback);
}

#[test]
fn batches_can_be_turned_off() {
    passes_with(&[("KVFERRY_CUDA_BATCH", "0")], || copies_are_right_and_batched(false));
}

#[test]
fn a_batch_size_that_is_no_number_is_refused_by_name() {
    passes_with(&[("KVFERRY_CUDA_BATCH", "many")], || {
        kvferry_cuda_standin::install();
        let error = Device::open(0).unwrap_err().to_string();
        assert!(error.starts_with("KVFERRY_CUDA_BATCH is \"many\""), "{error}");
    });
}

#[test]
fn a_machine_without_a_gpu_gets_a_reason() {
    // Hiding the GPUs makes this hold on a machine that has a driver, too.
    passes_with(&[("CUDA_VISIBLE_DEVICES", "")], || {
        let error = probe().unwrap_err();
        assert!(matches!(error, CudaError::NoDriver | CudaError::Call { call: "cuInit", .. }));
        assert_eq!(Device::open(0).unwrap_err(), error);
    });
}

#[test]
fn a_driver_that_sees_no_gpu_says_so() {
    let folder = kvferry_cuda_standin::library_dir();
    let variables = [("LD_LIBRARY_PATH", folder.to_str().unwrap()), ("CUDA_VISIBLE_DEVICES", "")];
    passes_with(&variables, || {
        assert!(probe().unwrap_err().to_string().contains("CUDA_ERROR_NO_DEVICE"));
    });
}

#[test]
fn a_library_that_lacks_a_function_is_refused_by_name() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let other_library = maps.split_whitespace().find(|path| path.contains("/libgcc_s")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(other_library, folder.path().join("libcuda.so")).unwrap();
    let path = folder.path().to_str().unwrap().to_owned();
    let mut folder = Some(folder);
    passes_with(&[("LD_LIBRARY_PATH", &path)], || {
        // The child exits without unwinding, so it removes its own folder now.
        folder.take();
        assert_eq!(probe().unwrap_err(), CudaError::MissingSymbol("cuInit"));
    });
}

/// The other tests rely on this to catch a stray read.
#[test]
fn the_cpu_cannot_read_the_stand_ins_device_memory() {
    const SIGSEGV: i32 = 11;
    let output = run_in_child(&[], || {
        let region = new_gpu().1.allocate(64).unwrap();
        let no_core_dump = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the read is meant to fault, in a process of its own.
        unsafe {
            libc::setrlimit(libc::RLIMIT_CORE, &no_core_dump);
            (region.address() as *const u8).read_volatile();
        }
    });
    assert_eq!(output.status.signal(), Some(SIGSEGV));
}

//! Legacy handles, which a child exports.

use kvferry_cuda_standin::{Setting, install};

use crate::child::{Child, Link, Variables, settings};
use crate::kernel::{Launch, read_by_kernel};
use crate::raw::*;

const PEER_ACCESS_UNSUPPORTED: u32 = 217;
const CONTAINED: u32 = 226;
const BYTES: usize = 4096;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Handle([u8; 64]);

pub fn export(address: u64) -> Result<Handle, u32> {
    let mut handle = Handle([0; 64]);
    match cu!(cuIpcGetMemHandle(&raw mut handle, address)) {
        0 => Ok(handle),
        error => Err(error),
    }
}

fn open(handle: Handle) -> Result<u64, u32> {
    const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
    // SAFETY: as in `cuda.h`.
    let open: extern "C" fn(&mut u64, Handle, u32) -> u32 =
        unsafe { std::mem::transmute(symbol("cuIpcOpenMemHandle_v2")) };
    let mut address = 0;
    match open(&mut address, handle, LAZY_ENABLE_PEER_ACCESS) {
        0 => Ok(address),
        error => Err(error),
    }
}

/// A child that exports the pattern on GPU 0 by an address inside it, and then does more with it.
fn exporter(variables: Variables, more: impl FnOnce(&mut Link, u64)) -> (Child, Handle) {
    let mut child = Child::start(variables, |link| {
        enter(install().gpu(0));
        let address = upload(&pattern(BYTES));
        link.send(&export(address + 100).unwrap().0);
        more(link, address);
    });
    let handle = Handle(child.link.receive());
    (child, handle)
}

#[test]
fn a_handle_opens_at_the_allocations_base_and_at_another_address_and_shares_its_bytes() {
    let (mut child, handle) = exporter(&[], |link, address| {
        link.send(&address.to_ne_bytes());
        link.meet();
        assert_eq!(write(address, &[7_u8; 16]), 0);
        link.meet();
    });
    new_gpu();
    let address = open(handle).unwrap();
    assert_ne!(address, u64::from_ne_bytes(child.link.receive()));
    assert_eq!(address_range(address + 200), (address, BYTES as u64));
    assert_eq!(read_by_kernel(address, BYTES as u32), Ok(pattern(BYTES)));
    child.link.meet();
    child.link.meet();
    assert_eq!(read(address, 16).unwrap(), [7; 16]);
    assert_eq!(export(address).err(), Some(INVALID_VALUE));
    assert_eq!(cu!(cuMemFree_v2(address)), INVALID_VALUE);
}

#[test]
fn opens_are_counted_and_the_last_close_unmaps() {
    let ((_child, handle), gpu) = (exporter(&[], |_, _| {}), new_gpu());
    let address = open(handle).unwrap();
    assert_eq!(open(handle), Ok(address));
    ok!(cuIpcCloseMemHandle(address));
    assert_eq!((gpu.imported_mappings(), read(address, BYTES)), (1, Ok(pattern(BYTES))));
    assert!(install().imported_mappings() >= 1);
    ok!(cuIpcCloseMemHandle(address));
    assert_eq!(cu!(cuIpcCloseMemHandle(address)), INVALID_VALUE);
    assert_eq!((gpu.imported_mappings(), read(address, 1)), (0, Err(ILLEGAL_ADDRESS)));
}

#[test]
fn closing_before_a_launch_has_run_kills_the_context() {
    let ((_child, handle), gpu) = (exporter(&[], |_, _| {}), new_gpu());
    let address = open(handle).unwrap();
    let launch = Launch::new(upload(&[address, allocate(64)]), 64, 16);
    gpu.pause(true);
    assert_eq!(launch.start(1, 32, new_stream()), 0);
    let close = || cu!(cuIpcCloseMemHandle(address));
    assert_eq!(take_away_and_resume(gpu, address, close), ILLEGAL_ADDRESS);
}

#[test]
fn a_mapping_outlives_a_killed_exporter_but_a_handle_does_not() {
    let ((child, handle), _) = (exporter(&[], |_, _| {}), new_gpu());
    let address = open(handle).unwrap();
    drop(child);
    assert_eq!(read_by_kernel(address, BYTES as u32), Ok(pattern(BYTES)));
    ok!(cuIpcCloseMemHandle(address));
    assert_eq!(open(handle), Err(INVALID_HANDLE));
}

#[test]
fn reading_what_the_exporter_has_freed_kills_the_context_even_if_the_address_is_in_use_again() {
    let (mut child, handle) = exporter(&[], |link, address| {
        link.meet();
        ok!(cuMemFree_v2(address));
        assert_eq!(upload(&pattern(BYTES)), address);
        link.meet();
    });
    let [by_kernel, by_copy] = [(); 2].map(|()| (new_gpu(), open(handle).unwrap()));
    child.link.meet();
    child.link.meet();
    assert_eq!(open(handle), Err(INVALID_HANDLE));
    assert_eq!(read(by_copy.1, 16), Err(ILLEGAL_ADDRESS));
    enter(by_kernel.0);
    assert_eq!(read_by_kernel(by_kernel.1, 16), Err(ILLEGAL_ADDRESS));
}

#[test]
fn a_process_cannot_open_its_own_handle() {
    new_gpu();
    assert_eq!(open(export(allocate(64)).unwrap()), Err(INVALID_CONTEXT));
}

#[test]
fn a_handle_opens_only_in_its_pid_namespace() {
    let (_child, handle) = exporter(&settings(&[Setting::PidNamespace(7)]), |_, _| {});
    let gpu = new_gpu();
    assert_eq!(open(handle), Err(INVALID_CONTEXT));
    gpu.set(Setting::PidNamespace(7));
    assert!(open(handle).is_ok());
}

#[test]
fn a_damaged_handle_is_refused_or_opens_the_same_memory() {
    let ((_child, handle), _) = (exporter(&[], |_, _| {}), new_gpu());
    let address = open(handle).unwrap();
    assert_eq!(open(Handle([0; 64])), Err(INVALID_VALUE));
    // These bytes say where in the exporter's file the memory is, and which it is.
    for byte in 16..32 {
        let mut damaged = handle;
        damaged.0[byte] ^= 0x80;
        assert!(open(damaged).ok().is_none_or(|opened| opened == address), "{byte}");
    }
}

#[test]
fn only_the_gpu_that_opened_a_handle_can_read_through_it() {
    let ((_child, handle), _) = (exporter(&[], |_, _| {}), new_gpu());
    let address = open(handle).unwrap();
    new_gpu();
    assert_eq!(read_by_kernel(address, 16), Err(ILLEGAL_ADDRESS));
}

#[test]
fn without_peer_access_a_handle_does_not_open_and_an_open_one_faults() {
    let ((_child, handle), gpu) = (exporter(&[], |_, _| {}), new_gpu());
    let address = open(handle).unwrap();
    gpu.deny_peer_access(install().gpu(0));
    assert_eq!(open(handle), Err(PEER_ACCESS_UNSUPPORTED));
    assert_eq!(read_by_kernel(address, 16), Err(CONTAINED));
}

#[test]
fn a_hidden_gpus_memory_can_be_read_but_not_asked_for_its_device() {
    const DEVICE_ORDINAL: u32 = 9;
    let only_the_last = [
        crate::child::variable("KVFERRY_STANDIN_GPUS", "100000"),
        crate::child::variable("CUDA_VISIBLE_DEVICES", "99999"),
    ];
    let ((_child, handle), _) = (exporter(&only_the_last, |_, _| {}), new_gpu());
    let address = open(handle).unwrap();
    assert_eq!(read(address, BYTES), Ok(pattern(BYTES)));
    assert_eq!(get!(cuPointerGetAttribute(DEVICE_ORDINAL, address)), Err(INVALID_DEVICE));
}

#[test]
fn a_wrong_import_opens_and_reads_other_bytes() {
    let ((_child, handle), gpu) = (exporter(&[], |_, _| {}), new_gpu());
    gpu.set(Setting::WrongImports(true));
    let address = open(handle).unwrap();
    assert_ne!(read(address, 16).unwrap(), pattern(16));
    assert_ne!(read_by_kernel(address, 16).unwrap(), pattern(16));
    assert_eq!(read_by_kernel(upload(&pattern(16)), 16), Ok(pattern(16)));
}

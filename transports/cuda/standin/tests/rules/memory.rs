//! Allocations, pinned memory, copies and events within one process.

use crate::child::passes_with;
use crate::raw::*;

#[test]
fn freed_memory_is_gone_and_its_address_is_the_next_to_be_given_out() {
    new_gpu();
    let address = upload(&pattern(64));
    assert_eq!(cu!(cuMemFree_v2(address + 1)), INVALID_VALUE);
    ok!(cuMemFree_v2(address));
    assert_eq!(cu!(cuMemFree_v2(address)), INVALID_VALUE);
    assert_eq!(allocate(64), address);
    assert_eq!(read(address, 64).unwrap(), [0xEE; 64]);
    ok!(cuMemFree_v2(address));
    assert_eq!(read(address, 64), Err(ILLEGAL_ADDRESS));
}

#[test]
fn freeing_waits_for_streams_that_never_touch_the_memory() {
    let (gpu, stream, freed) = (new_gpu(), new_stream(), allocate(64));
    gpu.pause(true);
    ok!(cuMemsetD8Async(allocate(64), 0, 64, stream));
    assert_eq!(take_away_and_resume(gpu, freed, || cu!(cuMemFree_v2(freed))), 0);
}

#[test]
fn a_copy_reads_pinned_memory_when_it_runs() {
    let (gpu, stream, target, host) =
        (new_gpu(), new_stream(), allocate(1), pinned(&[1], PORTABLE));
    gpu.pause(true);
    ok!(cuMemcpyAsync(target, host, 1, stream));
    // SAFETY: the byte is never freed, and the GPU is paused.
    unsafe { host.write(2) };
    gpu.pause(false);
    ok!(cuStreamSynchronize(stream));
    assert_eq!(read(target, 1).unwrap(), [2]);
}

#[test]
fn unpinning_before_a_copy_has_run_kills_the_context() {
    let (gpu, stream, host) = (new_gpu(), new_stream(), pinned(&[1], PORTABLE) as u64);
    gpu.pause(true);
    ok!(cuMemcpyAsync(allocate(1), host, 1, stream));
    assert_eq!(take_away_and_resume(gpu, host, || cu!(cuMemHostUnregister(host))), ILLEGAL_ADDRESS);
}

#[test]
fn memory_is_pinned_once_and_has_a_device_address_only_on_request() {
    const ALREADY_REGISTERED: u32 = 712;
    const NOT_REGISTERED: u32 = 713;
    new_gpu();
    let host = pinned(&[0; 64], PORTABLE) as u64;
    assert_eq!(cu!(cuMemHostRegister_v2(host - 1, 2, PORTABLE)), ALREADY_REGISTERED);
    assert_eq!(get!(cuMemHostGetDevicePointer_v2(host, 0)), Err(INVALID_VALUE));
    assert_eq!(cu!(cuMemHostUnregister(host + 1)), NOT_REGISTERED);
}

#[test]
fn an_event_stands_for_its_latest_recording() {
    let (gpu, stream, event) = (new_gpu(), new_stream(), get!(cuEventCreate(0)).unwrap());
    ok!(cuEventRecord(event, stream));
    gpu.pause(true);
    ok!(cuMemsetD8Async(allocate(1), 0, 1, stream));
    ok!(cuEventQuery(event));
    ok!(cuEventRecord(event, stream));
    assert_eq!(cu!(cuEventQuery(event)), NOT_READY);
    gpu.pause(false);
    ok!(cuEventSynchronize(event));
}

#[test]
fn allocations_share_one_file_which_takes_room_only_for_what_is_written() {
    use std::os::unix::fs::MetadataExt;
    const MIB: u64 = 1 << 20;
    let used_mib = || {
        let paths = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
        let is_memory = |path: &std::path::PathBuf| {
            path.read_link().is_ok_and(|target| target.to_string_lossy().contains("memfd"))
        };
        Vec::from_iter(
            paths.filter(is_memory).map(|at| at.metadata().unwrap().blocks() * 512 / MIB),
        )
    };
    passes_with(&[], || {
        let (_, large, small) = (new_gpu(), allocate(1024 * MIB), allocate(64 * MIB));
        ok!(cuMemsetD8Async(large, 0, 1024 * MIB, 0));
        ok!(cuMemsetD8Async(small, 1, 64 * MIB, 0));
        ok!(cuStreamSynchronize(0));
        assert_eq!(read(large, 64).unwrap(), [0; 64]);
        assert!(matches!(used_mib()[..], [64..80]), "{:?}", used_mib());
        ok!(cuMemFree_v2(small));
        assert!(matches!(used_mib()[..], [..16]), "{:?}", used_mib());
    });
}

//! Modules, launches, and what a kernel may touch.

use kvferry_cuda_standin::{Setting, install};

use crate::child::{passes_with, variable};
use crate::kernel::*;
use crate::raw::*;

const INVALID_IMAGE: u32 = 200;
const INVALID_PTX: u32 = 218;
const UNSUPPORTED_PTX_VERSION: u32 = 222;
const NOT_FOUND: u32 = 500;
const MISALIGNED_ADDRESS: u32 = 716;

#[test]
fn the_kernel_copies_with_words_of_every_size() {
    new_gpu();
    let bytes = pattern(1 << 20);
    for word_bytes in [1, 2, 4, 8, 16] {
        let target = allocate(1 << 20);
        assert_eq!(copy(upload(&bytes), target, 1 << 20, word_bytes), 0);
        assert!(read(target, 1 << 20).unwrap() == bytes, "{word_bytes}");
    }
}

#[test]
fn the_argument_is_copied_at_the_launch_but_the_tables_are_read_when_it_runs() {
    let (gpu, stream) = (new_gpu(), new_stream());
    let (early, late, target) = (upload(&[1_u8; 64]), upload(&[2_u8; 64]), allocate(64));
    let table = upload(&[early, target]);
    let mut launch = Launch::new(table, 64, 16);
    gpu.pause(true);
    assert_eq!(launch.start(1, 32, stream), 0);
    launch.words = 0;
    std::hint::black_box(&launch);
    assert_eq!(write(table, &[late]), 0);
    gpu.pause(false);
    ok!(cuStreamSynchronize(stream));
    assert_eq!(read(target, 64).unwrap(), [2; 64]);
}

/// In order, moving bytes down by one block's share would work as `memmove` does.
#[test]
fn blocks_do_not_run_in_order() {
    const BLOCK_BYTES: u64 = 4;
    let (_, stream, bytes) = (new_gpu(), new_stream(), pattern(260));
    let address = upload(&bytes);
    let launch = Launch::new(upload(&[address + BLOCK_BYTES, address]), 256, 1);
    assert_eq!(launch.start(64, 1, stream), 0);
    ok!(cuStreamSynchronize(stream));
    assert_ne!(read(address, 256).unwrap(), bytes[4..]);
}

#[test]
fn a_table_that_is_freed_before_its_launch_has_run_kills_the_context() {
    let (gpu, stream) = (new_gpu(), new_stream());
    let table = upload(&[allocate(64), allocate(64)]);
    let launch = Launch::new(table, 64, 16);
    gpu.pause(true);
    assert_eq!(launch.start(1, 32, stream), 0);
    assert_eq!(take_away_and_resume(gpu, table, || cu!(cuMemFree_v2(table))), ILLEGAL_ADDRESS);
}

#[test]
fn a_misaligned_word_kills_the_context_for_good() {
    for (source_offset, target_offset) in [(8, 0), (0, 8)] {
        new_gpu();
        let (source, target) = (allocate(128) + source_offset, allocate(128) + target_offset);
        assert_eq!(copy(source, target, 64, 8), 0);
        assert_eq!(copy(source, target, 64, 16), MISALIGNED_ADDRESS);
        assert_eq!(get!(cuMemAlloc_v2(1)), Err(MISALIGNED_ADDRESS));
    }
}

#[test]
fn one_byte_beyond_an_allocation_kills_the_context() {
    for (source_bytes, target_bytes) in [(63, 64), (64, 63)] {
        new_gpu();
        assert_eq!(copy(allocate(source_bytes), allocate(target_bytes), 64, 16), ILLEGAL_ADDRESS);
    }
}

#[test]
fn a_hole_between_mapped_pages_kills_the_context() {
    new_gpu();
    let source = allocate(4096);
    install().unmap(source + 1024, 16);
    assert!(read_by_kernel(source, 1024).is_ok() && read_by_kernel(source + 1040, 1024).is_ok());
    assert_eq!(read_by_kernel(source, 4096), Err(ILLEGAL_ADDRESS));
}

#[test]
fn a_kernel_reaches_pinned_memory_only_at_its_device_address_and_while_it_is_pinned() {
    new_gpu();
    let host = pinned(&pattern(64), PORTABLE | DEVICE_MAP);
    let address = get!(cuMemHostGetDevicePointer_v2(host, 0)).unwrap();
    assert_eq!(get!(cuMemHostGetDevicePointer_v2(host as u64 + 5, 0)), Ok(address + 5));
    assert_eq!(read_by_kernel(address, 64), Ok(pattern(64)));
    assert_eq!(read_by_kernel(host as u64, 64), Err(ILLEGAL_ADDRESS));
    new_gpu();
    assert_eq!(read_by_kernel(address, 64), Ok(pattern(64)));
    ok!(cuMemHostUnregister(host));
    assert_eq!(read_by_kernel(address, 64), Err(ILLEGAL_ADDRESS));
}

#[test]
fn a_kernel_reaches_neither_pageable_memory_nor_what_another_context_pinned_for_itself() {
    new_gpu();
    let address = get!(cuMemHostGetDevicePointer_v2(pinned(&[0; 64], DEVICE_MAP), 0)).unwrap();
    assert_eq!(read_by_kernel(pattern(64).as_ptr() as u64, 64), Err(ILLEGAL_ADDRESS));
    new_gpu();
    assert_eq!(read_by_kernel(address, 64), Err(ILLEGAL_ADDRESS));
}

#[test]
fn a_kernel_reaches_another_gpus_allocation_only_once_peer_access_is_enabled() {
    new_gpu();
    let (source, owner) = (upload(&pattern(64)), get!(cuCtxGetCurrent()).unwrap());
    new_gpu();
    assert_eq!(read_by_kernel(source, 64), Err(ILLEGAL_ADDRESS));
    new_gpu();
    ok!(cuCtxEnablePeerAccess(owner, 0));
    assert_eq!(read_by_kernel(source, 64), Ok(pattern(64)));
}

#[test]
fn a_wrong_kernel_succeeds_with_wrong_bytes() {
    new_gpu().set(Setting::WrongKernels(true));
    assert_ne!(read_by_kernel(upload(&pattern(64)), 64).unwrap(), pattern(64));
}

#[test]
fn a_launch_must_fit_the_kernels_bounds() {
    let (_, stream) = (new_gpu(), new_stream());
    let launch = Launch::new(upload(&[allocate(64), allocate(64)]), 64, 16);
    for (blocks, threads) in [(0, 32), (1, 0), (1, 513)] {
        assert_eq!(launch.start(blocks, threads, stream), INVALID_VALUE);
    }
}

#[test]
fn a_function_must_be_an_entry_of_a_module_of_this_context() {
    new_gpu();
    let module = load(PTX).unwrap();
    assert_eq!(get!(cuModuleGetFunction(module, c"kvferry".as_ptr())), Err(NOT_FOUND));
    let function = get!(cuModuleGetFunction(module, c"kvferry_copy".as_ptr())).unwrap();
    new_gpu();
    assert_eq!(cu!(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)), INVALID_HANDLE);
}

#[test]
fn ptx_must_be_whole_and_suit_the_gpu() {
    let gpu = new_gpu();
    assert_eq!(load("no PTX"), Err(INVALID_IMAGE));
    assert_eq!(load(&PTX[..PTX.len() / 2]), Err(INVALID_PTX));
    gpu.set(Setting::Capability(7, 5));
    assert!(load(PTX).is_ok());
    gpu.set(Setting::Capability(7, 0));
    assert_eq!(load(PTX), Err(INVALID_PTX));
}

#[test]
fn ptx_must_be_no_newer_than_the_driver() {
    passes_with(&[variable("KVFERRY_STANDIN_VERSION", "12000")], || {
        new_gpu();
        assert!(load(PTX).is_ok());
        assert_eq!(
            load(&PTX.replace(".version 8.0", ".version 8.1")),
            Err(UNSUPPORTED_PTX_VERSION)
        );
    });
}

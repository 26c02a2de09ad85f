//! Virtual memory that a child exports.

use std::os::fd::AsRawFd;

use kvferry_cuda_standin::{Setting, install};

use crate::child::{Child, passes_with, settings};
use crate::kernel::read_by_kernel;
use crate::raw::*;
use crate::virtual_memory::*;

/// The handle of an allocation that starts with the pattern, and that nothing maps.
fn patterned(handle_types: u32) -> u64 {
    let gpu = enter(install().gpu(0));
    let handle = create(gpu, GRANULE, handle_types).unwrap();
    let address = map(handle, GRANULE);
    assert_eq!((grant(gpu, address, GRANULE, READ_WRITE), write(address, &pattern(64))), (0, 0));
    ok!(cuMemUnmap(address, GRANULE));
    handle
}

#[test]
fn a_descriptor_keeps_the_memory_of_an_exporter_that_released_it_and_was_killed() {
    let mut child = Child::start(&[], |link| {
        let handle = patterned(POSIX_DESCRIPTOR);
        let fd = get!(cuMemExportToShareableHandle(handle, POSIX_DESCRIPTOR, 0)).unwrap();
        ok!(cuMemRelease(handle));
        link.send_descriptor(fd as i32);
    });
    let (fd, gpu) = (child.link.receive_descriptor(), new_gpu());
    drop(child);
    let handle = get!(cuMemImportFromShareableHandle(fd.as_raw_fd(), POSIX_DESCRIPTOR)).unwrap();
    drop(fd);
    let address = map(handle, GRANULE);
    ok!(cuMemRelease(handle));
    assert_eq!(grant(gpu, address, GRANULE, READ), 0);
    assert_eq!((gpu.imported_mappings(), read_by_kernel(address, 64)), (1, Ok(pattern(64))));
    ok!(cuMemUnmap(address, GRANULE));
    assert_eq!(gpu.imported_mappings(), 0);
}

#[test]
fn a_descriptor_of_anything_else_is_refused() {
    let (_, file) = (new_gpu(), tempfile::tempfile().unwrap());
    for fd in [file.as_raw_fd(), -1] {
        assert_eq!(get!(cuMemImportFromShareableHandle(fd, POSIX_DESCRIPTOR)), Err(INVALID_VALUE));
    }
}

#[test]
fn a_fabric_handle_needs_an_imex_channel_on_both_sides_and_a_live_exporter() {
    let mut child = Child::start(&settings(&[Setting::ImexChannel(true)]), |link| {
        let mut shared = [0_u8; 64];
        ok!(cuMemExportToShareableHandle(&raw mut shared, patterned(FABRIC), FABRIC, 0));
        link.send(&shared);
    });
    let (shared, gpu) = (child.link.receive::<64>(), new_gpu());
    let import = || get!(cuMemImportFromShareableHandle(shared.as_ptr(), FABRIC));
    assert_eq!((create(gpu, GRANULE, FABRIC), import()), (Err(NOT_PERMITTED), Err(NOT_PERMITTED)));
    gpu.set(Setting::ImexChannel(true));
    let address = map(import().unwrap(), GRANULE);
    drop(child);
    assert_eq!(import(), Err(INVALID_VALUE));
    assert_eq!(grant(gpu, address, GRANULE, READ), 0);
    assert_eq!(read(address, 64), Ok(pattern(64)));
}

#[test]
fn the_process_counts_the_handles_and_imported_mappings_that_are_left() {
    passes_with(&[], || {
        let left = || (install().allocation_handles(), install().imported_mappings());
        let created = patterned(POSIX_DESCRIPTOR);
        let fd = get!(cuMemExportToShareableHandle(created, POSIX_DESCRIPTOR, 0)).unwrap();
        let imported = get!(cuMemImportFromShareableHandle(fd, POSIX_DESCRIPTOR)).unwrap();
        let [_, address] = [created, imported].map(|handle| map(handle, GRANULE));
        assert_eq!(left(), (2, 1));
        ok!(cuMemRelease(imported));
        ok!(cuMemUnmap(address, GRANULE));
        assert_eq!(left(), (1, 0));
    });
}

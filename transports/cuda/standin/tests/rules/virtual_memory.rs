//! Virtual memory within one process.

use kvferry_cuda_standin::Gpu;

use crate::kernel::{copy, read_by_kernel};
use crate::legacy_ipc;
use crate::raw::*;

pub const POSIX_DESCRIPTOR: u32 = 1;
pub const FABRIC: u32 = 8;
pub const READ: u32 = 1;
pub const READ_WRITE: u32 = 3;

/// `CUmemAllocationProp`.
#[derive(Debug, Default, PartialEq)]
#[repr(C, align(8))]
struct Properties([u32; 8]);

fn properties(gpu: Gpu, handle_types: u32) -> Properties {
    Properties([1, handle_types, 1, gpu.ordinal, 0, 0, 0, 0])
}

pub fn create(gpu: Gpu, bytes: u64, handle_types: u32) -> Result<u64, u32> {
    let properties = properties(gpu, handle_types);
    get!(cuMemCreate(bytes, &raw const properties, 0))
}

fn reserve(bytes: u64) -> u64 {
    get!(cuMemAddressReserve(bytes, 0, 0, 0)).unwrap()
}

pub fn map(handle: u64, bytes: u64) -> u64 {
    let address = reserve(bytes);
    ok!(cuMemMap(address, bytes, 0, handle, 0));
    address
}

pub fn grant(gpu: Gpu, address: u64, bytes: u64, access: u32) -> u32 {
    let description = [1, gpu.ordinal, access];
    cu!(cuMemSetAccess(address, bytes, description.as_ptr(), 1))
}

#[test]
fn sizes_and_addresses_must_be_on_the_granule_and_a_map_has_no_offset() {
    let gpu = new_gpu();
    let properties = properties(gpu, 0);
    assert_eq!(get!(cuMemGetAllocationGranularity(&raw const properties, 0)), Ok(GRANULE));
    assert_eq!(create(gpu, GRANULE + 4096, 0), Err(INVALID_VALUE));
    assert_eq!(get!(cuMemAddressReserve(GRANULE + 1, 0, 0, 0)), Err(INVALID_VALUE));
    let (handle, at) = (create(gpu, 2 * GRANULE, 0).unwrap(), reserve(3 * GRANULE));
    for (address, bytes, offset) in [
        (at, 4096, 0),
        (at + 4096, GRANULE, 0),
        (at, GRANULE, GRANULE),
        (at, 3 * GRANULE, 0),
        (at + 2 * GRANULE, 2 * GRANULE, 0),
    ] {
        assert_eq!(cu!(cuMemMap(address, bytes, offset, handle, 0)), INVALID_VALUE);
    }
    ok!(cuMemMap(at, 2 * GRANULE, 0, handle, 0));
    assert_eq!(cu!(cuMemMap(at + GRANULE, 2 * GRANULE, 0, handle, 0)), INVALID_VALUE);
}

#[test]
fn a_mapping_is_unmapped_whole_and_before_its_addresses_are_freed() {
    let gpu = new_gpu();
    let address = map(create(gpu, 2 * GRANULE, 0).unwrap(), 2 * GRANULE);
    assert_eq!(cu!(cuMemUnmap(address, GRANULE)), INVALID_VALUE);
    assert_eq!(cu!(cuMemUnmap(address + GRANULE, GRANULE)), INVALID_VALUE);
    assert_eq!(cu!(cuMemAddressFree(address, 2 * GRANULE)), INVALID_VALUE);
    ok!(cuMemUnmap(address, 2 * GRANULE));
    assert_eq!(cu!(cuMemAddressFree(address, GRANULE)), INVALID_VALUE);
    ok!(cuMemAddressFree(address, 2 * GRANULE));
    assert_eq!(reserve(2 * GRANULE), address);
}

#[test]
fn a_mapping_allows_each_gpu_only_what_it_was_granted() {
    let [owner, reader] = [new_gpu(), new_gpu()];
    let address = map(create(owner, GRANULE, 0).unwrap(), GRANULE);
    assert_eq!(grant(reader, address, GRANULE, READ), 0);
    assert_eq!(read_by_kernel(address, 16).unwrap(), [0xEE; 16]);
    assert_eq!(copy(allocate(16), address, 16, 16), ILLEGAL_ADDRESS);
    enter(owner);
    assert_eq!(read(address, 16), Err(ILLEGAL_ADDRESS));
    let parted = new_gpu();
    parted.deny_peer_access(owner);
    assert_eq!(grant(parted, address, GRANULE, READ), INVALID_DEVICE);
}

#[test]
fn unmapping_before_a_copy_has_run_kills_the_context() {
    let gpu = new_gpu();
    let address = map(create(gpu, GRANULE, 0).unwrap(), GRANULE);
    assert_eq!(grant(gpu, address, GRANULE, READ), 0);
    gpu.pause(true);
    ok!(cuMemcpyAsync(allocate(16), address, 16, new_stream()));
    let unmap = || cu!(cuMemUnmap(address, GRANULE));
    assert_eq!(take_away_and_resume(gpu, address, unmap), ILLEGAL_ADDRESS);
}

#[test]
fn a_reservation_of_several_allocations_is_one_to_copies_but_not_to_queries() {
    const RANGE_START_ADDR: u32 = 11;
    const RANGE_SIZE: u32 = 12;
    let (gpu, start) = (new_gpu(), reserve(3 * GRANULE));
    let second = start + GRANULE;
    for address in [start, second] {
        ok!(cuMemMap(address, GRANULE, 0, create(gpu, GRANULE, 0).unwrap(), 0));
    }
    assert_eq!(grant(gpu, start, 3 * GRANULE, READ_WRITE), INVALID_VALUE);
    assert_eq!(grant(gpu, start, 2 * GRANULE, READ_WRITE), 0);
    assert_eq!(write(second - 32, &pattern(64)), 0);
    assert_eq!(read_by_kernel(second - 32, 64), Ok(pattern(64)));
    assert_eq!(address_range(second + 1), (second, GRANULE));
    assert_eq!(get!(cuPointerGetAttribute(RANGE_START_ADDR, second)), Ok(start));
    assert_eq!(get!(cuPointerGetAttribute(RANGE_SIZE, second)), Ok(3 * GRANULE));
    assert_eq!(read(second + GRANULE - 1, 2), Err(ILLEGAL_ADDRESS));
}

#[test]
fn a_mapping_keeps_its_allocation_and_gives_its_handle_back() {
    let gpu = new_gpu();
    let handle = create(gpu, GRANULE, POSIX_DESCRIPTOR).unwrap();
    let address = map(handle, GRANULE);
    ok!(cuMemRelease(handle));
    assert_eq!(cu!(cuMemRelease(handle)), INVALID_VALUE);
    assert_eq!(get!(cuMemRetainAllocationHandle(address + 5)), Ok(handle));
    let mut found = Properties::default();
    ok!(cuMemGetAllocationPropertiesFromHandle(&raw mut found, handle));
    assert_eq!(found, properties(gpu, POSIX_DESCRIPTOR));
    assert_eq!(get!(cuMemRetainAllocationHandle(allocate(1))), Err(INVALID_VALUE));
}

#[test]
fn memory_says_which_handles_it_has_and_refuses_the_others() {
    const IS_LEGACY_CUDA_IPC_CAPABLE: u32 = 10;
    const ALLOWED_HANDLE_TYPES: u32 = 14;
    let says = |address: u64| {
        [IS_LEGACY_CUDA_IPC_CAPABLE, ALLOWED_HANDLE_TYPES]
            .map(|attribute| get!(cuPointerGetAttribute(attribute, address)).unwrap())
    };
    let gpu = new_gpu();
    assert_eq!(says(allocate(1)), [1, 0]);
    for (requested, refused) in [(0, POSIX_DESCRIPTOR), (POSIX_DESCRIPTOR, FABRIC)] {
        let (handle, mut shared) = (create(gpu, GRANULE, requested).unwrap(), [0_u8; 64]);
        let address = map(handle, GRANULE);
        assert_eq!(says(address), [0, requested.into()]);
        assert_eq!(legacy_ipc::export(address).err(), Some(INVALID_VALUE));
        let exported = cu!(cuMemExportToShareableHandle(&raw mut shared, handle, refused, 0));
        assert_eq!(exported, INVALID_VALUE);
    }
}

//! Allocation, events and what a device tells of itself.

use std::sync::Arc;
use std::time::Duration;

use kvferry_cuda::{CudaError, Device};
use kvferry_engine::memory::{DeviceMemory, Place};

use crate::{contents, eventually, new_gpu, noise};

#[test]
fn device_memory_starts_zeroed_keeps_what_is_written_and_is_freed() {
    let (gpu, device) = new_gpu();
    let region = device.allocate(10_000).unwrap();
    assert_eq!(region.info().place, Place::Device);
    assert_eq!(contents(&region), [0; 10_000]);
    region.write(0, &noise(1, 10_000)).unwrap();
    assert_eq!(contents(&region), noise(1, 10_000));
    drop(region);
    eventually(|| gpu.calls("cuMemFree") == 1);
    assert_eq!(gpu.live_events(), 1, "one event serves all four waits");
    assert!(contents(&device.allocate(0).unwrap()).is_empty());
}

#[test]
fn too_large_an_allocation_fails_in_the_drivers_words() {
    let error = new_gpu().1.allocate(1 << 50).unwrap_err();
    assert_eq!(error.to_string(), "cuMemAlloc_v2 failed: out of memory (CUDA_ERROR_OUT_OF_MEMORY)");
}

#[test]
fn an_ordinal_names_one_shared_device_or_none() {
    let (gpu, device) = new_gpu();
    assert!(Arc::ptr_eq(&device, &Device::open(gpu.ordinal).unwrap()));
    assert!(matches!(Device::open(u32::MAX), Err(CudaError::NoSuchDevice { .. })));
}

#[test]
fn an_event_completes_after_the_hosts_work_and_recording_it_does_not_wait() {
    let (gpu, device) = new_gpu();
    let region = device.allocate(64).unwrap();
    gpu.pause(true);
    gpu.launch_fill(Duration::ZERO, region.address(), 64, 7);
    // SAFETY: 0 is the default stream.
    let event = unsafe { device.record_event(0) }.unwrap();
    assert!(!event.is_complete().unwrap());
    gpu.pause(false);
    event.wait().unwrap();
    assert!(event.is_complete().unwrap());
    assert_eq!(contents(&region), [7; 64]);
}

#[test]
fn an_event_after_a_failed_kernel_reports_the_failure() {
    let (gpu, device) = new_gpu();
    gpu.pause(true);
    gpu.launch_fill(Duration::ZERO, gpu.reserve(64), 64, 7);
    // SAFETY: 0 is the default stream.
    let event = unsafe { device.record_event(0) }.unwrap();
    gpu.pause(false);
    assert!(event.wait().unwrap_err().to_string().contains("CUDA_ERROR_ILLEGAL_ADDRESS"));
    assert!(event.is_complete().is_err());
}

#[test]
fn copies_do_not_wait_for_the_hosts_kernels() {
    let (gpu, device) = new_gpu();
    let region = device.allocate(64).unwrap();
    gpu.launch_fill(Duration::from_secs(3600), region.address(), 64, 7);
    region.write(0, &[1; 64]).unwrap();
    assert_eq!(contents(&region), [1; 64]);
}

#[test]
fn the_calling_threads_current_device_is_left_as_it_was() {
    let standin = kvferry_cuda_standin::install();
    let ((hosts_gpu, hosts_device), (_, other)) = (new_gpu(), new_gpu());
    assert_eq!(standin.current_gpu(), None);
    hosts_device.bind_thread().unwrap();
    other.allocate(64).unwrap().write(0, &[1; 64]).unwrap();
    other.allocate(1 << 50).unwrap_err();
    assert_eq!(standin.current_gpu(), Some(hosts_gpu.ordinal));
}

#[test]
fn pinned_memory_takes_a_descriptor_only_if_shared_and_is_unpinned_after_its_last_use() {
    let (gpu, device) = new_gpu();
    let private = device.allocate_pinned(8192).unwrap();
    let shared = device.allocate_pinned_shared(4096).unwrap();
    assert!(private.shared_file().is_none() && shared.shared_file().is_some());
    assert_eq!((private.info().place, gpu.pinned_bytes()), (Place::Host, 8192 + 4096));
    drop((private, shared));
    eventually(|| gpu.pinned_bytes() == 0);
}

#[test]
fn a_dmabuf_is_exported_for_whole_pages_only() {
    let (_, device) = new_gpu();
    let region = device.allocate(8192).unwrap();
    assert!(device.export_dmabuf(region.address(), 8192).is_some());
    assert!(device.export_dmabuf(region.address() + 1, 4096).is_none());
}

#[test]
fn the_report_lists_each_gpu_with_its_address_as_sysfs_writes_it() {
    kvferry_cuda_standin::install();
    let report = kvferry_cuda::probe().unwrap().to_string();
    let start =
        "CUDA 13.0, batched copies; GPU 0: Stand-in GPU, 80 GiB, 0000:3b:00.0, dmabuf; GPU 1";
    assert!(report.starts_with(start), "{report}");
    assert_eq!(Device::open(1).unwrap().pci_address().unwrap(), "0000:3c:00.0");
}

#[test]
fn a_cards_writes_are_flushed_only_on_a_gpu_that_does_not_order_them() {
    for (ordering, flushes) in [(0, 1), (100, 0)] {
        let gpu = kvferry_cuda_standin::install().add_gpu();
        gpu.set(kvferry_cuda_standin::Setting::RdmaOrdering(ordering));
        Device::open(gpu.ordinal).unwrap().flush_remote_writes().unwrap();
        assert_eq!(gpu.calls("cuFlushGPUDirectRDMAWrites"), flushes);
    }
}

//! Device memory. Soft-RoCE takes no dmabuf and the guest has no GPU, so host memory poses as one.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::OwnedFd;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use kvferry_engine::memory::{DeviceCopy, DeviceEvent, DeviceMemory, MemoryError, Region};
use kvferry_engine::testing::conformance::{Pair, Side, Subject, contiguous};
use kvferry_engine::transfer::{Axis, Ends, Shape};
use parking_lot::Mutex;
use serde_json::json;

use crate::faults::packets_sent_by;
use crate::{MIB, join, one_card, staged, subject_of};

/// A GPU whose memory the kernel can pin by address, as it can with a peer-memory module.
#[derive(Debug, Default)]
struct PeerMemory {
    this: Weak<Self>,
    exports: Mutex<Vec<(u64, u64)>>,
    /// The thread of each.
    flushes: Mutex<Vec<String>>,
    fails_to_flush: AtomicBool,
}

impl PeerMemory {
    fn new() -> Arc<Self> {
        Arc::new_cyclic(|this| Self { this: this.clone(), ..Self::default() })
    }

    fn allocate(&self, bytes: u64) -> Region {
        let (this, backing) = (self.this.upgrade().unwrap(), Region::allocate(bytes).unwrap());
        // SAFETY: `backing` owns the range.
        unsafe { Region::from_device(this, backing.address(), bytes, backing) }
    }

    fn under(self: &Arc<Self>, subject: Subject) -> Subject {
        let this = self.clone();
        subject.allocator(move |bytes| this.allocate(bytes))
    }
}

#[derive(Debug)]
struct Done;

impl DeviceEvent for Done {
    fn is_complete(&self) -> Result<bool, MemoryError> {
        Ok(true)
    }

    fn wait(&self) -> Result<(), MemoryError> {
        Ok(())
    }
}

/// The name of a thread that may call the driver.
fn calling_thread() -> String {
    let name = std::thread::current().name().unwrap_or_default().to_owned();
    assert_ne!(name, "kvf-engine", "the control thread called the driver");
    name
}

impl DeviceMemory for PeerMemory {
    fn ordinal(&self) -> u32 {
        0
    }

    fn allocate_buffer(&self, bytes: u64) -> Result<Option<Region>, MemoryError> {
        Ok(Some(self.allocate(bytes)))
    }

    fn allocate_pinned(&self, _: u64) -> Result<Region, MemoryError> {
        panic!("nothing is staged through the host");
    }

    unsafe fn copy(&self, copies: &[DeviceCopy]) -> Result<Arc<dyn DeviceEvent>, MemoryError> {
        calling_thread();
        for copy in copies {
            for row in 0..copy.rows {
                let source = (copy.source + row * copy.source_stride) as usize;
                let target = (copy.target + row * copy.target_stride) as usize;
                let source = with_exposed_provenance::<u8>(source);
                // SAFETY: the caller's contract, and all of this device's memory is the host's.
                unsafe { source.copy_to(with_exposed_provenance_mut(target), copy.row_bytes as _) };
            }
        }
        Ok(Arc::new(Done))
    }

    fn flush_remote_writes(&self) -> Result<(), MemoryError> {
        self.flushes.lock().push(calling_thread());
        if self.fails_to_flush.load(Ordering::Relaxed) {
            return Err(MemoryError::Device("it has fallen off the bus".into()));
        }
        Ok(())
    }

    fn bind_thread(&self) -> Result<(), MemoryError> {
        calling_thread();
        Ok(())
    }

    fn export_dmabuf(&self, address: u64, bytes: u64) -> Option<OwnedFd> {
        calling_thread();
        self.exports.lock().push((address, bytes));
        File::open("/dev/null").ok().map(OwnedFd::from)
    }
}

#[test]
fn device_memory_is_offered_as_a_dmabuf_of_whole_pages_and_then_by_its_address() {
    let subject = one_card();
    subject.run(async {
        let (gpu, backing) = (PeerMemory::new(), Region::allocate(3 * 4096).unwrap());
        // SAFETY: the range lies in `backing`, which owns it.
        let region = unsafe {
            Region::from_device(gpu.clone(), backing.address() + 512, 4096, backing.clone())
        };
        let (producer, consumer) =
            (Side::start(&subject, &[4096], 1), Side::over(&subject, vec![region]));
        assert_eq!(*gpu.exports.lock(), [(backing.address(), 2 * 4096)]);

        let pair = join(producer, consumer).await;
        pair.read_and_check(&contiguous(0, 0, 4096), "into the middle of a page").await;
        pair.close().await;
    });
}

#[test]
fn a_read_into_a_gpu_succeeds_only_after_one_flush() {
    let gpu = PeerMemory::new();
    let subject = gpu.under(one_card());
    subject.run(async {
        let pair = Pair::start(&subject, &[MIB]).await;
        gpu.flushes.lock().clear();
        pair.read_and_check(&contiguous(0, 0, MIB), "in several chains").await;
        assert_eq!(*gpu.flushes.lock(), ["kvf-verbs"]);

        gpu.fails_to_flush.store(true, Ordering::Relaxed);
        let error = pair.link.read(&contiguous(0, 0, MIB)).await.unwrap_err();
        assert!(error.to_string().contains("fallen off the bus"), "{error}");
        pair.close().await;
    });
}

fn packing(device: &str) -> Subject {
    PeerMemory::new().under(subject_of(staged(), json!({ "device": device })))
}

mod conformance {
    kvferry_engine::conformance!(super::packing("rxe0"));
}

#[test]
fn small_pieces_cross_the_cable_packed_while_a_large_one_goes_directly() {
    const PIECES: u64 = 256;
    let (from, to) = (packing("rxe0"), packing("rxe1"));
    to.run(async {
        let lens = [2 * MIB];
        let pair = join(Side::start(&from, &lens, 1), Side::start(&to, &lens, 2)).await;
        assert_eq!(pair.link.connection.path().as_deref(), Some("rxe1:1, small pieces packed"));
        let mut small = contiguous(0, 0, 0);
        let inner = Axis { count: PIECES, stride: Ends { source: 4096, target: 1024 } };
        small.batches[0].shape = Shape { outer: Axis::ONCE, inner, run_bytes: 256 };

        let sent_before = packets_sent_by("rxe0");
        pair.read_and_check(&small, "packed").await;
        let packets = packets_sent_by("rxe0") - sent_before;
        assert!((1..PIECES).contains(&packets), "{packets} packets");

        small.batches[0].pages[0].source = 512;
        let both = [small, contiguous(MIB, MIB, MIB)];
        let expected = pair.expected_after(&both);
        let landed = tokio::join!(pair.link.read(&both[0]), pair.link.read(&both[1]));
        assert_eq!(landed, (Ok(()), Ok(())));
        pair.consumer.assert_holds(&expected, "on both connections at once");
        pair.close().await;
    });
}

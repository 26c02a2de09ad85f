//! Registering device memory. Soft-RoCE takes no dmabuf, so only the ways round one can run.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use kvferry_engine::memory::{DeviceCopy, DeviceEvent, DeviceMemory, MemoryError, Region};
use kvferry_engine::testing::conformance::{Side, contiguous};
use parking_lot::Mutex;
use serde_json::json;

use crate::subject;

/// A GPU whose memory the kernel can pin by address, as it can with a peer-memory module.
#[derive(Debug, Default)]
struct PeerMemory {
    exports: Mutex<Vec<(u64, u64)>>,
}

impl DeviceMemory for PeerMemory {
    fn ordinal(&self) -> u32 {
        0
    }

    fn allocate_pinned(&self, _: u64) -> Result<Region, MemoryError> {
        panic!("verbs stages nothing");
    }

    unsafe fn copy(&self, _: &[DeviceCopy]) -> Result<Arc<dyn DeviceEvent>, MemoryError> {
        panic!("verbs copies nothing itself");
    }

    fn bind_thread(&self) -> Result<(), MemoryError> {
        Ok(())
    }

    fn export_dmabuf(&self, address: u64, bytes: u64) -> Option<OwnedFd> {
        self.exports.lock().push((address, bytes));
        File::open("/dev/null").ok().map(OwnedFd::from)
    }
}

#[test]
fn device_memory_is_offered_as_a_dmabuf_of_whole_pages_and_then_by_its_address() {
    let subject = subject(json!({}));
    subject.run(async {
        let (gpu, backing) = (Arc::<PeerMemory>::default(), Region::allocate(3 * 4096).unwrap());
        // SAFETY: the range lies in `backing`, which owns it.
        let region = unsafe {
            Region::from_device(gpu.clone(), backing.address() + 512, 4096, backing.clone())
        };
        let (producer, consumer) =
            (Side::start(&subject, &[4096], 1), Side::over(&subject, vec![region]));
        assert_eq!(*gpu.exports.lock(), [(backing.address(), 2 * 4096)]);

        let link = consumer.connect(&producer).await;
        assert_eq!(link.read(&contiguous(0, 0, 4096)).await, Ok(()));
        let (mut sent, mut landed) = ([0; 4096], [0; 4096]);
        producer.regions[0].read(0, &mut sent).unwrap();
        backing.read(512, &mut landed).unwrap();
        assert_eq!(landed, sent);
    });
}

//! The child's memory as regions of this process. Each is a copy in host memory, and whatever is
//! written to it is written in the child too.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::Arc;

use kvferry_engine::memory::{DeviceCopy, DeviceEvent, DeviceMemory, MemoryError, Region};
use parking_lot::Mutex;

use super::{Kind, Order, SecondProcess};

/// The length and the child's address of each, by its address here.
pub(super) type Mirrors = Mutex<BTreeMap<u64, (u64, u64)>>;

struct Mirror {
    process: Arc<SecondProcess>,
    copy: Region,
}

impl Drop for Mirror {
    fn drop(&mut self) {
        let (_, address) = self.process.mirrors.lock().remove(&self.copy.address()).unwrap();
        let _ = self.process.ask::<bool>(&Order::Free { address });
    }
}

impl SecondProcess {
    pub fn allocate(self: &Arc<Self>, kind: Kind, bytes: u64) -> Region {
        let copy = Region::allocate(bytes).unwrap();
        let (here, there) = (copy.address(), self.ask(&Order::Allocate { kind, bytes }).unwrap());
        self.mirrors.lock().insert(here, (bytes, there));
        // SAFETY: the mirror owns the range.
        unsafe {
            Region::from_device(self.clone(), here, bytes, Mirror { process: self.clone(), copy })
        }
    }

    pub fn slice(self: &Arc<Self>, whole: &Region, offset: u64, len: u64) -> Region {
        assert!(offset + len <= whole.info().len);
        // SAFETY: the range lies inside `whole`.
        unsafe { Region::from_device(self.clone(), whole.address() + offset, len, whole.clone()) }
    }

    pub(super) fn address_in_child(&self, address: u64) -> Option<u64> {
        let (start, (len, there)) =
            self.mirrors.lock().range(..=address).map(|(a, b)| (*a, *b)).next_back()?;
        (address < start + len).then(|| there + address - start)
    }
}

impl DeviceMemory for SecondProcess {
    fn ordinal(&self) -> u32 {
        0
    }

    fn allocate_pinned(&self, bytes: u64) -> Result<Region, MemoryError> {
        Region::allocate(bytes)
    }

    unsafe fn copy(&self, copies: &[DeviceCopy]) -> Result<Arc<dyn DeviceEvent>, MemoryError> {
        for (copy, row) in copies.iter().flat_map(|copy| (0..copy.rows).map(move |row| (copy, row)))
        {
            let source =
                ptr::with_exposed_provenance((copy.source + row * copy.source_stride) as usize);
            let target = copy.target + row * copy.target_stride;
            // SAFETY: both rows are valid, and in host memory.
            let bytes = unsafe {
                let bytes = std::slice::from_raw_parts::<u8>(source, copy.row_bytes as usize);
                ptr::copy(source, ptr::with_exposed_provenance_mut(target as usize), bytes.len());
                bytes
            };
            if let Some(address) = self.address_in_child(target) {
                self.ask::<()>(&Order::Write { address, bytes: bytes.into() }).unwrap();
            }
        }
        Ok(Arc::new(Done))
    }

    fn bind_thread(&self) -> Result<(), MemoryError> {
        Ok(())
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

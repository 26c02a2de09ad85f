//! Reserved addresses, what is mapped at them, and who may touch it.

use std::collections::BTreeSet;

use super::access::{READ, READ_WRITE};
use super::handles::Place;
use super::memory::{Kind, Memory, memory_mut, overlaps};
use super::*;

/// `CUmemAccessDesc`.
#[repr(C)]
struct Grant {
    place: Place,
    flags: u32,
}

fn is_granular(address: u64, len: u64) -> bool {
    len > 0 && (address | len).is_multiple_of(GRANULE_BYTES)
}

impl Memory {
    pub fn reserve(&mut self, len: u64, alignment: u64) -> Result<u64, Code> {
        let owner = contexts::current().map(|gpu| gpu.number);
        let address = self.addresses.take(owner, len, alignment)?;
        self.reservations.insert(address, len);
        Ok(address)
    }

    /// The starts of the mappings that make up a range exactly.
    fn whole_mappings(&self, address: u64, len: u64) -> Result<Vec<u64>, Code> {
        let (mut starts, mut covered) = (Vec::new(), 0);
        while covered < len {
            let mapping = self.mappings.get(&(address + covered)).ok_or(INVALID_VALUE)?;
            require(matches!(mapping.kind, Kind::Virtual { .. }))?;
            starts.push(address + covered);
            covered += mapping.len;
        }
        require(len > 0 && covered == len).map(|()| starts)
    }

    fn is_unmapped(&self, address: u64, len: u64) -> bool {
        !overlaps(&self.mappings, address..address + len, |mapping| mapping.len)
    }
}

/// The address that the caller would like is only a hint, and is never taken.
#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    out: &mut u64,
    len: u64,
    alignment: u64,
    hint: u64,
    flags: u64,
) -> Code {
    call("cuMemAddressReserve", || {
        require(flags == 0 && is_granular(hint, len) && alignment.count_ones() <= 1)?;
        memory_mut().reserve(len, alignment).map(|address| *out = address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(address: u64, len: u64) -> Code {
    call("cuMemAddressFree", || {
        let mut memory = memory_mut();
        require(
            memory.reservations.get(&address) == Some(&len) && memory.is_unmapped(address, len),
        )?;
        memory.reservations.remove(&address);
        memory.addresses.give_back(address);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(address: u64, len: u64, offset: u64, handle: usize, flags: u64) -> Code {
    call("cuMemMap", || {
        let mut memory = memory_mut();
        let pages = memory.pages_of(handle)?;
        require(flags == 0 && offset == 0 && is_granular(address, len) && len <= pages.header.len)?;
        let reservation = memory.reservation(address).ok_or(INVALID_VALUE)?;
        require(address + len <= reservation.end && memory.is_unmapped(address, len))?;
        memory.map(address, len, Kind::Virtual { pages, handle, access: HashMap::new() });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(address: u64, len: u64) -> Code {
    call("cuMemUnmap", || {
        contexts::current().map_or(Ok(()), |gpu| gpu.lock().disturb_captures())?;
        let (mut memory, mut users) = (memory_mut(), BTreeSet::new());
        for start in memory.whole_mappings(address, len)? {
            if let Kind::Virtual { access, .. } = memory.mappings.remove(&start).unwrap().kind {
                users.extend(access.into_keys());
            }
        }
        drop(memory);
        users.into_iter().try_for_each(|gpu| streams::wait_for_all(&*Gpu::numbered(gpu)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemSetAccess(address: u64, len: u64, grants: *const Grant, count: usize) -> Code {
    call("cuMemSetAccess", || {
        require(count > 0)?;
        let mut memory = memory_mut();
        let (starts, mut granted) = (memory.whole_mappings(address, len)?, Vec::new());
        for Grant { place, flags } in array(grants, count) {
            let gpu = place.gpu()?;
            require([0, READ, READ_WRITE].contains(flags))?;
            let mut pages = starts.iter().filter_map(|start| memory.mappings[start].pages());
            require_or(pages.all(|pages| gpu.can_reach(pages.header.gpu)), INVALID_DEVICE)?;
            granted.push((gpu.number, *flags));
        }
        for (_, mapping) in memory.mappings.range_mut(address..address + len) {
            if let Kind::Virtual { access, .. } = &mut mapping.kind {
                access.extend(granted.iter().copied());
            }
        }
        Ok(())
    })
}

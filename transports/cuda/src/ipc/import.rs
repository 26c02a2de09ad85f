//! Maps a producer's memory into this process.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::sync::Arc;

use cudarc::driver::sys::{CUipcMem_flags, CUipcMemHandle, CUmemAccess_flags};
use kvferry_engine::memory::Region;
use kvferry_engine::transport::TransportError;

use super::protocol::{Exports, Handle, Piece, Placement, Span, malformed};
use super::tether::Tether;
use crate::Device;
use crate::context::Context;
use crate::driver::call;
use crate::memory::{AddressRange, Physical, allocation_at};

/// The producer's regions, of these lengths, as regions of `device`. They are unmapped, and the
/// tether is cut, when the last of them is dropped.
pub(super) fn import(
    device: &Arc<Device>,
    exports: &Exports,
    lens: &[u64],
    tether: Tether,
) -> Result<Vec<Region>, TransportError> {
    if exports.placements.len() != lens.len() {
        return Err(malformed("the producer exports other regions than it has"));
    }
    let context = device.context;
    let mut imported = Imported { context, mappings: Vec::new(), tether: Some(tether) };
    context.run(|| exports.spans.iter().try_for_each(|span| imported.map(span)))?;
    let imported = Arc::new(imported);
    let region = |(&Placement { span, offset }, &len): (&Placement, &u64)| {
        let mapping = imported.mappings.get(span as usize);
        let (address, bytes) = mapping.ok_or_else(|| malformed("a region has no span"))?.extent();
        if offset.checked_add(len).is_none_or(|end| end > bytes) {
            return Err(TransportError::Unusable(format!(
                "the producer claims {len} bytes from byte {offset} on, but the driver has mapped \
                 {bytes}"
            )));
        }
        // SAFETY: the driver has mapped the range, `imported` keeps it so, and it is only read.
        Ok(unsafe { device.borrow(address + offset, len, imported.clone()) })
    };
    exports.placements.iter().zip(lens).map(region).collect()
}

struct Imported {
    context: &'static Context,
    mappings: Vec<Mapping>,
    tether: Option<Tether>,
}

enum Mapping {
    Legacy(Opened),
    Virtual(AddressRange),
}

impl Mapping {
    /// Its address, and its length by the driver's word.
    fn extent(&self) -> (u64, u64) {
        match self {
            Self::Legacy(opened) => (opened.address, opened.bytes),
            Self::Virtual(range) => (range.address, range.mapped_bytes),
        }
    }
}

impl Imported {
    fn map(&mut self, span: &Span) -> Result<(), TransportError> {
        let mapping = match span {
            Span::Legacy(handle) => Mapping::Legacy(Opened::new(self.context, sized(handle)?)?),
            Span::Virtual(pieces) => Mapping::Virtual(self.map_pieces(pieces)?),
        };
        self.mappings.push(mapping);
        Ok(())
    }

    fn map_pieces(&self, pieces: &[Piece]) -> Result<AddressRange, TransportError> {
        let bytes = pieces.iter().try_fold(0_u64, |sum, piece| sum.checked_add(piece.bytes));
        let bytes = bytes.ok_or_else(|| malformed("a span is too long"))?;
        let mut range = AddressRange::reserve(self.context, bytes)?;
        for Piece { bytes, handle } in pieces {
            let physical = match handle {
                Handle::Fabric(handle) => Physical::import_fabric(sized(handle)?),
                Handle::Descriptor => {
                    let tether = self.tether.as_ref().expect("only `drop` takes it");
                    Physical::import_descriptor(tether.receive().map_err(cut)?.as_fd())
                }
            }?;
            range.append(&physical, *bytes)?;
        }
        range.allow(CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ)?;
        Ok(range)
    }
}

impl Drop for Imported {
    /// The janitor works in order, so the producer hears only once everything is unmapped.
    fn drop(&mut self) {
        self.mappings.clear();
        let tether = self.tether.take();
        self.context.janitor.queue(move || drop(tether));
    }
}

pub(super) fn cut(error: std::io::Error) -> TransportError {
    TransportError::Failed(format!("the socket to the producer failed: {error}"))
}

fn sized(handle: &[u8]) -> Result<[u8; 64], TransportError> {
    handle.try_into().map_err(|_| malformed("a handle does not have 64 bytes"))
}

/// An open legacy handle. The driver counts how often each is open.
struct Opened {
    context: &'static Context,
    address: u64,
    bytes: u64,
}

impl Opened {
    fn new(context: &'static Context, handle: [u8; 64]) -> Result<Self, TransportError> {
        let handle = CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let (mut address, flags) = (0, CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32);
        // SAFETY: the pointer is to a local, and the driver checks the handle.
        unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
        let mut opened = Self { context, address, bytes: 0 };
        opened.bytes = allocation_at(address)?.end - address;
        Ok(opened)
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        let address = self.address;
        // SAFETY: every region over it is gone, and every copy keeps its regions.
        self.context.later(move || unsafe { call!(cuIpcCloseMemHandle(address)) });
    }
}

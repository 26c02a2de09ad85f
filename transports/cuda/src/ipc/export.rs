//! The producer's memory, as handles that another process can map.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::{CUipcMemHandle, CUpointer_attribute};
use kvferry_engine::memory::Region;
use kvferry_engine::transport::TransportError;

use super::probe::Probe;
use super::protocol::{Exports, Handle, Piece, Placement, Span};
use crate::driver::call;
use crate::memory::{HandleKind, Physical, allocation_at};
use crate::{CudaError, Device};

const NO_HANDLE: &str = "the memory was allocated with no handle for other processes";

/// A registered cache, and a probe in the same kind of memory.
pub(super) struct Exported {
    pub device: Arc<Device>,
    pub regions: Vec<Region>,
    pub probe: Arc<Probe>,
    pub exports: Exports,
    /// An address in each piece that travels as a descriptor, in the order of the spans. They are
    /// exported for one consumer at a time, since a cache can have thousands.
    pub by_descriptor: Vec<u64>,
    /// A fabric handle, unlike a descriptor, does not keep its allocation's name alive.
    by_fabric: Vec<Physical>,
}

impl Drop for Exported {
    fn drop(&mut self) {
        let by_fabric = std::mem::take(&mut self.by_fabric);
        if !by_fabric.is_empty() {
            self.device.context.later(move || {
                drop(by_fabric);
                Ok(())
            });
        }
    }
}

/// An allocation under a region.
struct Block {
    addresses: Range<u64>,
    /// `None` for ordinary memory, which has a legacy handle.
    kind: Option<HandleKind>,
}

impl Exported {
    pub fn new(device: Arc<Device>, regions: &[Region]) -> Result<Self, TransportError> {
        let context = device.context;
        context.run(|| {
            let mut blocks = BTreeMap::new();
            regions.iter().try_for_each(|region| find_blocks(region, &mut blocks))?;
            let probe = Probe::new(&device, blocks.values().next().and_then(|block| block.kind))?;
            find_blocks(&probe.region, &mut blocks)?;

            let mut by_fabric = Vec::new();
            let (spans, extents) = spans(blocks.values(), &mut by_fabric)?;
            let placements = regions.iter().chain([&probe.region]).map(|it| place(it, &extents));
            let exports = Exports {
                gpu: context.gpu.uuid()?,
                spans,
                placements: placements.collect::<Result<_, _>>()?,
                probe: probe.bytes.clone(),
            };
            blocks.retain(|_, block| block.kind == Some(HandleKind::Descriptor));
            let (by_descriptor, probe) = (blocks.into_keys().collect(), Arc::new(probe));
            Ok(Self { device, regions: regions.into(), probe, exports, by_descriptor, by_fabric })
        })
    }
}

fn find_blocks(region: &Region, blocks: &mut BTreeMap<u64, Block>) -> Result<(), TransportError> {
    let (mut address, end) = (region.address(), region.address() + region.info().len);
    while address < end {
        let addresses = allocation_at(address)?;
        let block = Block { kind: kind_at(address)?, addresses };
        address = block.addresses.end;
        blocks.insert(block.addresses.start, block);
    }
    Ok(())
}

fn kind_at(address: u64) -> Result<Option<HandleKind>, TransportError> {
    let attribute = |attribute| {
        let mut value = 0_u64;
        // SAFETY: neither attribute is wider than the local.
        unsafe { call!(cuPointerGetAttribute((&raw mut value).cast(), attribute, address)) }
            .map(|()| value)
    };
    if attribute(CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)? != 0 {
        return Ok(None);
    }
    let allowed = attribute(CUpointer_attribute::CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES)?;
    // A descriptor needs no IMEX channel in the consumer.
    let kinds = [HandleKind::Descriptor, HandleKind::Fabric];
    let kind = kinds.into_iter().find(|kind| allowed & u64::from(kind.flag().0) != 0);
    kind.map(Some).ok_or_else(|| TransportError::not_applicable(NO_HANDLE))
}

/// The blocks, in the order of their addresses, as spans and the addresses that each covers.
fn spans<'a>(
    blocks: impl Iterator<Item = &'a Block>,
    by_fabric: &mut Vec<Physical>,
) -> Result<(Vec<Span>, Vec<Range<u64>>), CudaError> {
    let (mut spans, mut extents) = (Vec::new(), Vec::<Range<u64>>::new());
    for Block { addresses, kind } in blocks {
        let Some(kind) = kind else {
            spans.push(Span::Legacy(legacy_handle(addresses.start)?));
            extents.push(addresses.clone());
            continue;
        };
        let physical = Physical::behind(addresses.start)?;
        let handle = match kind {
            HandleKind::Descriptor => physical.export_descriptor().map(|_| Handle::Descriptor),
            HandleKind::Fabric => {
                physical.export_fabric().map(|bytes| Handle::Fabric(bytes.into()))
            }
        }?;
        by_fabric.extend((*kind == HandleKind::Fabric).then_some(physical));
        let piece = Piece { bytes: addresses.end - addresses.start, handle };
        match spans.last_mut().zip(extents.last_mut()) {
            Some((Span::Virtual(pieces), extent)) if extent.end == addresses.start => {
                pieces.push(piece);
                extent.end = addresses.end;
            }
            _ => {
                spans.push(Span::Virtual(vec![piece]));
                extents.push(addresses.clone());
            }
        }
    }
    Ok((spans, extents))
}

fn legacy_handle(base: u64) -> Result<Vec<u8>, CudaError> {
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuIpcGetMemHandle(&mut handle, base)) }?;
    Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]).into())
}

fn place(region: &Region, extents: &[Range<u64>]) -> Result<Placement, TransportError> {
    let (address, len) = (region.address(), region.info().len);
    if len == 0 {
        return Ok(Placement::default());
    }
    let span = extents.partition_point(|extent| extent.end <= address);
    if address + len > extents[span].end {
        return Err(TransportError::unusable("a region lies in several ordinary allocations"));
    }
    Ok(Placement { span: span as u32, offset: address - extents[span].start })
}

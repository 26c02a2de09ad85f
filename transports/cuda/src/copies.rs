//! Turns a list of copies into few driver calls.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{
    self, CUDA_MEMCPY2D, CUDA_MEMCPY3D_BATCH_OP, CUmemLocation, CUmemLocationType,
    CUmemcpy3DOperand, CUmemcpy3DOperandType, CUmemcpyAttributes, CUmemcpySrcAccessOrder,
    CUmemorytype, CUresult, CUstream,
};
use kvferry_engine::memory::DeviceCopy;

use crate::driver::{Driver, call, check};
use crate::{CudaError, settings};

/// Overrides [`BATCH_COPIES`]; 0 makes one call for each copy.
const BATCH_VARIABLE: &str = "KVFERRY_CUDA_BATCH";
/// Copies in one driver call. Drivers have been reported to crash on tens of thousands.
const BATCH_COPIES: usize = 1024;

const IN_STREAM_ORDER: CUmemcpySrcAccessOrder =
    CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
const NO_HINT: CUmemLocation =
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_INVALID, id: 0 };

/// `cuMemcpyBatchAsync` of CUDA 12.8. cudarc binds one version of CUDA, here 13, which dropped the
/// last argument but one: the index of the copy that failed.
type LinearBatch12 = unsafe extern "C" fn(
    *mut u64,
    *mut u64,
    *mut usize,
    usize,
    *mut CUmemcpyAttributes,
    *mut usize,
    usize,
    *mut usize,
    CUstream,
) -> CUresult;
/// `cuMemcpy3DBatchAsync` of CUDA 12.8, with that index in third place.
type StridedBatch12 =
    unsafe extern "C" fn(usize, *mut CUDA_MEMCPY3D_BATCH_OP, *mut usize, u64, CUstream) -> CUresult;

#[derive(Clone, Copy, Debug)]
enum BatchCalls {
    Cuda12(LinearBatch12, StridedBatch12),
    Cuda13,
}

/// The driver's calls for many copies at once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Batching {
    calls: BatchCalls,
    copies_per_call: usize,
}

impl Batching {
    /// `None` where the driver has no such calls, or the user turned them off.
    pub fn of(driver: &Driver) -> Result<Option<Self>, CudaError> {
        let copies = settings::number(BATCH_VARIABLE, "a number of copies, or 0 for no batches")?;
        let copies_per_call = copies.map_or(BATCH_COPIES, |copies| copies as usize);
        let has_cuda13 = driver.version >= 13_000
            && driver.has("cuMemcpyBatchAsync_v2")
            && driver.has("cuMemcpy3DBatchAsync_v2");
        let calls = if has_cuda13 {
            Some(BatchCalls::Cuda13)
        } else if driver.version >= 12_080 {
            // SAFETY: these are the types that CUDA 12.8's header gives the two symbols.
            unsafe {
                driver.function("cuMemcpyBatchAsync").zip(driver.function("cuMemcpy3DBatchAsync"))
            }
            .map(|(linear, strided)| BatchCalls::Cuda12(linear, strided))
        } else {
            None
        };
        Ok(calls.filter(|_| copies_per_call > 0).map(|calls| Self { calls, copies_per_call }))
    }

    /// # Safety
    /// As for [`Copier::start`].
    unsafe fn start(self, pieces: &Pieces, stream: CUstream) -> Result<(), CudaError> {
        // SAFETY: the caller's contract.
        unsafe {
            for batch in pieces.linear.chunks(self.copies_per_call) {
                self.start_linear(batch, stream)?;
            }
            for batch in pieces.strided.chunks(self.copies_per_call) {
                self.start_strided(batch, stream)?;
            }
        }
        Ok(())
    }

    unsafe fn start_linear(self, batch: &[DeviceCopy], stream: CUstream) -> Result<(), CudaError> {
        let mut targets: Vec<_> = batch.iter().map(|copy| copy.target).collect();
        let mut sources: Vec<_> = batch.iter().map(|copy| copy.source).collect();
        let mut sizes: Vec<_> = batch.iter().map(|copy| copy.row_bytes as usize).collect();
        let (to, from, sizes) = (targets.as_mut_ptr(), sources.as_mut_ptr(), sizes.as_mut_ptr());
        let attributes = &mut CUmemcpyAttributes {
            srcAccessOrder: IN_STREAM_ORDER,
            srcLocHint: NO_HINT,
            dstLocHint: NO_HINT,
            flags: 0,
        };
        let (count, first) = (batch.len(), &mut 0);
        // SAFETY: the three arrays have `count` entries, and one set of attributes covers them all.
        let result = unsafe {
            match self.calls {
                BatchCalls::Cuda12(linear, _) => {
                    linear(to, from, sizes, count, attributes, first, 1, &mut 0, stream)
                }
                BatchCalls::Cuda13 => {
                    sys::cuMemcpyBatchAsync_v2(to, from, sizes, count, attributes, first, 1, stream)
                }
            }
        };
        check("cuMemcpyBatchAsync", result)
    }

    unsafe fn start_strided(self, batch: &[DeviceCopy], stream: CUstream) -> Result<(), CudaError> {
        let mut operations: Vec<_> = batch.iter().map(batch_operation).collect();
        let (count, operations) = (operations.len(), operations.as_mut_ptr());
        // SAFETY: the array has `count` entries, and the flags must be zero.
        let result = unsafe {
            match self.calls {
                BatchCalls::Cuda12(_, strided) => strided(count, operations, &mut 0, 0, stream),
                BatchCalls::Cuda13 => sys::cuMemcpy3DBatchAsync_v2(count, operations, 0, stream),
            }
        };
        check("cuMemcpy3DBatchAsync", result)
    }
}

/// Starts one device's copies.
#[derive(Debug)]
pub(crate) struct Copier {
    batching: Option<Batching>,
    /// The driver has the batch calls, but does not support them on this device.
    batches_refused: AtomicBool,
    max_pitch_bytes: u64,
}

impl Copier {
    pub fn new(batching: Option<Batching>, max_pitch_bytes: u64) -> Self {
        Self { batching, batches_refused: AtomicBool::new(false), max_pitch_bytes }
    }

    /// After an error, some of the copies may be running.
    ///
    /// # Safety
    /// Every row is valid memory until `stream`, which is of the current context, has run it.
    pub unsafe fn start(&self, copies: &[DeviceCopy], stream: CUstream) -> Result<(), CudaError> {
        const NOT_SUPPORTED: u32 = CUresult::CUDA_ERROR_NOT_SUPPORTED as u32;
        let pieces = Pieces::of(copies, self.max_pitch_bytes);
        let batching = self.batching.filter(|_| !self.batches_refused.load(Ordering::Relaxed));
        // SAFETY: the caller's contract.
        match batching.map(|batching| unsafe { batching.start(&pieces, stream) }) {
            Some(Err(error @ CudaError::Call { code: NOT_SUPPORTED, .. })) => {
                self.batches_refused.store(true, Ordering::Relaxed);
                tracing::warn!(%error, "from now on each GPU copy takes a driver call");
            }
            Some(result) => return result,
            None => {}
        }
        for copy in &pieces.linear {
            // SAFETY: the caller's contract.
            unsafe {
                call!(cuMemcpyAsync(copy.target, copy.source, copy.row_bytes as usize, stream))
            }?;
        }
        for copy in &pieces.strided {
            // SAFETY: the caller's contract.
            unsafe { call!(cuMemcpy2DAsync_v2(&two_dimensional(copy), stream)) }?;
        }
        Ok(())
    }
}

/// Copies in the two forms that the driver accepts.
#[derive(Debug, Default)]
struct Pieces {
    /// Of one row each.
    linear: Vec<DeviceCopy>,
    strided: Vec<DeviceCopy>,
}

impl Pieces {
    fn of(copies: &[DeviceCopy], max_pitch_bytes: u64) -> Self {
        let mut pieces = Self::default();
        for copy in copies.iter().filter(|copy| copy.rows > 0 && copy.row_bytes > 0) {
            let strides = [copy.source_stride, copy.target_stride];
            let is_pitch = |stride: &u64| (copy.row_bytes..=max_pitch_bytes).contains(stride);
            if copy.rows == 1 || strides == [copy.row_bytes; 2] {
                pieces.push_linear(copy.source, copy.target, copy.rows * copy.row_bytes);
            } else if strides.iter().all(is_pitch) {
                pieces.strided.push(*copy);
            } else {
                for row in 0..copy.rows {
                    let source = copy.source + row * copy.source_stride;
                    let target = copy.target + row * copy.target_stride;
                    pieces.push_linear(source, target, copy.row_bytes);
                }
            }
        }
        pieces
    }

    fn push_linear(&mut self, source: u64, target: u64, row_bytes: u64) {
        self.linear.push(DeviceCopy {
            source,
            target,
            row_bytes,
            rows: 1,
            source_stride: 0,
            target_stride: 0,
        });
    }
}

fn batch_operation(copy: &DeviceCopy) -> CUDA_MEMCPY3D_BATCH_OP {
    let operand = |ptr, stride: u64| CUmemcpy3DOperand {
        type_: CUmemcpy3DOperandType::CU_MEMCPY_OPERAND_TYPE_POINTER,
        op: sys::CUmemcpy3DOperand_st__bindgen_ty_1 {
            ptr: sys::CUmemcpy3DOperand_st__bindgen_ty_1__bindgen_ty_1 {
                ptr,
                rowLength: stride as usize,
                layerHeight: 0,
                locHint: NO_HINT,
            },
        },
    };
    CUDA_MEMCPY3D_BATCH_OP {
        src: operand(copy.source, copy.source_stride),
        dst: operand(copy.target, copy.target_stride),
        extent: sys::CUextent3D {
            width: copy.row_bytes as usize,
            height: copy.rows as usize,
            depth: 1,
        },
        srcAccessOrder: IN_STREAM_ORDER,
        flags: 0,
    }
}

fn two_dimensional(copy: &DeviceCopy) -> CUDA_MEMCPY2D {
    CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcHost: ptr::null(),
        srcDevice: copy.source,
        srcArray: ptr::null_mut(),
        srcPitch: copy.source_stride as usize,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstHost: ptr::null_mut(),
        dstDevice: copy.target,
        dstArray: ptr::null_mut(),
        dstPitch: copy.target_stride as usize,
        WidthInBytes: copy.row_bytes as usize,
        Height: copy.rows as usize,
    }
}

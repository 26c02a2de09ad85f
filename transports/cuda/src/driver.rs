//! Loads the driver. cudarc panics on a missing library or symbol, so both are checked here first.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute, CUresult};

use crate::CudaError;

/// Calls a driver function through cudarc, and names it in the error.
macro_rules! call {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($name), cudarc::driver::sys::$name($($argument),*))
    };
}
pub(crate) use call;

/// Every function that is called without asking first. All are in CUDA 11.0.
const REQUIRED: &[&str] = &[
    "cuInit",
    "cuDriverGetVersion",
    "cuGetErrorName",
    "cuGetErrorString",
    "cuCtxGetStreamPriorityRange",
    "cuCtxPopCurrent_v2",
    "cuCtxPushCurrent_v2",
    "cuCtxSetCurrent",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuDeviceGetCount",
    "cuDeviceGetName",
    "cuDeviceGetPCIBusId",
    "cuDevicePrimaryCtxRetain",
    "cuDeviceTotalMem_v2",
    "cuEventCreate",
    "cuEventQuery",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuLaunchKernel",
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "cuMemHostGetDevicePointer_v2",
    "cuMemHostRegister_v2",
    "cuMemHostUnregister",
    "cuMemcpy2DAsync_v2",
    "cuMemcpyAsync",
    "cuMemsetD8Async",
    "cuModuleGetFunction",
    "cuModuleLoadData",
    "cuStreamCreateWithPriority",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "cuThreadExchangeStreamCaptureMode",
];

/// What sharing memory between processes calls besides. All are in CUDA 11.4.
const SHARING: &[&str] = &[
    "cuDeviceCanAccessPeer",
    "cuDeviceGetUuid_v2",
    "cuIpcCloseMemHandle",
    "cuIpcGetMemHandle",
    "cuIpcOpenMemHandle_v2",
    "cuMemAddressFree",
    "cuMemAddressReserve",
    "cuMemCreate",
    "cuMemExportToShareableHandle",
    "cuMemGetAddressRange_v2",
    "cuMemGetAllocationGranularity",
    "cuMemImportFromShareableHandle",
    "cuMemMap",
    "cuMemRelease",
    "cuMemRetainAllocationHandle",
    "cuMemSetAccess",
    "cuMemUnmap",
    "cuPointerGetAttribute",
];

/// Whether there is a driver to load. Unlike [`Driver::get`], this leaves CUDA uninitialised, so
/// the process can still fork or choose its GPUs.
pub(crate) fn find_library() -> Result<(), CudaError> {
    // SAFETY: this runs the initialisers of NVIDIA's library, which any process may load.
    unsafe { sys::is_culib_present() }.then_some(()).ok_or(CudaError::NoDriver)
}

/// Proof that the driver is loaded and initialised.
#[derive(Debug)]
pub(crate) struct Driver {
    /// 1000 times the major version of CUDA that it supports, plus 10 times the minor.
    pub version: u32,
}

impl Driver {
    pub fn get() -> Result<&'static Self, CudaError> {
        static DRIVER: OnceLock<Result<Driver, CudaError>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self, CudaError> {
        find_library()?;
        let mut driver = Self { version: 0 };
        driver.require(REQUIRED)?;
        let mut version = 0;
        // SAFETY: the flags must be zero, and the pointer is to a local.
        unsafe {
            call!(cuInit(0))?;
            call!(cuDriverGetVersion(&mut version))?;
        }
        driver.version = version.unsigned_abs();
        Ok(driver)
    }

    fn require(&self, names: &[&'static str]) -> Result<(), CudaError> {
        let missing = names.iter().find(|name| !self.has(name));
        missing.map_or(Ok(()), |name| Err(CudaError::MissingSymbol(name)))
    }

    pub fn require_sharing(&self) -> Result<(), CudaError> {
        self.require(SHARING)
    }

    pub fn has(&self, name: &str) -> bool {
        // SAFETY: the function is not called.
        unsafe { self.function::<unsafe extern "C" fn()>(name) }.is_some()
    }

    /// # Safety
    /// `F` is the function's type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the library is present and is never unloaded; the caller vouches for the type.
        unsafe { sys::culib().get::<F>(name.as_bytes()).ok().map(|symbol| *symbol) }
    }

    pub fn device_count(&self) -> Result<u32, CudaError> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceGetCount(&mut count)) }?;
        Ok(count.unsigned_abs())
    }

    pub fn gpu(&'static self, ordinal: u32) -> Result<Gpu, CudaError> {
        let count = self.device_count()?;
        if ordinal >= count {
            return Err(CudaError::NoSuchDevice { ordinal, count });
        }
        let mut handle = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceGet(&mut handle, ordinal.cast_signed())) }?;
        Ok(Gpu { driver: self, handle })
    }
}

/// What can be asked of a GPU without a context, which would take some of its memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gpu {
    pub driver: &'static Driver,
    pub handle: CUdevice,
}

impl Gpu {
    pub fn name(self) -> Result<String, CudaError> {
        // SAFETY: the buffer has that length.
        text(|buffer, len| unsafe { call!(cuDeviceGetName(buffer, len, self.handle)) })
    }

    /// In lower case, as sysfs has it.
    pub fn pci_address(self) -> Result<String, CudaError> {
        // SAFETY: the buffer has that length.
        text(|buffer, len| unsafe { call!(cuDeviceGetPCIBusId(buffer, len, self.handle)) })
            .map(|address| address.to_ascii_lowercase())
    }

    pub fn memory_bytes(self) -> Result<u64, CudaError> {
        let mut bytes = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceTotalMem_v2(&mut bytes, self.handle)) }?;
        Ok(bytes as u64)
    }

    /// The longest stride that a two-dimensional copy may have.
    pub fn max_pitch_bytes(self) -> Result<u64, CudaError> {
        self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_PITCH).map(u64::from)
    }

    pub fn compute_capability(self) -> Result<(u32, u32), CudaError> {
        Ok((
            self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ))
    }

    /// The name that it has in every process. This needs [`Driver::require_sharing`].
    pub fn uuid(self) -> Result<[u8; 16], CudaError> {
        let mut uuid = sys::CUuuid { bytes: [0; 16] };
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceGetUuid_v2(&mut uuid, self.handle)) }?;
        Ok(uuid.bytes.map(|byte| byte.to_ne_bytes()[0]))
    }

    /// Whether it can address the memory of another GPU. This needs [`Driver::require_sharing`].
    pub fn reaches(self, peer: Self) -> Result<bool, CudaError> {
        let mut can = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceCanAccessPeer(&mut can, self.handle, peer.handle)) }?;
        Ok(can != 0)
    }

    /// Whether its kernels may miss what a network card has written, unless the host flushes it.
    /// Where the driver offers no flush, the launch of the next kernel has to do.
    pub fn needs_rdma_flush(self) -> bool {
        let ordering = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING;
        let options = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS;
        let unordered = sys::CUGPUDirectRDMAWritesOrdering::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE;
        let by_host =
            sys::CUflushGPUDirectRDMAWritesOptions::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
        self.driver.has("cuFlushGPUDirectRDMAWrites")
            && self.attribute(ordering) == Ok(unordered as u32)
            && self.attribute(options).is_ok_and(|options| options & by_host as u32 != 0)
    }

    pub fn exports_dmabuf(self) -> bool {
        // A driver that is older than the attribute refuses to answer.
        self.driver.has("cuMemGetHandleForAddressRange")
            && self.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == Ok(1)
    }

    fn attribute(self, attribute: CUdevice_attribute) -> Result<u32, CudaError> {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.handle)) }?;
        Ok(value.unsigned_abs())
    }
}

fn text(
    fill: impl FnOnce(*mut c_char, c_int) -> Result<(), CudaError>,
) -> Result<String, CudaError> {
    let mut buffer = [0_u8; 256];
    fill(buffer.as_mut_ptr().cast(), 255)?;
    Ok(CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned())
}

pub(crate) fn check(call: &'static str, result: CUresult) -> Result<(), CudaError> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let ask = |function: unsafe fn(CUresult, *mut *const c_char) -> CUresult| {
        let mut text = ptr::null();
        // SAFETY: the driver leaves the pointer null, or sets it to a static string.
        unsafe {
            function(result, &mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        }
    };
    let code = result as u32;
    let description = match (ask(sys::cuGetErrorString), ask(sys::cuGetErrorName)) {
        (Some(words), Some(name)) => format!("{words} ({name})"),
        _ => format!("CUDA error {code}"),
    };
    Err(CudaError::Call { call, code, description })
}

//! A test's own copy of the stand-in for libucp.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::sync::Arc;
use std::time::Duration;

use kvferry_cuda::Device;
use kvferry_cuda_standin::Gpu;
use kvferry_engine::config::{ByteSize, StagingConfig};
use kvferry_engine::testing::conformance::Subject;
use kvferry_engine::transport::TransportFactory;
use kvferry_ucx::Ucx;
use libloading::os::unix::Library;
use serde_json::json;
use tempfile::TempPath;

pub fn new_gpu() -> Gpu {
    kvferry_cuda_standin::install().add_gpu()
}

pub struct StandIn {
    library: Library,
    file: Arc<TempPath>,
    protocol: CString,
}

impl StandIn {
    /// Its gets say that `protocol` carried them.
    pub fn new(protocol: &str) -> Self {
        kvferry_cuda_standin::install();
        let built = std::env::current_exe().unwrap().with_file_name("libkvferry_ucx_standin.so");
        let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let file = Arc::new(file.into_temp_path());
        std::fs::copy(built, &**file).unwrap();
        // Its script must last until the transport has loaded it too.
        let flags = libc::RTLD_NOW | libc::RTLD_NODELETE;
        // SAFETY: the library has no initialisers of its own.
        let library = unsafe { Library::open(Some(&**file), flags) }.unwrap();
        let this = Self { library, file, protocol: CString::new(protocol).unwrap() };
        this.hold_gets(false);
        this
    }

    pub fn on_the_host(&self, allow_emulation: bool) -> Subject {
        self.subject(Ucx, allow_emulation)
    }

    fn subject(&self, factory: impl TransportFactory + 'static, allow_emulation: bool) -> Subject {
        let options = json!({ "library": **self.file, "allow_emulation": allow_emulation });
        Subject::new(factory).options(options).large_bytes(2 << 20)
    }

    pub fn on_a_gpu(&self, allow_emulation: bool) -> Subject {
        self.on(new_gpu(), self.on_the_host(allow_emulation))
    }

    /// The transport as an engine has it for a GPU's cache.
    pub fn packing(&self, gpu: Gpu) -> Subject {
        let mut staging = StagingConfig::default();
        (staging.slot_size, staging.reclaim_after) = (ByteSize(128 << 10), Duration::from_secs(60));
        self.on(gpu, self.subject(staging.wrap(Ucx), false))
    }

    /// The subject keeps the file, and so may outlive this.
    fn on(&self, gpu: Gpu, subject: Subject) -> Subject {
        let gpu = Device::open(gpu.ordinal).unwrap();
        let file = self.file.clone();
        let allocate = move |bytes| gpu.allocate(bytes).unwrap().guarded(file.clone());
        subject.allocator(allocate)
    }

    pub fn hold_gets(&self, holding: bool) {
        type Script = unsafe extern "C" fn(*const c_char, bool);
        // SAFETY: the stand-in defines it so.
        unsafe {
            self.library.get::<Script>(b"standin_script").unwrap()(self.protocol.as_ptr(), holding)
        }
    }

    /// How many have been started.
    pub fn gets(&self) -> u64 {
        // SAFETY: the stand-in defines it so.
        unsafe { self.library.get::<extern "C" fn() -> u64>(b"standin_gets").unwrap()() }
    }

    /// The distinct calls since the last time, one a line, in alphabetical order.
    pub fn take_record(&self) -> String {
        type Take = extern "C" fn() -> *const c_char;
        // SAFETY: the stand-in defines it so, and never frees the string.
        unsafe { CStr::from_ptr(self.library.get::<Take>(b"standin_take_record").unwrap()()) }
            .to_string_lossy()
            .into_owned()
    }
}

//! A test's own copy of the stand-in for libucp.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::sync::Arc;

use kvferry_cuda::Device;
use kvferry_engine::testing::conformance::Subject;
use kvferry_ucx::Ucx;
use libloading::os::unix::Library;
use serde_json::json;
use tempfile::TempPath;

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
        let options = json!({ "library": **self.file, "allow_emulation": allow_emulation });
        Subject::new(Ucx).options(options).large_bytes(2 << 20)
    }

    /// The subject keeps the file, and so may outlive this.
    pub fn on_a_gpu(&self, allow_emulation: bool) -> Subject {
        let gpu = Device::open(kvferry_cuda_standin::install().add_gpu().ordinal).unwrap();
        let file = self.file.clone();
        let allocate = move |bytes| gpu.allocate(bytes).unwrap().guarded(file.clone());
        self.on_the_host(allow_emulation).allocator(allocate)
    }

    pub fn hold_gets(&self, holding: bool) {
        type Script = unsafe extern "C" fn(*const c_char, bool);
        // SAFETY: the stand-in defines it so.
        unsafe {
            self.library.get::<Script>(b"standin_script").unwrap()(self.protocol.as_ptr(), holding)
        }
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

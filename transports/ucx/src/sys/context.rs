//! A UCP context, and memory that is mapped in it.

use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::Arc;

use kvferry_engine::memory::{DeviceMemory, Region};
use kvferry_engine::transport::TransportError;
use kvferry_ucx_sys::*;

use super::{Library, OLDEST};
use crate::lane::Lane;
use crate::settings::Setting;

const LOCAL_ACCESS: u32 = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE;

pub(crate) struct Context {
    pub(super) library: Library,
    pub(super) handle: ucp_context_h,
}

/// Mapped memory. Dropping it invalidates its keys, and then lets the region go.
pub(crate) struct Memory {
    pub(super) mapping: Mapping,
    region: Region,
}

pub(super) struct Mapping {
    pub handle: ucp_mem_h,
    context: Rc<Context>,
}

impl Context {
    /// Reads the `UCX_*` variables, and applies `settings` over them.
    pub fn new(library: &Library, settings: &[Setting]) -> Result<Rc<Self>, TransportError> {
        let (api, mut config, mut handle) = (&library.0, null_mut(), null_mut());
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES.into(),
            features: (UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP).into(),
            ..Default::default()
        };
        let text = |text: &str| CString::new(text).unwrap_or_default();
        // SAFETY: the config is used between its reading and its release, and copies its strings.
        let started = unsafe {
            library.check(api.ucp_config_read(null(), null(), &mut config), "read its settings")?;
            let set = |(key, value): &Setting| {
                let status =
                    api.ucp_config_modify(config, text(key).as_ptr(), text(value).as_ptr());
                library.check(status, &format!("set UCX_{key}"))
            };
            let started = settings.iter().try_for_each(set).and_then(|()| {
                let [major, minor, _] = OLDEST;
                library.check(
                    api.ucp_init_version(major, minor, &params, config, &mut handle),
                    "start",
                )
            });
            api.ucp_config_release(config);
            started
        };
        started.map_err(|error| TransportError::Unusable(error.to_string()))?;
        Ok(Rc::new(Self { library: library.clone(), handle }))
    }

    /// What it can use on this machine.
    pub fn lanes(&self) -> Result<Vec<Lane>, TransportError> {
        let (mut text, mut len) = (null_mut(), 0);
        // SAFETY: closing the stream leaves `len` bytes at `text`, which are ours to free.
        unsafe {
            let stream = libc::open_memstream(&mut text, &mut len);
            if stream.is_null() {
                return Err(TransportError::Failed(std::io::Error::last_os_error().to_string()));
            }
            self.library.0.ucp_context_print_info(self.handle, stream);
            libc::fclose(stream);
            let lanes = Lane::all_in(&String::from_utf8_lossy(std::slice::from_raw_parts(
                text.cast(),
                len,
            )));
            libc::free(text.cast());
            Ok(lanes)
        }
    }

    /// Maps a region that peers may read.
    pub fn map(self: &Rc<Self>, region: &Region) -> Result<Memory, TransportError> {
        self.map_as(region, LOCAL_ACCESS | UCP_MEM_MAP_PROT_REMOTE_READ)
    }

    fn map_as(self: &Rc<Self>, region: &Region, prot: u32) -> Result<Memory, TransportError> {
        let on_gpu = region.device().is_some();
        let mapping = self.mapping(ucp_mem_map_params_t {
            address: std::ptr::with_exposed_provenance_mut(region.address() as usize),
            length: region.info().len as usize,
            memory_type: if on_gpu { UCS_MEMORY_TYPE_CUDA } else { UCS_MEMORY_TYPE_HOST },
            prot,
            ..Default::default()
        })?;
        Ok(Memory { mapping, region: region.clone() })
    }

    /// Memory of this side's own, on `gpu` if there is one.
    pub fn allocate(
        self: &Rc<Self>,
        bytes: u64,
        gpu: Option<&Arc<dyn DeviceMemory>>,
    ) -> Result<Memory, TransportError> {
        let Some(gpu) = gpu else {
            let region = Region::allocate(bytes);
            let region = region.map_err(|error| TransportError::Failed(error.to_string()))?;
            return self.map_as(&region, LOCAL_ACCESS);
        };
        let mapping = self.mapping(ucp_mem_map_params_t {
            length: bytes as usize,
            flags: UCP_MEM_MAP_ALLOCATE,
            memory_type: UCS_MEMORY_TYPE_CUDA,
            prot: LOCAL_ACCESS,
            ..Default::default()
        })?;
        let field_mask = UCP_MEM_ATTR_FIELD_ADDRESS.into();
        let mut attributes = ucp_mem_attr_t { field_mask, ..Default::default() };
        // SAFETY: the mapping is live, and the attributes are writable.
        let status = unsafe { self.library.0.ucp_mem_query(mapping.handle, &mut attributes) };
        self.library.check(status, "find its own memory")?;
        // SAFETY: the mapping owns the range, and the region is only ever borrowed from beside it.
        let region =
            unsafe { Region::from_device(gpu.clone(), attributes.address as u64, bytes, ()) };
        Ok(Memory { mapping, region })
    }

    fn mapping(self: &Rc<Self>, params: ucp_mem_map_params_t) -> Result<Mapping, TransportError> {
        let fields = UCP_MEM_MAP_PARAM_FIELD_ADDRESS
            | UCP_MEM_MAP_PARAM_FIELD_LENGTH
            | UCP_MEM_MAP_PARAM_FIELD_FLAGS
            | UCP_MEM_MAP_PARAM_FIELD_PROT
            | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
        let params = ucp_mem_map_params_t { field_mask: fields.into(), ..params };
        let mut handle = null_mut();
        // SAFETY: the range is UCX's to allocate, or a region's that `Memory` keeps while mapped.
        let status = unsafe { self.library.0.ucp_mem_map(self.handle, &params, &mut handle) };
        self.library.check(status, &format!("map {} bytes", params.length))?;
        Ok(Mapping { handle, context: self.clone() })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything made from this context holds it, and so is gone.
        unsafe { self.library.0.ucp_cleanup(self.handle) };
    }
}

impl Memory {
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// What a peer needs to read it.
    pub fn packed_key(&self) -> Result<Vec<u8>, TransportError> {
        let Context { library, handle: context } = &*self.mapping.context;
        let (mut buffer, mut len) = (null_mut(), 0);
        // SAFETY: on success there are `len` bytes at `buffer`, until it is released.
        unsafe {
            let status =
                library.0.ucp_rkey_pack(*context, self.mapping.handle, &mut buffer, &mut len);
            library.check(status, "pack a key")?;
            let key = std::slice::from_raw_parts(buffer.cast(), len).to_vec();
            library.0.ucp_rkey_buffer_release(buffer);
            Ok(key)
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is live, and a link keeps any that a get still writes.
        unsafe { self.context.library.0.ucp_mem_unmap(self.context.handle, self.handle) };
    }
}

//! Mappings and their keys.

use kvferry_ucx_sys::*;

use crate::{cuda, record};

/// Both a mapping and, copied, its key.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Mapping {
    address: u64,
    bytes: u64,
    memory_type: ucs_memory_type_t,
    flags: u32,
}

impl Mapping {
    pub fn covers(&self, address: u64, bytes: u64) -> bool {
        self.address <= address && address + bytes <= self.address + self.bytes
    }

    pub fn kind(&self) -> &'static str {
        if self.memory_type == UCS_MEMORY_TYPE_CUDA { "cuda" } else { "host" }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_map(_: usize, params: &ucp_mem_map_params_t, out: &mut *mut Mapping) -> i8 {
    let &ucp_mem_map_params_t { field_mask, address, length, flags, prot, memory_type, .. } =
        params;
    let needed = u64::from(UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE | UCP_MEM_MAP_PARAM_FIELD_PROT);
    let allocates = flags & UCP_MEM_MAP_ALLOCATE != 0;
    let address = if allocates { cuda::allocate(length as u64) } else { Some(address as u64) };
    let Some(address) = address else { return UCS_ERR_NO_MEMORY };
    if field_mask & needed != needed
        || prot & UCP_MEM_MAP_PROT_REMOTE_WRITE != 0
        || cuda::is_device_address(address) != (memory_type == UCS_MEMORY_TYPE_CUDA)
    {
        return UCS_ERR_INVALID_PARAM;
    }
    let mapping = Mapping { address, bytes: length as u64, memory_type, flags };
    record(&format!("{} {}", if allocates { "allocate" } else { "map" }, mapping.kind()));
    *out = Box::into_raw(Box::new(mapping));
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_query(mapping: &Mapping, attributes: &mut ucp_mem_attr_t) -> ucs_status_t {
    attributes.address = std::ptr::without_provenance_mut(mapping.address as usize);
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_unmap(_: usize, mapping: Box<Mapping>) -> ucs_status_t {
    record(&format!("unmap {}", mapping.kind()));
    if mapping.flags & UCP_MEM_MAP_ALLOCATE != 0 {
        cuda::free(mapping.address);
    }
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_pack(_: usize, of: &Mapping, out: &mut *mut Mapping, len: &mut usize) -> i8 {
    record("pack a key");
    (*out, *len) = (Box::into_raw(Box::new(*of)), size_of::<Mapping>());
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_buffer_release(_: Box<Mapping>) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_rkey_unpack(
    _endpoint: usize,
    packed: *const Mapping,
    out: &mut *mut Mapping,
) -> ucs_status_t {
    record("unpack a key");
    // SAFETY: these are the bytes that `ucp_rkey_pack` gave.
    *out = Box::into_raw(Box::new(unsafe { packed.read_unaligned() }));
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_destroy(_: Box<Mapping>) {}

//! Devices, and what they report of themselves.

use std::ffi::CStr;
use std::io;
use std::net::Ipv6Addr;

use super::bindings::*;
use super::{Handle, Library, check};

/// Why a card such as EFA cannot be used.
pub(crate) const NO_RC: &str =
    "it has no reliable-connected queue pairs, which verbs needs; `ucx` or `tcp` may work on it";

/// An open RDMA device.
pub(crate) struct Device {
    pub(super) library: Library,
    pub(super) context: Handle<ibv_context>,
    pub(super) attributes: ibv_device_attr,
}

/// What a port reports.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PortInfo {
    pub active: bool,
    pub ethernet: bool,
    pub lid: u16,
    pub mtu_bytes: u32,
    pub max_message_bytes: u32,
    pub gbit_per_s: u32,
    /// Packets need a global route header even within the subnet.
    pub needs_grh: bool,
    gid_count: u32,
    pkey_count: u16,
}

/// One of a port's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gid {
    pub index: u8,
    pub kind: GidKind,
    pub address: Ipv6Addr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

impl Library {
    /// Opens each device whose name is `wanted`. The others are listed with `None`.
    pub fn devices(
        &self,
        wanted: impl Fn(&str) -> bool,
    ) -> io::Result<Vec<(String, Option<io::Result<Device>>)>> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        let list = Handle::new(unsafe { self.0.ibv_get_device_list(&mut count) })?;
        // SAFETY: the list has `count` devices, which with their names are valid until it is freed.
        // One that was opened stays valid afterwards.
        unsafe {
            let describe = |&device: &*mut ibv_device| {
                let name = CStr::from_ptr(self.0.ibv_get_device_name(device)).to_string_lossy();
                (name.to_string(), wanted(&name).then(|| Device::open(self, device)))
            };
            let devices = std::slice::from_raw_parts(list.get(), count as usize);
            let devices = devices.iter().map(describe).collect();
            self.0.ibv_free_device_list(list.get());
            Ok(devices)
        }
    }
}

impl Device {
    /// # Safety
    /// `device` is in a list that has not been freed.
    unsafe fn open(library: &Library, device: *mut ibv_device) -> io::Result<Self> {
        // SAFETY: the caller's contract.
        match unsafe { (*device).transport_type } {
            IBV_TRANSPORT_IB => {}
            IBV_TRANSPORT_IWARP => {
                return Err(io::Error::other("it is iWARP, not InfiniBand or RoCE"));
            }
            _ => return Err(io::Error::other(NO_RC)),
        }
        // SAFETY: the caller's contract.
        let context = Handle::new(unsafe { library.0.ibv_open_device(device) })?;
        let mut this = Self { library: library.clone(), context, attributes: Default::default() };
        // SAFETY: the context is open, and the attributes are writable.
        check(unsafe { library.0.ibv_query_device(this.context.get(), &mut this.attributes) })?;
        Ok(this)
    }

    pub fn port_count(&self) -> u8 {
        self.attributes.phys_port_cnt
    }

    /// How many reads of a peer one queue pair can have under way.
    pub fn responder_reads(&self) -> u8 {
        self.attributes.max_qp_rd_atom.clamp(0, u8::MAX.into()) as u8
    }

    pub fn port(&self, number: u8) -> io::Result<PortInfo> {
        /// `IBV_QPF_GRH_REQUIRED`.
        const GRH_REQUIRED: u8 = 1;
        let mut port = ibv_port_attr::default();
        // SAFETY: the exported function fills a prefix of `ibv_port_attr`, up to its flags.
        check(unsafe {
            self.library.0.ibv_query_port(self.context.get(), number, (&raw mut port).cast())
        })?;
        Ok(PortInfo {
            active: port.state == IBV_PORT_ACTIVE,
            ethernet: u32::from(port.link_layer) == IBV_LINK_LAYER_ETHERNET,
            lid: port.lid,
            mtu_bytes: 128 << port.active_mtu,
            max_message_bytes: port.max_msg_sz,
            gbit_per_s: gbit_per_s(port.active_width, port.active_speed),
            needs_grh: port.flags & GRH_REQUIRED != 0,
            gid_count: port.gid_tbl_len as u32,
            pkey_count: port.pkey_tbl_len,
        })
    }

    /// A port's table of partition keys. An entry that cannot be read is 0, as an empty one is.
    pub fn pkeys(&self, number: u8, port: &PortInfo) -> impl Iterator<Item = u16> {
        (0..port.pkey_count).map(move |index| {
            let (context, mut key) = (self.context.get(), 0);
            // SAFETY: the context is open, and `key` is writable.
            unsafe { self.library.0.ibv_query_pkey(context, number, index.into(), &mut key) };
            u16::from_be(key)
        })
    }

    /// The entries of a port's address table that are in use.
    pub fn gids(&self, number: u8, port: &PortInfo) -> Vec<Gid> {
        (0..=u8::MAX).take(port.gid_count as usize).filter_map(|n| self.gid(number, n)).collect()
    }

    fn gid(&self, port: u8, index: u8) -> Option<Gid> {
        let (context, mut entry) = (self.context.get(), ibv_gid_entry::default());
        let size = size_of_val(&entry);
        // SAFETY: the context is open, and `entry` has the size that is stated.
        check(unsafe {
            self.library.0._ibv_query_gid_ex(
                context,
                port.into(),
                index.into(),
                &mut entry,
                0,
                size,
            )
        })
        .ok()?;
        let kind = match entry.gid_type {
            IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => GidKind::InfiniBand,
        };
        // SAFETY: any 16 bytes are a valid `raw`.
        let address = Ipv6Addr::from(unsafe { entry.gid.raw });
        (!address.is_unspecified()).then_some(Gid { index, kind, address })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: everything made from this context holds the device, and so is gone.
        unsafe { self.library.0.ibv_close_device(self.context.get()) };
    }
}

/// Each of the two is one bit, in the order in which the standard grew.
fn gbit_per_s(width: u8, speed: u8) -> u32 {
    let decode = |bits: u8, values: &[u32]| values.get(bits.trailing_zeros() as usize).copied();
    let lanes = decode(width, &[1, 4, 8, 12, 2]);
    let mbit_per_s =
        decode(speed, &[2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000]);
    lanes.unwrap_or(1) * mbit_per_s.unwrap_or(0) / 1000
}

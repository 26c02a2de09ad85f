//! Which device, port and address to use.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use kvferry_engine::transport::TransportError;

use crate::options::Options;
use crate::sys::{Depth, Device, Domain, Gid, GidKind, Library, NO_RC, PortInfo, Queues};

/// An active port, and the address chosen on it.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub device: String,
    pub number: u8,
    pub info: PortInfo,
    pub gid: Gid,
    pub pkey_index: u16,
}

impl Port {
    /// The ports that work and that the options allow: at least one, or why each other is not.
    pub fn usable(
        library: &Library,
        options: &Options,
        listen: IpAddr,
    ) -> Result<Vec<Self>, TransportError> {
        let devices = match library.devices(|name| options.allows_device(name)) {
            // A kernel with no RDMA module loaded.
            Err(cause) if cause.raw_os_error() == Some(libc::ENOSYS) => Vec::new(),
            listed => listed.map_err(|cause| {
                TransportError::Unusable(format!("cannot list RDMA devices: {cause}"))
            })?,
        };
        let (mut ports, mut reasons) = (Vec::new(), Vec::new());
        for (name, device) in devices {
            match device.map(|device| Domain::new(device?)) {
                None => reasons.push(format!("{name}: `device` does not name it")),
                Some(Err(cause)) => reasons.push(format!("{name}: {cause}")),
                Some(Ok(domain)) if lacks_rc(&domain) => reasons.push(format!("{name}: {NO_RC}")),
                Some(Ok(domain)) => {
                    for number in 1..=domain.device.port_count() {
                        match Self::probe(&name, &domain.device, number, options, listen) {
                            Ok(port) => ports.push(port),
                            Err(reason) => reasons.push(format!("{name}:{number}: {reason}")),
                        }
                    }
                }
            }
        }
        if !ports.is_empty() {
            return Ok(ports);
        }
        Err(TransportError::Unusable(if reasons.is_empty() {
            "no RDMA device was found; a container needs /dev/infiniband".into()
        } else {
            format!("no RDMA port is usable ({})", reasons.join("; "))
        }))
    }

    pub fn probe(
        name: &str,
        device: &Device,
        number: u8,
        options: &Options,
        listen: IpAddr,
    ) -> Result<Self, String> {
        if let Some(wanted) = options.port.filter(|&wanted| wanted != number) {
            return Err(format!("`port` is {wanted}"));
        }
        let info = device.port(number).map_err(|cause| cause.to_string())?;
        if !info.active {
            return Err("the port is not active".into());
        }
        let gid = choose_gid(&device.gids(number, &info), options.gid_index, listen)?;
        let pkey_index = choose_pkey(device.pkeys(number, &info), options.pkey_index)?;
        Ok(Self { device: name.into(), number, info, gid, pkey_index })
    }

    pub fn describe(&self) -> String {
        let Gid { index, kind, address } = self.gid;
        let (address, rate) = (address.to_canonical(), self.info.gbit_per_s);
        match kind {
            GidKind::InfiniBand => {
                let (lid, pkey_index) = (self.info.lid, self.pkey_index);
                format!(
                    "{self} InfiniBand {rate} Gb/s, LID {lid}, partition key index {pkey_index}"
                )
            }
            GidKind::RoceV1 => format!("{self} RoCEv1 {rate} Gb/s, GID {index} {address}"),
            GidKind::RoceV2 => format!("{self} RoCEv2 {rate} Gb/s, GID {index} {address}"),
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.device, self.number)
    }
}

/// No attribute tells, so one is tried. Any other error is for the connection to report.
fn lacks_rc(domain: &Arc<Domain>) -> bool {
    Queues::new(domain, 1, Depth::UNUSED)
        .is_err_and(|cause| cause.raw_os_error() == Some(libc::EOPNOTSUPP))
}

/// Prefers a partition of which the port is a full member, since two limited members cannot talk.
fn choose_pkey(table: impl Iterator<Item = u16>, wanted: Option<u16>) -> Result<u16, String> {
    const FULL_MEMBER: u16 = 0x8000;
    let mut in_use = Vec::new();
    for (key, index) in table.zip(0..=u16::MAX).filter(|(key, _)| key & !FULL_MEMBER != 0) {
        if wanted.map_or(key & FULL_MEMBER != 0, |wanted| wanted == index) {
            return Ok(index);
        }
        in_use.push(index);
    }
    match wanted {
        Some(wanted) => {
            Err(format!("`pkey_index` is {wanted}, but the keys in use are {in_use:?}"))
        }
        None => in_use.first().copied().ok_or_else(|| "the port is in no partition".into()),
    }
}

/// Prefers what can be routed: RoCEv2, the engine's own address, IPv4, and a link-local one last.
fn choose_gid(gids: &[Gid], wanted: Option<u8>, listen: IpAddr) -> Result<Gid, String> {
    if let Some(wanted) = wanted {
        return gids.iter().find(|gid| gid.index == wanted).copied().ok_or_else(|| {
            let known: Vec<_> = gids.iter().map(|gid| gid.index).collect();
            format!("`gid_index` is {wanted}, but the GIDs in use are {known:?}")
        });
    }
    let drawbacks = |gid: &&Gid| {
        let address = gid.address.to_canonical();
        let link_local = match address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        let roce = gid.kind != GidKind::InfiniBand;
        roce.then_some((
            gid.kind == GidKind::RoceV1,
            address != listen,
            link_local,
            address.is_ipv6(),
        ))
    };
    gids.iter().min_by_key(drawbacks).copied().ok_or_else(|| "the port has no address".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOOPBACK: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

    fn table(entries: &[(GidKind, &str)]) -> Vec<Gid> {
        let gid = |(&(kind, address), index): (&(_, &str), _)| Gid {
            index,
            kind,
            address: address.parse().unwrap(),
        };
        entries.iter().zip(0..).map(gid).collect()
    }

    #[test]
    fn the_routable_gid_is_chosen_unless_one_is_named() {
        use GidKind::*;
        let gids = table(&[
            (RoceV1, "fe80::1"),
            (RoceV2, "fe80::1"),
            (RoceV2, "::ffff:169.254.0.1"),
            (RoceV2, "2001:db8::1"),
            (RoceV1, "::ffff:192.0.2.1"),
            (RoceV2, "::ffff:192.0.2.1"),
            (RoceV2, "::ffff:192.0.2.9"),
        ]);
        let chosen = |gids, wanted, listen| choose_gid(gids, wanted, listen).map(|gid| gid.index);
        assert_eq!(chosen(&gids, None, LOOPBACK), Ok(5));
        assert_eq!(chosen(&gids, None, "192.0.2.9".parse().unwrap()), Ok(6));
        assert_eq!(chosen(&gids[..5], None, LOOPBACK), Ok(3));
        assert_eq!(chosen(&gids, Some(0), LOOPBACK), Ok(0));
        assert!(chosen(&gids[..2], Some(3), LOOPBACK).unwrap_err().contains("[0, 1]"));
        let infiniband = table(&[(InfiniBand, "fe80::1"), (InfiniBand, "fec0::2")]);
        assert_eq!(chosen(&infiniband, None, LOOPBACK), Ok(0));
    }

    #[test]
    fn the_first_partition_with_full_membership_is_chosen_unless_one_is_named() {
        let chosen = |table: &[u16], wanted| choose_pkey(table.iter().copied(), wanted);
        assert_eq!(chosen(&[0xffff, 0x8001], None), Ok(0));
        assert_eq!(chosen(&[0x7fff, 0, 0x8000, 0x8001, 0x8002], None), Ok(3));
        assert_eq!(chosen(&[0, 0x0001, 0x7fff], None), Ok(1), "it still reaches full members");
        assert_eq!(chosen(&[0x7fff, 0x8001], Some(0)), Ok(0));
        assert!(chosen(&[0xffff, 0, 0x8001], Some(1)).unwrap_err().contains("[0, 2]"));
        assert!(chosen(&[0, 0x8000], None).unwrap_err().contains("no partition"));
    }
}

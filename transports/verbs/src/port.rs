//! Which device, port and address to use.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use kvferry_engine::memory::Region;
use kvferry_engine::transport::TransportError;

use crate::options::Options;
use crate::sys::{self, Device, Gid, GidKind, Library, PortInfo};

/// An active port, and the address chosen on it.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub device: String,
    pub number: u8,
    pub info: PortInfo,
    pub gid: Gid,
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
            match device {
                None => reasons.push(format!("{name}: `device` does not name it")),
                Some(Err(cause)) => reasons.push(format!("{name}: {cause}")),
                Some(Ok(device)) => {
                    for number in 1..=device.port_count() {
                        match Self::probe(&name, &device, number, options, listen) {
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

    fn probe(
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
        Ok(Self { device: name.into(), number, info, gid })
    }

    pub fn describe(&self) -> String {
        let Gid { index, kind, address } = self.gid;
        let (address, rate) = (address.to_canonical(), self.info.gbit_per_s);
        match kind {
            GidKind::InfiniBand => format!("{self} InfiniBand {rate} Gb/s, LID {}", self.info.lid),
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

/// Where a cache or a card sits in the machine.
#[derive(Default)]
pub(crate) struct Locality {
    sysfs: PathBuf,
    /// Its folder under `devices`, which has one level for each PCI bridge above it.
    pci: Option<PathBuf>,
    numa_node: Option<u32>,
    /// Spreads the GPUs of a machine over cards that are equally near.
    ordinal: usize,
}

impl Locality {
    pub fn of(regions: &[Region]) -> Self {
        let sysfs = Path::new("/sys");
        match regions.iter().find_map(Region::device) {
            Some(gpu) => Self::of_gpu(sysfs, &gpu.pci_address().unwrap_or_default(), gpu.ordinal()),
            None => {
                let numa_node = regions.first().and_then(sys::numa_node);
                Self { sysfs: sysfs.into(), numa_node, ..Self::default() }
            }
        }
    }

    fn of_gpu(sysfs: &Path, pci_address: &str, ordinal: u32) -> Self {
        let link = Path::new("bus/pci/devices").join(pci_address.to_lowercase());
        Self { ordinal: ordinal as usize, ..Self::behind(sysfs, &link) }
    }

    fn behind(sysfs: &Path, link: &Path) -> Self {
        let pci = sysfs.join(link).canonicalize().ok();
        let numa_node = std::fs::read_to_string(sysfs.join(link).join("numa_node"));
        let numa_node = numa_node.ok().and_then(|text| text.trim().parse().ok());
        Self { sysfs: sysfs.into(), pci, numa_node, ordinal: 0 }
    }

    fn shared_bridges(&self, other: &Self) -> usize {
        let (Some(ours), Some(theirs)) = (&self.pci, &other.pci) else { return 0 };
        // A bridge is named like 0000:3b:00.0, and a root complex like pci0000:3a.
        let is_bridge = |name: &std::ffi::OsStr| name.to_string_lossy().matches(':').count() == 2;
        ours.iter().zip(theirs).take_while(|(a, b)| a == b).filter(|(a, _)| is_bridge(a)).count()
    }

    /// Of at least one port: one behind the same PCI switch, then the fastest, then one on the same
    /// NUMA node, then the one that has the engine's address.
    pub fn nearest(&self, mut ports: Vec<Port>, listen: IpAddr) -> Port {
        let merit = |port: &Port| {
            let link = Path::new("class/infiniband").join(&port.device).join("device");
            let card = Self::behind(&self.sysfs, &link);
            (
                self.shared_bridges(&card),
                port.info.gbit_per_s,
                self.numa_node.is_some() && self.numa_node == card.numa_node,
                self.pci.is_none() && port.gid.address.to_canonical() == listen,
            )
        };
        let best = ports.iter().map(merit).max();
        ports.retain(|port| Some(merit(port)) >= best);
        ports.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));
        ports.swap_remove(self.ordinal % ports.len())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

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
    fn the_card_nearest_the_memory_is_chosen() {
        let sysfs = tempfile::tempdir().unwrap();
        let place = |link: &str, path: &str, node: u32| {
            let (link, folder) = (sysfs.path().join(link), sysfs.path().join("devices").join(path));
            std::fs::create_dir_all(link.parent().unwrap()).unwrap();
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("numa_node"), format!("{node}\n")).unwrap();
            symlink(folder, link).unwrap();
        };
        let cards = [
            ("slow", 25, "pci0000:00/0000:00:09.0/0000:09:00.0", 0),
            ("left", 200, "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:01.0/0000:04:00.0", 0),
            ("right0", 400, "pci0000:80/0000:80:01.0/0000:81:00.0", 1),
            ("right1", 400, "pci0000:80/0000:80:02.0/0000:82:00.0", 1),
            ("third", 400, "pci0000:c0/0000:c0:01.0/0000:c1:00.0", 2),
        ];
        let ports = cards.map(|(name, gbit_per_s, path, node)| {
            place(&format!("class/infiniband/{name}/device"), path, node);
            let mut info = PortInfo::default();
            info.gbit_per_s = gbit_per_s;
            let gid = table(&[(GidKind::InfiniBand, "fe80::1")])[0];
            Port { device: name.into(), number: 1, info, gid }
        });
        let switch = "pci0000:00/0000:00:01.0/0000:01:00.0";
        place("bus/pci/devices/0000:0a:00.0", &format!("{switch}/0000:02:00.0/0000:0a:00.0"), 0);
        place("bus/pci/devices/0000:83:00.0", "pci0000:80/0000:80:03.0/0000:83:00.0", 1);

        let nearest = |memory: Locality| memory.nearest(ports.to_vec(), LOOPBACK).device;
        let gpu = |address, ordinal| Locality::of_gpu(sysfs.path(), address, ordinal);
        assert_eq!(nearest(gpu("0000:0A:00.0", 0)), "left");
        assert_eq!(nearest(gpu("0000:83:00.0", 4)), "right0");
        assert_eq!(nearest(gpu("0000:83:00.0", 5)), "right1");
        let sysfs = sysfs.path().into();
        assert_eq!(nearest(Locality { sysfs, numa_node: Some(2), ..Locality::default() }), "third");
    }
}

//! Which card is nearest to a cache, by the machine's PCI tree.

use std::fs::{read_dir, read_to_string};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use kvferry_engine::memory::Region;

use crate::port::Port;
use crate::sys;

const PCI_DEVICES: &str = "bus/pci/devices";

/// Where a cache or a card sits in the machine.
#[derive(Default)]
pub(crate) struct Locality {
    sysfs: PathBuf,
    /// Its folder under `devices`, which has one level for each PCI bridge above it.
    pci: Option<PathBuf>,
    numa_node: Option<u32>,
    /// A GPU's index in this process, which spreads only GPUs that sysfs does not show.
    ordinal: usize,
}

impl Locality {
    pub fn of(regions: &[Region]) -> Self {
        let sysfs = Path::new("/sys");
        match regions.iter().find_map(Region::device) {
            Some(gpu) => Self::of_gpu(sysfs, gpu.pci_address().as_deref(), gpu.ordinal()),
            None => {
                let numa_node = regions.first().and_then(sys::numa_node);
                Self { sysfs: sysfs.into(), numa_node, ..Self::default() }
            }
        }
    }

    fn of_gpu(sysfs: &Path, pci_address: Option<&str>, ordinal: u32) -> Self {
        let link = pci_address.map(|address| Path::new(PCI_DEVICES).join(address.to_lowercase()));
        let found = link.map(|link| Self::behind(sysfs, &link)).unwrap_or_default();
        Self { sysfs: sysfs.into(), ordinal: ordinal as usize, ..found }
    }

    fn behind(sysfs: &Path, link: &Path) -> Self {
        let pci = sysfs.join(link).canonicalize().ok();
        let numa_node = read_to_string(sysfs.join(link).join("numa_node"));
        let numa_node = numa_node.ok().and_then(|text| text.trim().parse().ok());
        Self { sysfs: sysfs.into(), pci, numa_node, ordinal: 0 }
    }

    fn shared_bridges(&self, other: &Self) -> usize {
        let (Some(ours), Some(theirs)) = (&self.pci, &other.pci) else { return 0 };
        // A bridge is named like 0000:3b:00.0, and a root complex like pci0000:3a.
        let is_bridge = |name: &std::ffi::OsStr| name.to_string_lossy().matches(':').count() == 2;
        ours.iter().zip(theirs).take_while(|(a, b)| a == b).filter(|(a, _)| is_bridge(a)).count()
    }

    /// Of at least one port, one of the best. GPUs that have the same best ports take one each.
    pub fn nearest(&self, mut ports: Vec<Port>, listen: IpAddr) -> Port {
        ports.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));
        let best = self.best(&ports, listen);
        let mut rivals = self.gpus().into_iter().filter(|gpu| gpu.best(&ports, listen) == best);
        let place = rivals.position(|gpu| gpu.pci == self.pci).unwrap_or(self.ordinal);
        ports.swap_remove(best[place % best.len()])
    }

    /// The indices of the ports behind the same PCI switch, then the fastest, then those on the
    /// same NUMA node, then the one that has the engine's address.
    fn best(&self, ports: &[Port], listen: IpAddr) -> Vec<usize> {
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
        let merits: Vec<_> = ports.iter().map(merit).collect();
        let best = merits.iter().max();
        (0..ports.len()).filter(|&index| merits.get(index) == best).collect()
    }

    /// The machine's devices of this one's vendor and class, in the order of their PCI addresses.
    /// Every process finds the same ones, whichever of them its driver shows it.
    fn gpus(&self) -> Vec<Self> {
        let kind = |folder: &Path| {
            read_to_string(folder.join("vendor"))
                .ok()
                .zip(read_to_string(folder.join("class")).ok())
        };
        let Some(ours) = self.pci.as_deref().and_then(kind) else { return Vec::new() };
        let entries = read_dir(self.sysfs.join(PCI_DEVICES)).into_iter().flatten().flatten();
        let alike = entries.filter(|entry| kind(&entry.path()).as_ref() == Some(&ours));
        let mut links: Vec<_> =
            alike.map(|entry| Path::new(PCI_DEVICES).join(entry.file_name())).collect();
        links.sort();
        links.iter().map(|link| Self::behind(&self.sysfs, link)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};
    use std::os::unix::fs::symlink;

    use tempfile::TempDir;

    use super::*;
    use crate::sys::{Gid, GidKind, PortInfo};

    struct Machine {
        sysfs: TempDir,
        ports: Vec<Port>,
    }

    impl Machine {
        fn new() -> Self {
            Self { sysfs: TempDir::new().unwrap(), ports: Vec::new() }
        }

        fn link(&self, link: &str, folder: &Path) {
            let link = self.sysfs.path().join(link);
            std::fs::create_dir_all(link.parent().unwrap()).unwrap();
            symlink(folder, link).unwrap();
        }

        fn add(&self, path: &str, node: u32, vendor: &str, class: &str) -> PathBuf {
            let folder = self.sysfs.path().join("devices").join(path);
            std::fs::create_dir_all(&folder).unwrap();
            let node = node.to_string();
            for (name, text) in [("numa_node", &*node), ("vendor", vendor), ("class", class)] {
                std::fs::write(folder.join(name), format!("{text}\n")).unwrap();
            }
            self.link(&format!("{PCI_DEVICES}/{}", path.rsplit('/').next().unwrap()), &folder);
            folder
        }

        fn add_gpu(&self, path: &str, node: u32) {
            self.add(path, node, "0x10de", "0x030200");
        }

        fn add_card(&mut self, name: &str, gbit_per_s: u32, path: &str, node: u32) {
            let folder = self.add(path, node, "0x15b3", "0x020700");
            self.link(&format!("class/infiniband/{name}/device"), &folder);
            let mut info = PortInfo::default();
            info.gbit_per_s = gbit_per_s;
            let gid = Gid { index: 0, kind: GidKind::InfiniBand, address: Ipv6Addr::UNSPECIFIED };
            self.ports.push(Port { device: name.into(), number: 1, info, gid, pkey_index: 0 });
        }

        fn card_near(&self, memory: Locality) -> String {
            memory.nearest(self.ports.clone(), Ipv4Addr::LOCALHOST.into()).device
        }

        /// For a process that sees no other GPU.
        fn card_of(&self, gpu: &str) -> String {
            self.card_near(Locality::of_gpu(self.sysfs.path(), Some(gpu), 0))
        }
    }

    #[test]
    fn the_card_nearest_the_memory_is_chosen() {
        let (mut machine, switch) = (Machine::new(), "pci0000:00/0000:00:01.0/0000:01:00.0");
        machine.add_card("slow", 25, "pci0000:00/0000:00:09.0/0000:09:00.0", 0);
        machine.add_card("left", 200, &format!("{switch}/0000:02:01.0/0000:04:00.0"), 0);
        machine.add_card("right", 400, "pci0000:80/0000:80:01.0/0000:81:00.0", 1);
        machine.add_card("far", 400, "pci0000:c0/0000:c0:01.0/0000:c1:00.0", 2);
        machine.add_gpu(&format!("{switch}/0000:02:00.0/0000:0a:00.0"), 0);
        machine.add_gpu("pci0000:80/0000:80:03.0/0000:83:00.0", 1);

        assert_eq!(machine.card_of("0000:0A:00.0"), "left");
        assert_eq!(machine.card_of("0000:83:00.0"), "right");
        let sysfs = machine.sysfs.path().into();
        let host_memory = Locality { sysfs, numa_node: Some(1), ..Locality::default() };
        assert_eq!(machine.card_near(host_memory), "right");
    }

    #[test]
    fn gpus_on_a_flat_tree_take_a_card_each_in_the_order_of_their_addresses() {
        let (mut machine, slot) = (Machine::new(), |n| format!("pci0000:00/0000:00:{n:02x}.0"));
        for card in [2, 0, 1] {
            machine.add_card(&format!("card{card}"), 400, &slot(0x10 + card), 0);
        }
        machine.add(&slot(1), 0, "0x1a03", "0x030200");
        machine.add(&slot(3), 0, "0x10de", "0x068000");
        [8, 2, 6, 4].into_iter().for_each(|gpu| machine.add_gpu(&slot(gpu), 0));

        let cards = [2, 4, 6, 8].map(|gpu| machine.card_of(&format!("0000:00:{gpu:02x}.0")));
        assert_eq!(cards, ["card0", "card1", "card2", "card0"]);
    }

    #[test]
    fn gpus_share_out_the_cards_of_their_own_switch_whatever_lies_between_their_addresses() {
        let mut machine = Machine::new();
        let behind = |switch, bus| format!("pci0000:00/0000:00:0{switch}.0/0000:{bus}:00.0");
        for (name, switch, bus) in [("a0", 1, 21), ("a1", 1, 22), ("b0", 2, 23), ("b1", 2, 24)] {
            machine.add_card(name, 400, &behind(switch, bus), 0);
        }
        for (switch, bus) in [(1, 11), (2, 12), (1, 13), (2, 14)] {
            machine.add_gpu(&behind(switch, bus), 0);
        }
        let cards = [11, 12, 13, 14].map(|bus| machine.card_of(&format!("0000:{bus}:00.0")));
        assert_eq!(cards, ["a0", "b0", "a1", "b1"]);
    }

    #[test]
    fn gpus_that_sysfs_does_not_show_are_spread_by_their_index() {
        let mut machine = Machine::new();
        machine.add_card("card0", 400, "pci0000:00/0000:00:01.0", 0);
        machine.add_card("card1", 400, "pci0000:00/0000:00:02.0", 0);
        for address in [None, Some("0000:99:00.0")] {
            let gpu = |ordinal| Locality::of_gpu(machine.sysfs.path(), address, ordinal);
            assert_eq!([0, 1].map(|ordinal| machine.card_near(gpu(ordinal))), ["card0", "card1"]);
        }
    }
}

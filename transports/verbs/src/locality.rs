//! Which cards are nearest to a cache, by the machine's PCI tree.

use std::cmp::Reverse;
use std::fs::{read_dir, read_to_string};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use kvferry_engine::memory::Region;

use crate::port::Port;
use crate::sys;
use crate::wire::MAX_PORTS;

const PCI_DEVICES: &str = "bus/pci/devices";

/// A port, and how far it is from a cache. The nearest have 0.
pub(crate) struct Ranked {
    pub port: Port,
    pub distance: u8,
    /// Whether the first release takes this one. Its peers try no other, and on some fabrics only
    /// the cards that it chose at both ends are joined.
    pub is_customary: bool,
}

/// How well a port suits a cache. Earlier fields weigh more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    shared_bridges: usize,
    gbit_per_s: u32,
    shares_numa_node: bool,
}

/// Where a cache or a card sits in the machine.
#[derive(Default)]
pub(crate) struct Locality {
    sysfs: PathBuf,
    /// Its folder under `devices`, which has one level for each PCI bridge above it.
    pci: Option<PathBuf>,
    numa_node: Option<u32>,
    /// A GPU's index in this process, which spreads only GPUs that sysfs does not show.
    ordinal: Option<usize>,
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
        Self { sysfs: sysfs.into(), ordinal: Some(ordinal as usize), ..found }
    }

    fn behind(sysfs: &Path, link: &Path) -> Self {
        let pci = sysfs.join(link).canonicalize().ok();
        let numa_node = read_to_string(sysfs.join(link).join("numa_node"));
        let numa_node = numa_node.ok().and_then(|text| text.trim().parse().ok());
        Self { sysfs: sysfs.into(), pci, numa_node, ordinal: None }
    }

    fn shared_bridges(&self, other: &Self) -> usize {
        let (Some(ours), Some(theirs)) = (&self.pci, &other.pci) else { return 0 };
        // A bridge is named like 0000:3b:00.0, and a root complex like pci0000:3a.
        let is_bridge = |name: &std::ffi::OsStr| name.to_string_lossy().matches(':').count() == 2;
        ours.iter().zip(theirs).take_while(|(a, b)| a == b).filter(|(a, _)| is_bridge(a)).count()
    }

    pub fn is_of_a_gpu(&self) -> bool {
        self.ordinal.is_some()
    }

    /// The nearest first. GPUs that have the same nearest ports each begin with another, and host
    /// memory with the one that has the engine's address.
    pub fn rank(&self, mut ports: Vec<Port>, listen: IpAddr) -> Vec<Ranked> {
        ports.sort_by(|a, b| (&a.device, a.number).cmp(&(&b.device, b.number)));
        let card = |port: &Port| {
            let link = Path::new("class/infiniband").join(&port.device).join("device");
            (Self::behind(&self.sysfs, &link), port.info.gbit_per_s)
        };
        let (cards, gpus): (Vec<_>, _) = (ports.iter().map(card).collect(), self.gpus());
        let mut merits = self.merits(&cards);
        let nearest_to_each: Vec<_> = gpus.iter().map(|gpu| best(&gpu.merits(&cards))).collect();
        let nearest = best(&merits);
        let listens = |port: &Port| self.pci.is_none() && port.gid.address.to_canonical() == listen;
        let mut tied = Vec::from_iter(nearest.iter().map(|&index| &ports[index]));
        if tied.iter().any(|port| listens(port)) {
            tied.retain(|port| listens(port));
        }
        let customary = self.ordinal.unwrap_or(0).checked_rem(tied.len());
        let customary = customary.map(|index| (tied[index].device.clone(), tied[index].number));

        let rivals = gpus.iter().zip(&nearest_to_each).filter(|(_, theirs)| **theirs == nearest);
        if rivals.clone().count() > nearest.len() {
            adopt_spares(&mut merits, &nearest_to_each);
        }
        let place = rivals.map(|(gpu, _)| &gpu.pci).position(|pci| *pci == self.pci);

        let mut ports: Vec<_> = merits.into_iter().zip(ports).collect();
        ports.sort_by_key(|(merit, _)| Reverse(*merit));
        let mut ranked = Vec::new();
        for (alike, distance) in ports.chunk_by_mut(|a, b| a.0 == b.0).zip(0..=u8::MAX) {
            let listening = alike.iter().position(|(_, port)| listens(port));
            let first = listening.or(place).or(self.ordinal).unwrap_or(0);
            alike.rotate_left(first % alike.len());
            ranked.extend(alike.iter().map(|(_, port)| Ranked {
                port: port.clone(),
                distance,
                is_customary: customary == Some((port.device.clone(), port.number)),
            }));
        }
        ranked.truncate(MAX_PORTS);
        ranked
    }

    /// Of cards, each with its speed.
    fn merits(&self, cards: &[(Self, u32)]) -> Vec<Merit> {
        let merit = |(card, gbit_per_s): &(Self, u32)| Merit {
            shared_bridges: self.shared_bridges(card),
            gbit_per_s: *gbit_per_s,
            shares_numa_node: self.numa_node.is_some() && self.numa_node == card.numa_node,
        };
        cards.iter().map(merit).collect()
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

/// The indices of the highest.
fn best(merits: &[Merit]) -> Vec<usize> {
    let best = merits.iter().max();
    (0..merits.len()).filter(|&index| merits.get(index) == best).collect()
}

/// Counts among the best a card that is as fast, behind a shared switch, and nearest to no GPU.
fn adopt_spares(merits: &mut [Merit], nearest_to_each_gpu: &[Vec<usize>]) {
    let Some(&best) = merits.iter().max() else { return };
    for (index, merit) in merits.iter_mut().enumerate() {
        let is_spare = nearest_to_each_gpu.iter().all(|nearest| !nearest.contains(&index));
        if is_spare && merit.shared_bridges > 0 && merit.gbit_per_s >= best.gbit_per_s {
            *merit = best;
        }
    }
}

#[cfg(test)]
mod tests;

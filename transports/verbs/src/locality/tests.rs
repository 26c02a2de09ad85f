//! The choice of cards, on made-up sysfs trees.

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

    fn add(&self, path: &str, node: i32, vendor: &str, class: &str) -> PathBuf {
        let folder = self.sysfs.path().join("devices").join(path);
        std::fs::create_dir_all(&folder).unwrap();
        let node = node.to_string();
        for (name, text) in [("numa_node", &*node), ("vendor", vendor), ("class", class)] {
            std::fs::write(folder.join(name), format!("{text}\n")).unwrap();
        }
        self.link(&format!("{PCI_DEVICES}/{}", path.rsplit('/').next().unwrap()), &folder);
        folder
    }

    fn add_gpu(&self, path: &str, node: i32) {
        self.add(path, node, "0x10de", "0x030200");
    }

    fn add_card(&mut self, name: &str, gbit_per_s: u32, path: &str, node: i32) {
        let folder = self.add(path, node, "0x15b3", "0x020700");
        self.link(&format!("class/infiniband/{name}/device"), &folder);
        let mut info = PortInfo::default();
        info.gbit_per_s = gbit_per_s;
        let gid = Gid { index: 0, kind: GidKind::InfiniBand, address: Ipv6Addr::UNSPECIFIED };
        self.ports.push(Port { device: name.into(), number: 1, info, gid, pkey_index: 0 });
    }

    fn rank(&self, memory: &Locality) -> Vec<Ranked> {
        memory.rank(self.ports.clone(), Ipv4Addr::LOCALHOST.into())
    }

    fn card_near(&self, memory: Locality) -> String {
        self.rank(&memory).remove(0).port.device
    }

    /// The cards at each distance, from the nearest on.
    fn tiers(&self, memory: &Locality) -> Vec<String> {
        let names =
            |tier: &[Ranked]| Vec::from_iter(tier.iter().map(|it| &*it.port.device)).join(" ");
        self.rank(memory).chunk_by(|a, b| a.distance == b.distance).map(names).collect()
    }

    fn tiers_of(&self, gpu: &str) -> Vec<String> {
        self.tiers(&Locality::of_gpu(self.sysfs.path(), gpu.rsplit('/').next(), 0))
    }

    fn rails_of(&self, gpus: &[String]) -> Vec<String> {
        gpus.iter().map(|gpu| self.tiers_of(gpu).remove(0)).collect()
    }

    fn rails_of_node(&self, node: i32) -> String {
        let (sysfs, numa_node) = (self.sysfs.path().into(), node.try_into().ok());
        self.tiers(&Locality { sysfs, numa_node, ..Locality::default() }).remove(0)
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

    // The first release goes by a GPU's index in its process, and its peers count on that.
    let customary = [(11, 0), (13, 0), (13, 1), (14, 2)].map(|(bus, ordinal)| {
        let address = format!("0000:{bus}:00.0");
        let ranked = machine.rank(&Locality::of_gpu(machine.sysfs.path(), Some(&address), ordinal));
        Vec::from_iter(ranked.into_iter().filter(|it| it.is_customary).map(|it| it.port.device))
    });
    assert_eq!(customary, [["a0"], ["a0"], ["a1"], ["b0"]]);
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

/// The path of the device on `bus`, behind these downstream ports of the switch under `root`.
fn behind(root: u8, ports: &[u8], bus: u8) -> String {
    let mut path = format!("pci0000:{root:02x}/0000:{root:02x}:01.0");
    for (port, level) in ports.iter().zip(0..) {
        let upstream = root + 1 + 2 * level;
        path += &format!("/0000:{upstream:02x}:00.0/0000:{:02x}:{port:02x}.0", upstream + 1);
    }
    format!("{path}/0000:{bus:02x}:00.0")
}

#[test]
fn with_a_switch_for_each_gpu_and_card_as_on_h100_nodes_each_keeps_to_its_own() {
    let (mut machine, mut gpus) = (Machine::new(), Vec::new());
    for n in 0..8 {
        let (root, node) = (0x10 + 0x18 * n, i32::from(n / 4));
        gpus.push(behind(root, &[0], root + 3));
        machine.add_gpu(&gpus[usize::from(n)], node);
        machine.add_card(&format!("ib{n}"), 400, &behind(root, &[2], root + 4), node);
    }
    machine.add_card("storage0", 200, &behind(0xe0, &[], 0xe1), 0);
    machine.add_card("storage1", 200, &behind(0xf0, &[], 0xf1), 1);

    assert_eq!(machine.rails_of(&gpus), Vec::from_iter((0..8).map(|n| format!("ib{n}"))));
    let tiers = ["ib5", "ib4 ib6 ib7", "ib0 ib1 ib2 ib3", "storage1", "storage0"];
    assert_eq!(machine.tiers_of(&gpus[5]), tiers);
    assert_eq!(machine.rails_of_node(1), "ib4 ib5 ib6 ib7");
}

#[test]
fn with_two_gpus_and_two_cards_behind_a_switch_as_on_a100_nodes_both_use_both() {
    let (mut machine, mut gpus) = (Machine::new(), Vec::new());
    for n in 0..8 {
        let (root, side, node) = (0x40 * (n / 2), n % 2, i32::from(n / 2));
        gpus.push(behind(root, &[0, side], root + 0x10 + side));
        machine.add_gpu(&gpus[usize::from(n)], node);
        let card = behind(root, &[4 + side], root + 0x20 + side);
        machine.add_card(&format!("ib{n}"), 200, &card, node);
    }
    machine.add_card("management", 25, &behind(0, &[8], 0x30), 0);

    let rails = (0..8).map(|n| format!("ib{n} ib{}", n ^ 1));
    assert_eq!(machine.rails_of(&gpus), Vec::from_iter(rails));
}

#[test]
fn eight_gpus_with_a_card_for_each_socket_keep_to_their_socket() {
    let (mut machine, mut gpus) = (Machine::new(), Vec::new());
    for n in 0..8 {
        let root = 0x40 * (n / 2);
        gpus.push(behind(root, &[n % 2], root + 0x10 + n % 2));
        machine.add_gpu(&gpus[usize::from(n)], i32::from(n / 4));
    }
    machine.add_card("left", 200, &behind(0, &[4], 0x20), 0);
    machine.add_card("right", 200, &behind(0x80, &[4], 0xa0), 1);
    assert_eq!(machine.rails_of(&gpus), [["left"; 4], ["right"; 4]].concat());
}

#[test]
fn gpus_do_not_crowd_onto_one_card_while_another_behind_their_switches_is_idle() {
    let mut machine = Machine::new();
    let gpus = [0, 1].map(|n| behind(0, &[0, n], 0x10 + n));
    machine.add_gpu(&gpus[0], 0);
    machine.add_card("inner", 400, &behind(0, &[0, 4], 0x20), 0);
    machine.add_card("outer", 400, &behind(0, &[4], 0x21), 0);
    machine.add_card("slow", 100, &behind(0, &[5], 0x22), 0);
    machine.add_card("beyond", 400, &behind(0x40, &[], 0x41), 0);
    assert_eq!(machine.rails_of(&gpus[..1]), ["inner"]);
    machine.add_gpu(&gpus[1], 0);
    assert_eq!(machine.rails_of(&gpus), ["inner outer", "outer inner"]);
}

#[test]
fn on_a_flat_virtual_tree_each_gpu_has_every_card_and_begins_with_its_own() {
    // Either one bus for all, or a PCI domain for each device.
    let on_one_bus = |n: u8| format!("pci0000:00/0000:00:{n:02x}.0");
    let in_a_domain = |n: u8| format!("VMBUS:01/{n}/pci{n:04x}:00/{n:04x}:00:00.0");
    for slot in [on_one_bus, in_a_domain] {
        let (mut machine, gpus) = (Machine::new(), Vec::from_iter((1..=8).map(slot)));
        for n in 0..8 {
            machine.add_gpu(&gpus[usize::from(n)], -1);
            machine.add_card(&n.to_string(), 400, &slot(0x11 + n), -1);
        }
        machine.add_card("frontend", 100, &slot(0x1f), -1);

        let from =
            |first: u8| Vec::from_iter((0..8).map(|n| ((first + n) % 8).to_string())).join(" ");
        assert_eq!(machine.rails_of(&gpus), Vec::from_iter((0..8).map(from)));
        assert_eq!(machine.rails_of_node(-1), from(0));
    }
}

//! Which of this side's ports to try with which of a peer's, and in what order.

use std::net::IpAddr;

use crate::locality::Ranked;
use crate::wire::Listed;

/// One side's ports, the nearest first.
pub(crate) struct Listing {
    ports: Vec<Listed>,
    /// A GPU has a place among its neighbours, which orders its ports. Host memory has none.
    has_own_order: bool,
}

impl Listing {
    pub fn new(ranked: &[Ranked], has_own_order: bool) -> Self {
        let listed = |(Ranked { port, distance, .. }, id): (&Ranked, _)| Listed {
            id,
            name: port.to_string(),
            distance: *distance,
            ethernet: port.info.ethernet,
            gid: port.gid.address,
        };
        Self { ports: ranked.iter().zip(0..).map(listed).collect(), has_own_order }
    }

    /// For one peer. Those that have a single port so do not all meet the same one here.
    pub fn in_turn(&self) -> Vec<Listed> {
        let (mut ports, nearest) = (self.ports.clone(), count_nearest(&self.ports));
        if !self.has_own_order {
            ports[..nearest].rotate_left(fastrand::usize(..nearest));
        }
        ports
    }
}

pub(crate) fn count_nearest(ports: &[Listed]) -> usize {
    ports.iter().filter(|port| port.distance == 0).count()
}

#[derive(Clone)]
pub(crate) struct Pair {
    pub ours: Listed,
    pub theirs: Listed,
}

impl Pair {
    /// Of two that are as far, the one that pins this side's cache again is nearer.
    pub fn distance(&self) -> (u16, u8) {
        (u16::from(self.ours.distance) + u16::from(self.theirs.distance), self.theirs.distance)
    }

    pub fn is_nearest(&self) -> bool {
        self.distance() == (0, 0)
    }

    pub fn shares_an_end_with(&self, other: &Self) -> bool {
        self.ours.id == other.ours.id || self.theirs.id == other.theirs.id
    }

    /// A guess, since no side knows the other's netmask.
    fn is_in_one_subnet(&self) -> bool {
        let bytes = if matches!(self.ours.gid.to_canonical(), IpAddr::V4(_)) { 15 } else { 8 };
        self.ours.gid.octets()[..bytes] == self.theirs.gid.octets()[..bytes]
    }
}

/// The pairs on one kind of fabric: the nearest first, and of those the likeliest to be one rail.
pub(crate) fn ranked(ours: &[Listed], theirs: &[Listed]) -> Vec<Pair> {
    // Otherwise peers with one port each, all of one name, would crowd onto its namesake.
    let names_count = count_nearest(ours) == count_nearest(theirs);
    // Each round pairs every port once, so that rails can be dialled side by side.
    let rounds = (0..theirs.len()).flat_map(|round| {
        ours.iter().zip(round..).map(|(port, at)| (port, &theirs[at % theirs.len()]))
    });
    let mut pairs: Vec<_> = rounds
        .filter(|(ours, theirs)| ours.ethernet == theirs.ethernet)
        .map(|(ours, theirs)| Pair { ours: ours.clone(), theirs: theirs.clone() })
        .collect();
    pairs.sort_by_key(|pair| {
        let are_namesakes = names_count && pair.ours.name == pair.theirs.name;
        (pair.distance(), !pair.is_in_one_subnet(), !are_namesakes)
    });
    pairs
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::net::Ipv4Addr;

    use super::*;

    /// By name, distance and subnet.
    fn ports(ports: &[(&str, u8, u8)]) -> Vec<Listed> {
        let listed = |(&(name, distance, subnet), id): (&(&str, _, _), _)| {
            let gid = Ipv4Addr::new(10, 0, subnet, id + 1).to_ipv6_mapped();
            Listed { id, name: name.into(), distance, ethernet: true, gid }
        };
        ports.iter().zip(0..).map(listed).collect()
    }

    fn order(ours: &[Listed], theirs: &[Listed]) -> String {
        let name = |pair: &Pair| format!("{}{}", pair.ours.name, pair.theirs.name);
        Vec::from_iter(ranked(ours, theirs).iter().map(name)).join(" ")
    }

    #[test]
    fn a_shared_subnet_counts_first_then_a_shared_name_then_the_order() {
        let ours = ports(&[("a", 0, 1), ("b", 0, 2)]);
        assert_eq!(order(&ours, &ports(&[("a", 0, 2), ("b", 0, 1)])), "ab ba aa bb");
        assert_eq!(order(&ours, &ports(&[("b", 0, 8), ("a", 0, 9)])), "aa bb ab ba");
        assert_eq!(order(&ours, &ports(&[("x", 0, 8), ("y", 0, 9)])), "ax by ay bx");
    }

    #[test]
    fn far_ports_come_last_and_this_sides_before_the_peers() {
        let (ours, theirs) = ([("a", 0, 1), ("b", 1, 2)], [("b", 0, 2), ("a", 1, 1)]);
        assert_eq!(order(&ports(&ours), &ports(&theirs)), "ab bb aa ba");
    }

    #[test]
    fn infiniband_is_never_paired_with_roce() {
        let mut theirs = ports(&[("x", 0, 1), ("y", 0, 1)]);
        theirs[0].ethernet = false;
        assert_eq!(order(&ports(&[("a", 0, 1)]), &theirs), "ay");
    }

    #[test]
    fn peers_with_one_port_each_spread_over_all_the_nearest() {
        let all = ports(&[("a", 0, 1), ("b", 0, 1), ("c", 0, 1), ("far", 1, 1)]);
        let (host, peer) = (Listing { ports: all, has_own_order: false }, ports(&[("a", 0, 1)]));
        let first = |_| ranked(&peer, &host.in_turn()).remove(0).theirs.name;
        assert_eq!(Vec::from_iter(BTreeSet::from_iter((0..200).map(first))), ["a", "b", "c"]);
    }
}

//! This node's ends of its rails, and which of a producer's are worth trying from each.

use std::net::IpAddr;

use if_addrs::{IfAddr, Interface};
use ipnet::IpNet;

use crate::wire::MAX_RAILS;

/// An address of this node.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Card {
    /// The address, and its subnet.
    pub net: IpNet,
    /// The interface that its sockets are tied to. Routes alone would let two rails share a card.
    pub device: Option<String>,
}

impl Card {
    /// What each entry of `rails` names: an address, a subnet or an interface.
    pub fn find_all(rails: &[String]) -> Result<Vec<Self>, String> {
        if rails.is_empty() {
            return Ok(Vec::new());
        }
        let interfaces = if_addrs::get_if_addrs().map_err(|cause| {
            format!("`rails` is set, but this node's addresses are unknown: {cause}")
        })?;
        Self::choose(rails, &Vec::from_iter(interfaces.iter().filter_map(Self::of)))
    }

    fn of(interface: &Interface) -> Option<Self> {
        let (IfAddr::V4(if_addrs::Ifv4Addr { prefixlen, .. })
        | IfAddr::V6(if_addrs::Ifv6Addr { prefixlen, .. })) = interface.addr;
        // An alias is listed as `eth0:1`. Addresses on loopback are reached through other devices.
        let device = interface.name.split(':').next().filter(|name| *name != "lo");
        Some(Self {
            net: IpNet::new(interface.ip(), prefixlen).ok()?,
            device: device.map(Into::into),
        })
    }

    fn choose(rails: &[String], own: &[Self]) -> Result<Vec<Self>, String> {
        if rails.len() > MAX_RAILS {
            return Err(format!("`rails` has {} entries; the limit is {MAX_RAILS}", rails.len()));
        }
        let mut cards = Vec::<Self>::new();
        for entry in rails {
            let card = Self::named(entry.trim(), own).ok_or_else(|| {
                let own = own
                    .iter()
                    .filter_map(|it| Some(format!("{} on {}", it.net, it.device.as_ref()?)));
                format!(
                    "`rails` has {entry:?}, which is no address, subnet or interface of this node; \
                     give no port, and choose from: {}",
                    Vec::from_iter(own.chain(["loopback".into()])).join(", ")
                )
            })?;
            if cards.iter().any(|earlier| earlier.address() == card.address()) {
                return Err(format!("`rails` names {} twice", card.address()));
            }
            cards.push(card);
        }
        Ok(cards)
    }

    fn named(entry: &str, own: &[Self]) -> Option<Self> {
        let address = entry.trim_matches(['[', ']']).parse::<IpAddr>().ok();
        if let Some(address) = address.filter(IpAddr::is_loopback) {
            return Some(Self { net: address.into(), device: None });
        }
        let subnet = address.map(IpNet::from).or_else(|| entry.parse().ok());
        let is_meant = |card: &&Self| match subnet {
            Some(subnet) => subnet.contains(&card.address()),
            None => card.device.as_deref() == Some(entry),
        };
        // `ip address` prints an address with its subnet's length, which then means that address.
        let rank = |card: &&Self| {
            (subnet.map(|it| it.addr()) != Some(card.address()), card.address().is_ipv6())
        };
        own.iter().filter(is_meant).min_by_key(rank).cloned()
    }

    pub fn address(&self) -> IpAddr {
        self.net.addr()
    }
}

/// Indices into the two lists, the likeliest pairs first: those in one subnet, and then those at
/// the same place in equally long lists. Chance orders the rest, so that ranks do not crowd.
pub(crate) fn pairs(ours: &[Card], theirs: &[IpAddr]) -> Vec<[usize; 2]> {
    let all = (0..ours.len()).flat_map(|local| (0..theirs.len()).map(move |it| [local, it]));
    let kind = |address: IpAddr| (address.is_ipv4(), address.is_loopback());
    let mut pairs =
        Vec::from_iter(all.filter(|&[local, it]| kind(ours[local].address()) == kind(theirs[it])));
    fastrand::shuffle(&mut pairs);
    pairs.sort_by_key(|&[local, remote]| {
        (!ours[local].net.contains(&theirs[remote]), (local, ours.len()) != (remote, theirs.len()))
    });
    pairs
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn node() -> Vec<Card> {
        let card = |(net, device): (&str, &str)| Card {
            net: net.parse().unwrap(),
            device: Some(device.into()),
        };
        let own = [
            ("2001:db8::5/64", "eth1"),
            ("10.1.0.5/24", "eth1"),
            ("10.2.0.5/24", "eth2"),
            ("10.2.0.6/24", "eth3"),
        ];
        own.map(card).into()
    }

    fn choose(rails: &[&str]) -> Result<Vec<String>, String> {
        let cards = Card::choose(&Vec::from_iter(rails.iter().map(|it| it.to_string())), &node())?;
        Ok(cards.iter().map(|card| card.address().to_string()).collect())
    }

    #[test]
    fn a_rail_is_named_by_its_address_its_subnet_or_its_interface() {
        assert_eq!(
            choose(&["eth1", " 10.2.0.6/24", "10.2.0.0/16", "[2001:db8::5]", "127.0.0.9"]).unwrap(),
            ["10.1.0.5", "10.2.0.6", "10.2.0.5", "2001:db8::5", "127.0.0.9"]
        );
    }

    #[test]
    fn a_rail_that_is_not_this_nodes_or_is_named_twice_is_refused() {
        for entry in ["10.1.0.6", "10.1.0.5:5600", "0.0.0.0", "10.9.0.0/16", "eth9", ""] {
            let error = choose(&[entry]).unwrap_err();
            assert!(error.contains(&format!("{entry:?}")) && error.contains("10.2.0.5/24 on eth2"));
        }
        assert_eq!(choose(&["eth2", "10.2.0.5"]).unwrap_err(), "`rails` names 10.2.0.5 twice");
        assert!(choose(&["eth1"; 17]).unwrap_err().contains("the limit is 16"));
    }

    #[test]
    fn pairs_in_one_subnet_come_first_and_ranks_spread_over_equal_ones() {
        let theirs = |list: &[&str]| Vec::from_iter(list.iter().map(|it| it.parse().unwrap()));
        let ours = &node()[1..3];
        let mut first = pairs(ours, &theirs(&["10.2.0.9", "10.1.0.9"]))[..2].to_vec();
        first.sort();
        assert_eq!(first, [[0, 1], [1, 0]]);
        assert!(pairs(ours, &theirs(&["127.0.0.1", "2001:db8::9"])).is_empty());

        fastrand::seed(1);
        let best = (0..20).map(|_| pairs(&node()[2..], &theirs(&["10.2.0.9"]))[0]);
        assert_eq!(BTreeSet::from_iter(best).len(), 2);
    }
}

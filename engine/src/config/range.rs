//! Sets of IP addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// One IP address, or a network such as `10.0.0.0/8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct AddressRange(IpNet);

impl AddressRange {
    pub(super) fn loopback() -> Vec<Self> {
        let v4 = Ipv4Net::new_assert(Ipv4Addr::LOCALHOST, 8).trunc();
        vec![Self(v4.into()), Self(IpAddr::from(Ipv6Addr::LOCALHOST).into())]
    }

    /// Whether `address` is in it. An IPv4 address that is written as IPv6 counts as IPv4.
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.contains(&address.to_canonical())
    }
}

impl FromStr for AddressRange {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let single = |_| text.parse::<IpAddr>().map(|address| address.to_canonical().into());
        text.parse().or_else(single).map(Self).map_err(|_| {
            Error::config(format!(
                "{text:?} is no IP address, nor a network such as \"10.0.0.0/8\""
            ))
        })
    }
}

impl TryFrom<String> for AddressRange {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<AddressRange> for String {
    fn from(range: AddressRange) -> Self {
        range.0.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_has_its_own_addresses_however_they_are_written() {
        for (range, address, is_in) in [
            ("10.1.0.0/16", "10.1.200.3", true),
            ("10.1.0.0/16", "::ffff:10.1.0.1", true),
            ("10.1.0.0/16", "10.2.0.1", false),
            ("10.1.0.1", "10.1.0.1", true),
            ("10.1.0.1", "10.1.0.2", false),
            ("fd00::/8", "fd12::1", true),
            ("::/0", "10.1.0.1", false),
        ] {
            let range: AddressRange = range.parse().unwrap();
            assert_eq!(range.contains(address.parse().unwrap()), is_in, "{range:?} {address}");
        }
    }

    #[test]
    fn a_name_or_a_port_is_refused_with_an_example() {
        for text in ["prefill", "10.0.0.1:5600", "10.0.0.0/33", ""] {
            assert!(text.parse::<AddressRange>().unwrap_err().to_string().contains("10.0.0.0/8"));
        }
    }
}

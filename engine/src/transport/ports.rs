//! The ports that an instance may listen on, and the numbers by which peers know them.

use std::io;
use std::ops::RangeInclusive;

/// Where a transport may listen, and what it must tell its peers. The default allows any port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ports {
    range: Option<RangeInclusive<u16>>,
    /// The key that the range comes from.
    key: &'static str,
    /// The scheduler's, which may start after its ranks.
    reserved: u16,
    /// What a forwarder adds to every port.
    shift: i32,
}

impl Ports {
    /// For an instance that listens on port `listen`, which its peers reach as port `advertised`.
    pub(crate) fn new(
        range: Option<[u16; 2]>,
        listen: u16,
        advertised: u16,
    ) -> Result<Self, String> {
        let shift = i32::from(advertised) - i32::from(listen);
        let anywhere = Self { reserved: listen, shift, ..Self::default() };
        let Some([first, last]) = range else {
            if shift == 0 {
                return Ok(anywhere);
            }
            return Err("`advertise` has another port than `listen`, so set `ports` to the range \
                        that the forwarder passes on"
                .into());
        };
        let ports = anywhere.within("ports", [first, last])?;
        if listen != 0 && !(first..=last).contains(&listen) {
            return Err(format!(
                "`listen` has port {listen}, which is outside `ports` = [{first}, {last}]"
            ));
        }
        let [low, high] = [first, last].map(|port| i32::from(port) + shift);
        if low < 1 || high > u16::MAX.into() {
            return Err(format!(
                "`advertise` shifts `ports` to [{low}, {high}]; ports lie between 1 and 65535"
            ));
        }
        Ok(ports)
    }

    /// The part of these ports that the setting `key` names.
    ///
    /// # Errors
    /// Says why the setting is no range of ports, or no part of these.
    pub fn within(&self, key: &'static str, [first, last]: [u16; 2]) -> Result<Self, String> {
        let wrong = |why: &str| Err(format!("`{key}` is [{first}, {last}]; {why}"));
        match self.range.clone().map(RangeInclusive::into_inner) {
            _ if first > last => wrong("write the lower port first"),
            _ if first == 0 => wrong("ports lie between 1 and 65535"),
            Some((low, high)) if first < low || last > high => {
                wrong(&format!("it must lie within `{}` = [{low}, {high}]", self.key))
            }
            _ => Ok(Self { range: Some(first..=last), key, ..*self }),
        }
    }

    /// Calls `listen` with one port after another until it finds one free, or once with port 0 if
    /// any will do. It starts at the top, since instances have their own ports at the bottom.
    ///
    /// # Errors
    /// Every port is taken, or `listen` failed for another reason.
    pub fn take<T>(&self, mut listen: impl FnMut(u16) -> io::Result<T>) -> io::Result<T> {
        let Some(range) = &self.range else { return listen(0) };
        let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        let ports = range.clone().rev().filter(|port| *port != self.reserved);
        ports.map(listen).find(|it| !it.as_ref().is_err_and(is_taken)).unwrap_or_else(|| {
            let (key, first, last) = (self.key, range.start(), range.end());
            let message = format!(
                "no port of `{key}` = [{first}, {last}] is free; widen it, since every process \
                 that shares it takes ports of its own"
            );
            Err(io::Error::new(io::ErrorKind::AddrInUse, message))
        })
    }

    /// The range for a library that chooses its port by itself: those above the instance's own, or
    /// else those below. `None` if any port will do.
    pub fn spare(&self) -> Option<RangeInclusive<u16>> {
        let (first, last) = self.range.clone()?.into_inner();
        Some(match self.reserved {
            own if (first..last).contains(&own) => own + 1..=last,
            own if own == last => first..=last - 1,
            _ => first..=last,
        })
    }

    /// The port that peers must dial to reach `port`, which is another behind a forwarder.
    pub fn advertised(&self, port: u16) -> u16 {
        u16::try_from(i32::from(port) + self.shift).unwrap_or(port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_other_than_a_taken_port_is_not_called_a_full_range() {
        let ports = Ports::new(Some([10, 20]), 0, 0).unwrap();
        let denied = ports.take::<()>(|_| Err(io::ErrorKind::PermissionDenied.into()));
        assert_eq!(denied.unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    }

    #[test]
    fn a_library_is_never_given_the_instances_own_port() {
        let spare = |range, listen| Ports::new(Some(range), listen, listen).unwrap().spare();
        for (listen, expected) in [(0, 10..=20), (10, 11..=20), (13, 14..=20), (20, 10..=19)] {
            assert_eq!(spare([10, 20], listen), Some(expected));
        }
        assert!(spare([1, 1], 1).unwrap().is_empty());
        assert_eq!(Ports::default().spare(), None);
    }
}

//! An address as a config states it, whose host may be a name.

use std::fmt;

use crate::Error;

pub(super) struct HostPort {
    pub host: String,
    pub port: u16,
}

impl HostPort {
    pub fn new(host: &str, port: u16) -> Self {
        Self { host: host.trim().trim_matches(['[', ']']).into(), port }
    }

    /// None if `text` has no port. Only `advertise` may be a bare host, such as `fd00::5`.
    pub fn parse(key: &str, text: &str) -> Option<Self> {
        let (host, port) = text.trim().rsplit_once(':').filter(|(host, _)| !host.is_empty())?;
        let is_bare = key == "advertise" && host.contains(':') && !host.ends_with(']');
        Some(Self::new(host, port.parse().ok().filter(|_| !is_bare)?))
    }

    pub fn of(key: &str, text: &str) -> Result<Self, Error> {
        let wrong = || Error::config(format!("`{key}` is \"{text:.80}\"; it must be HOST:PORT"));
        Self::parse(key, text).ok_or_else(wrong)
    }

    /// None if there is no such port.
    pub fn raised(&self, by: u64) -> Option<Self> {
        let port = u16::try_from(u64::from(self.port).saturating_add(by)).ok()?;
        Some(Self { host: self.host.clone(), port })
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

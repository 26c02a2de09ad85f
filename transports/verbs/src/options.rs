//! The `[transport.verbs]` table.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use kvferry_engine::config::ByteSize;
use serde::{Deserialize, Serialize};

/// Queue pairs to one peer. It also bounds what a peer can make a producer create.
pub(crate) const MAX_QUEUE_PAIRS: usize = 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    /// The devices to choose from, separated by commas.
    pub device: Option<String>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    pub pkey_index: Option<u16>,
    pub queue_pairs: usize,
    /// Bytes requested from one peer that have not landed. A short read waits behind no more.
    pub window: ByteSize,
    /// The most bytes that are read and thrown away to join two small runs in one request.
    pub max_gap: ByteSize,
    #[serde(with = "humantime_serde")]
    pub ack_timeout: Duration,
    pub retries: u8,
    pub service_level: u8,
    pub traffic_class: u8,
    pub library: PathBuf,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: None,
            port: None,
            gid_index: None,
            pkey_index: None,
            queue_pairs: 4,
            window: ByteSize(8 << 20),
            max_gap: ByteSize(2 << 10),
            ack_timeout: Duration::from_millis(250),
            retries: 6,
            service_level: 0,
            traffic_class: 0,
            library: "libibverbs.so.1".into(),
        }
    }
}

impl Options {
    pub fn check(&self) -> Result<(), String> {
        within("port", self.port.unwrap_or(1), 1..=u8::MAX)?;
        within("queue_pairs", self.queue_pairs, 1..=MAX_QUEUE_PAIRS)?;
        within("window", self.window.0, 4 << 10..=1 << 30)?;
        within("max_gap", self.max_gap.0, 0..=64 << 10)?;
        within(
            "ack_timeout",
            self.ack_timeout,
            Duration::from_millis(1)..=Duration::from_secs(60),
        )?;
        // Soft-RoCE takes 7 to mean for ever, and then never reports a dead peer.
        within("retries", self.retries, 0..=6)?;
        within("service_level", self.service_level, 0..=15)
    }

    pub fn allows_device(&self, name: &str) -> bool {
        self.device.as_ref().is_none_or(|names| names.split(',').any(|each| each.trim() == name))
    }

    /// The card takes its timeout as 4.096 µs times a power of two. This rounds up.
    pub fn ack_timeout_exponent(&self) -> u8 {
        self.ack_timeout.as_nanos().div_ceil(4096).next_power_of_two().trailing_zeros() as u8
    }
}

fn within<T: Debug + PartialOrd>(
    key: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), String> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(format!(
        "`{key}` is {value:?}; it must lie between {:?} and {:?}",
        range.start(),
        range.end()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ack_timeout_rounds_up_to_what_a_card_takes() {
        let exponent = |ms| {
            Options { ack_timeout: Duration::from_millis(ms), ..Options::default() }
                .ack_timeout_exponent()
        };
        assert_eq!([1, 67, 68, 250, 60_000].map(exponent), [8, 14, 15, 16, 24]);
    }

    #[test]
    fn a_device_list_matches_whole_names() {
        let options = Options { device: Some("mlx5_1, mlx5_2".into()), ..Options::default() };
        assert!(options.allows_device("mlx5_2"));
        assert!(!options.allows_device("mlx5_10"));
    }
}

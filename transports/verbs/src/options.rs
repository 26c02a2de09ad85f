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
    /// The devices to choose from.
    pub device: Option<Devices>,
    pub expose: Expose,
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

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "a list of devices' names, or one string with commas between them")]
pub(crate) enum Devices {
    Joined(String),
    Listed(Vec<String>),
}

/// What a connected consumer can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Expose {
    Cache,
    /// Copies of what it was granted, in slots of its own.
    Granted,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: None,
            expose: Expose::Cache,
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
        if matches!(&self.device, Some(Devices::Listed(names)) if names.is_empty()) {
            return Err("`device` is an empty list; leave it out to choose from all".into());
        }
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
        match &self.device {
            None => true,
            Some(Devices::Joined(names)) => names.split(',').any(|each| each.trim() == name),
            Some(Devices::Listed(names)) => names.iter().any(|each| each == name),
        }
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
    use serde_json::json;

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
        for device in [json!("mlx5_1, mlx5_2"), json!(["mlx5_1", "mlx5_2"])] {
            let options: Options = serde_json::from_value(json!({ "device": device })).unwrap();
            assert!(options.allows_device("mlx5_2"));
            assert!(!options.allows_device("mlx5_10"));
        }
    }
}

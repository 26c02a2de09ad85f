//! The settings of the way back from decode, under NixlConnector's names.

use std::time::Duration;

use kvferry_engine::Error;
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::take;
use crate::Params;

/// What an engine allows of a lease.
const TTLS: std::ops::RangeInclusive<f64> = 0.001..=30.0 * 24.0 * 3600.0;

/// Whether decode keeps a finished request's KV, and the next turn's prefill loads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Bidirectional {
    /// Both instances need it.
    #[serde(rename = "bidirectional_kv_xfer")]
    pub enabled: bool,
    /// How long decode waits for the next turn.
    #[serde(rename = "decoder_kv_blocks_ttl", serialize_with = "as_seconds")]
    pub ttl: Duration,
    /// The fewest tokens for which prefill loads rather than computes.
    #[serde(rename = "kv_recompute_threshold")]
    pub recompute_threshold: u32,
}

impl Default for Bidirectional {
    fn default() -> Self {
        Self { enabled: false, ttl: Duration::from_secs(480), recompute_threshold: 64 }
    }
}

impl Bidirectional {
    pub(super) const KEYS: [&str; 3] =
        ["bidirectional_kv_xfer", "decoder_kv_blocks_ttl", "kv_recompute_threshold"];

    /// Turned on, with the default time and threshold.
    pub fn on() -> Self {
        Self { enabled: true, ..Self::default() }
    }

    /// The same, with what `keys` state in place of its own. It takes those out.
    ///
    /// # Errors
    /// Names the key whose value is wrong.
    #[doc(hidden)]
    pub fn with_taken(self, keys: &mut Params) -> Result<Self, Error> {
        let [enabled, ttl, threshold] = Self::KEYS;
        // NixlConnector takes these numbers for flags.
        if let Some(flag) = keys.get_mut(enabled).filter(|flag| **flag == 0 || **flag == 1) {
            *flag = Value::Bool(*flag == 1);
        }
        // And it takes this one as text too.
        if let Some(number) =
            keys.get(threshold).and_then(|it| it.as_str()?.trim().parse::<u32>().ok())
        {
            keys.insert(threshold.into(), number.into());
        }
        let ttl = match take::<f64>(keys, ttl)? {
            None => self.ttl,
            Some(seconds) if TTLS.contains(&seconds) => Duration::from_secs_f64(seconds),
            Some(seconds) => {
                let advice = "it must be seconds, from 0.001 up to 30 days";
                return Err(Error::config(format!("`{ttl}` is {seconds:?}; {advice}")));
            }
        };
        Ok(Self {
            enabled: take(keys, enabled)?.unwrap_or(self.enabled),
            ttl,
            recompute_threshold: take(keys, threshold)?.unwrap_or(self.recompute_threshold),
        })
    }
}

fn as_seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64())
}

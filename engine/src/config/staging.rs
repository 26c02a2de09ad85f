//! The size of the staging pool.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{ByteSize, check_duration};
use crate::error::Error;

/// A chunk costs a round trip, and the end of a hold waits for the gather of one.
pub(crate) const SLOT_BYTES: RangeInclusive<u64> = 4 << 10..=256 << 20;
const SLOTS: RangeInclusive<usize> = 1..=1024;
/// Chunks under way on one connection: one for each step, and one on the control link.
pub(crate) const WINDOW_CHUNKS: usize = 4;

/// The buffers of a transport that cannot reach the cache itself, or has its small pieces packed.
/// Each such transport takes `2 * slots * slot_size` bytes while a cache is registered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct StagingConfig {
    /// Buffers for what is sent; as many again are for what is received.
    pub slots: usize,
    /// The size of each.
    pub slot_size: ByteSize,
    /// How long a consumer may leave a slot unread while others wait for one.
    #[serde(with = "humantime_serde")]
    pub reclaim_after: Duration,
    /// Replaces the size below which a transport has pieces of device memory packed. With 0,
    /// none are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pack_below: Option<ByteSize>,
}

impl Default for StagingConfig {
    fn default() -> Self {
        Self {
            slots: 16,
            slot_size: ByteSize(2 << 20),
            reclaim_after: Duration::from_secs(2),
            pack_below: None,
        }
    }
}

impl StagingConfig {
    pub(crate) fn check(&self) -> Result<(), Error> {
        if !SLOTS.contains(&self.slots) {
            let (slots, most) = (self.slots, SLOTS.end());
            let wrong = format!("`staging.slots` is {slots}; it must lie between 1 and {most}");
            return Err(Error::config(wrong));
        }
        if !SLOT_BYTES.contains(&self.slot_size.0) {
            let (least, most) = (ByteSize(*SLOT_BYTES.start()), ByteSize(*SLOT_BYTES.end()));
            return Err(Error::config(format!(
                "`staging.slot_size` is {}; it must lie between {least} and {most}",
                self.slot_size
            )));
        }
        check_duration("staging.reclaim_after", self.reclaim_after).map_err(Error::config)
    }

    /// Half are for what is sent, and half for what is received.
    pub(crate) fn memory_bytes(&self) -> u64 {
        2 * self.sending_bytes()
    }

    pub(crate) fn sending_bytes(&self) -> u64 {
        self.slots as u64 * self.slot_size.0
    }

    /// The same memory in fewer slots. Where a CPU does the copying, the messages about a chunk of
    /// the usual size cost a third as much as its bytes.
    pub(crate) fn with_larger_slots(&self) -> Self {
        let times = (*SLOT_BYTES.end() / self.slot_size.0).min(self.slots as u64 / 4).clamp(1, 4);
        let (slots, slot_size) = (self.slots / times as usize, ByteSize(self.slot_size.0 * times));
        Self { slots, slot_size, ..self.clone() }
    }

    /// Slots that one connection may use at once, so that a stalled one leaves some for the rest.
    pub(crate) fn window_chunks(&self) -> usize {
        self.slots.div_ceil(2).min(WINDOW_CHUNKS)
    }
}

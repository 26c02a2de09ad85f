//! One producer rank's share of a pull, which is read an increment at a time as the offer grows.

use std::sync::Arc;
use std::time::Instant;

use crate::message::BlockTables;
use crate::plan::{Increment, Mark};
use crate::transport::GrantId;

/// A producer rank's leave to read.
pub(super) struct Grant {
    pub id: GrantId,
    pub blocks: BlockTables,
    /// How far it reaches, until the offer is whole.
    pub mark: Option<Mark>,
    pub attachment: Option<Arc<[u8]>>,
}

/// Its reads follow each other under one grant. So if that was open after the last, it was after all.
pub(super) struct Source {
    /// The last time that the rank was known to be dealing with the pull.
    pub heard_at: Instant,
    grant: Option<GrantId>,
    /// How far the grant reaches. `None` once that is the offer's end.
    granted: Option<Mark>,
    /// How far reads have been ordered.
    ordered: Mark,
    /// The newest tables, while the grant reaches beyond what has been ordered.
    unread: Option<BlockTables>,
    pub is_reading: bool,
    /// Whether the grant is known to have outlasted the latest read. `None` before the first.
    pub has_lasted: Option<bool>,
}

impl Source {
    pub fn new(now: Instant) -> Self {
        let (grant, ordered, unread, is_reading, has_lasted) = Default::default();
        let granted = Some(Mark::default());
        Self { heard_at: now, grant, granted, ordered, unread, is_reading, has_lasted }
    }

    /// Whether there is nothing to do until the rank grants more.
    pub fn awaits_grant(&self) -> bool {
        !self.is_reading && self.granted.is_some()
    }

    pub fn is_read(&self) -> bool {
        !self.is_reading && self.granted.is_none() && self.unread.is_none()
    }

    /// The grant of which the rank must yet say that it lasted.
    pub fn unconfirmed(&self) -> Option<GrantId> {
        self.grant.filter(|_| self.has_lasted == Some(false))
    }

    /// Returns whether the grant reaches further than before.
    pub fn widen(&mut self, grant: &Grant) -> bool {
        let Some(before) = &self.granted else { return false };
        let is_stale = grant.mark.as_ref().is_some_and(|mark| !mark.exceeds(before));
        if is_stale || *self.grant.get_or_insert(grant.id) != grant.id {
            return false;
        }
        self.granted = grant.mark.as_ref().map(|mark| mark.join(before));
        self.unread = Some(grant.blocks.clone());
        true
    }

    /// All that has been granted since the last read was ordered, unless that is still running.
    pub fn next_read(&mut self) -> Option<(GrantId, BlockTables, Increment)> {
        let blocks = self.unread.take_if(|_| !self.is_reading)?;
        let until = self.granted.clone();
        let since = std::mem::replace(&mut self.ordered, until.clone().unwrap_or_default());
        Some((self.grant?, blocks, Increment { since, until }))
    }
}

//! One producer rank's share of a pull, which is read an increment at a time as the offer grows.

use std::sync::Arc;
use std::time::Instant;

use crate::message::{BlockTables, block_count};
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
    /// The newest, until the last read has been ordered.
    tables: BlockTables,
    /// Whether the grant reaches beyond what has been ordered.
    has_more: bool,
    pub is_reading: bool,
    /// Whether the grant is known to have outlasted the latest read. `None` before the first.
    pub has_lasted: Option<bool>,
}

impl Source {
    pub fn new(now: Instant) -> Self {
        let (grant, ordered, tables, has_more, is_reading, has_lasted) = Default::default();
        let granted = Some(Mark::default());
        Self { heard_at: now, grant, granted, ordered, tables, has_more, is_reading, has_lasted }
    }

    /// Whether there is nothing to do until the rank grants more.
    pub fn awaits_grant(&self) -> bool {
        !self.is_reading && self.granted.is_some()
    }

    pub fn is_read(&self) -> bool {
        !self.is_reading && self.granted.is_none() && !self.has_more
    }

    /// The grant of which the rank must yet say that it lasted.
    pub fn unconfirmed(&self) -> Option<GrantId> {
        self.grant.filter(|_| self.has_lasted == Some(false))
    }

    /// Returns whether the grant reaches further than before.
    pub fn widen(&mut self, grant: &Grant) -> bool {
        let Some(before) = &self.granted else { return false };
        if *self.grant.get_or_insert(grant.id) != grant.id {
            return false;
        }
        if grant.mark.is_none() || block_count(&grant.blocks) > block_count(&self.tables) {
            self.tables = grant.blocks.clone();
        }
        if grant.mark.as_ref().is_some_and(|mark| !mark.exceeds(before)) {
            return false;
        }
        self.granted = grant.mark.as_ref().map(|mark| mark.join(before));
        self.has_more = true;
        true
    }

    /// All that has been granted since the last read was ordered, unless that is still running.
    pub fn next_read(&mut self) -> Option<(GrantId, BlockTables, Increment)> {
        if self.is_reading || !std::mem::take(&mut self.has_more) {
            return None;
        }
        let until = self.granted.clone();
        let blocks =
            if until.is_some() { self.tables.clone() } else { std::mem::take(&mut self.tables) };
        let since = std::mem::replace(&mut self.ordered, until.clone().unwrap_or_default());
        Some((self.grant?, blocks, Increment { since, until }))
    }
}

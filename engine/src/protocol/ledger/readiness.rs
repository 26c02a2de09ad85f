//! How much of a hold has been computed, and which device events the rest waits for.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Effect;
use crate::ids::HoldId;
use crate::memory::DeviceEvent;
use crate::message::BlockTables;
use crate::plan::Mark;

/// Some first tokens of a growing offer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Extent {
    /// The tables end with these. An advance has none if an earlier one had them.
    pub tokens: u32,
    pub blocks: BlockTables,
    pub mark: Mark,
}

#[derive(Clone, Debug)]
pub(super) enum Written {
    Some(Extent),
    All,
}

#[derive(Default)]
pub(super) struct Readiness {
    /// What may be read. An offer that does not grow goes from `None` to all.
    pub written: Option<Written>,
    /// What will have been written after each event. Only the first is waited for.
    pending: VecDeque<(Written, Option<Arc<dyn DeviceEvent>>)>,
    /// How many have left that queue, which names the first.
    turn: u64,
}

/// What follows from a change to the queue.
#[derive(Default)]
pub(super) struct News {
    pub has_grown: bool,
    awaits: Option<(u64, Arc<dyn DeviceEvent>)>,
}

impl News {
    pub fn awaited_by(self, hold: HoldId) -> Option<Effect> {
        self.awaits.map(|(turn, event)| Effect::Await(hold, turn, event))
    }
}

impl Readiness {
    pub fn new(is_growing: bool) -> Self {
        Self { written: is_growing.then(|| Written::Some(Extent::default())), ..Self::default() }
    }

    pub fn is_whole(&self) -> bool {
        matches!(self.written, Some(Written::All))
    }

    pub fn pending_count(&self) -> usize {
        self.pending.len()
    }

    pub fn expect(&mut self, written: Written, after: Option<Arc<dyn DeviceEvent>>) -> News {
        self.pending.push_back((written, after));
        if self.pending.len() == 1 { self.go_on() } else { News::default() }
    }

    pub fn event_completed(&mut self, turn: u64) -> News {
        let Some((_, after)) = self.pending.front_mut().filter(|_| turn == self.turn) else {
            return News::default();
        };
        *after = None;
        self.go_on()
    }

    fn go_on(&mut self) -> News {
        let mut has_grown = false;
        while let Some((written, _)) = self.pending.pop_front_if(|(_, after)| after.is_none()) {
            self.turn += 1;
            has_grown |= self.add(written);
        }
        self.pending.shrink_to_fit();
        let event = self.pending.front().and_then(|(_, after)| after.clone());
        News { has_grown, awaits: event.map(|event| (self.turn, event)) }
    }

    fn add(&mut self, written: Written) -> bool {
        match (&mut self.written, written) {
            (Some(Written::Some(old)), Written::Some(new))
                if new.tokens > old.tokens || new.mark.exceeds(&old.mark) =>
            {
                old.mark = old.mark.join(&new.mark);
                if new.tokens > old.tokens {
                    (old.tokens, old.blocks) = (new.tokens, new.blocks);
                }
            }
            (_, Written::Some(_)) => return false,
            (old, Written::All) => *old = Some(Written::All),
        }
        true
    }
}

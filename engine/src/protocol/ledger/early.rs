//! Requests that beat their offer to this rank.

use crate::ids::LinkId;
use crate::message::{Ask, Request};
use crate::protocol::waiting::Waiting;

/// Stands in for a link that has closed. Answers to it go nowhere.
pub(super) const NO_LINK: LinkId = LinkId(u64::MAX);

/// By the number of their hold.
pub(super) type Early = Waiting<u64, Request>;

impl Early {
    pub(super) fn waits_for(&self, hold: u64) -> bool {
        !self.get(hold).is_empty()
    }

    /// Returns whether there was room.
    pub(super) fn keep_once(&mut self, link: LinkId, request: Request) -> bool {
        let hold = request.hold.number;
        // Renewals repeat a claim for as long as it goes unanswered.
        self.get(hold).contains(&(link, request)) || self.keep(hold, link, request)
    }

    /// A closed link's notifications still count, and what it had claimed is let go.
    pub(super) fn orphan(&mut self, lost: LinkId) {
        for (_, request) in self.take_all(|link| link == lost) {
            let ask = match request.ask {
                Ask::Claim(attempt) | Ask::Reserve(attempt) => Ask::Release(Some(attempt)),
                Ask::Read(reader) | Ask::Follow(reader) | Ask::Use(reader, _) => {
                    Ask::Release(Some(reader.attempt))
                }
                notification @ (Ask::Done { .. } | Ask::Release(_)) => notification,
            };
            self.keep_once(NO_LINK, Request { ask, ..request });
        }
    }
}

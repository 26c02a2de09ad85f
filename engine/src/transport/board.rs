//! The open grants, laid out so that a process which can read this one's memory need not ask.
//!
//! A grant leaves the board before its hold ends. So whoever still finds it there after the last
//! byte of a read has the confirmation that the control link would have brought. Not finding it
//! proves nothing, since grants share slots; the reader then asks.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::GrantId;

/// A grant keeps its slot until this many more have been opened.
const SLOTS: u64 = 4096;

/// The producer's side.
pub struct Board {
    /// Odd and random, so that neither freed memory nor a torn read passes for a grant.
    salt: u64,
    slots: Box<[AtomicU64]>,
    started: Instant,
    /// In nanoseconds of the board's age. Only a rank with a scheduler elsewhere has a limit.
    vouched_until: Option<Box<AtomicU64>>,
}

/// Where a board is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BoardNotice {
    salt: u64,
    slots_address: u64,
    vouch_address: Option<u64>,
    age: Duration,
}

/// The consumer's side.
#[derive(Clone, Copy, Debug)]
pub struct BoardView {
    notice: BoardNotice,
    asked_at: Instant,
}

fn mark(salt: u64, GrantId(id): GrantId) -> u64 {
    salt.wrapping_mul(id.wrapping_add(1))
}

fn address(word: &AtomicU64) -> u64 {
    word.as_ptr().expose_provenance() as u64
}

impl Board {
    pub(crate) fn new(random: u64, needs_vouching: bool) -> Self {
        Self::new_at(Instant::now(), random, needs_vouching)
    }

    pub(crate) fn new_at(now: Instant, random: u64, needs_vouching: bool) -> Self {
        // Hashed, since copies of the caller's number may lie anywhere in memory.
        let hash = blake3::hash(&random.to_le_bytes());
        Self {
            salt: u64::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at])) | 1,
            slots: (0..SLOTS).map(|_| AtomicU64::new(0)).collect(),
            started: now,
            vouched_until: needs_vouching.then(Box::default),
        }
    }

    fn slot(&self, grant: GrantId) -> &AtomicU64 {
        &self.slots[(grant.0 % SLOTS) as usize]
    }

    pub(crate) fn open(&self, grant: GrantId) {
        self.slot(grant).store(mark(self.salt, grant), Ordering::SeqCst);
    }

    pub(crate) fn close(&self, grant: GrantId) {
        let open = mark(self.salt, grant);
        let _ = self.slot(grant).compare_exchange(open, 0, Ordering::SeqCst, Ordering::SeqCst);
    }

    pub(crate) fn vouch(&self, until: Instant) {
        if let Some(word) = &self.vouched_until {
            let age = until.saturating_duration_since(self.started);
            word.store(age.as_nanos() as u64, Ordering::SeqCst);
        }
    }

    /// What to tell a consumer.
    pub fn notice(&self) -> BoardNotice {
        self.notice_at(Instant::now())
    }

    /// Reads it as another process would.
    #[cfg(any(test, feature = "testing"))]
    pub(crate) fn peek(&self, at: u64) -> Option<u64> {
        let slot =
            self.slots.get(at.wrapping_sub(address(&self.slots[0])) as usize / size_of::<u64>());
        let word =
            slot.into_iter().chain(self.vouched_until.as_deref()).find(|it| address(it) == at);
        word.map(|word| word.load(Ordering::SeqCst))
    }

    pub(crate) fn notice_at(&self, now: Instant) -> BoardNotice {
        BoardNotice {
            salt: self.salt,
            slots_address: address(&self.slots[0]),
            vouch_address: self.vouched_until.as_deref().map(address),
            age: now - self.started,
        }
    }
}

impl BoardView {
    /// `asked_at` is from before the notice was made, so the board's age is never underestimated.
    pub fn new(notice: BoardNotice, asked_at: Instant) -> Self {
        Self { notice, asked_at }
    }

    /// Whether `grant` is open now. `peek` reads the word at an address of the producer.
    pub fn shows(&self, grant: GrantId, peek: impl Fn(u64) -> Option<u64>) -> bool {
        self.shows_at(Instant::now(), grant, peek)
    }

    pub(crate) fn shows_at(
        &self,
        now: Instant,
        grant: GrantId,
        peek: impl Fn(u64) -> Option<u64>,
    ) -> bool {
        let BoardNotice { salt, slots_address, vouch_address, age } = self.notice;
        let age = age.saturating_add(now - self.asked_at);
        // Twice, since one reading may mix the bytes of two values.
        let is_vouched = |at| (0..2).all(|_| peek(at).is_some_and(|it| age.as_nanos() < it.into()));
        let slot = slots_address.wrapping_add(grant.0 % SLOTS * size_of::<u64>() as u64);
        // The slot comes last: a rank closes its grants before it is vouched for anew.
        vouch_address.is_none_or(is_vouched) && peek(slot) == Some(mark(salt, grant))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use base64::prelude::*;

    use super::*;

    /// A notice, and then each word of its board that is not zero, after its address. Released
    /// peers read and write exactly this, so it is never recorded anew.
    const RECORDED: &str = include_str!("../../tests/wire-v1/board.txt");
    const RECORDED_GRANTS: [u64; 3] = [0, 4095, 4101];

    fn recorded() -> (BoardNotice, BTreeMap<u64, u64>) {
        let (notice, words) = RECORDED.split_once('\n').unwrap();
        let encoded = BASE64_STANDARD.decode(notice).unwrap();
        let notice = BoardNotice {
            salt: 0x9e37_79b9_7f4a_7c15,
            slots_address: 0x1_0000,
            vouch_address: Some(0x2_0000),
            age: Duration::new(2, 500),
        };
        for notice in [notice, postcard::from_bytes(&encoded).unwrap()] {
            assert_eq!(postcard::to_stdvec(&notice).unwrap(), encoded);
        }
        let hex = |number| u64::from_str_radix(number, 16).unwrap();
        let words = words.lines().map(|line| line.split_once(' ').unwrap());
        (notice, words.map(|(at, word)| (hex(at), hex(word))).collect())
    }

    #[test]
    fn a_board_lies_in_memory_as_recorded() {
        let (notice, expected) = recorded();
        let board = Board { salt: notice.salt, ..Board::new(0, true) };
        RECORDED_GRANTS.into_iter().chain([9]).for_each(|grant| board.open(GrantId(grant)));
        board.close(GrantId(9));
        board.vouch(board.started + Duration::from_secs(3600));

        let (own, vouch) = (board.notice(), board.vouched_until.as_deref().unwrap());
        assert_eq!(own.vouch_address, Some(address(vouch)));
        let moved = |slot| (address(slot) - own.slots_address + notice.slots_address, slot);
        let words = board.slots.iter().map(moved).chain(notice.vouch_address.zip(Some(vouch)));
        let words = words.map(|(at, word)| (at, word.load(Ordering::SeqCst)));
        assert_eq!(words.filter(|&(_, word)| word != 0).collect::<BTreeMap<_, _>>(), expected);
    }

    #[test]
    fn the_recorded_board_shows_its_grants_until_it_is_no_longer_vouched_for() {
        let (notice, words) = recorded();
        let shown = |notice| {
            let view = BoardView::new(notice, Instant::now());
            let peek = |at| Some(words.get(&at).copied().unwrap_or(0));
            (0..3 * SLOTS).filter(|&grant| view.shows(GrantId(grant), peek)).collect::<Vec<_>>()
        };
        assert_eq!(shown(notice), RECORDED_GRANTS);
        assert!(shown(BoardNotice { age: Duration::from_secs(3600), ..notice }).is_empty());
    }

    fn shows(board: &Board, grant: u64) -> bool {
        shows_with(board, grant, || ())
    }

    fn shows_with(board: &Board, grant: u64, after_each_peek: impl Fn()) -> bool {
        let peek = |at| board.peek(at).inspect(|_| after_each_peek());
        let asked_at = Instant::now();
        BoardView::new(board.notice(), asked_at).shows(GrantId(grant), peek)
    }

    #[test]
    fn a_grant_shows_only_while_it_is_open_and_has_its_slot() {
        let board = Board::new(0, false);
        assert!(!shows(&board, 0));
        board.open(GrantId(0));
        assert!(shows(&board, 0) && !shows(&board, SLOTS));

        board.open(GrantId(SLOTS));
        board.close(GrantId(0));
        assert!(!shows(&board, 0) && shows(&board, SLOTS));
        board.close(GrantId(SLOTS));
        assert!(!shows(&board, SLOTS));
    }

    #[test]
    fn a_ranks_grant_shows_only_while_its_scheduler_vouches() {
        let board = Board::new(7, true);
        board.open(GrantId(1));
        assert!(!shows(&board, 1));
        board.vouch(Instant::now() + Duration::from_secs(3600));
        assert!(shows(&board, 1));
        board.vouch(Instant::now());
        assert!(!shows(&board, 1));
    }

    #[test]
    fn a_rank_that_rejoins_between_two_peeks_does_not_revive_a_lapsed_grant() {
        let board = Board::new(7, true);
        board.open(GrantId(1));
        let rejoin = || {
            board.close(GrantId(1));
            board.vouch(Instant::now() + Duration::from_secs(3600));
        };
        assert!(!shows_with(&board, 1, rejoin));
    }
}

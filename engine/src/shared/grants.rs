//! The open grants, as the ledger publishes them to transports' threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use futures_util::future::try_join_all;
use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio::time::timeout_at;

use super::health::Health;
use crate::config::EngineConfig;
use crate::error::Error;
use crate::ids::{Incarnation, LinkId};
use crate::layout::Layout;
use crate::message::{BlockTables, Card};
use crate::plan::{HeldBytes, PayloadMap};
use crate::transfer::Transfer;
use crate::transport::{Board, Features, Grant, GrantId, Grants, TransportError};
use crate::types::Role;

const CLOSED: usize = 1 << (usize::BITS - 1);

pub(crate) struct GrantTable {
    health: Arc<Health>,
    fence_timeout: Duration,
    /// A closed grant stays until its copies have left.
    open: DashMap<GrantId, Arc<OpenGrant>>,
    board: Board,
    /// Set only on a rank that has a scheduler elsewhere.
    vouched_until: Arc<RwLock<Option<Instant>>>,
}

struct OpenGrant {
    /// A pass has none.
    link: Option<LinkId>,
    reach: RwLock<Arc<Reach>>,
    layout: Arc<Layout>,
    payload: Arc<PayloadMap>,
    region_lens: Vec<u64>,
    closed_at: OnceLock<Instant>,
    /// How many copies are running, plus [`CLOSED`]. In one word, so that none starts unseen.
    copies: AtomicUsize,
    drained: Notify,
    vouched_until: Arc<RwLock<Option<Instant>>>,
}

/// What a grant covers. It widens as its offer grows.
struct Reach {
    tokens: u32,
    blocks: BlockTables,
    /// Worked out on a transport's thread, and only if one asks.
    held: OnceLock<HeldBytes>,
}

impl GrantTable {
    pub fn new(
        config: &EngineConfig,
        health: Arc<Health>,
        role: Role,
        incarnation: Incarnation,
    ) -> Self {
        Self {
            health,
            fence_timeout: config.fence_timeout,
            open: DashMap::new(),
            board: Board::new(incarnation.0, role != Role::Solo),
            vouched_until: Arc::default(),
        }
    }

    /// Opens a grant, or widens it.
    pub fn open(
        &self,
        id: GrantId,
        link: Option<LinkId>,
        tokens: u32,
        blocks: BlockTables,
        cache: &Card,
        payload: &Arc<PayloadMap>,
    ) {
        let reach = Arc::new(Reach { tokens, blocks, held: OnceLock::new() });
        if let Some(grant) = self.open.get(&id) {
            let mut old = grant.reach.write();
            if old.tokens != tokens || !Arc::ptr_eq(&old.blocks, &reach.blocks) {
                *old = reach;
            }
            return;
        }
        let grant = OpenGrant {
            link,
            reach: RwLock::new(reach),
            layout: cache.layout.clone(),
            payload: payload.clone(),
            region_lens: cache.region_lens(),
            closed_at: OnceLock::new(),
            copies: AtomicUsize::new(0),
            drained: Notify::new(),
            vouched_until: self.vouched_until.clone(),
        };
        self.board.open(id);
        self.open.insert(id, Arc::new(grant));
    }

    /// Lets no copy start under the grant. Returns whether none is running either; if one is,
    /// [`drain`](Self::drain) waits for it.
    pub fn close(&self, id: GrantId) -> bool {
        self.board.close(id);
        self.open.remove_if(&id, |_, grant| grant.close());
        !self.open.contains_key(&id)
    }

    pub fn close_all(&self) {
        self.ids().into_iter().for_each(|id| _ = self.close(id));
    }

    /// Waits for the copies under a closed grant. A device's can hang, which fails the engine.
    pub async fn drain(&self, id: GrantId) -> Result<(), Error> {
        let Some(grant) = self.open.get(&id).map(|grant| grant.clone()) else { return Ok(()) };
        let deadline = *grant.closed_at.get_or_init(Instant::now) + self.fence_timeout;
        if timeout_at(deadline.into(), grant.drain()).await.is_err() {
            let patience = self.fence_timeout;
            self.health.fail(&format!("a copy out of the cache took over {patience:?}"));
            return self.health.check();
        }
        self.open.remove(&id);
        Ok(())
    }

    /// Follows [`close_all`](Self::close_all).
    pub async fn drain_all(&self) -> Result<(), Error> {
        try_join_all(self.ids().into_iter().map(|id| self.drain(id))).await.map(drop)
    }

    fn ids(&self) -> Vec<GrantId> {
        self.open.iter().map(|entry| *entry.key()).collect()
    }

    pub fn vouch(&self, until: Instant) {
        *self.vouched_until.write() = Some(until);
        self.board.vouch(until);
    }

    pub fn for_link(self: &Arc<Self>, link: LinkId, features: Features) -> Arc<dyn Grants> {
        Arc::new(LinkGrants { table: self.clone(), link, features })
    }
}

impl OpenGrant {
    fn is_open(&self) -> bool {
        self.copies.load(Ordering::SeqCst) & CLOSED == 0
    }

    fn enter(&self) -> Option<Copying<'_>> {
        let one_more = |copies| (copies & CLOSED == 0).then_some(copies + 1);
        self.copies.fetch_update(Ordering::SeqCst, Ordering::SeqCst, one_more).ok()?;
        Some(Copying(self))
    }

    /// Returns whether no copy is running.
    fn close(&self) -> bool {
        self.closed_at.get_or_init(Instant::now);
        self.copies.fetch_or(CLOSED, Ordering::SeqCst) & !CLOSED == 0
    }

    async fn drain(&self) {
        let drained = self.drained.notified();
        if !self.close() {
            drained.await;
        }
    }
}

/// A running copy, which leaves even if it panics.
struct Copying<'a>(&'a OpenGrant);

impl Drop for Copying<'_> {
    fn drop(&mut self) {
        if self.0.copies.fetch_sub(1, Ordering::SeqCst) == CLOSED + 1 {
            self.0.drained.notify_waiters();
        }
    }
}

struct LinkGrants {
    table: Arc<GrantTable>,
    link: LinkId,
    features: Features,
}

impl Grants for LinkGrants {
    fn get(&self, id: GrantId) -> Option<Arc<dyn Grant>> {
        let grant = self.table.open.get(&id).filter(|it| it.is_open());
        let grant = grant.filter(|it| it.link.is_none_or(|link| link == self.link))?;
        Some(grant.clone())
    }

    fn board(&self) -> Option<&Board> {
        Some(&self.table.board)
    }

    fn features(&self) -> Features {
        self.features
    }
}

impl Grant for OpenGrant {
    fn check(&self, transfer: &Transfer) -> Result<(), TransportError> {
        let reach = self.reach.read().clone();
        let held =
            || HeldBytes::mapped(self.payload.clone(), &self.layout, reach.tokens, &reach.blocks);
        (transfer.check_source(&self.region_lens).map_err(|error| error.to_string()))
            .and_then(|()| reach.held.get_or_init(held).check(transfer))
            .map_err(TransportError::Failed)
    }

    fn while_live(&self, copy: &mut dyn FnMut()) -> Result<(), TransportError> {
        let vouched = || self.vouched_until.read().is_none_or(|until| Instant::now() < until);
        if let Some(_copying) = self.enter().filter(|_| vouched()) {
            copy();
            if self.is_open() && vouched() {
                return Ok(());
            }
        }
        Err(TransportError::GrantEnded)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::memory::{Place, RegionInfo};
    use crate::testing::simulator::layout;
    use crate::transfer::{Batch, Ends, Shape};
    use crate::transport::BoardView;

    const GRANT: GrantId = GrantId(7);
    const LINK: LinkId = LinkId(1);

    fn with_open_grant(role: Role) -> Arc<GrantTable> {
        let health = Arc::new(Health::new(0, Arc::default()));
        let table =
            Arc::new(GrantTable::new(&EngineConfig::default(), health, role, Incarnation(1)));
        let region = RegionInfo { len: 1 << 20, place: Place::Host, elastic: false };
        let card = Card { layout: layout(0, 1), regions: vec![region] };
        table.open(
            GRANT,
            Some(LINK),
            1,
            Arc::new(vec![vec![0]]),
            &card,
            &PayloadMap::new(&card.layout),
        );
        table
    }

    fn is_on_board(table: &Arc<GrantTable>) -> bool {
        let grants = table.for_link(LINK, Features::ALL);
        let board = grants.board().unwrap();
        BoardView::new(board.notice(), Instant::now()).shows(GRANT, |at| board.peek(at))
    }

    #[test]
    fn a_grant_covers_its_own_blocks_and_no_others() {
        let grant = with_open_grant(Role::Solo).for_link(LINK, Features::ALL).get(GRANT).unwrap();
        let covers = |source| {
            let (bases, pages) = (vec![Ends::default()], vec![Ends { source, target: 0 }]);
            let batches = vec![Batch { bases, pages, shape: Shape::contiguous(1) }];
            grant.check(&Transfer { batches }).is_ok()
        };
        assert_eq!([0, 100, 1 << 20].map(covers), [true, false, false]);
    }

    #[tokio::test]
    async fn closing_all_grants_waits_for_the_last_copy_under_any() {
        let table = with_open_grant(Role::Solo);
        let grant = table.open.get(&GRANT).unwrap().clone();
        let mut copies = vec![grant.enter().unwrap(), grant.enter().unwrap()];
        table.close_all();
        assert!(!is_on_board(&table) && grant.enter().is_none());
        let mut draining = Box::pin(table.drain_all());
        while let Some(_copy) = copies.pop() {
            assert_eq!((&mut draining).now_or_never(), None);
        }
        assert_eq!(draining.now_or_never(), Some(Ok(())));
        assert!(table.open.is_empty());
    }

    #[test]
    fn only_the_link_that_it_was_issued_on_can_use_a_grant() {
        let table = with_open_grant(Role::Solo);
        assert!(table.for_link(LINK, Features::ALL).get(GRANT).is_some());
        assert!(table.for_link(LinkId(2), Features::ALL).get(GRANT).is_none());
    }

    #[test]
    fn a_closed_grant_serves_nobody_who_still_has_it() {
        let table = with_open_grant(Role::Solo);
        let grant = table.for_link(LINK, Features::ALL).get(GRANT).unwrap();
        assert!(is_on_board(&table) && grant.while_live(&mut || ()).is_ok());
        assert!(table.close(GRANT));
        assert_eq!(grant.while_live(&mut || unreachable!()), Err(TransportError::GrantEnded));
        assert!(!is_on_board(&table) && table.for_link(LINK, Features::ALL).get(GRANT).is_none());
    }

    #[test]
    fn a_copy_under_which_its_grant_closes_fails_and_is_waited_for() {
        let table = with_open_grant(Role::Solo);
        let outcome =
            table.for_link(LINK, Features::ALL).get(GRANT).unwrap().while_live(&mut || {
                assert!(!table.close(GRANT));
                assert!(table.for_link(LINK, Features::ALL).get(GRANT).is_none());
            });
        assert_eq!(outcome, Err(TransportError::GrantEnded));
        assert!(table.close(GRANT));
    }

    #[test]
    fn a_ranks_grant_serves_only_while_its_scheduler_vouches() {
        let table = with_open_grant(Role::Rank { rank: 0, ranks: 1 });
        let grant = table.for_link(LINK, Features::ALL).get(GRANT).unwrap();
        table.vouch(Instant::now() + Duration::from_secs(3600));
        assert!(is_on_board(&table) && grant.while_live(&mut || ()).is_ok());
        assert!(grant.while_live(&mut || table.vouch(Instant::now())).is_err());
        assert!(!is_on_board(&table) && grant.while_live(&mut || unreachable!()).is_err());
    }
}

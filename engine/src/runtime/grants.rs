//! The open grants, as the ledger publishes them to transports' threads.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use parking_lot::RwLock;

use super::Setup;
use super::health::Health;
use crate::Role;
use crate::ids::LinkId;
use crate::layout::Layout;
use crate::plan::HeldBytes;
use crate::transfer::Transfer;
use crate::transport::{Board, Grant, GrantId, Grants, TransportError};
use crate::wire::{BlockTables, Card};

pub(crate) struct GrantTable {
    health: Arc<Health>,
    fence_timeout: Duration,
    open: DashMap<GrantId, Arc<OpenGrant>>,
    board: Board,
    /// Set only on a rank that has a scheduler elsewhere.
    vouched_until: Arc<RwLock<Option<Instant>>>,
}

struct OpenGrant {
    link: LinkId,
    tokens: u32,
    blocks: BlockTables,
    layout: Arc<Layout>,
    region_lens: Vec<u64>,
    /// Worked out on a transport's thread, and only if one asks.
    held: OnceLock<HeldBytes>,
    live: AtomicBool,
    /// Shared by the copies that are running.
    copying: RwLock<()>,
    vouched_until: Arc<RwLock<Option<Instant>>>,
}

impl GrantTable {
    pub fn new(setup: &Setup) -> Self {
        Self {
            health: setup.health.clone(),
            fence_timeout: setup.config.fence_timeout,
            open: DashMap::new(),
            board: Board::new(setup.incarnation.0, setup.role != Role::Solo),
            vouched_until: Arc::default(),
        }
    }

    pub fn open(&self, id: GrantId, link: LinkId, tokens: u32, blocks: BlockTables, cache: &Card) {
        let grant = OpenGrant {
            link,
            tokens,
            blocks,
            layout: cache.layout.clone(),
            region_lens: cache.region_lens(),
            held: OnceLock::new(),
            live: AtomicBool::new(true),
            copying: RwLock::new(()),
            vouched_until: self.vouched_until.clone(),
        };
        self.open.insert(id, Arc::new(grant));
        self.board.open(id);
    }

    /// Waits for any copy that is running under the grant. A device's can hang.
    pub fn close(&self, id: GrantId) {
        self.board.close(id);
        let Some((_, grant)) = self.open.remove(&id) else { return };
        grant.live.store(false, Ordering::SeqCst);
        if grant.copying.try_write_for(self.fence_timeout).is_none() {
            self.health
                .fail(&format!("a copy out of the cache took over {:?}", self.fence_timeout));
        }
    }

    pub fn close_all(&self) {
        let ids: Vec<_> = self.open.iter().map(|entry| *entry.key()).collect();
        ids.into_iter().for_each(|id| self.close(id));
    }

    pub fn vouch(&self, until: Instant) {
        *self.vouched_until.write() = Some(until);
        self.board.vouch(until);
    }

    pub fn for_link(self: &Arc<Self>, link: LinkId) -> Arc<dyn Grants> {
        Arc::new(LinkGrants { table: self.clone(), link })
    }
}

struct LinkGrants {
    table: Arc<GrantTable>,
    link: LinkId,
}

impl Grants for LinkGrants {
    fn get(&self, id: GrantId) -> Option<Arc<dyn Grant>> {
        let grant = self.table.open.get(&id).filter(|grant| grant.link == self.link)?;
        Some(grant.clone())
    }

    fn board(&self) -> Option<&Board> {
        Some(&self.table.board)
    }
}

impl Grant for OpenGrant {
    fn check(&self, transfer: &Transfer) -> Result<(), TransportError> {
        let held = || HeldBytes::new(&self.layout, self.tokens, &self.blocks);
        (transfer.check_source(&self.region_lens).map_err(|error| error.to_string()))
            .and_then(|()| self.held.get_or_init(held).check(transfer))
            .map_err(TransportError::Failed)
    }

    fn while_live(&self, copy: &mut dyn FnMut()) -> Result<(), TransportError> {
        let vouched = || self.vouched_until.read().is_none_or(|until| Instant::now() < until);
        let lasts = || self.live.load(Ordering::SeqCst) && vouched();
        let _copying = self.copying.read();
        if lasts() {
            copy();
            if lasts() {
                return Ok(());
            }
        }
        Err(TransportError::GrantEnded)
    }
}

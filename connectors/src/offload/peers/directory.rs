//! The addresses behind the listed names, and which of them are worth asking.

use std::collections::BTreeMap;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_engine::{Error, ErrorKind, Line};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::protocol::{Answer, Question, Wish, decode, encode};
use crate::offload::tiers::{Core, blocking};
use crate::stats::metric;

/// How long a name's addresses are used before a request has it looked up again.
const NAME_LIFETIME: Duration = Duration::from_secs(2);
/// Addresses of one name. Every request asks each.
const MAX_ADDRESSES: usize = 256;
/// Between attempts to reach a peer that has failed.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// Probes end when no request has come for this long, so that an idle instance sleeps.
const INTEREST: Duration = Duration::from_secs(60);
/// A peer that answers but does not deliver is left alone for twice as long each time.
const SHORTEST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(64);
/// Loads from one peer at once. Each takes an eighth of its quota, so none is refused for that.
const LOADS_AT_ONCE: usize = 4;

pub(in crate::offload) struct Directory {
    /// Tells this store from every other.
    pub(super) id: u128,
    names: Mutex<Vec<Name>>,
    peers: Mutex<BTreeMap<SocketAddr, Arc<Peer>>>,
    wanted_at: Mutex<Instant>,
}

struct Name {
    text: String,
    addresses: Vec<SocketAddr>,
    /// `None` while it is being looked up.
    expiry: Option<Instant>,
    has_failed: bool,
}

pub(in crate::offload) struct Peer {
    pub address: SocketAddr,
    line: Line,
    pub(super) turns: Semaphore,
    standing: Mutex<Standing>,
}

#[derive(Default)]
struct Standing {
    is_resting: bool,
    is_this_store: bool,
    /// After its last failed load, if no good one has followed.
    rest: Duration,
    logged: Option<ErrorKind>,
}

impl Directory {
    pub fn new(names: &[String], id: u128) -> Self {
        let name = |text: &String| Name {
            text: text.trim().into(),
            addresses: Vec::new(),
            expiry: Some(Instant::now()),
            has_failed: false,
        };
        let (names, wanted_at) =
            (Mutex::new(names.iter().map(name).collect()), Mutex::new(Instant::now()));
        Self { id, names, peers: Mutex::default(), wanted_at }
    }

    pub fn usable(&self) -> Vec<Arc<Peer>> {
        self.peers.lock().values().filter(|peer| peer.is_usable()).cloned().collect()
    }

    /// A request could use peers. Nobody waits for the names that this has looked up.
    pub fn keep_fresh(&self, core: &Arc<Core>) {
        let now = Instant::now();
        *self.wanted_at.lock() = now;
        for (index, name) in self.names.lock().iter_mut().enumerate() {
            if name.expiry.take_if(|expiry| *expiry <= now).is_none() {
                continue;
            }
            let (core, text) = (core.clone(), name.text.clone());
            tokio::spawn(async move {
                let found = blocking(move || text.to_socket_addrs().map(Vec::from_iter)).await;
                core.peers.resolved(&core, index, found);
                // Before the first request needs it, since registering memory can take seconds.
                let _ = core.begin_sharing();
            });
        }
    }

    fn resolved(&self, core: &Arc<Core>, index: usize, found: std::io::Result<Vec<SocketAddr>>) {
        let mut names = self.names.lock();
        let name = &mut names[index];
        name.expiry = Some(Instant::now() + NAME_LIFETIME);
        match (std::mem::replace(&mut name.has_failed, found.is_err()), found) {
            (_, Ok(mut addresses)) => {
                // A name with both kinds of address would give every peer twice.
                let has_v4 = addresses.iter().any(SocketAddr::is_ipv4);
                addresses.retain(|address| address.is_ipv4() == has_v4);
                addresses.truncate(MAX_ADDRESSES);
                name.addresses = addresses;
            }
            // Its peers may well be there still, while the name server is not.
            (false, Err(error)) => {
                tracing::warn!(peer = name.text, %error, "cannot look a peer up")
            }
            (true, Err(_)) => {}
        }
        let mut peers = self.peers.lock();
        let mut former = std::mem::take(&mut *peers);
        for &address in names.iter().flat_map(|name| &name.addresses) {
            let known = || former.remove(&address).unwrap_or_else(|| Peer::meet(core, address));
            peers.entry(address).or_insert_with(known);
        }
    }

    fn still_wants(&self, peer: &Arc<Peer>) -> bool {
        let is_listed =
            self.peers.lock().get(&peer.address).is_some_and(|it| Arc::ptr_eq(it, peer));
        is_listed && self.wanted_at.lock().elapsed() < INTEREST
    }
}

impl Peer {
    /// The link is opened at once, so that no request waits for a handshake.
    fn meet(core: &Arc<Core>, address: SocketAddr) -> Arc<Self> {
        let (line, turns) = (core.watched.engine.line(address), Semaphore::new(LOADS_AT_ONCE));
        let peer = Arc::new(Self { address, line, turns, standing: Mutex::default() });
        let (core, greeted) = (core.clone(), peer.clone());
        tokio::spawn(async move {
            if let Err(error) = greeted.probe(&core).await {
                greeted.rest(&core, &error, Duration::ZERO);
            }
        });
        peer
    }

    pub(super) fn is_usable(&self) -> bool {
        let standing = self.standing.lock();
        !standing.is_resting && !standing.is_this_store
    }

    pub(super) async fn call(&self, question: Vec<u8>) -> Result<Answer, Error> {
        let answer = decode(&self.line.call(question).await?)?;
        self.standing.lock().is_this_store = answer == Answer::Yourself;
        Ok(answer)
    }

    pub(super) fn delivered(&self) {
        let mut standing = self.standing.lock();
        (standing.rest, standing.logged) = (Duration::ZERO, None);
    }

    pub(super) fn failed_to_answer(self: &Arc<Self>, core: &Arc<Core>, error: &Error) {
        core.meter.count(metric::PEER_FAILURES, ("reason", error.kind().name()));
        self.rest(core, error, Duration::ZERO);
    }

    pub(super) fn failed_to_deliver(self: &Arc<Self>, core: &Arc<Core>, error: &Error) {
        core.meter.count(metric::PEER_FAILURES, ("reason", error.kind().name()));
        let rest = (self.standing.lock().rest * 2).clamp(SHORTEST_REST, LONGEST_REST);
        self.rest(core, error, rest);
    }

    /// No request asks it until it has answered a probe in time, after `rest`.
    fn rest(self: &Arc<Self>, core: &Arc<Core>, error: &Error, rest: Duration) {
        let mut standing = self.standing.lock();
        if std::mem::replace(&mut standing.is_resting, true) {
            return;
        }
        standing.rest = standing.rest.max(rest);
        if standing.logged.replace(error.kind()) != Some(error.kind()) {
            tracing::warn!(peer = %self.address, %error, "offload goes on without a peer for now");
        }
        let (core, peer) = (core.clone(), self.clone());
        tokio::spawn(async move {
            sleep(rest).await;
            while core.peers.still_wants(&peer) {
                match peer.probe(&core).await {
                    Ok(true) => break,
                    Err(error)
                        if peer.standing.lock().logged.replace(error.kind())
                            != Some(error.kind()) =>
                    {
                        tracing::warn!(peer = %peer.address, %error, "offload still goes without a peer");
                    }
                    _ => {}
                }
                sleep(PROBE_INTERVAL).await;
            }
            peer.standing.lock().is_resting = false;
        });
    }

    /// Asks about no prompt, and returns whether the answer came in time.
    async fn probe(&self, core: &Core) -> Result<bool, Error> {
        let Some(fingerprint) = core.memory.fingerprint() else { return Ok(true) };
        let (question, began) =
            (encode(&Question::Reach(Wish::for_nothing(core, fingerprint))), Instant::now());
        let patience = core.settings.engine.peer_timeout.max(core.settings.ask_timeout);
        timeout(patience, self.call(question)).await.map_err(|_| self.late(patience))??;
        Ok(began.elapsed() <= core.settings.ask_timeout)
    }

    pub(super) fn late(&self, patience: Duration) -> Error {
        Error::new(ErrorKind::PeerLost, format!("{} took more than {patience:?}", self.address))
    }
}

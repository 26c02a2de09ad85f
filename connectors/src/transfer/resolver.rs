//! Turns the host names in requests into addresses, on threads that nobody waits for.

use std::collections::HashMap;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use kvferry_engine::{Error, ErrorKind};

/// How long a name may take, and how long its answer is used: a restarted pod may have moved.
const LIFETIME: Duration = Duration::from_secs(5);
/// Clients choose the names, and each takes a thread until the system gives an answer.
const MAX_PENDING: usize = 32;

type Addresses = Result<Vec<IpAddr>, Error>;

/// Looks up the host names in requests. It keeps each answer for a few seconds.
#[derive(Default)]
pub struct Resolver {
    names: HashMap<String, Lookup>,
}

/// One name, which may still be being looked up.
#[derive(Clone)]
pub struct Lookup {
    begun_at: Instant,
    answer: Arc<OnceLock<Addresses>>,
}

impl Resolver {
    /// Begins to look `host` up, unless that has been done lately. It never waits.
    pub fn resolve(&mut self, host: &str) -> Lookup {
        let lookup = Lookup { begun_at: Instant::now(), answer: Arc::default() };
        if let Ok(address) = host.trim_matches(['[', ']']).parse() {
            return lookup.answered(Ok(vec![address]));
        }
        self.names.retain(|_, it| it.is_pending() || it.begun_at.elapsed() < LIFETIME);
        if let Some(known) = self.names.get(host) {
            return known.clone();
        }
        let overloaded = |cause: String| Err(Error::new(ErrorKind::Overloaded, cause));
        if self.names.values().filter(|it| it.is_pending()).count() >= MAX_PENDING {
            return lookup.answered(overloaded(format!("{MAX_PENDING} names are being resolved")));
        }
        let (name, asked) = (host.to_owned(), lookup.clone());
        let work = move || drop(asked.answered(ask_the_system(&name)));
        if let Err(cause) = thread::Builder::new().name("kvferry-resolve".into()).spawn(work) {
            return lookup.answered(overloaded(format!("no thread to resolve {host:?}: {cause}")));
        }
        self.names.insert(host.into(), lookup.clone());
        lookup
    }
}

impl Lookup {
    /// At least one address, or why there is none; `None` while it is too early to say.
    pub fn addresses(&self) -> Option<Addresses> {
        let late = || {
            let cause = format!("the producer's name was not resolved within {LIFETIME:?}");
            Err(Error::new(ErrorKind::PeerLost, cause))
        };
        self.answer.get().cloned().or_else(|| (self.begun_at.elapsed() >= LIFETIME).then(late))
    }

    fn is_pending(&self) -> bool {
        self.answer.get().is_none()
    }

    fn answered(self, addresses: Addresses) -> Self {
        self.answer.get_or_init(|| addresses);
        self
    }
}

/// IPv4 comes first, as it does for an engine's own address.
fn ask_the_system(host: &str) -> Addresses {
    let unknown = |cause: &dyn std::fmt::Display| {
        Error::new(ErrorKind::PeerLost, format!("the host {host:?} has no address: {cause}"))
    };
    let found = (host, 0).to_socket_addrs().map_err(|cause| unknown(&cause))?;
    let mut addresses: Vec<_> = found.map(|address| address.ip()).collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    if addresses.is_empty() { Err(unknown(&"the answer is empty")) } else { Ok(addresses) }
}

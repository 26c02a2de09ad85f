//! The engine's thread, from binding its address to its last event.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use actix::{Arbiter, System};
use futures_util::future::join3;
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::events::DeviceEvents;
use super::grants::GrantTable;
use super::health::Halt;
use super::janitor::Janitor;
use super::outlet::Outlet;
use super::planners::Planners;
use super::{Actors, Published, Runtime, Setup};
use crate::actors::{LedgerInput, Mailbox, PlanCaches, RegistryInput};
use crate::config::limits::LINGER;
use crate::protocol::roster::Roster;
use crate::{Error, ErrorKind, Event, peer};

/// How often a stopping engine looks whether what it waits for has happened.
const STOP_POLL: Duration = Duration::from_millis(1);

pub(crate) struct Addresses {
    pub listen: SocketAddr,
    pub advertise: IpAddr,
    pub scheduler: Option<SocketAddr>,
}

pub(crate) fn start(
    setup: Setup,
    addresses: Addresses,
) -> Result<(Arc<Runtime>, JoinHandle<()>), Error> {
    let no_thread = |why: &dyn std::fmt::Display| {
        Error::new(ErrorKind::Overloaded, format!("cannot start the engine's thread: {why}"))
    };
    let (started, outcome) = mpsc::channel();
    let body = move || {
        System::new().block_on(async {
            match open(setup, &addresses).await {
                Ok(runtime) => {
                    let _ = started.send(Ok(runtime.clone()));
                    stop_when_told(&runtime).await;
                }
                Err(error) => _ = started.send(Err(error)),
            }
        });
    };
    let thread = std::thread::Builder::new().name("kvf-engine".into()).spawn(body);
    let thread = thread.map_err(|error| no_thread(&error))?;
    Ok((outcome.recv().map_err(|error| no_thread(&error))??, thread))
}

async fn open(setup: Setup, addresses: &Addresses) -> Result<Arc<Runtime>, Error> {
    let (listener, bound) = (setup.network.listen(addresses.listen).await).map_err(|error| {
        Error::config(format!("cannot listen on {}: {error}", addresses.listen))
    })?;
    let arbiter = Arbiter::current();
    let runtime = Arc::new_cyclic(|runtime: &Weak<Runtime>| Runtime {
        address: SocketAddr::new(addresses.advertise, bound.port()),
        actors: Actors {
            registry: Mailbox::start(&arbiter, runtime.clone(), ()),
            ledger: Mailbox::start(&arbiter, runtime.clone(), ()),
            reaper: Mailbox::start(&arbiter, runtime.clone(), ()),
            plan_caches: PlanCaches::default(),
            arbiter,
        },
        published: Published {
            cache: RwLock::default(),
            grants: Arc::new(GrantTable::new(&setup)),
            ranks: watch::Sender::default(),
            synced_generation: watch::Sender::default(),
        },
        outlet: Outlet::new(setup.role, setup.config.limits, setup.telemetry.clone()),
        device_events: DeviceEvents::new(&setup),
        planners: Planners::new(&setup),
        janitor: Janitor::new(setup.health.workers("janitor")),
        links: dashmap::DashMap::new(),
        next_number: AtomicU64::new(0),
        setup,
    });
    runtime.spawn(peer::accept(runtime.clone(), listener));
    if let Some(scheduler) = addresses.scheduler {
        runtime.spawn(peer::stay_joined(runtime.clone(), scheduler));
    }
    Ok(runtime)
}

/// Shutting down and failing take the same steps. Each asks the actors first, but none relies on
/// them, since they may be what failed.
async fn stop_when_told(runtime: &Arc<Runtime>) {
    let Runtime { setup, actors, outlet, published, .. } = &**runtime;
    let halt = setup.health.halted().await;
    let mut has_told = false;
    let mut tell_of_failure = || {
        if let Some(Halt { error, failed: true }) = setup.health.halt()
            && !std::mem::replace(&mut has_told, true)
        {
            outlet.emit(Event::EngineFailed { error });
        }
    };
    tell_of_failure();

    actors.ledger.post(LedgerInput::Stop);
    until(LINGER, || !outlet.has_give_ups()).await;
    actors.plan_caches.reset(&halt.error);
    // Holds are released only once no rank can confirm a read of them.
    until(Roster::fence_time(setup.config.peer_timeout), || outlet.oldest_hold().is_none()).await;
    published.grants.close_all();
    if published.grants.drain_all().await.is_err() {
        tell_of_failure();
    }

    let (reply, mut deregistered) = tokio::sync::mpsc::unbounded_channel();
    actors.registry.post(RegistryInput::Deregister(halt.error.clone(), reply));
    let _ = timeout(setup.config.fence_timeout + LINGER, deregistered.recv()).await;
    published.cache.write().take();
    runtime.links.iter().for_each(|entry| entry.0.close());
    outlet.close(&halt.error);

    until(LINGER, || runtime.links.is_empty()).await;
    let threads = async {
        join3(setup.transports.drain(), runtime.device_events.stop(), runtime.planners.drain())
            .await;
        runtime.janitor.stop().await;
    };
    let _ = timeout(setup.config.fence_timeout, threads).await;
    tell_of_failure();
    outlet.finish();
}

async fn until(patience: Duration, done: impl Fn() -> bool) {
    let waiting = async {
        while !done() {
            sleep(STOP_POLL).await;
        }
    };
    let _ = timeout(patience, waiting).await;
}

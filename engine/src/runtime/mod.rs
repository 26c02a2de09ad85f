//! Starts the control thread, connects the engine's parts, and stops them.

mod addresses;
mod stop;

use std::cell::Cell;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use actix::{Arbiter, System};

pub(crate) use self::addresses::{Addresses, resolve};
use crate::actors::{
    Bulletin, CacheHandles, Enquiries, ExpiryReaper, LedgerHandles, Mailbox, NotificationLedger,
    PlanCaches, RegionRegistry, RegistryHandles,
};
use crate::config::EngineConfig;
use crate::error::{Error, ErrorKind};
use crate::ids::Incarnation;
use crate::link::network::Network;
use crate::link::rotation::SecretWatch;
use crate::link::trust::Trust;
use crate::peer::calls::Desk;
use crate::peer::{Directories, Peers, Planner, Reads, Reception};
use crate::process;
use crate::shared::Basics;
use crate::shared::events::DeviceEvents;
use crate::shared::grants::GrantTable;
use crate::shared::health::Health;
use crate::shared::janitor::Janitor;
use crate::shared::outlet::Outlet;
use crate::shared::planners::Planners;
use crate::shared::standing::Standing;
use crate::shared::transports::{CacheSlot, Transports};
use crate::telemetry::Telemetry;
use crate::types::Role;

/// Everything that is settled before the control thread starts.
pub(crate) struct Setup {
    pub config: EngineConfig,
    pub role: Role,
    pub incarnation: Incarnation,
    pub trust: Trust,
    pub addresses: Addresses,
    pub network: Arc<dyn Network>,
    pub transports: Transports,
    pub telemetry: Arc<Telemetry>,
    pub health: Arc<Health>,
    pub desk: Desk,
}

/// A running engine's parts. Only the host's handle and the steps that stop it see them all.
pub(crate) struct Runtime {
    pub basics: Arc<Basics>,
    pub role: Role,
    pub incarnation: Incarnation,
    pub address: SocketAddr,
    pub inner_address: SocketAddr,
    pub trust: Trust,
    pub transports: Transports,
    pub cache: Arc<CacheSlot>,
    pub outlet: Arc<Outlet>,
    pub janitor: Arc<Janitor>,
    pub planner: Arc<Planner>,
    pub registry: Mailbox<RegionRegistry>,
    pub ledger: Mailbox<NotificationLedger>,
    pub plan_caches: Arc<PlanCaches>,
    pub enquiries: Arc<Enquiries>,
    pub directories: Directories,
    peers: Arc<Peers>,
    grants: Arc<GrantTable>,
    device_events: Arc<DeviceEvents>,
    secret_watch: SecretWatch,
}

pub(crate) fn start(setup: Setup) -> Result<(Arc<Runtime>, JoinHandle<()>), Error> {
    let no_thread = |why: &dyn std::fmt::Display| {
        Error::new(ErrorKind::Overloaded, format!("cannot start the engine's thread: {why}"))
    };
    let (started, outcome) = mpsc::channel();
    let body = move || {
        let executor = match process::runtime() {
            Ok(executor) => Cell::new(Some(executor)),
            Err(error) => return drop(started.send(Err(no_thread(&process::explain(&error))))),
        };
        System::with_tokio_rt(|| executor.take().expect("it is asked for once")).block_on(async {
            let opened = open(setup).map(Arc::new);
            let _ = started.send(opened.clone());
            if let Ok(runtime) = opened {
                runtime.stop_when_told().await;
            }
        });
    };
    let thread = std::thread::Builder::new().name("kvf-engine".into()).spawn(body);
    let thread = thread.map_err(|error| no_thread(&error))?;
    Ok((outcome.recv().map_err(|error| no_thread(&error))??, thread))
}

fn open(setup: Setup) -> Result<Runtime, Error> {
    let Setup { config, role, incarnation, trust, network, transports, telemetry, health, .. } =
        setup;
    let (listener, address) = setup.addresses.open(&*network)?;
    let secret_watch = SecretWatch::start(&config, &trust, &health.workers("secret"))?;

    let (standing, control_thread) = (Standing::default(), Arbiter::current());
    let rails = transports.rails.clone();
    let basics = Arc::new(Basics { config, telemetry, health, standing, rails, control_thread });
    let cache = Arc::new(CacheSlot::default());
    let grants =
        Arc::new(GrantTable::new(&basics.config, basics.health.clone(), role, incarnation));
    let outlet = Arc::new(Outlet::new(role, basics.config.limits, basics.telemetry.clone()));
    let device_events = Arc::new(DeviceEvents::new(&basics));
    let planners = Arc::new(Planners::new(&basics));
    let janitor = Janitor::new(basics.health.workers("janitor"));
    let peers = Arc::new(Peers::new(basics.clone(), trust.clone(), network));
    let planner =
        Arc::new(Planner { peers: peers.clone(), cache: cache.clone(), threads: planners.clone() });

    let reaper = ExpiryReaper::start(&basics, outlet.clone());
    let bulletin = Bulletin::default();
    let (ranks, synced_generation) =
        (bulletin.ranks.subscribe(), bulletin.synced_generation.subscribe());
    let handles = LedgerHandles {
        basics: basics.clone(),
        peers: peers.clone(),
        reaper: reaper.clone(),
        outlet: outlet.clone(),
        cache: cache.clone(),
        grants: grants.clone(),
        device_events: device_events.clone(),
        bulletin,
    };
    let ledger = NotificationLedger::start(handles, role, incarnation, address);
    let reads = Reads { basics: basics.clone(), device_events: device_events.clone(), planners };
    let handles = CacheHandles {
        basics: basics.clone(),
        peers: peers.clone(),
        planner: planner.clone(),
        reads: Arc::new(reads),
        reaper: reaper.clone(),
        outlet: outlet.clone(),
    };
    let plan_caches = Arc::new(PlanCaches::new(handles, role.rank()));
    reaper.serve(ledger.clone(), plan_caches.clone());
    let registry = RegionRegistry::start(RegistryHandles {
        basics: basics.clone(),
        cache: cache.clone(),
        grants: grants.clone(),
        peers: peers.clone(),
        janitor: janitor.clone(),
        ledger: ledger.clone(),
        synced_generation,
        plan_caches: plan_caches.clone(),
    });
    let enquiries = Arc::new(Enquiries {
        basics: basics.clone(),
        role,
        incarnation,
        address,
        ledger: ledger.clone(),
        plan_caches: plan_caches.clone(),
        peers: peers.clone(),
        ranks,
    });

    let reception = Reception {
        peers: peers.clone(),
        cache: cache.clone(),
        grants: grants.clone(),
        engine: enquiries.clone(),
        desk: setup.desk,
    };
    basics.spawn(Arc::new(reception).accept(listener));
    if let Some(scheduler) = setup.addresses.scheduler {
        basics.spawn(peers.clone().stay_joined(scheduler, enquiries.clone()));
    }
    Ok(Runtime {
        basics,
        role,
        incarnation,
        address,
        inner_address: setup.addresses.inner(address),
        trust,
        transports,
        cache,
        outlet,
        janitor,
        planner,
        registry,
        ledger,
        plan_caches,
        directories: Directories::new(peers.clone(), enquiries.clone()),
        enquiries,
        peers,
        grants,
        device_events,
        secret_watch,
    })
}

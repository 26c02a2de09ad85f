//! Connects the transports to one producer rank, in the order that [`route::Route`] chooses.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::timeout;

use super::services::{RUNS_ONLY, RemoteService};
use crate::error::{Error, ErrorKind};
use crate::link::Link;
use crate::memory::RegionInfo;
use crate::protocol::route::{self, Attempts};
use crate::shared::Basics;
use crate::shared::transports::{InUse, NamedEndpoint, Registered, none_usable};
use crate::telemetry::TRANSPORT_FAILURES;
use crate::transport::{Connection, Producer, TransportError};

/// Lets a transport that keeps its deadline be the one to say what went wrong.
const LAST_WORD: Duration = Duration::from_millis(50);

pub(crate) struct Route {
    basics: Arc<Basics>,
    link: Link,
    regions: Vec<RegionInfo>,
    /// Reads that find no connection share one attempt to make it, under the lock.
    endpoints: Vec<(NamedEndpoint, tokio::sync::Mutex<()>)>,
    machine: Mutex<route::Route<Arc<Connected>>>,
    pub(super) in_use: InUse,
}

pub(super) struct Connected {
    pub choice: usize,
    pub name: Arc<str>,
    pub serves_under_grant: bool,
    pub connection: Arc<dyn Connection>,
    /// Bytes that all its reads have moved.
    pub progress: Arc<AtomicU64>,
    /// The producer keeps its end for as long as this lives.
    _service: Arc<RemoteService>,
}

impl Route {
    pub fn new(
        basics: &Arc<Basics>,
        cache: &Registered,
        link: &Link,
        regions: Vec<RegionInfo>,
    ) -> Arc<Self> {
        let are_optional = cache.endpoints.iter().map(|endpoint| endpoint.is_optional);
        Arc::new(Self {
            basics: basics.clone(),
            link: link.clone(),
            regions,
            endpoints: cache.endpoints.iter().map(|it| (it.clone(), Default::default())).collect(),
            machine: route::Route::new(are_optional, basics.config.allow_fallback).into(),
            in_use: cache.in_use.clone(),
        })
    }

    /// The best connection that a read has yet to try.
    pub(super) async fn next(
        self: &Arc<Self>,
        attempts: &mut Attempts,
    ) -> Result<Arc<Connected>, Error> {
        let probes = self.machine.lock().begin_probes(Instant::now());
        probes.into_iter().for_each(|choice| self.probe(choice));
        let mut next = || self.machine.lock().next(Instant::now(), attempts);
        while let Some(choice) = next() {
            if let Some(connected) = self.connect(choice).await {
                return Ok(connected);
            }
        }
        let machine = self.machine.lock();
        let causes = machine.troubles().map(|(it, error)| format!("{}: {error}", self.name(it)));
        let mut message = none_usable(&format!("to {}", self.link.peer()), causes);
        if !self.basics.config.allow_fallback {
            message += "; `allow_fallback` is off";
        }
        Err(Error::new(ErrorKind::Transport, message))
    }

    fn name(&self, choice: usize) -> &str {
        &self.endpoints[choice].0.name
    }

    fn probe(self: &Arc<Self>, choice: usize) {
        let route = self.clone();
        self.basics.spawn(async move {
            tokio::select! {
                _ = route.connect(choice) => {}
                () = route.link.closed() => {}
            }
        });
    }

    async fn connect(&self, choice: usize) -> Option<Arc<Connected>> {
        let asked_at = Instant::now();
        let _turn = self.endpoints[choice].1.lock().await;
        {
            let machine = self.machine.lock();
            if machine.connection(choice).is_some() || machine.has_failed_after(choice, asked_at) {
                return machine.connection(choice).cloned();
            }
        }
        let outcome = self.open(choice).await;
        let mut machine = self.machine.lock();
        match outcome {
            Ok(connected) => machine.connected(choice, Arc::new(connected)),
            Err(error) => _ = machine.failed(Instant::now(), choice, error),
        }
        machine.connection(choice).cloned()
    }

    async fn open(&self, choice: usize) -> Result<Connected, TransportError> {
        let NamedEndpoint { name, endpoint, host_memory, serves_under_grant, .. } =
            self.endpoints[choice].0.clone();
        let service = Arc::new(RemoteService::new(&self.link, &name));
        let mut producer =
            Producer::new(self.link.peer().ip(), self.regions.clone(), service.clone());
        let patience = self.basics.config.peer_timeout;
        producer.features = self.link.features();
        producer.deadline = Some(Instant::now() + patience);
        let connecting =
            self.basics.health.contain(&name, async { endpoint.connect(producer).await });
        match timeout(patience + LAST_WORD, connecting).await {
            Ok(Ok(connection)) => {
                let (progress, _service) = (Arc::default(), service);
                Ok(Connected { choice, name, serves_under_grant, connection, progress, _service })
            }
            // Only some producers have a device, so one without its transport is not at fault.
            Ok(Err(TransportError::Unusable(cause)))
                if !host_memory && cause.starts_with(RUNS_ONLY) =>
            {
                Err(TransportError::NotApplicable(cause))
            }
            Ok(Err(error)) => Err(error),
            Err(_) => {
                Err(TransportError::Failed(format!("it did not connect within {patience:?}")))
            }
        }
    }

    pub(super) fn broke(&self, broken: &Arc<Connected>, error: TransportError) {
        self.basics.telemetry.count(TRANSPORT_FAILURES, &[("transport", &broken.name)]);
        let mut machine = self.machine.lock();
        if machine.connection(broken.choice).is_some_and(|it| Arc::ptr_eq(it, broken)) {
            machine.failed(Instant::now(), broken.choice, error);
        }
    }

    pub(super) fn delivered(&self, by: &Connected) {
        let fallbacks = self.machine.lock().delivered(by.choice);
        for (choice, error) in fallbacks {
            let cause = format!("using {} for {}: {error}", by.name, self.link.peer());
            self.basics.telemetry.fallback(self.name(choice), &cause);
        }
    }
}

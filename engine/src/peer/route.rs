//! Which transport reaches one producer rank.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::timeout;

use super::services::{RUNS_ONLY, RemoteService};
use crate::link::Link;
use crate::memory::RegionInfo;
use crate::runtime::Runtime;
use crate::runtime::transports::{InUse, Lane, Registered, none_usable};
use crate::telemetry::TRANSPORT_FAILURES;
use crate::transport::{Connection, Producer, TransportError};
use crate::{Error, ErrorKind};

/// A transport that broke is passed over for this long, doubling while it keeps breaking.
const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(300);

pub(crate) struct Route {
    link: Link,
    regions: Vec<RegionInfo>,
    choices: Vec<Choice>,
    allow_fallback: bool,
    pub(super) in_use: InUse,
}

struct Choice {
    lane: Lane,
    state: Mutex<State>,
    /// Reads that find no connection share one attempt to make it.
    connecting: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    connected: Option<Arc<Connected>>,
    trouble: Option<Trouble>,
}

/// Lasts until the transport has delivered again.
struct Trouble {
    error: TransportError,
    since: Instant,
    rest: Duration,
    reported: bool,
    /// Whether it is being tried again in the background.
    probing: bool,
}

impl Trouble {
    fn is_rested(&self) -> bool {
        self.applies() && !self.probing && self.since.elapsed() >= self.rest
    }

    fn applies(&self) -> bool {
        !matches!(self.error, TransportError::NotApplicable(_))
    }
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
        runtime: &Runtime,
        cache: &Registered,
        link: Link,
        regions: Vec<RegionInfo>,
    ) -> Self {
        let allow_fallback = runtime.config().allow_fallback;
        let choice = |lane: &Lane| Choice {
            lane: lane.clone(),
            state: Mutex::default(),
            connecting: tokio::sync::Mutex::default(),
        };
        let choices = cache.lanes.iter().map(choice).collect();
        Self { link, regions, choices, allow_fallback, in_use: cache.in_use.clone() }
    }

    /// The best connection that is not in `tried`, to which it is added. Resting transports come
    /// last, so that a pair with only one never waits out a rest.
    pub(super) async fn next(
        self: &Arc<Self>,
        runtime: &Arc<Runtime>,
        tried: &mut Vec<usize>,
    ) -> Result<Arc<Connected>, Error> {
        self.reconnect_in_background(runtime);
        let resting = |index: &usize| self.choices[*index].state.lock().is_resting();
        while let Some(index) =
            self.candidates().filter(|index| !tried.contains(index)).min_by_key(resting)
        {
            tried.push(index);
            if let Some(connected) = self.connect(runtime, index).await {
                return Ok(connected);
            }
        }
        let causes = self.choices.iter().filter_map(|choice| {
            Some(format!("{}: {}", choice.lane.name, choice.state.lock().trouble.as_ref()?.error))
        });
        let mut message = none_usable(&format!("to {}", self.link.peer()), causes);
        if !self.allow_fallback {
            message += "; `allow_fallback` is off";
        }
        Err(Error::new(ErrorKind::Transport, message))
    }

    /// The choices that apply. Without fallbacks, they end with the first that is not optional.
    fn candidates(&self) -> impl Iterator<Item = usize> {
        let applies = |index: &usize| self.choices[*index].state.lock().applies();
        let mut may_go_on = true;
        (0..self.choices.len()).filter(applies).take_while(move |index| {
            let may_be_passed_over = self.allow_fallback || self.choices[*index].lane.is_optional;
            std::mem::replace(&mut may_go_on, may_be_passed_over)
        })
    }

    /// While a fallback works, no pull waits to find out whether a better transport is back.
    fn reconnect_in_background(self: &Arc<Self>, runtime: &Arc<Runtime>) {
        let connected = |choice: &Choice| choice.state.lock().connected.is_some();
        for index in 0..self.choices.iter().position(connected).unwrap_or(0) {
            let mut state = self.choices[index].state.lock();
            let Some(trouble) = state.trouble.as_mut().filter(|it| it.is_rested()) else {
                continue;
            };

            trouble.probing = true;
            let (route, prober) = (self.clone(), runtime.clone());
            runtime.spawn(async move {
                tokio::select! {
                    _ = route.connect(&prober, index) => {}
                    () = route.link.closed() => {}
                }
            });
        }
    }

    async fn connect(&self, runtime: &Runtime, index: usize) -> Option<Arc<Connected>> {
        let Choice { lane, state, connecting } = &self.choices[index];
        let asked_at = Instant::now();
        let _turn = connecting.lock().await;
        match &*state.lock() {
            State { connected: Some(connected), .. } => return Some(connected.clone()),
            State { trouble: Some(trouble), .. } if trouble.since > asked_at => return None,
            State { .. } => {}
        }

        let service = Arc::new(RemoteService::new(&self.link, &lane.name));
        let producer = Producer::new(self.link.peer().ip(), self.regions.clone(), service.clone());
        let patience = runtime.config().peer_timeout;
        let connecting =
            runtime.contained(&lane.name, async { lane.endpoint.connect(producer).await });
        let outcome = timeout(patience, connecting).await.unwrap_or_else(|_| {
            Err(TransportError::Failed(format!("it did not connect within {patience:?}")))
        });
        let mut state = state.lock();
        match outcome {
            Ok(connection) => {
                state.connected = Some(Arc::new(Connected {
                    choice: index,
                    name: lane.name.clone(),
                    serves_under_grant: lane.serves_under_grant,
                    connection,
                    progress: Arc::default(),
                    _service: service,
                }));
            }
            // Only some producers have a device, so one without its transport is not at fault.
            Err(TransportError::Unusable(cause))
                if !lane.host_memory && cause.starts_with(RUNS_ONLY) =>
            {
                state.note(TransportError::NotApplicable(cause));
            }
            Err(error) => state.note(error),
        }
        state.connected.clone()
    }

    pub(super) fn broke(&self, runtime: &Runtime, broken: &Arc<Connected>, error: TransportError) {
        runtime.setup.telemetry.count(TRANSPORT_FAILURES, &[("transport", &broken.name)]);
        let mut state = self.choices[broken.choice].state.lock();
        if state.connected.take_if(|connected| Arc::ptr_eq(connected, broken)).is_some() {
            state.note(error);
        }
    }

    /// Only now are the transports before this one known to be fallbacks, not a dead peer.
    pub(super) fn delivered(&self, runtime: &Runtime, by: &Connected) {
        let mut state = self.choices[by.choice].state.lock();
        if state.connected.is_some() {
            state.trouble = None;
        }
        drop(state);
        for Choice { lane, state, .. } in &self.choices[..by.choice] {
            if let Some(trouble) = &mut state.lock().trouble
                && trouble.applies()
                && !std::mem::replace(&mut trouble.reported, true)
            {
                let cause =
                    format!("using {} for {}: {}", by.name, self.link.peer(), trouble.error);
                runtime.setup.telemetry.fallback(&lane.name, &cause);
            }
        }
    }
}

impl State {
    fn applies(&self) -> bool {
        self.trouble.as_ref().is_none_or(Trouble::applies)
    }

    fn is_resting(&self) -> bool {
        self.connected.is_none() && self.trouble.as_ref().is_some_and(|it| !it.is_rested())
    }

    fn note(&mut self, error: TransportError) {
        let rest = self.trouble.as_ref().map_or(FIRST_REST, |it| LONGEST_REST.min(it.rest * 2));
        let reported = self.trouble.as_ref().is_some_and(|before| before.reported);
        self.trouble =
            Some(Trouble { error, since: Instant::now(), rest, reported, probing: false });
    }
}

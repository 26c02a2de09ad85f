//! The actor, one per producer, that owns the links to it, the plan and the chosen transports.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use dashmap::DashMap;
use tokio::sync::oneshot;
use tracing::Instrument;

use super::expiry_reaper::Timer;
use super::supervision::{Behaviour, Me};
use super::{ExpiryReaper, Mailbox, ReplyTo};
use crate::config::limits::PEERS_PER_SEARCHED;
use crate::error::{Error, ErrorKind};
use crate::ids::{Numbers, ProducerId, PullId};
use crate::link::Link;
use crate::message::Message;
use crate::peer::{Links, Peers, Planner, Reads, Route};
use crate::plan::Plan;
use crate::protocol::Effects;
use crate::protocol::session::{Effect, Epoch, Input, ReadOrder, Readers, Session};
use crate::protocol::supervised::Supervised;
use crate::shared::Basics;
use crate::shared::outlet::Outlet;
use crate::ticket::Ticket;
use crate::types::{Claim, Event, PullStatus};

pub(crate) struct CacheHandles {
    pub basics: Arc<Basics>,
    pub peers: Arc<Peers>,
    pub planner: Arc<Planner>,
    pub reads: Arc<Reads>,
    pub reaper: Mailbox<ExpiryReaper>,
    pub outlet: Arc<Outlet>,
}

/// The running plan caches, each with the number of the last job that it was given.
pub(crate) struct PlanCaches {
    handles: CacheHandles,
    rank: u32,
    running: DashMap<ProducerId, (Mailbox<PlanCache>, u64)>,
    jobs: Numbers,
}

impl PlanCaches {
    pub fn new(handles: CacheHandles, rank: u32) -> Self {
        Self { handles, rank, running: DashMap::new(), jobs: Numbers::default() }
    }

    /// Addresses that requests name have a budget of their own, so that they crowd out no ticket.
    pub fn check_room(&self, producer: ProducerId) -> Result<(), Error> {
        let peers = self.handles.basics.config.limits.peers;
        let (limit, what) = match producer.is_known() {
            true => (peers, "producers (`limits.peers`)"),
            false => (
                peers.div_ceil(PEERS_PER_SEARCHED),
                "addresses of keys (a quarter of `limits.peers`)",
            ),
        };
        let alike = self.running.iter().filter(|it| it.key().is_known() == producer.is_known());
        if self.running.contains_key(&producer) || alike.count() < limit {
            return Ok(());
        }
        let message = format!("this engine already deals with {limit} {what}");
        Err(Error::new(ErrorKind::Overloaded, message))
    }

    /// Whether this engine will deal with the ticket's producer.
    pub fn admit(&self, ticket: &Ticket) -> Result<ProducerId, Error> {
        self.handles.peers.admit(ticket)?;
        self.check_room(ticket.producer()).map(|()| ticket.producer())
    }

    /// The host hears of the claim only once its producer's actor has it, so no release is early.
    fn take_over(self: &Arc<Self>, claim: Claim, readers: Option<Readers>) {
        let outlet = &self.handles.outlet;
        match self.admit(&claim.ticket) {
            Ok(producer) => {
                self.give(producer, Input::Claim(claim.clone(), readers));
                if !outlet.found(&claim) {
                    self.post(producer, Input::Release(claim.id));
                }
            }
            Err(error) => {
                outlet.emit(Event::ClaimFailed { request: claim.request, claim: claim.id, error });
            }
        }
    }

    /// Posts new work, starting the producer's actor if need be.
    pub fn give(self: &Arc<Self>, producer: ProducerId, input: Input) {
        let start = || {
            let all = self.clone();
            (Mailbox::start(&self.handles.basics, move |me| PlanCache::new(all, me, producer)), 0)
        };
        let mut entry = self.running.entry(producer).or_insert_with(start);
        entry.1 = self.jobs.next();
        entry.0.post(CacheInput::Job(entry.1, input));
    }

    /// Posts word about existing work, of which a producer without an actor has none.
    pub fn post(&self, producer: ProducerId, input: Input) {
        if let Some(entry) = self.running.get(&producer) {
            entry.0.post(CacheInput::Session(input));
        }
    }

    pub fn reset(&self, error: &Error) {
        let reset = || CacheInput::Session(Input::Reset(error.clone()));
        self.running.iter().for_each(|entry| entry.0.post(reset()));
    }

    /// Whether every producer has been told all, and hung up on.
    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    /// Each actor answers with its number of claims, and its pulls.
    pub fn ask_status(&self, reply: ReplyTo<(usize, Vec<PullStatus>)>) {
        self.running.iter().for_each(|entry| entry.0.post(CacheInput::Status(reply.clone())));
    }
}

pub(crate) enum CacheInput {
    Job(u64, Input),
    Session(Input),
    Linked(Epoch, Links),
    Planned(Epoch, Arc<Plan>, Vec<Arc<Route>>),
    Status(ReplyTo<(usize, Vec<PullStatus>)>),
}

pub(crate) struct PlanCache {
    all: Arc<PlanCaches>,
    me: Me<Self>,
    producer: ProducerId,
    session: Session,
    last_job: u64,
    /// Dropping it abandons the handshake, and closes the links.
    connection: Option<Connection>,
    /// By pull and producer rank. Dropping a sender stops its read.
    reads: HashMap<PullId, HashMap<u32, oneshot::Sender<()>>>,
}

struct Connection {
    epoch: Epoch,
    links: Option<Links>,
    routes: Vec<Arc<Route>>,
    /// Dropping it abandons the task that dials, or that plans.
    task: oneshot::Sender<()>,
    /// The same for the task that fits the readers' layouts.
    fitting: Option<oneshot::Sender<()>>,
}

impl Behaviour for PlanCache {
    const NAME: &'static str = "plan_cache";

    /// Retires under the map's lock, so that no job is posted to an actor that has gone.
    fn rest(&mut self) {
        if self.session.is_down() {
            self.all.running.remove_if(&self.producer, |_, (_, job)| *job == self.last_job);
        }
    }
}

impl Supervised for PlanCache {
    type Input = CacheInput;
    type Effect = Effect;

    fn decide(&mut self, input: CacheInput) {
        let now = Instant::now();
        if let Some(input) = self.for_session(now, input) {
            self.session.handle(now, input);
        }
    }

    fn effects(&mut self) -> &mut Effects<Effect> {
        &mut self.session.effects
    }

    fn carry_out(&mut self, effect: Effect) -> Option<CacheInput> {
        let (CacheHandles { reaper, outlet, .. }, producer) = (&self.all.handles, self.producer);
        match effect {
            Effect::Dial(epoch) => self.dial(epoch),
            Effect::Plan(epoch, turn) => self.plan(epoch, turn),
            Effect::Fit(epoch, readers) => self.fit(epoch, readers),
            Effect::WarnOfNamesAlone => tracing::warn!(
                producer = %producer.address,
                "one side has no fingerprint, so only the models' names are compared; \
                 `require_fingerprint` would refuse that"
            ),
            Effect::HangUp => self.connection = None,
            Effect::Send(rank, request) => {
                self.links().get(rank as usize)?.send(Message::Request(request))
            }
            Effect::Seek(seek) => self.links().first()?.send(Message::Seek(seek)),
            Effect::Found(claim, readers) => self.all.take_over(claim, readers),
            Effect::Streams(pull) => outlet.streams(pull),
            Effect::Read(order) => self.read(order),
            Effect::StopReads(pull) => _ = self.reads.remove(&pull),
            Effect::Alarm(alarm) => reaper.set(alarm, |timer| Timer::Session(producer, timer)),
            Effect::Event(event) => outlet.emit(event),
            Effect::Settled(claim) => outlet.settle(claim),
        }
        None
    }

    /// The outlet knows the session's work. The producer lets go when it loses the links.
    fn recover(&mut self) {
        let CacheHandles { basics, outlet, .. } = &self.all.handles;
        let error = self.session.replace(Instant::now(), &basics.config);
        self.reads.clear();
        outlet.fail_work_with(self.producer, &error);
    }
}

impl PlanCache {
    fn new(all: Arc<PlanCaches>, me: Me<Self>, producer: ProducerId) -> Self {
        let config = &all.handles.basics.config;
        let session = Session::new(Instant::now(), config, all.rank, producer.address);
        Self { all, me, producer, session, last_job: 0, connection: None, reads: HashMap::new() }
    }

    fn for_session(&mut self, now: Instant, input: CacheInput) -> Option<Input> {
        let (connection, outlet) = (self.connection.as_mut(), &self.all.handles.outlet);
        match input {
            CacheInput::Job(number, input) => {
                self.last_job = number;
                let has_pull = |pull| outlet.producer_of(pull).is_some();
                Some(input).filter(|it| !it.is_stale(|claim| outlet.has_claim(claim), has_pull))
            }
            CacheInput::Session(input) => Some(input),
            CacheInput::Linked(epoch, links) => {
                let ranks = links.len() as u32;
                connection.filter(|it| it.epoch == epoch)?.links = Some(links);
                Some(Input::Linked(epoch, ranks))
            }
            CacheInput::Planned(epoch, plan, routes) => {
                connection.filter(|it| it.epoch == epoch)?.routes = routes;
                outlet.planned(self.producer);
                Some(Input::Planned(epoch, Ok(plan)))
            }
            CacheInput::Status(reply) => {
                let _ = reply.send((self.session.claim_count(), self.session.pulls(now)));
                None
            }
        }
    }

    fn links(&self) -> &[Link] {
        self.connection.as_ref().and_then(|it| it.links.as_deref()).unwrap_or_default()
    }

    /// Posts what `work` gives, unless the returned sender is dropped first.
    fn spawn(
        &self,
        work: impl Future<Output = CacheInput> + Send + 'static,
    ) -> oneshot::Sender<()> {
        let ((task, abandoned), me) = (oneshot::channel(), self.me.clone());
        self.all.handles.basics.spawn(async move {
            tokio::select! {
                biased;
                _ = abandoned => {}
                input = work => me.post(input),
            }
        });
        task
    }

    fn dial(&mut self, epoch: Epoch) {
        let (peers, producer, me) =
            (self.all.handles.peers.clone(), self.producer, self.me.clone());
        let hear = move |rank, heard| match heard {
            Ok(answer) => me.post(CacheInput::Session(Input::Answer(epoch, rank, answer))),
            Err(error) => me.post(CacheInput::Session(Input::Lost(epoch, error))),
        };
        let task = self.spawn(async move {
            match peers.reach_ranks(producer, hear).await {
                Ok(links) => CacheInput::Linked(epoch, links),
                Err(error) => CacheInput::Session(Input::Unreached(epoch, error)),
            }
        });
        self.connection =
            Some(Connection { epoch, links: None, routes: Vec::new(), task, fitting: None });
    }

    fn plan(&mut self, epoch: Epoch, turn: u32) {
        let (planner, links) = (self.all.handles.planner.clone(), self.links().to_vec());
        let task = self.spawn(async move {
            match planner.plan(&links, turn).await {
                Ok((plan, routes)) => CacheInput::Planned(epoch, Arc::new(plan), routes),
                Err(error) => CacheInput::Session(Input::Planned(epoch, Err(error))),
            }
        });
        if let Some(connection) = &mut self.connection {
            connection.task = task;
        }
    }

    fn fit(&mut self, epoch: Epoch, readers: Readers) {
        let (planner, links) = (self.all.handles.planner.clone(), self.links().to_vec());
        let task = self.spawn(async move {
            let fit = planner.fit(&links, readers.clone()).await;
            CacheInput::Session(Input::Fitted(epoch, readers, fit))
        });
        if let Some(connection) = &mut self.connection {
            connection.fitting = Some(task);
        }
    }

    fn read(&mut self, order: ReadOrder) {
        let CacheHandles { basics, reads, outlet, .. } = &self.all.handles;
        let (pull, rank) = (order.pull, order.rank);
        let route = self.connection.as_ref().and_then(|it| it.routes.get(rank as usize)).cloned();
        let Some((route, ending)) = route.zip(outlet.ending_of(pull)) else { return };
        let ((stop, stopped), reads, me) = (oneshot::channel(), reads.clone(), self.me.clone());
        // A second read could write after the first was confirmed. So a repeat of this effect stops
        // the first, which cannot have begun.
        self.reads.entry(pull).or_default().insert(rank, stop);
        basics.spawn_here(async move {
            let span = ending.span.clone();
            if let Some(outcome) = reads.read(&route, order, ending, stopped).instrument(span).await
            {
                me.post(CacheInput::Session(Input::ReadDone(pull, rank, outcome)));
            }
        });
    }
}

//! The actor, one per producer, that owns the links to it, the plan and the chosen transports.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use dashmap::DashMap;
use tokio::sync::oneshot;

use super::expiry_reaper::Timer;
use super::supervision::Behaviour;
use super::{Mailbox, ReplyTo};
use crate::ids::{Incarnation, PullId};
use crate::link::Link;
use crate::peer::{self, Route};
use crate::plan::Plan;
use crate::protocol::session::{Effect, Epoch, Input, ReadOrder, Session};
use crate::runtime::Runtime;
use crate::wire::Message;
use crate::{Error, ErrorKind, PullStatus, Ticket};

/// One incarnation of a producer instance. A restart at the same address is another producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ProducerId {
    pub address: SocketAddr,
    pub instance: Incarnation,
}

impl ProducerId {
    pub fn of(ticket: &Ticket) -> Self {
        Self { address: ticket.address(), instance: ticket.hold().instance }
    }
}

/// The running plan caches, each with the number of the last job that it was given.
#[derive(Default)]
pub(crate) struct PlanCaches(DashMap<ProducerId, (Mailbox<PlanCache>, u64)>);

impl PlanCaches {
    pub fn check_room(&self, producer: ProducerId, limit: usize) -> Result<(), Error> {
        if self.0.contains_key(&producer) || self.0.len() < limit {
            return Ok(());
        }
        let message = format!("this engine already deals with {limit} producers (`limits.peers`)");
        Err(Error::new(ErrorKind::Overloaded, message))
    }

    /// Posts new work, starting the producer's actor if need be.
    pub fn give(&self, runtime: &Arc<Runtime>, producer: ProducerId, input: Input) {
        let start =
            || (Mailbox::start(&runtime.actors.arbiter, Arc::downgrade(runtime), producer), 0);
        let mut entry = self.0.entry(producer).or_insert_with(start);
        entry.1 = runtime.next_number();
        entry.0.post(CacheInput::Job(entry.1, input));
    }

    /// Posts word about existing work, of which a producer without an actor has none.
    pub fn post(&self, producer: ProducerId, input: Input) {
        if let Some(entry) = self.0.get(&producer) {
            entry.0.post(CacheInput::Session(input));
        }
    }

    pub fn reset(&self, error: &Error) {
        self.0.iter().for_each(|it| it.0.post(CacheInput::Session(Input::Reset(error.clone()))));
    }

    /// Each actor answers with its number of claims, and its pulls.
    pub fn ask_status(&self, reply: &ReplyTo<(usize, Vec<PullStatus>)>) {
        self.0.iter().for_each(|it| it.0.post(CacheInput::Status(reply.clone())));
    }
}

#[derive(Clone)]
pub(crate) enum CacheInput {
    Job(u64, Input),
    Session(Input),
    Linked(Epoch, Arc<peer::Links>),
    Planned(Epoch, Arc<Plan>, Vec<Arc<Route>>),
    Status(ReplyTo<(usize, Vec<PullStatus>)>),
}

pub(crate) struct PlanCache {
    runtime: Arc<Runtime>,
    producer: ProducerId,
    session: Session,
    last_job: u64,
    /// Dropping it abandons the handshake, and closes the links.
    connection: Option<Connection>,
    /// Dropping a sender stops its read.
    reads: HashMap<PullId, Vec<oneshot::Sender<()>>>,
}

struct Connection {
    epoch: Epoch,
    links: Option<Arc<peer::Links>>,
    routes: Vec<Arc<Route>>,
    /// Dropping it abandons the task that dials, or that plans.
    task: oneshot::Sender<()>,
}

impl Behaviour for PlanCache {
    const NAME: &'static str = "plan_cache";
    type Args = ProducerId;
    type Input = CacheInput;

    fn new(runtime: Arc<Runtime>, producer: ProducerId) -> Self {
        let rank = runtime.setup.role.rank();
        let session = Session::new(Instant::now(), runtime.config(), rank, producer.address);
        Self { runtime, producer, session, last_job: 0, connection: None, reads: HashMap::new() }
    }

    fn handle(&mut self, input: CacheInput, me: &Mailbox<Self>) {
        let now = Instant::now();
        if let Some(input) = self.for_session(now, input) {
            self.session.handle(now, input);
        }
        while let Some(effect) = self.session.effects.pop_front() {
            self.carry_out(effect, me);
        }
        // Under the map's lock, so that no job is posted to an actor that has retired.
        if self.session.is_down() {
            let caches = &self.runtime.actors.plan_caches.0;
            caches.remove_if(&self.producer, |_, (_, last_job)| *last_job == self.last_job);
        }
    }
}

impl PlanCache {
    fn for_session(&mut self, now: Instant, input: CacheInput) -> Option<Input> {
        let connection = self.connection.as_mut();
        match input {
            CacheInput::Job(number, input) => {
                self.last_job = number;
                Some(input)
            }
            CacheInput::Session(input) => Some(input),
            CacheInput::Linked(epoch, links) => {
                let ranks = links.len() as u32;
                connection.filter(|it| it.epoch == epoch)?.links = Some(links);
                Some(Input::Linked(epoch, ranks))
            }
            CacheInput::Planned(epoch, plan, routes) => {
                connection.filter(|it| it.epoch == epoch)?.routes = routes;
                Some(Input::Planned(epoch, Ok(plan)))
            }
            CacheInput::Status(reply) => {
                let _ = reply.send((self.session.claim_count(), self.session.pulls(now)));
                None
            }
        }
    }

    fn links(&self) -> &[Link] {
        self.connection.as_ref().and_then(|it| it.links.as_deref()).map_or(&[], |links| links)
    }

    fn carry_out(&mut self, effect: Effect, me: &Mailbox<Self>) {
        let producer = self.producer;
        match effect {
            Effect::Dial(epoch) => self.dial(epoch, me.clone()),
            Effect::Plan(epoch, turn) => self.plan(epoch, turn, me.clone()),
            Effect::HangUp => self.connection = None,
            Effect::Send(rank, request) => {
                if let Some(link) = self.links().get(rank as usize) {
                    link.send(&Message::Request(request));
                }
            }
            Effect::Read(order) => self.read(order, me.clone()),
            Effect::StopReads(pull) => _ = self.reads.remove(&pull),
            Effect::Alarm(alarm) => {
                self.runtime.actors.reaper.set(alarm, |timer| Timer::Session(producer, timer));
            }
            Effect::Event(event) => self.runtime.outlet.emit(event),
            Effect::Settled(claim) => self.runtime.outlet.settle(claim),
        }
    }

    fn dial(&mut self, epoch: Epoch, me: Mailbox<Self>) {
        let (task, abandoned) = oneshot::channel();
        self.connection = Some(Connection { epoch, links: None, routes: Vec::new(), task });
        let (runtime, producer, listener) = (self.runtime.clone(), self.producer, me.clone());
        let hear = move |rank, heard| match heard {
            Ok(answer) => listener.post(CacheInput::Session(Input::Answer(epoch, rank, answer))),
            Err(error) => listener.post(CacheInput::Session(Input::Lost(epoch, error))),
        };
        self.runtime.spawn(async move {
            tokio::select! {
                _ = abandoned => {}
                links = peer::reach_ranks(&runtime, producer, hear) => me.post(match links {
                    Ok(links) => CacheInput::Linked(epoch, Arc::new(links)),
                    Err(error) => CacheInput::Session(Input::Lost(epoch, error)),
                }),
            }
        });
    }

    fn plan(&mut self, epoch: Epoch, turn: u32, me: Mailbox<Self>) {
        let (runtime, links) = (self.runtime.clone(), self.links().to_vec());
        let Some(connection) = &mut self.connection else { return };
        let abandoned;
        (connection.task, abandoned) = oneshot::channel();
        self.runtime.spawn(async move {
            tokio::select! {
                biased;
                _ = abandoned => {}
                planned = peer::plan(&runtime, &links, turn) => me.post(match planned {
                    Ok((plan, routes)) => CacheInput::Planned(epoch, Arc::new(plan), routes),
                    Err(error) => CacheInput::Session(Input::Planned(epoch, Err(error))),
                }),
            }
        });
    }

    fn read(&mut self, order: ReadOrder, me: Mailbox<Self>) {
        let (pull, rank) = (order.pull, order.rank);
        let route = self.connection.as_ref().and_then(|it| it.routes.get(rank as usize)).cloned();
        let Some((route, ending)) = route.zip(self.runtime.outlet.ending_of(pull)) else { return };
        let (stop, stopped) = oneshot::channel();
        self.reads.entry(pull).or_default().push(stop);
        let runtime = self.runtime.clone();
        self.runtime.spawn(async move {
            if let Some(outcome) = peer::read(&runtime, &route, order, ending, stopped).await {
                me.post(CacheInput::Session(Input::ReadDone(pull, rank, outcome)));
            }
        });
    }
}

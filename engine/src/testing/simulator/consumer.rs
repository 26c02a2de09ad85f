//! Simulated consumer processes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::Sabotage;
use super::reads::{Connection, TRANSPORTS};
use super::supervision::In;
use super::world::{Machines, Pid, Step, Timer, World, layout};
use crate::error::{Error, ErrorKind};
use crate::ids::{LinkId, ProducerId, PullId};
use crate::layout::Layout;
use crate::message::{Answer, Ask, Contents, Message, Request};
use crate::plan::{Fit, Plan};
use crate::protocol::Effects;
use crate::protocol::route::Route;
use crate::protocol::session::{Effect, Epoch, Input, Session};
use crate::protocol::supervised::Supervised;
use crate::shared::outlet::Outlet;
use crate::transport::GrantId;
use crate::types::{Event, Role};

pub(super) struct Consumer {
    pub rank: u32,
    pub ranks: u32,
    pub outlet: Outlet,
    /// Whether it asks as one of wire version 1 does: for no pass, and for offers whole.
    is_old: bool,
    sessions: BTreeMap<ProducerId, Dealings>,
    pub routes: BTreeMap<LinkId, Route<Connection>>,
    pub stopped: BTreeSet<PullId>,
    ended: BTreeSet<PullId>,
}

struct Dealings {
    session: Session,
    epoch: Option<Epoch>,
    links: Vec<LinkId>,
}

impl Consumer {
    pub fn is_empty(&self, now: Instant) -> bool {
        let idle =
            |it: &Dealings| it.session.claim_count() == 0 && it.session.pulls(now).is_empty();
        self.sessions.values().all(idle)
    }
}

impl World<'_> {
    pub fn start_consumer(&mut self, instance: usize, rank: u32, ranks: u32) -> Pid {
        let outlet = Outlet::new(Role::Solo, self.config.limits, self.host.telemetry.clone());
        let (sessions, routes, stopped, ended) = Default::default();
        let is_old = self.chance(15);
        let consumer = Consumer { rank, ranks, outlet, is_old, sessions, routes, stopped, ended };
        self.spawn(instance, |_, _| Machines::Consumer(Box::new(consumer)))
    }

    pub fn consumer(&mut self, pid: Pid) -> &mut Consumer {
        let Machines::Consumer(consumer) = &mut self.processes[pid].role else { unreachable!() };
        consumer
    }

    fn dealings(&mut self, pid: Pid, producer: ProducerId) -> &mut Dealings {
        let now = self.clock(pid);
        let Machines::Consumer(consumer) = &mut self.processes[pid].role else { unreachable!() };
        consumer.sessions.entry(producer).or_insert_with(|| Dealings {
            session: Session::new(now, &self.config, consumer.rank, producer.address),
            epoch: None,
            links: Vec::new(),
        })
    }

    pub fn drive_session(&mut self, pid: Pid, producer: ProducerId, input: Input) {
        self.supervise(pid, input, producer);
        self.take_events(pid);
    }

    pub fn dial(&mut self, pid: Pid, producer: ProducerId, epoch: Epoch) {
        if self.dealings(pid, producer).epoch != Some(epoch) {
            return;
        }
        let listener = Pid::from(producer.address.port());
        let scheduler = &self.processes[listener];
        let ranks = match producer.is_known() {
            true => self.instances[scheduler.instance].published.clone(),
            false => Some(vec![listener]),
        };
        let input = match ranks.filter(|_| scheduler.alive) {
            Some(ranks) if ranks.iter().all(|&rank| self.processes[rank].alive) => {
                let links: Vec<_> = ranks.iter().map(|&rank| self.links.open(pid, rank)).collect();
                let route = |link: &LinkId| (*link, Route::new([false; TRANSPORTS], true));
                self.consumer(pid).routes.extend(links.iter().map(route));
                self.dealings(pid, producer).links = links;
                Input::Linked(epoch, ranks.len() as u32)
            }
            // A scheduler makes its callers wait a while for ranks that have not joined.
            None if self.weather.calm || self.chance(70) => {
                return self.later(50, pid, Step::Dial(producer, epoch));
            }
            _ => Input::Unreached(epoch, Error::new(ErrorKind::PeerLost, "unreachable")),
        };
        self.drive_session(pid, producer, input);
    }

    fn layouts_of(&mut self, pid: Pid, producer: ProducerId) -> Vec<Layout> {
        let sources = self.dealings(pid, producer).links.len() as u32;
        (0..sources).map(|it| (*layout(it, sources)).clone()).collect()
    }

    fn plan(&mut self, pid: Pid, producer: ProducerId, epoch: Epoch) {
        let &mut Consumer { rank, ranks, .. } = self.consumer(pid);
        let remote = self.layouts_of(pid, producer);
        let plan = Plan::new(&layout(rank, ranks), rank, ranks, &remote).map(Arc::new);
        self.later(
            self.weather.delay_ms,
            pid,
            Step::Session(producer, Input::Planned(epoch, plan)),
        );
    }

    fn ask(&mut self, pid: Pid, producer: ProducerId, rank: u32, mut request: Request) {
        let Some(&link) = self.dealings(pid, producer).links.get(rank as usize) else { return };
        match (request.ask, self.consumer(pid).is_old) {
            (Ask::Reserve(attempt), true) => request.ask = Ask::Claim(attempt),
            (Ask::Follow(reader), true) => request.ask = Ask::Read(reader),
            (Ask::Use(..), _) => self.count("read", "under a pass"),
            _ => {}
        }
        self.send(pid, link, Message::Request(request));
        if let (Some(Sabotage::NoGrant), Ask::Read(reader) | Ask::Follow(reader)) =
            (self.sabotage, request.ask)
        {
            let Contents { blocks, attachment } = self.host.offers[&request.hold].contents.clone();
            let (pull, grant) = (reader.pull, GrantId(u64::MAX));
            let forged = Answer::Granted { pull, grant, blocks, fingerprint: None, attachment };
            self.later(0, pid, Step::Receive(link, Message::Answer(forged)));
        }
    }

    /// An answer on a link, or the loss of it.
    pub fn hear(&mut self, pid: Pid, link: LinkId, heard: Result<Answer, ()>) {
        let found = self.consumer(pid).sessions.iter().find_map(|(producer, dealings)| {
            let rank = dealings.links.iter().position(|it| *it == link)?;
            Some((*producer, dealings.epoch?, rank as u32))
        });
        let Some((producer, epoch, rank)) = found else { return };
        let input = match heard {
            Ok(mut answer) => {
                if let Answer::Granted { fingerprint, .. } = &mut answer {
                    fingerprint.take_if(|_| self.sabotage == Some(Sabotage::NoFingerprint));
                }
                Input::Answer(epoch, rank, answer)
            }
            Err(()) => Input::Lost(epoch, Error::new(ErrorKind::PeerLost, "the link broke")),
        };
        self.drive_session(pid, producer, input);
    }
}

impl Supervised for In<'_, '_, ProducerId> {
    type Input = Input;
    type Effect = Effect;

    fn decide(&mut self, input: Input) {
        let (now, outlet) = (self.world.clock(self.pid), &self.world.consumer(self.pid).outlet);
        if input
            .is_stale(|claim| outlet.has_claim(claim), |pull| outlet.producer_of(pull).is_some())
        {
            return;
        }
        self.world.dealings(self.pid, self.actor).session.handle(now, input);
    }

    fn effects(&mut self) -> &mut Effects<Effect> {
        &mut self.world.dealings(self.pid, self.actor).session.effects
    }

    fn carry_out(&mut self, effect: Effect) -> Option<Input> {
        let (world, pid, producer) = (&mut *self.world, self.pid, self.actor);
        match effect {
            // In an engine, each of these replaces the task of its first time before that has run.
            Effect::Dial(_) | Effect::Plan(..) | Effect::Fit(..) | Effect::Read(_)
                if self.is_repeat => {}
            Effect::Dial(epoch) => {
                world.dealings(pid, producer).epoch = Some(epoch);
                world.later(world.weather.delay_ms, pid, Step::Dial(producer, epoch));
            }
            Effect::Plan(epoch, _) => world.plan(pid, producer, epoch),
            Effect::Fit(epoch, readers) => {
                let fit = Fit::of_all(&readers, &world.layouts_of(pid, producer));
                let fitted = Step::Session(producer, Input::Fitted(epoch, readers, fit));
                world.later(world.weather.delay_ms, pid, fitted);
            }
            Effect::WarnOfNamesAlone | Effect::Streams(_) => {}
            Effect::HangUp => {
                let dealings = world.dealings(pid, producer);
                dealings.epoch = None;
                std::mem::take(&mut dealings.links).into_iter().for_each(|it| world.close(pid, it));
            }
            Effect::Send(rank, request) => world.ask(pid, producer, rank, request),
            Effect::Seek(seek) => {
                let link = *world.dealings(pid, producer).links.first()?;
                world.send(pid, link, Message::Seek(seek));
            }
            Effect::Found(claim, readers) => {
                let tell = |input| Step::Session(claim.ticket.producer(), input);
                world.later(0, pid, tell(Input::Claim(claim.clone(), readers)));
                if !world.consumer(pid).outlet.found(&claim) {
                    world.later(0, pid, tell(Input::Release(claim.id)));
                }
            }
            Effect::Read(order) => {
                let link = *world.dealings(pid, producer).links.get(order.rank as usize)?;
                world.begin_read(pid, producer, link, order);
            }
            Effect::StopReads(pull) => _ = world.consumer(pid).stopped.insert(pull),
            Effect::Alarm(alarm) => world.set(pid, alarm, |it| Timer::Session(producer, it)),
            Effect::Event(event) => {
                if let Event::Pulled { pull, .. } | Event::Failed { pull, .. } = event
                    && !world.consumer(pid).ended.insert(pull)
                    && !self.is_repeat
                {
                    world.violate(2, format_args!("{pull:?} ended twice"));
                }
                world.consumer(pid).outlet.emit(event);
            }
            Effect::Settled(claim) => world.consumer(pid).outlet.settle(claim),
        }
        None
    }

    fn recover(&mut self) {
        let (now, config) = (self.world.clock(self.pid), self.world.config.clone());
        let error = self.world.dealings(self.pid, self.actor).session.replace(now, &config);
        self.world.consumer(self.pid).outlet.fail_work_with(self.actor, &error);
    }
}

//! Simulated consumer processes, and the transports that copy for them a byte at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::Sabotage;
use super::world::{Happening, Machines, Pid, Step, Timer, World, layout};
use crate::actors::ProducerId;
use crate::ids::{LinkId, PullId};
use crate::plan::Plan;
use crate::protocol::session::{Delivery, Effect, Epoch, Input, ReadOrder, Session};
use crate::runtime::outlet::{Ending, Outlet};
use crate::transport::GrantId;
use crate::wire::{Answer, Ask, Message, Request};
use crate::{Error, ErrorKind, Event, Role};

pub(super) struct Consumer {
    pub rank: u32,
    pub ranks: u32,
    pub outlet: Outlet,
    sessions: BTreeMap<ProducerId, Dealings>,
    stopped: BTreeSet<PullId>,
    ended: BTreeSet<PullId>,
}

struct Dealings {
    session: Session,
    epoch: Option<Epoch>,
    links: Vec<LinkId>,
}

/// A read in progress.
pub(super) struct Copying {
    producer: ProducerId,
    link: LinkId,
    order: ReadOrder,
    /// Source and target of the bytes that are left.
    bytes: Vec<(u64, u64)>,
    under_grant: bool,
    pace_ms: u64,
    _ending: Arc<Ending>,
}

impl std::fmt::Debug for Copying {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} over {:?}, {} bytes left", self.order.pull, self.link, self.bytes.len())
    }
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
        let (sessions, stopped, ended) = Default::default();
        let consumer = Consumer { rank, ranks, outlet, sessions, stopped, ended };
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
        let now = self.clock(pid);
        self.dealings(pid, producer).session.handle(now, input);
        while let Some(effect) = self.dealings(pid, producer).session.effects.pop_front() {
            match effect {
                Effect::Dial(epoch) => {
                    self.dealings(pid, producer).epoch = Some(epoch);
                    self.later(self.weather.delay_ms, pid, Step::Dial(producer, epoch));
                }
                Effect::Plan(epoch, _) => self.plan(pid, producer, epoch),
                Effect::HangUp => {
                    let dealings = self.dealings(pid, producer);
                    dealings.epoch = None;
                    std::mem::take(&mut dealings.links)
                        .into_iter()
                        .for_each(|it| self.close(pid, it));
                }
                Effect::Send(rank, request) => self.ask(pid, producer, rank, request),
                Effect::Read(order) => self.begin_copy(pid, producer, order),
                Effect::StopReads(pull) => _ = self.consumer(pid).stopped.insert(pull),
                Effect::Alarm(alarm) => self.set(pid, alarm, |it| Timer::Session(producer, it)),
                Effect::Event(event) => {
                    if let Event::Pulled { pull, .. } | Event::Failed { pull, .. } = event
                        && !self.consumer(pid).ended.insert(pull)
                    {
                        self.violate(2, format_args!("{pull:?} ended twice"));
                    }
                    self.consumer(pid).outlet.emit(event);
                }
                Effect::Settled(claim) => self.consumer(pid).outlet.settle(claim),
            }
        }
        self.take_events(pid);
    }

    pub fn dial(&mut self, pid: Pid, producer: ProducerId, epoch: Epoch) {
        if self.dealings(pid, producer).epoch != Some(epoch) {
            return;
        }
        let scheduler = &self.processes[producer.instance.0 as usize];
        let ranks =
            self.instances[scheduler.instance].published.clone().filter(|_| scheduler.alive);
        let input = match ranks {
            Some(ranks) if ranks.iter().all(|&rank| self.processes[rank].alive) => {
                let links = ranks.iter().map(|&rank| self.links.open(pid, rank)).collect();
                self.dealings(pid, producer).links = links;
                Input::Linked(epoch, ranks.len() as u32)
            }
            // A scheduler makes its callers wait a while for ranks that have not joined.
            None if self.weather.calm || self.chance(70) => {
                return self.later(50, pid, Step::Dial(producer, epoch));
            }
            _ => Input::Lost(epoch, Error::new(ErrorKind::PeerLost, "unreachable")),
        };
        self.drive_session(pid, producer, input);
    }

    fn plan(&mut self, pid: Pid, producer: ProducerId, epoch: Epoch) {
        let sources = self.dealings(pid, producer).links.len() as u32;
        let &mut Consumer { rank, ranks, .. } = self.consumer(pid);
        let remote: Vec<_> = (0..sources).map(|it| (*layout(it, sources)).clone()).collect();
        let plan = Plan::new(&layout(rank, ranks), rank, ranks, &remote).map(Arc::new);
        self.later(
            self.weather.delay_ms,
            pid,
            Step::Session(producer, Input::Planned(epoch, plan)),
        );
    }

    fn ask(&mut self, pid: Pid, producer: ProducerId, rank: u32, request: Request) {
        let link = self.dealings(pid, producer).links[rank as usize];
        self.send(pid, link, Message::Request(request));
        if let (Some(Sabotage::NoGrant), Ask::Read(reader)) = (self.sabotage, request.ask) {
            let blocks = self.host.blocks_of(request.hold);
            let forged = Answer::Granted { pull: reader.pull, grant: GrantId(u64::MAX), blocks };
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
            Ok(answer) => Input::Answer(epoch, rank, answer),
            Err(()) => Input::Lost(epoch, Error::new(ErrorKind::PeerLost, "the link broke")),
        };
        self.drive_session(pid, producer, input);
    }

    fn begin_copy(&mut self, pid: Pid, producer: ProducerId, order: ReadOrder) {
        let Some(_ending) = self.consumer(pid).outlet.ending_of(order.pull) else { return };
        let mut bytes: Vec<_> = (order.transfer.runs())
            .flat_map(|run| {
                (0..run.bytes).map(move |n| (run.source.offset + n, run.target.offset + n))
            })
            .collect();
        self.rng.shuffle(&mut bytes);
        let link = self.dealings(pid, producer).links[order.rank as usize];
        let under_grant =
            matches!(self.sabotage, None | Some(Sabotage::NoDrain)) && self.rng.bool();
        let pace_ms = if !self.weather.calm && self.chance(20) { 400 } else { 5 };
        let copying = Copying { producer, link, order, bytes, under_grant, pace_ms, _ending };
        self.later(pace_ms, pid, Step::Copy(Box::new(copying)));
    }

    pub fn copy(&mut self, pid: Pid, mut copying: Copying) {
        let Copying { producer, link, under_grant, pace_ms, .. } = copying;
        let ReadOrder { pull, rank, grant, .. } = copying.order;
        let source = self.links.listener(link);
        let now = self.clock(source);
        let broken = !self.processes[source].alive || (!self.weather.calm && self.chance(1));

        // A transport takes a while to notice that it was stopped.
        let outcome = if self.consumer(pid).stopped.contains(&pull) && self.rng.bool() {
            None
        } else if broken || (under_grant && !self.rank(source).serves(now, grant, link)) {
            Some(Err(Error::new(ErrorKind::Transport, "the read broke")))
        } else if let Some((from, to)) = copying.bytes.pop() {
            let byte = self.rank(source).memory[from as usize];
            self.write(pull, to, byte);
            let until = self.within(pace_ms);
            if under_grant {
                self.rank(source).copy_until(grant, until);
            }
            return self.at(until, Happening::In(pid, Step::Copy(Box::new(copying))));
        } else {
            let seen_on_board = self.rng.bool() && self.rank(source).serves(now, grant, link);
            let confirmed =
                under_grant || seen_on_board || self.sabotage == Some(Sabotage::NoConfirmation);
            Some(Ok(Delivery { transport: "simulated".into(), path: None, confirmed }))
        };
        drop(copying);
        match outcome {
            Some(outcome) => {
                self.drive_session(pid, producer, Input::ReadDone(pull, rank, outcome))
            }
            None => self.take_events(pid),
        }
    }
}

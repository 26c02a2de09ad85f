//! Links that delay, lose, repeat and reorder, and whose ends learn of a break at different times.

use std::time::Duration;

use super::world::{Happening, Machines, PEER_TIMEOUT_MS, Pid, Step, World};
use crate::ids::LinkId;
use crate::message::Message;
use crate::protocol::{keys, ledger, roster};

/// How bad one run is. In a calm one, each link delivers everything once and in order, as TCP does.
pub(super) struct Weather {
    pub calm: bool,
    pub delay_ms: u64,
    pub has_panics: bool,
    loss_percent: u32,
    repeat_percent: u32,
    reorders: bool,
}

impl Weather {
    pub fn draw(rng: &mut fastrand::Rng) -> Self {
        let calm = rng.u32(..4) == 0;
        let mut maybe = |most| if calm || rng.bool() { 0 } else { rng.u32(1..=most) };
        let (loss_percent, repeat_percent, reorders) = (maybe(10), maybe(30), maybe(1) == 1);
        let has_panics = rng.u32(..4) == 0;
        Self { calm, has_panics, delay_ms: rng.u64(1..=40), loss_percent, repeat_percent, reorders }
    }
}

#[derive(Default)]
pub(super) struct Links(Vec<Link>);

struct Link {
    ends: [End; 2],
    broken: bool,
}

struct End {
    pid: Pid,
    closed: bool,
    last_arrival: Duration,
}

impl Links {
    pub fn open(&mut self, dialler: Pid, listener: Pid) -> LinkId {
        let end = |pid| End { pid, closed: false, last_arrival: Duration::ZERO };
        self.0.push(Link { ends: [end(dialler), end(listener)], broken: false });
        LinkId(self.0.len() as u64 - 1)
    }

    pub fn listener(&self, link: LinkId) -> Pid {
        self.0[link.0 as usize].ends[1].pid
    }

    pub fn of(&self, pid: Pid) -> Vec<LinkId> {
        let touches = |link: &Link| !link.broken && link.ends.iter().any(|end| end.pid == pid);
        (0..).zip(&self.0).filter(|(_, link)| touches(link)).map(|(id, _)| LinkId(id)).collect()
    }

    /// The end at `pid`, then the other.
    fn ends(&mut self, link: LinkId, pid: Pid) -> (&mut End, &mut End) {
        let [first, second] = &mut self.0[link.0 as usize].ends;
        if first.pid == pid { (first, second) } else { (second, first) }
    }
}

impl World<'_> {
    pub fn send(&mut self, from: Pid, link: LinkId, message: Message) {
        if self.links.0[link.0 as usize].broken
            || self.links.ends(link, from).0.closed
            || self.chance(self.weather.loss_percent)
        {
            return;
        }
        if self.chance(self.weather.repeat_percent) {
            let to = self.links.ends(link, from).1.pid;
            self.later(10 * self.weather.delay_ms, to, Step::Receive(link, message.clone()));
        }
        self.transmit(from, link, Step::Receive(link, message));
    }

    fn transmit(&mut self, from: Pid, link: LinkId, step: Step) {
        let mut arrival = self.within(self.weather.delay_ms);
        let (_, far) = self.links.ends(link, from);
        if !self.weather.reorders {
            arrival = arrival.max(far.last_arrival);
        }
        far.last_arrival = arrival;
        let to = far.pid;
        self.at(arrival, Happening::In(to, step));
    }

    /// Hangs up, after what has been sent.
    pub fn close(&mut self, from: Pid, link: LinkId) {
        self.links.ends(link, from).0.closed = true;
        self.transmit(from, link, Step::NoticeLoss(link));
    }

    pub fn cut(&mut self, id: LinkId) {
        let link = &mut self.links.0[id.0 as usize];
        link.broken = true;
        for pid in [link.ends[0].pid, link.ends[1].pid] {
            let unaware_ms = if self.rng.bool() { 5 } else { 3 * PEER_TIMEOUT_MS };
            self.later(unaware_ms, pid, Step::NoticeLoss(id));
        }
    }

    pub fn receive(&mut self, pid: Pid, link: LinkId, message: Message) {
        if self.links.ends(link, pid).0.closed {
            return;
        }
        match message {
            Message::Request(request) if self.host.directory_links.contains(&link) => {
                self.give_up(request.hold);
            }
            Message::Request(request) => {
                self.drive_ledger(pid, ledger::Input::Request(link, request))
            }
            Message::List(listing) => self.drive_keys(pid, keys::Input::List(link, listing)),
            Message::Order(order) => self.drive_ledger(pid, ledger::Input::Order(link, order)),
            Message::Report(report) => self.drive_roster(pid, roster::Input::Report(link, report)),
            Message::Seek(seek) => self.drive_keys(pid, keys::Input::Seek(link, seek)),
            Message::Answer(answer) => self.hear(pid, link, Ok(answer)),
            other => unreachable!("no machine sends {other:?}"),
        }
    }

    pub fn notice_loss(&mut self, pid: Pid, link: LinkId) {
        if std::mem::replace(&mut self.links.ends(link, pid).0.closed, true) {
            return;
        }
        if self.processes[pid].keys.is_some() {
            self.drive_keys(pid, keys::Input::LinkLost(link));
        }
        match self.processes[pid].role {
            _ if self.host.directory_links.contains(&link) => {}
            Machines::Scheduler(_) => self.drive_roster(pid, roster::Input::LinkLost(link)),
            Machines::Consumer(_) => self.hear(pid, link, Err(())),
            Machines::Rank(_) => {
                self.drive_ledger(pid, ledger::Input::LinkLost(link));
                if self.links.listener(link) != pid {
                    self.later(50, pid, Step::Join);
                }
            }
        }
    }
}

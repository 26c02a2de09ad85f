//! A pull's course: ask each source for a grant, read, and have the grants confirmed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::{Delivery, Effect, Grant, Links, Planning, ReadOrder, Session, Timer};
use crate::error::{Error, ErrorKind};
use crate::ids::{ClaimId, PullId};
use crate::message::{Ask, Reader, Request};
use crate::protocol::Alarm;
use crate::transport::GrantId;
use crate::types::{Event, Pull, PullStatus};

pub(super) struct OpenPull {
    pull: Arc<Pull>,
    reader: Reader,
    issued_at: Instant,
    stage: Stage,
    /// The producer ranks whose bytes are not yet known to be right.
    sources: BTreeMap<u32, Source>,
    /// When it first asked for what it awaits: grants, or their confirmation.
    asked_at: Instant,
    bytes: u64,
    transports: BTreeSet<Arc<str>>,
    paths: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Connecting,
    Reading,
    /// Every rank has been told that this reader is done.
    Confirming,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// With the last time that the rank was known to be dealing with it.
    Asked(Instant),
    Reading(GrantId),
    Unconfirmed(GrantId),
}

impl OpenPull {
    pub fn status(&self, now: Instant, producer: SocketAddr) -> PullStatus {
        let stage = match self.stage {
            Stage::Connecting => "connecting",
            Stage::Reading if self.awaits_answer() => "asking",
            Stage::Reading => "reading",
            Stage::Confirming => "confirming",
        };
        let request = self.pull.claim.request.clone();
        PullStatus { request, producer, stage: stage.into(), age: now - self.issued_at }
    }

    fn awaits_answer(&self) -> bool {
        self.stage == Stage::Confirming || self.ungranted().next().is_some()
    }

    fn ungranted(&self) -> impl Iterator<Item = (u32, Instant)> {
        self.sources.iter().filter_map(|(&rank, source)| match *source {
            Source::Asked(heard_at) => Some((rank, heard_at)),
            Source::Reading(_) | Source::Unconfirmed(_) => None,
        })
    }

    fn request(&self, ask: Ask) -> Request {
        Request::new(&self.pull.claim.ticket, ask)
    }
}

impl Session {
    pub(super) fn pull(&mut self, now: Instant, id: PullId, pull: Arc<Pull>) {
        let reader = Reader { attempt: pull.claim.attempt(), rank: self.rank, pull: id };
        self.pulls.entry(id).or_insert(OpenPull {
            pull,
            reader,
            issued_at: now,
            stage: Stage::Connecting,
            sources: BTreeMap::new(),
            asked_at: now,
            bytes: 0,
            transports: BTreeSet::new(),
            paths: BTreeSet::new(),
        });
        self.dial();
        self.start(now, id);
    }

    pub(super) fn start_pulls(&mut self, now: Instant) {
        self.pulls
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.start(now, id));
    }

    fn start(&mut self, now: Instant, id: PullId) {
        let Links::Up { plan: planning, .. } = &mut self.links else { return };
        let Some(open) = self.pulls.get_mut(&id).filter(|it| it.stage == Stage::Connecting) else {
            return;
        };
        let plan = match planning {
            Planning::Done(Ok(plan)) => plan,
            Planning::Done(Err(error)) => {
                let error = error.clone();
                return self.fail_pull(id, error);
            }
            Planning::Asked => return,
            Planning::NotAsked => {
                *planning = Planning::Asked;
                // Instances start at different replicas, and the ranks of one take turns from there.
                let first_turn = u32::from(open.pull.claim.id.instance.0 as u16);
                return self.effects.push_back(Effect::Plan(self.epoch, first_turn + self.rank));
            }
        };
        if open.pull.claim.fingerprint.is_none()
            && let Err(error) = plan.fit.check_names()
        {
            return self.fail_pull(id, error);
        }
        let sources = plan.sources(&open.pull.wanted);
        open.sources.extend(sources.iter().map(|&rank| (rank, Source::Asked(now))));
        open.stage = Stage::Reading;
        self.ask(id, &sources);
        self.await_answers(now, id);
        self.advance(now, id);
    }

    /// Asks each source for its grant, unless the claim has done so.
    fn ask(&mut self, id: PullId, sources: &[u32]) {
        let Some(pull) = self.pulls.get(&id).map(|open| open.pull.clone()) else { return };
        let ahead = self.take_ahead(&pull.claim);
        let Some(open) = self.pulls.get_mut(&id) else { return };
        if ahead.is_some() {
            open.reader = pull.claim.reader_ahead();
            self.heirs.insert(open.reader.pull, id);
        }
        let mut grants = ahead.map(|ahead| ahead.grants).unwrap_or_default();
        let read = open.request(Ask::Read(open.reader));
        let unasked = sources.iter().filter(|rank| !grants.contains_key(rank));
        self.effects.extend(unasked.map(|&rank| Effect::Send(rank, read)));
        for &rank in sources {
            if let Some(grant) = grants.remove(&rank).flatten() {
                self.granted(id, rank, grant);
            }
        }
    }

    fn await_answers(&mut self, now: Instant, id: PullId) {
        let Some(open) = self.pulls.get_mut(&id) else { return };
        open.asked_at = now;
        let due = Some(now + self.peer_timeout / 2);
        self.effects.push_back(Effect::Alarm(Alarm(Timer::Unanswered(id), due)));
    }

    /// Asks again for grants that are late. A rank that is still computing the KV then says so.
    pub(super) fn check_answered(&mut self, now: Instant, id: PullId) {
        let Some(open) = self.pulls.get(&id).filter(|open| open.awaits_answer()) else { return };
        let heard_at = open.ungranted().map(|(_, heard_at)| heard_at).min();
        let answer_by = heard_at.unwrap_or(open.asked_at) + self.peer_timeout;
        let ready_by = open.asked_at + self.device_timeout.max(self.peer_timeout);
        if answer_by <= now {
            return self.fail_pull(id, self.unanswered("pull"));
        }
        if ready_by <= now {
            let message = format!(
                "{} did not finish computing the KV within {:?} (`device_timeout`)",
                self.producer, self.device_timeout
            );
            return self.fail_pull(id, Error::new(ErrorKind::Device, message));
        }
        let read = open.request(Ask::Read(open.reader));
        self.effects.extend(open.ungranted().map(|(rank, _)| Effect::Send(rank, read)));
        self.overdue.insert((open.pull.claim.id, id));
        let due = (now + self.peer_timeout / 2).min(answer_by).min(ready_by);
        self.effects.push_back(Effect::Alarm(Alarm(Timer::Unanswered(id), Some(due))));
    }

    /// A rank that keeps a claim, and has not granted its pull, is waiting for its device.
    pub(super) fn still_computing(&mut self, now: Instant, claim: ClaimId, rank: u32) {
        for (_, id) in self.overdue.range((claim, PullId(0))..=(claim, PullId(u64::MAX))) {
            let source = self.pulls.get_mut(id).and_then(|open| open.sources.get_mut(&rank));
            if let Some(Source::Asked(heard_at)) = source {
                *heard_at = now;
            }
        }
    }

    pub(super) fn granted(&mut self, id: PullId, rank: u32, grant: Grant) {
        let Links::Up { plan: Planning::Done(Ok(plan)), .. } = &self.links else { return };
        let asked = |open: &&OpenPull| matches!(open.sources.get(&rank), Some(Source::Asked(_)));
        let Some(open) = self.pulls.get(&id).filter(asked) else { return };
        let (request, plan) = (open.pull.clone(), plan.clone());
        // A pull need not wait for its claim's verdict, so it makes its own.
        let proviso = self.compare(request.claim.fingerprint.as_ref(), grant.fingerprint.as_ref());
        if let Err(error) = proviso.and_then(|proviso| proviso.check(&plan.fit)) {
            return self.fail_pull(id, error);
        }
        let Grant { id: grant, blocks: offered, .. } = grant;
        self.pulls.get_mut(&id).map(|open| open.sources.insert(rank, Source::Reading(grant)));
        let order = ReadOrder { pull: id, rank, grant, request, plan, offered };
        self.effects.push_back(Effect::Read(order));
    }

    pub(super) fn read_done(
        &mut self,
        now: Instant,
        id: PullId,
        rank: u32,
        outcome: Result<Delivery, Error>,
    ) {
        let Some(open) = self.pulls.get_mut(&id) else { return };
        let Some(&Source::Reading(grant)) = open.sources.get(&rank) else { return };
        let Delivery { bytes, transport, path, confirmed } = match outcome {
            Ok(delivery) => delivery,
            Err(error) => return self.fail_pull(id, error),
        };
        open.bytes += bytes;
        open.transports.insert(transport);
        open.paths.extend(path);
        if confirmed {
            open.sources.remove(&rank);
        } else {
            open.sources.insert(rank, Source::Unconfirmed(grant));
        }
        self.advance(now, id);
    }

    pub(super) fn lasted(&mut self, now: Instant, id: PullId, rank: u32) {
        if let Some(open) = self.pulls.get_mut(&id).filter(|it| it.stage == Stage::Confirming) {
            open.sources.remove(&rank);
            self.advance(now, id);
        }
    }

    fn advance(&mut self, now: Instant, id: PullId) {
        let (Some(ranks), Some(open)) = (self.ranks(), self.pulls.get_mut(&id)) else { return };
        let unconfirmed = |source: &Source| match source {
            Source::Unconfirmed(grant) => Some(*grant),
            Source::Asked(_) | Source::Reading(_) => None,
        };
        if open.stage == Stage::Reading && open.sources.values().all(|it| unconfirmed(it).is_some())
        {
            open.stage = Stage::Confirming;
            for rank in 0..ranks {
                let confirm = open.sources.get(&rank).and_then(unconfirmed);
                let done = Ask::Done { reader: open.reader, loaded: true, confirm };
                self.effects.push_back(Effect::Send(rank, open.request(done)));
            }
            self.await_answers(now, id);
        }
        if self.pulls.get(&id).is_some_and(|open| open.sources.is_empty())
            && let Some(open) = self.forget_pull(id)
        {
            self.effects.push_back(Effect::Event(Event::Pulled {
                request: open.pull.claim.request.clone(),
                pull: id,
                bytes: open.bytes,
                transport: joined(&open.transports).unwrap_or_else(|| "none".into()),
                path: joined(&open.paths),
                elapsed: now - open.issued_at,
            }));
        }
    }

    /// The event is issued at once. The engine's outlet holds it back until the reads have stopped.
    pub(super) fn fail_pull(&mut self, id: PullId, error: Error) {
        let Some(open) = self.forget_pull(id) else { return };
        if open.stage != Stage::Confirming {
            let done = Ask::Done { reader: open.reader, loaded: false, confirm: None };
            self.tell_all(open.request(done));
        }
        let request = open.pull.claim.request.clone();
        self.effects.push_back(Effect::Event(Event::Failed { request, pull: id, error }));
    }

    fn forget_pull(&mut self, id: PullId) -> Option<OpenPull> {
        let open = self.pulls.remove(&id)?;
        self.heirs.remove(&open.reader.pull);
        self.overdue.remove(&(open.pull.claim.id, id));
        let timer = Effect::Alarm(Alarm(Timer::Unanswered(id), None));
        self.effects.extend([Effect::StopReads(id), timer]);
        Some(open)
    }
}

fn joined(names: &BTreeSet<impl AsRef<str>>) -> Option<String> {
    let names: Vec<_> = names.iter().map(AsRef::as_ref).collect();
    (!names.is_empty()).then(|| names.join("+"))
}

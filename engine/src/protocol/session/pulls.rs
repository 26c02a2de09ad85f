//! A pull's course: ask each source for a grant, read, and have the grants confirmed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::source::{Grant, Source};
use super::{Delivery, Effect, Links, Planning, ReadOrder, Session, Timer};
use crate::error::{Error, ErrorKind};
use crate::ids::{ClaimId, PullId};
use crate::message::{Ask, Reader, Request};
use crate::plan::Plan;
use crate::protocol::Alarm;
use crate::transport::GrantId;
use crate::types::{Event, Fingerprint, Pass, Pull, PullStatus};

pub(super) struct OpenPull {
    pull: Arc<Pull>,
    reader: Reader,
    issued_at: Instant,
    stage: Stage,
    /// The producer ranks whose bytes are not yet known to be right.
    sources: BTreeMap<u32, Source>,
    /// When it began to wait for what it awaits: wider grants, or their confirmation.
    asked_at: Instant,
    bytes: u64,
    transports: BTreeSet<Arc<str>>,
    paths: BTreeSet<String>,
    attachment: Option<Arc<[u8]>>,
    is_streamed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Connecting,
    Reading,
    /// Every rank has been told that this reader is done.
    Confirming,
}

impl OpenPull {
    pub fn status(&self, now: Instant, producer: SocketAddr) -> PullStatus {
        let stage = match self.stage {
            Stage::Connecting => "connecting",
            Stage::Reading if self.ungranted().next().is_some() => "asking",
            Stage::Reading => "reading",
            Stage::Confirming => "confirming",
        };
        let request = self.pull.claim.request.clone();
        PullStatus { request, producer, stage: stage.into(), age: now - self.issued_at }
    }

    fn ungranted(&self) -> impl Iterator<Item = (u32, Instant)> {
        let waiting = self.sources.iter().filter(|(_, source)| source.awaits_grant());
        waiting.map(|(rank, source)| (*rank, source.heard_at))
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
            attachment: None,
            is_streamed: false,
        });
        self.dial();
        self.start(now, id);
    }

    pub(super) fn start_pulls(&mut self, now: Instant) {
        Vec::from_iter(self.pulls.keys().copied()).into_iter().for_each(|id| self.start(now, id));
    }

    fn plan(&self) -> Option<Arc<Plan>> {
        let Links::Up { plan: Planning::Done(Ok(plan)), .. } = &self.links else { return None };
        Some(plan.clone())
    }

    fn start(&mut self, now: Instant, id: PullId) {
        let Links::Up { plan: planning, ranks, .. } = &mut self.links else { return };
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
        let mut sources = plan.sources(&open.pull.wanted);
        if sources.is_empty() && open.pull.waits_for_attachment {
            sources.push(self.rank % *ranks);
        }
        open.sources.extend(sources.iter().map(|&rank| (rank, Source::new(now))));
        open.stage = Stage::Reading;
        self.ask(now, id, &sources);
        self.await_answers(now, id);
        self.advance(now, id);
    }

    /// Asks each source for a grant, unless the claim has brought one.
    fn ask(&mut self, now: Instant, id: PullId, sources: &[u32]) {
        let Some(open) = self.pulls.get(&id) else { return };
        let (pull, reader) = (open.pull.clone(), open.reader);
        let pass = pull.claim.take_pass(self.rank);
        let request = |ask| Request::new(&pull.claim.ticket, ask);
        for &rank in sources {
            match pass.and_then(|pass| Some((pass, GrantId(*pass.grants.get(&rank)?)))) {
                Some((Pass { blocks, fingerprint, .. }, grant)) => {
                    let whole =
                        Grant { id: grant, blocks: blocks.clone(), mark: None, attachment: None };
                    self.granted(now, id, rank, whole, fingerprint.as_ref());
                    self.defer(now, rank, request(Ask::Use(reader, grant)));
                }
                None => self.send(rank, request(Ask::Follow(reader))),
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
        let Some(open) = self.pulls.get(&id) else { return };
        let heard_at = open.ungranted().map(|(_, heard_at)| heard_at).min();
        let Some(heard_at) =
            heard_at.or((open.stage == Stage::Confirming).then_some(open.asked_at))
        else {
            return self.await_answers(now, id);
        };
        let answer_by = heard_at + self.peer_timeout;
        let ready_by = open.asked_at + self.device_timeout.max(self.peer_timeout);
        if answer_by <= now {
            return self.fail_pull(id, self.unanswered("pull"));
        }
        if ready_by <= now {
            let message = format!(
                "{} did not finish computing the KV, or more of it, within {:?} (`device_timeout`)",
                self.producer, self.device_timeout
            );
            return self.fail_pull(id, Error::new(ErrorKind::Device, message));
        }
        let read = open.request(Ask::Follow(open.reader));
        self.overdue.insert((open.pull.claim.id, id));
        Vec::from_iter(open.ungranted()).into_iter().for_each(|(rank, _)| self.send(rank, read));
        let due = (now + self.peer_timeout / 2).min(answer_by).min(ready_by);
        self.effects.push_back(Effect::Alarm(Alarm(Timer::Unanswered(id), Some(due))));
    }

    /// A rank that keeps a claim, and has not granted its pull, is waiting for its device.
    pub(super) fn still_computing(&mut self, now: Instant, claim: ClaimId, rank: u32) {
        for (_, id) in self.overdue.range((claim, PullId(0))..=(claim, PullId(u64::MAX))) {
            if let Some(source) = self.pulls.get_mut(id).and_then(|it| it.sources.get_mut(&rank)) {
                source.heard_at = now;
            }
        }
    }

    pub(super) fn granted(
        &mut self,
        now: Instant,
        id: PullId,
        rank: u32,
        grant: Grant,
        theirs: Option<&Fingerprint>,
    ) {
        let (Some(plan), Some(open)) = (self.plan(), self.pulls.get(&id)) else { return };
        if !open.sources.contains_key(&rank) {
            return;
        }
        // A pull need not wait for its claim's verdict, so it makes its own.
        let claim = &open.pull.claim;
        let verdict = self.compare(claim.fingerprint.as_ref(), theirs).and_then(|proviso| {
            proviso.check(&plan.fit)?;
            grant.mark.iter().try_for_each(|it| plan.check_mark(rank, it, claim.ticket.tokens()))
        });
        if let Err(error) = verdict {
            return self.fail_pull(id, error);
        }
        let Some(open) = self.pulls.get_mut(&id) else { return };
        open.is_streamed |= grant.mark.is_some();
        self.effects.extend(open.is_streamed.then_some(Effect::Streams(id)));
        if open.sources.get_mut(&rank).is_some_and(|source| source.widen(&grant)) {
            open.attachment = open.attachment.take().or(grant.attachment);
            self.read_on(now, id, rank);
            self.advance(now, id);
        }
    }

    /// Follows each sign of progress from a source.
    fn read_on(&mut self, now: Instant, id: PullId, rank: u32) {
        let (Some(plan), Some(open)) = (self.plan(), self.pulls.get_mut(&id)) else { return };
        let Some(source) = open.sources.get_mut(&rank) else { return };
        (source.heard_at, open.asked_at) = (now, now);
        if let Some((grant, offered, increment)) = source.next_read()
            && plan.moves_any(rank, &open.pull.wanted, &increment)
        {
            source.is_reading = true;
            let (request, is_first) = (open.pull.clone(), source.has_lasted.is_none());
            let order =
                ReadOrder { pull: id, rank, grant, request, is_first, plan, offered, increment };
            self.effects.push_back(Effect::Read(order));
        }
    }

    pub(super) fn read_done(
        &mut self,
        now: Instant,
        id: PullId,
        rank: u32,
        outcome: Result<Delivery, Error>,
    ) {
        let Some(open) = self.pulls.get_mut(&id) else { return };
        let Some(source) = open.sources.get_mut(&rank).filter(|it| it.is_reading) else { return };
        let Delivery { bytes, transport, path, confirmed } = match outcome {
            Ok(delivery) => delivery,
            Err(error) => return self.fail_pull(id, error),
        };
        (source.is_reading, source.has_lasted) = (false, Some(confirmed));
        open.bytes += bytes;
        open.transports.insert(transport);
        open.paths.extend(path);
        self.read_on(now, id, rank);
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
        if open.stage == Stage::Reading && open.sources.values().all(Source::is_read) {
            open.stage = Stage::Confirming;
            open.sources.retain(|_, source| source.unconfirmed().is_some());
            let done =
                |confirm| open.request(Ask::Done { reader: open.reader, loaded: true, confirm });
            let unconfirmed = |rank| open.sources.get(&rank).and_then(Source::unconfirmed);
            let words = Vec::from_iter((0..ranks).map(|rank| (rank, done(unconfirmed(rank)))));
            let farewell = done(None);
            if !open.sources.is_empty() {
                self.await_answers(now, id);
            }
            self.note_farewell(farewell);
            words.into_iter().for_each(|(rank, done)| self.send(rank, done));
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
                attachment: open.attachment,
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

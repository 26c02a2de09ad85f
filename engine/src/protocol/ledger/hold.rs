//! One hold, with its attempts and its grants.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::issued::Issued;
use super::{Effect, Timer};
use crate::config::limits::{ATTEMPTS_PER_HOLD, LONGEST_DURATION, RANKS};
use crate::error::{Error, ErrorKind};
use crate::ids::LinkId;
use crate::message::{Answer, Attempt, HoldTerms, Reader};
use crate::protocol::{Alarm, Effects};
use crate::transport::GrantId;
use crate::types::{HoldStatus, ReleaseCause};

pub(super) struct Hold {
    pub terms: HoldTerms,
    pub expires: Instant,
    /// Set once somebody has let go. The hold then ends as soon as nothing keeps it.
    pub release: Option<ReleaseCause>,
    /// Every link that has asked about it.
    pub links: BTreeSet<LinkId>,
    offered_at: Instant,
    /// How long renewals can keep it, once it is ready; and how long it may take to become so.
    longest_life: Duration,
    renewable_until: Instant,
    /// Whether the KV has been written.
    ready: bool,
    /// Whether it lasts only for the attempts that have begun to read.
    recalled: bool,
    open: BTreeMap<Attempt, Progress>,
    /// So that a late message cannot reopen an attempt.
    over: BTreeSet<Attempt>,
    reads: BTreeMap<Reader, OpenRead>,
}

#[derive(Default)]
struct Progress {
    claimant: Option<LinkId>,
    reported: BTreeSet<u32>,
    any_failed: bool,
}

struct OpenRead {
    link: LinkId,
    /// `None` until the hold is ready.
    grant: Option<GrantId>,
}

impl Hold {
    pub fn new(now: Instant, terms: HoldTerms, max_lease: Duration, ready: bool) -> Self {
        let longest_life = max_lease.max(terms.lease).min(LONGEST_DURATION);
        Self {
            longest_life,
            renewable_until: now + longest_life,
            terms,
            expires: now,
            release: None,
            links: BTreeSet::new(),
            offered_at: now,
            ready,
            recalled: false,
            open: BTreeMap::new(),
            over: BTreeSet::new(),
            reads: BTreeMap::new(),
        }
    }

    pub fn is_kept(&self) -> bool {
        let keeps = |progress: &Progress| !self.recalled || !progress.reported.is_empty();
        !self.reads.is_empty() || self.open.values().any(keeps)
    }

    pub fn recall(&mut self, now: Instant, effects: &mut Effects<Effect>) {
        if !std::mem::replace(&mut self.recalled, true) {
            self.release.get_or_insert(ReleaseCause::Withdrawn);
            self.longest_life = self.longest_life.min(self.terms.lease);
            self.renewable_until = self.renewable_until.min(now + self.longest_life);
            self.renew(now, effects);
        }
    }

    pub fn status(&self, now: Instant) -> HoldStatus {
        HoldStatus {
            request: self.terms.request.clone(),
            tokens: self.terms.tokens,
            age: now - self.offered_at,
            claims: self.open.len(),
            grants: self.reads.len(),
        }
    }

    /// The lease does not run while nobody could read the hold.
    pub fn renew(&mut self, now: Instant, effects: &mut Effects<Effect>) {
        let lease = if self.ready { self.terms.lease } else { self.longest_life };
        self.expires = self.renewable_until.min(now + lease.min(LONGEST_DURATION));
        let timer = Timer::Lease(self.terms.hold.number);
        effects.push_back(Effect::Alarm(Alarm(timer, Some(self.expires))));
    }

    /// The attempt's progress, begun by whichever of its messages comes first; `None` if it is over.
    fn attempt(&mut self, attempt: Attempt) -> Result<Option<&mut Progress>, Error> {
        if self.over.contains(&attempt) {
            return Ok(None);
        }
        if !(1..=RANKS).contains(&attempt.readers) {
            let readers = attempt.readers;
            return Err(Error::invalid(format!("a claim has {readers} readers, not 1 to {RANKS}")));
        }
        let is_new = !self.open.contains_key(&attempt);
        if is_new && self.recalled {
            return Err(ReleaseCause::Withdrawn.refusal());
        }
        if is_new && self.open.len() + self.over.len() >= ATTEMPTS_PER_HOLD {
            let message = format!("the ticket has been claimed {ATTEMPTS_PER_HOLD} times");
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        Ok(Some(self.open.entry(attempt).or_default()))
    }

    fn progress_of(&mut self, reader: Reader) -> Result<Option<&mut Progress>, Error> {
        let Reader { rank, attempt: Attempt { readers, .. }, .. } = reader;
        if rank >= readers {
            return Err(Error::invalid(format!("rank {rank} is not among {readers} readers")));
        }
        self.attempt(reader.attempt)
    }

    pub fn claim(
        &mut self,
        now: Instant,
        link: LinkId,
        attempt: Attempt,
        effects: &mut Effects<Effect>,
    ) -> Result<(), Error> {
        let answer = match self.attempt(attempt)? {
            Some(progress) => {
                progress.claimant = Some(link);
                self.renew(now, effects);
                self.kept(attempt)
            }
            None => Answer::Over(attempt.claim),
        };
        effects.push_back(Effect::Answer(link, answer));
        Ok(())
    }

    fn kept(&self, attempt: Attempt) -> Answer {
        Answer::Kept(attempt.claim, self.terms.fingerprint.clone())
    }

    pub fn read(
        &mut self,
        now: Instant,
        link: LinkId,
        reader: Reader,
        issued: &mut Issued,
        effects: &mut Effects<Effect>,
    ) -> Result<(), Error> {
        if self.reads.contains_key(&reader) {
            // A reader repeats itself to learn whether its grant is still worth waiting for.
            if !self.ready {
                effects.push_back(Effect::Answer(link, self.kept(reader.attempt)));
            }
            return Ok(());
        }
        let any_pull = |pull| Reader { pull: crate::ids::PullId(pull), ..reader };
        let reading = self.reads.range(any_pull(0)..=any_pull(u64::MAX)).next().is_some();
        let progress = self.progress_of(reader)?;
        if reading || progress.is_none_or(|progress| progress.reported.contains(&reader.rank)) {
            let message = "the claim is spent: it was released, or this rank has pulled it already";
            return Err(Error::new(ErrorKind::SpentTicket, message));
        }
        self.reads.insert(reader, OpenRead { link, grant: None });
        self.renew(now, effects);
        if self.ready {
            self.grant(reader, issued, effects);
        }
        Ok(())
    }

    pub fn become_ready(
        &mut self,
        now: Instant,
        issued: &mut Issued,
        effects: &mut Effects<Effect>,
    ) {
        if !std::mem::replace(&mut self.ready, true) {
            self.renewable_until = now + self.longest_life;
            self.renew(now, effects);
        }
        for reader in self.reads.keys().copied().collect::<Vec<_>>() {
            self.grant(reader, issued, effects);
        }
    }

    fn grant(&mut self, reader: Reader, issued: &mut Issued, effects: &mut Effects<Effect>) {
        let Some(read) = self.reads.get_mut(&reader).filter(|read| read.grant.is_none()) else {
            return;
        };
        let (link, grant) = (read.link, *read.grant.insert(issued.issue(self.terms.hold)));
        let (tokens, blocks) = (self.terms.tokens, self.terms.blocks.clone());
        effects.push_back(Effect::OpenGrant { grant, link, tokens, blocks: blocks.clone() });
        let (pull, fingerprint) = (reader.pull, self.terms.fingerprint.clone());
        effects
            .push_back(Effect::Answer(link, Answer::Granted { pull, grant, blocks, fingerprint }));
    }

    /// Counts the reader, once. Returns the grant that it had open until now.
    pub fn done(
        &mut self,
        reader: Reader,
        loaded: bool,
        effects: &mut Effects<Effect>,
    ) -> Result<Option<GrantId>, Error> {
        if let Some(progress) = self.progress_of(reader)? {
            progress.reported.insert(reader.rank);
            progress.any_failed |= !loaded;
            if progress.reported.len() == reader.attempt.readers as usize {
                let failed = progress.any_failed;
                let cause = if failed { ReleaseCause::GivenUp } else { ReleaseCause::Read };
                self.finish(reader.attempt, cause, effects);
            }
        }
        let grant = self.reads.remove(&reader).and_then(|read| read.grant);
        effects.extend(grant.map(Effect::CloseGrant));
        Ok(grant)
    }

    pub fn let_go(
        &mut self,
        attempt: Option<Attempt>,
        effects: &mut Effects<Effect>,
    ) -> Result<(), Error> {
        match attempt {
            None => _ = self.release.get_or_insert(ReleaseCause::GivenUp),
            Some(attempt) => {
                self.attempt(attempt)?;
                self.finish(attempt, ReleaseCause::GivenUp, effects);
            }
        }
        Ok(())
    }

    pub fn lose_link(&mut self, lost: LinkId, effects: &mut Effects<Effect>) {
        self.links.remove(&lost);
        let claimed = self.open.iter().filter(|(_, progress)| progress.claimant == Some(lost));
        let mut broken: Vec<_> = claimed.map(|(attempt, _)| *attempt).collect();
        for (reader, read) in self.reads.extract_if(.., |_, read| read.link == lost) {
            effects.extend(read.grant.map(Effect::CloseGrant));
            broken.push(reader.attempt);
        }
        broken
            .into_iter()
            .for_each(|attempt| self.finish(attempt, ReleaseCause::PeerLost, effects));
    }

    fn finish(&mut self, attempt: Attempt, cause: ReleaseCause, effects: &mut Effects<Effect>) {
        let Some(progress) = self.open.remove(&attempt) else { return };
        self.over.insert(attempt);
        if self.release.is_none() || cause == ReleaseCause::Read {
            self.release = Some(cause);
        }
        // A lost reader reports to no other rank, so its claimant must release the claim there.
        let answer = match cause {
            ReleaseCause::PeerLost => Answer::ClaimRefused(attempt.claim, cause.refusal()),
            _ => Answer::Over(attempt.claim),
        };
        effects.extend(progress.claimant.map(|link| Effect::Answer(link, answer)));
    }

    /// Closes the grants of a hold that is ending, and tells whoever still counts on it.
    pub fn turn_away(&self, cause: ReleaseCause, effects: &mut Effects<Effect>) {
        for (reader, read) in &self.reads {
            effects.extend(read.grant.map(Effect::CloseGrant));
            let answer = Answer::PullRefused(reader.pull, cause.refusal());
            effects.push_back(Effect::Answer(read.link, answer));
        }
        for (attempt, progress) in &self.open {
            let answer = Answer::ClaimRefused(attempt.claim, cause.refusal());
            effects.extend(progress.claimant.map(|link| Effect::Answer(link, answer)));
        }
    }
}

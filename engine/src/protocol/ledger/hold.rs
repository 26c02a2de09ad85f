//! One hold, with its attempts and its grants.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::issued::Issued;
use super::lockstep::Lockstep;
use super::readiness::{Extent, News, Readiness, Written};
use super::{Effect, Timer};
use crate::config::limits::{ATTEMPTS_PER_HOLD, LONGEST_DURATION, PASS_BLOCKS, RANKS};
use crate::error::{Error, ErrorKind};
use crate::ids::{LinkId, PullId};
use crate::message::{Answer, Attempt, Contents, HoldTerms, Reader, block_count};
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
    pub readiness: Readiness,
    /// How many tokens the tables of its advances hold, written or not.
    pub announced_tokens: u32,
    pub lockstep: Lockstep,
    offered_at: Instant,
    /// How long renewals can keep it, once it is whole; and how long it may take to grow.
    longest_life: Duration,
    renewable_until: Instant,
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
    pass: Option<GrantId>,
}

pub(super) struct OpenRead {
    link: LinkId,
    /// `None` until there is something that the reader would take.
    grant: Option<GrantId>,
    follows_growth: bool,
    /// How many tokens the tables that it has been sent hold.
    told_tokens: u32,
}

impl OpenRead {
    pub fn whole(link: LinkId) -> Self {
        Self { link, grant: None, follows_growth: false, told_tokens: 0 }
    }

    pub fn growing(link: LinkId) -> Self {
        Self { follows_growth: true, ..Self::whole(link) }
    }

    pub fn under(pass: GrantId, link: LinkId) -> Self {
        Self { grant: Some(pass), ..Self::whole(link) }
    }
}

impl Hold {
    pub fn new(now: Instant, terms: HoldTerms, max_lease: Duration) -> Self {
        let longest_life = max_lease.max(terms.lease).min(LONGEST_DURATION);
        Self {
            longest_life,
            renewable_until: now + longest_life,
            readiness: Readiness::new(terms.is_growing),
            announced_tokens: 0,
            lockstep: Lockstep::default(),
            terms,
            expires: now,
            release: None,
            links: BTreeSet::new(),
            offered_at: now,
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

    /// The lease does not run while nobody could finish reading the hold.
    pub fn renew(&mut self, now: Instant, effects: &mut Effects<Effect>) {
        let lease = if self.readiness.is_whole() { self.terms.lease } else { self.longest_life };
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

    /// With `issued`, the attempt gets a pass if it can use one.
    pub fn claim(
        &mut self,
        now: Instant,
        link: LinkId,
        attempt: Attempt,
        issued: Option<&mut Issued>,
        effects: &mut Effects<Effect>,
    ) -> Result<(), Error> {
        let answer = match self.attempt(attempt)? {
            Some(progress) => {
                progress.claimant = Some(link);
                self.renew(now, effects);
                let reserved = issued.and_then(|issued| self.reserve(attempt, issued, effects));
                reserved.unwrap_or_else(|| self.kept(attempt))
            }
            None => Answer::Over(attempt.claim),
        };
        effects.push_back(Effect::Answer(link, answer));
        Ok(())
    }

    fn reserve(
        &mut self,
        attempt: Attempt,
        issued: &mut Issued,
        effects: &mut Effects<Effect>,
    ) -> Option<Answer> {
        let HoldTerms { hold, ref seal, tokens, ref contents, .. } = self.terms;
        let is_small =
            contents.attachment.is_none() && block_count(&contents.blocks) <= PASS_BLOCKS;
        let progress = self.open.get_mut(&attempt).filter(|it| it.pass.is_none());
        let progress = progress.filter(|_| is_small && self.readiness.is_whole())?;
        let grant = *progress.pass.insert(issued.issue_pass(hold, seal));
        let (blocks, fingerprint) = (contents.blocks.clone(), self.terms.fingerprint.clone());
        effects.push_back(Effect::OpenGrant { grant, link: None, tokens, blocks: blocks.clone() });
        Some(Answer::Reserved { claim: attempt.claim, grant, blocks, fingerprint })
    }

    fn kept(&self, attempt: Attempt) -> Answer {
        Answer::Kept(attempt.claim, self.terms.fingerprint.clone())
    }

    fn reads_of(&self, attempt: Attempt, ranks: [u32; 2]) -> impl Iterator<Item = &OpenRead> {
        let reader = |rank, pull| Reader { attempt, rank, pull: PullId(pull) };
        self.reads.range(reader(ranks[0], 0)..=reader(ranks[1], u64::MAX)).map(|(_, read)| read)
    }

    pub fn read(
        &mut self,
        now: Instant,
        reader: Reader,
        read: OpenRead,
        issued: &mut Issued,
        effects: &mut Effects<Effect>,
    ) -> Result<(), Error> {
        if self.reads.contains_key(&reader) {
            // A reader repeats itself to learn whether its grant is still worth waiting for.
            if !self.readiness.is_whole() {
                effects.push_back(Effect::Answer(read.link, self.kept(reader.attempt)));
            }
            return Ok(());
        }
        let is_reading = self.reads_of(reader.attempt, [reader.rank; 2]).next().is_some();
        let (pass, progress) = (read.grant, self.progress_of(reader)?);
        let progress = progress.filter(|it| pass.is_none() || pass == it.pass);
        if is_reading || progress.is_none_or(|progress| progress.reported.contains(&reader.rank)) {
            let message = "the claim is spent: it was released, or this rank has pulled it already";
            return Err(Error::new(ErrorKind::SpentTicket, message));
        }
        self.reads.insert(reader, read);
        self.renew(now, effects);
        if pass.is_none() {
            self.grant(reader, issued, effects);
        }
        Ok(())
    }

    /// Gives the readers what has been written since they last heard.
    pub fn spread(
        &mut self,
        now: Instant,
        news: News,
        issued: &mut Issued,
        effects: &mut Effects<Effect>,
    ) {
        if news.has_grown {
            if self.readiness.is_whole() || !self.recalled {
                self.renewable_until = now + self.longest_life;
                self.renew(now, effects);
            }
            for reader in Vec::from_iter(self.reads.keys().copied()) {
                self.grant(reader, issued, effects);
            }
        }
        effects.extend(news.awaited_by(self.terms.hold));
    }

    fn grant(&mut self, reader: Reader, issued: &mut Issued, effects: &mut Effects<Effect>) {
        let Some(read) = self.reads.get_mut(&reader) else { return };
        let Contents { blocks, attachment } = self.terms.contents.clone();
        let (tokens, blocks, mark) = match self.readiness.written.clone() {
            Some(Written::All) => (self.terms.tokens, blocks, None),
            Some(Written::Some(Extent { tokens, blocks, mark })) if read.follows_growth => {
                (tokens, blocks, Some(mark))
            }
            Some(Written::Some(_)) | None => return,
        };
        let grant = *read.grant.get_or_insert_with(|| issued.issue(self.terms.hold));
        let (link, pull, fingerprint) = (read.link, reader.pull, self.terms.fingerprint.clone());
        let open = Effect::OpenGrant { grant, link: Some(link), tokens, blocks: blocks.clone() };
        let answer = match mark {
            Some(mark) => {
                let are_known = std::mem::replace(&mut read.told_tokens, tokens) == tokens;
                let blocks = if are_known { Arc::default() } else { blocks };
                Answer::Grown { pull, grant, blocks, mark, fingerprint }
            }
            None => Answer::Granted { pull, grant, blocks, fingerprint, attachment },
        };
        effects.extend([open, Effect::Answer(link, answer)]);
    }

    /// Closes a grant that one user has let go of. A pass stays until its attempt is over and
    /// its last reader is done.
    fn close(&self, attempt: Attempt, grant: Option<GrantId>, effects: &mut Effects<Effect>) {
        let is_used = self.open.get(&attempt).is_some_and(|progress| progress.pass == grant)
            || self.reads_of(attempt, [0, RANKS]).any(|read| read.grant == grant);
        effects.extend(grant.filter(|_| !is_used).map(Effect::CloseGrant));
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
        self.close(reader.attempt, grant, effects);
        Ok(grant)
    }

    pub fn give_up(&mut self) {
        self.release.get_or_insert(ReleaseCause::GivenUp);
    }

    pub fn let_go(
        &mut self,
        attempt: Option<Attempt>,
        effects: &mut Effects<Effect>,
    ) -> Result<(), Error> {
        match attempt {
            None => self.give_up(),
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
        for (reader, read) in Vec::from_iter(self.reads.extract_if(.., |_, it| it.link == lost)) {
            self.close(reader.attempt, read.grant, effects);
            broken.push(reader.attempt);
        }
        broken
            .into_iter()
            .for_each(|attempt| self.finish(attempt, ReleaseCause::PeerLost, effects));
    }

    fn finish(&mut self, attempt: Attempt, cause: ReleaseCause, effects: &mut Effects<Effect>) {
        let Some(progress) = self.open.remove(&attempt) else { return };
        self.over.insert(attempt);
        self.close(attempt, progress.pass, effects);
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
        let passes = self.open.values().map(|progress| progress.pass);
        let grants = self.reads.values().map(|read| read.grant).chain(passes).flatten();
        effects.extend(BTreeSet::from_iter(grants).into_iter().map(Effect::CloseGrant));
        for (reader, read) in &self.reads {
            let answer = Answer::PullRefused(reader.pull, self.refusal(cause));
            effects.push_back(Effect::Answer(read.link, answer));
        }
        for (attempt, progress) in &self.open {
            let answer = || Answer::ClaimRefused(attempt.claim, self.refusal(cause));
            effects.extend(progress.claimant.map(|link| Effect::Answer(link, answer())));
        }
    }

    fn refusal(&self, cause: ReleaseCause) -> Error {
        let error = cause.refusal();
        let Some(Written::Some(extent)) = &self.readiness.written else { return error };
        let (computed, tokens) = (extent.tokens, self.terms.tokens);
        Error::new(error.kind(), format!("{error}, with {computed} of {tokens} tokens computed"))
    }
}

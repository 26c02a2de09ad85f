//! A consumer's host: it claims by ticket or by key, pulls, and checks what it gets.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Sabotage;
use super::host::{Errand, byte_of};
use super::prefill::digest_of;
use super::producer::incarnation_of;
use super::world::{LEASE_MS, Pid, Step, World, address_of, heads_of, layout};
use crate::error::{Error, ErrorKind};
use crate::ids::{ClaimId, Digest, ProducerId, PullId};
use crate::layout::Wanted;
use crate::message::Seek;
use crate::protocol::session::{self, Readers, Search};
use crate::ticket::Ticket;
use crate::types::{Claim, Event, Party, Pull};

/// What a router tells a consumer of a prompt that it has sent to a producer at the same time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Quest {
    pub scheduler: Pid,
    pub key: Digest,
    pub prompt_id: u64,
    pub party: Option<Party>,
}

pub(super) struct Pulling {
    pub pid: Pid,
    claim: Claim,
    expected: BTreeMap<u64, u64>,
    written: BTreeMap<u64, u64>,
    pub ended: bool,
}

fn scheduler_of(claim: ClaimId) -> Pid {
    claim.instance.0 as Pid
}

impl World<'_> {
    /// A claim's id in one of the consumers, with the number of its ranks and maybe their layouts.
    fn some_claimant(&mut self) -> (ClaimId, u32, Option<Readers>) {
        let instance = &self.instances[self.rng.usize(self.host.producers..self.instances.len())];
        let (instance, readers) = (incarnation_of(instance.scheduler), instance.ranks.len() as u32);
        let layouts = (0..readers).map(|rank| (*layout(rank, readers)).clone());
        let layouts = self.chance(50).then(|| layouts.collect());
        (ClaimId { instance, number: self.host.next_id() }, readers, layouts)
    }

    pub fn decode(&mut self, ticket: Ticket) {
        let ((id, readers, layouts), producer) = (self.some_claimant(), ticket.producer());
        let (scheduler, tell) = (scheduler_of(id), |input| Step::Session(producer, input));
        if self.chance(10) {
            return self.step(scheduler, tell(session::Input::GiveUp(id, ticket)));
        }
        let claim = Claim::new(id, "decode".into(), ticket, readers, self.some_fingerprint());
        let _ =
            self.consumer(scheduler).outlet.open_claim(id, Some(claim.request.clone()), producer);
        self.step(scheduler, tell(session::Input::Claim(claim.clone(), layouts)));
        self.queue(claim);
    }

    pub fn search(&mut self, Quest { scheduler, key, prompt_id, mut party }: Quest) {
        let (claim, readers, layouts) = self.some_claimant();
        let (gives_up, request) = (self.chance(10), Arc::<str>::from("decode"));
        let is_checked = !gives_up && self.sabotage != Some(Sabotage::NoDigestWithKey);
        let digest = is_checked.then(|| digest_of(prompt_id));
        let patience =
            (self.sabotage != Some(Sabotage::NoParking)).then_some(self.config.key_timeout);
        self.host.parties.extend(party.map(|party| (claim, party.name)));
        if self.sabotage == Some(Sabotage::NoParty) {
            party = party.map(|_| Party { name: digest_of(claim.number), members: 1 });
        }
        let seek = Seek { claim, key, digest, patience, party };
        let (pid, producer) =
            (scheduler_of(claim), ProducerId::whoever_is_at(address_of(scheduler)));
        let _ = self.consumer(pid).outlet.open_claim(
            claim,
            (!gives_up).then(|| request.clone()),
            producer,
        );
        self.host.searches.insert(claim, prompt_id);
        let search =
            Search { seek, request, readers, fingerprint: self.some_fingerprint(), layouts };
        self.step(pid, Step::Session(producer, session::Input::Search(search)));
        if self.chance(10) {
            self.plan_errand(200, Errand::Abandon(claim));
        }
    }

    pub fn abandon(&mut self, claim: ClaimId) {
        if let Some(producer) = self.consumer(scheduler_of(claim)).outlet.abandon(claim) {
            self.count("claim", if producer.is_known() { "left late" } else { "left early" });
            self.step(scheduler_of(claim), Step::Session(producer, session::Input::Release(claim)));
        }
    }

    /// The request waits for its turn, and then its ranks pull, unless its client leaves.
    fn queue(&mut self, claim: Claim) {
        let (scheduler, tokens) = (scheduler_of(claim.id), claim.ticket.tokens());
        let queueing_ms = [0, 30, 200, 2 * LEASE_MS][self.rng.usize(..4)];
        if self.chance(15) {
            return self.release(queueing_ms, &claim);
        }
        let hit = self.rng.u32(..=tokens).min(self.rng.u32(..=tokens));
        let wanted = vec![Wanted { tokens: hit..tokens, blocks: (0..tokens).rev().collect() }];
        for pid in self.instances[self.processes[scheduler].instance].ranks.clone() {
            self.plan_errand(queueing_ms, Errand::Pull(pid, claim.clone(), wanted.clone()));
        }
    }

    fn release(&mut self, within_ms: u64, claim: &Claim) {
        let release = Step::Session(claim.ticket.producer(), session::Input::Release(claim.id));
        self.later(within_ms, scheduler_of(claim.id), release);
    }

    pub fn pull(&mut self, pid: Pid, claim: Claim, wanted: Vec<Wanted>) {
        let (id, producer) = (PullId(self.host.next_id()), claim.ticket.producer());
        let offered = &self.host.offers[&claim.ticket.hold()];
        let prompt = self.host.searches.get(&claim.id).copied().unwrap_or(offered.prompt.id);
        let waits_for_attachment = offered.contents.attachment.is_some();
        let consumer = self.consumer(pid);
        let heads = heads_of(consumer.rank, consumer.ranks);
        let _ = consumer.outlet.open_pull(id, claim.request.clone(), producer, None);
        let Wanted { tokens, blocks } = &wanted[0];
        let bytes = tokens.clone().flat_map(|token| {
            let at = move |head| u64::from(blocks[token as usize] * heads.len + head);
            (0..heads.len).map(move |head| (at(head), byte_of(prompt, token, heads.start + head)))
        });
        let (expected, written) = (bytes.collect(), BTreeMap::new());
        let pull = Arc::new(Pull { waits_for_attachment, ..Pull::new(&claim, wanted) });
        self.host.pulls.insert(id, Pulling { pid, claim, expected, written, ended: false });
        self.step(pid, Step::Session(producer, session::Input::Pull(id, pull)));
        if self.chance(10) {
            self.later(100, pid, Step::Session(producer, session::Input::Cancel(id)));
        }
    }

    pub fn write(&mut self, pull: PullId, at: u64, byte: u64) {
        let Some(pulling) = self.host.pulls.get_mut(&pull) else { return };
        pulling.written.insert(at, byte);
        if pulling.ended {
            self.violate(2, format_args!("{pull:?} was written after its event"));
        }
    }

    pub fn take_events(&mut self, pid: Pid) {
        while let Some(event) = self.consumer(pid).outlet.poll() {
            match event {
                Event::Found { claim, .. } => {
                    self.count("claim", "found");
                    self.found_in_room(&claim);
                    self.queue(*claim);
                }
                Event::ClaimFailed { error, .. } => self.count("claim", error.kind().name()),
                Event::Pulled { pull, attachment, .. } => self.pulled(pull, attachment),
                Event::Failed { pull, error, .. } => self.failed(pull, &error),
                _ => {}
            }
        }
    }

    fn pulled(&mut self, pull: PullId, attachment: Option<Arc<[u8]>>) {
        self.count("pull", "pulled");
        let Some(pulling) = self.host.pulls.get_mut(&pull) else { return };
        pulling.ended = true;
        let offered = &self.host.offers[&pulling.claim.ticket.hold()];
        if pulling.written != pulling.expected || attachment != offered.contents.attachment {
            self.violate(1, format_args!("{pull:?} succeeded with wrong bytes"));
        } else if !pulling.written.is_empty()
            && let Some(ours) = &pulling.claim.fingerprint
            && let Some(theirs) = &offered.fingerprint
            && ours != theirs
        {
            self.violate(7, format_args!("{pull:?} loaded another model's KV"));
        }
    }

    fn failed(&mut self, pull: PullId, error: &Error) {
        self.count("pull", error.kind().name());
        if self.weather.calm && matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Device) {
            self.violate(3, format_args!("{pull:?} gave up although nothing was lost: {error}"));
        }
        let Some(pulling) = self.host.pulls.get_mut(&pull) else { return };
        pulling.ended = true;
        let claim = pulling.claim.clone();
        self.release(20, &claim);
    }
}

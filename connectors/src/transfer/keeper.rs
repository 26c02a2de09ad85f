//! Keeps what decode has computed for the next turn's prefill, while nothing else needs the blocks.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use kvferry_engine::layout::{BlockId, GroupKind};
use kvferry_engine::{Digest, Error, HoldId, Offer, Ticket, Whole};

use super::TransferRole;
use super::params::{self, Order};
use super::producer::{Kv, tables_up_to};
use super::scheduler::Shared;
use super::trail::{Trail, WayBack};
use crate::stats::metric;
use crate::{Blocks, Finish, Finished, GroupShape, Params, Progress, Request, RequestId};

/// A hold that outlasts its giving up by this probably has a claim, so another goes in its place.
const VERDICT: Duration = Duration::from_millis(100);
/// How long the host waits for a hold to end, and a claim for its load to begin.
const GRACE: Duration = Duration::from_secs(1);
/// More than there are causes, but an error's text may differ each time.
const MAX_WARNINGS: usize = 16;

#[derive(Default)]
pub(super) struct Keeper {
    decoding: HashMap<RequestId, Kv>,
    held: HashMap<RequestId, Held>,
    /// The causes that have been logged as warnings.
    warnings: HashSet<String>,
}

struct Held {
    ticket: Ticket,
    /// Other requests may share some of them.
    blocks: u32,
    since: Instant,
    stage: Stage,
    unwritten: Option<Unwritten>,
}

/// An offer of tokens that a step in flight computes. It is whole once every rank has run that.
struct Unwritten {
    tables: Vec<Vec<BlockId>>,
    ranks_left: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    GivenUp(Instant),
    Recalled(Instant),
    /// Its blocks are freed once the ranks have reported.
    Released,
}

impl Keeper {
    /// A request without params has come past the router, so no prefill will follow it.
    pub fn arrived(&mut self, shared: &Shared, request: &str, params: &Params) {
        let decodes = shared.role != TransferRole::Producer && Order::read(params).is_none();
        if shared.bidirectional.enabled && decodes && !params.is_empty() {
            self.decoding.insert(request.into(), Kv::Nothing);
        }
    }

    pub fn allocated(&mut self, request: &str) {
        self.decoding.get_mut(request).into_iter().for_each(Kv::begin);
    }

    pub fn preempted(&mut self, request: &str) {
        self.decoding.get_mut(request).into_iter().for_each(|kv| *kv = Kv::Nothing);
    }

    /// Any step may be a request's last, and its offer must wait for that one.
    pub fn computed(&self, shared: &mut Shared, request: &dyn Request, progress: &Progress<'_>) {
        if let Some((id, _)) = self.decoding.get_key_value(request.id())
            && progress.tokens.end >= request.tokens()
        {
            shared.step.prefilled.push(id.clone());
        }
    }

    /// `None` for a request that is not its own.
    pub fn finished(
        &mut self,
        shared: &mut Shared,
        request: &dyn Request,
        finish: Finish<'_>,
    ) -> Option<Finished> {
        if let Some(held) = self.held.get_mut(request.id()) {
            if finish.aborted {
                held.recall(shared);
            }
            return Some(Finished::new(Blocks::AfterSave));
        }
        let (id, kv) = self.decoding.remove_entry(request.id())?;
        if finish.aborted {
            return Some(Finished::new(Blocks::Free));
        }
        match offer(shared, request, kv, finish) {
            Ok((way_back, held)) => {
                shared.meter.add(metric::OFFERS, 1);
                let params = params::way_back(&way_back, shared.instance.ranks);
                shared.step.fences.extend(held.unwritten.as_ref().map(|_| id.clone()));
                self.held.insert(id, held);
                Some(Finished::new(Blocks::AfterSave).with_params(params))
            }
            Err(error) => {
                // With some models and settings it is so for every request.
                if self.warnings.len() >= MAX_WARNINGS || !self.warnings.insert(error.to_string()) {
                    tracing::debug!(request = ?id, %error, "nothing is kept for the next turn");
                } else {
                    tracing::warn!(request = ?id, %error, "nothing is kept for the next turn");
                }
                shared.meter.add(metric::REFUSED_OFFERS, 1);
                Some(Finished::new(Blocks::Free))
            }
        }
    }

    pub fn fence_reached(&mut self, shared: &Shared, request: &str) {
        let Some(held) = self.held.get_mut(request) else { return };
        let is_last = |unwritten: &mut Unwritten| {
            unwritten.ranks_left -= 1;
            unwritten.ranks_left == 0
        };
        if let Some(Unwritten { tables, .. }) = held.unwritten.take_if(is_last)
            && shared.engine.complete(&held.ticket, Whole::new(tables)).is_err()
        {
            held.recall(shared);
        }
    }

    pub fn released(&mut self, shared: &mut Shared, request: &RequestId, hold: HoldId) {
        if let Some(held) = self.held.get_mut(request).filter(|held| held.ticket.hold() == hold) {
            held.stage = Stage::Released;
            shared.step.released.push(request.clone());
        }
    }

    /// Ends the oldest holds, until `wanted` blocks are about to be free, and says whether any are.
    /// Those that a prefill has claimed go last, since it may be starting its load.
    pub fn reclaim(&mut self, shared: &Shared, wanted: u32) -> bool {
        let mut holds: Vec<_> = self.held.values_mut().collect();
        let coming = holds.iter().filter(|held| held.began_to_end_within(VERDICT));
        let mut coming = coming.map(|held| u64::from(held.blocks)).sum::<u64>();
        if coming < u64::from(wanted) {
            holds.sort_by_key(|held| held.since);
        }
        for held in holds.iter_mut().filter(|held| held.stage == Stage::Waiting) {
            if coming >= u64::from(wanted) {
                break;
            }
            held.give_up(shared);
            coming += u64::from(held.blocks);
        }
        if holds.iter().any(|held| held.began_to_end_within(GRACE)) {
            return true;
        }
        // That prefill may itself be waiting for blocks that this instance's queue has claimed.
        holds.iter_mut().find(|held| held.is_claimed()).map(|held| held.recall(shared)).is_some()
    }

    /// Lets a drain end, which waits for the holds that are claimed.
    pub fn give_all_up(&mut self, shared: &Shared) {
        let waiting = self.held.values_mut().filter(|held| held.stage == Stage::Waiting);
        waiting.for_each(|held| held.give_up(shared));
    }

    /// Lets a pause end.
    pub fn wind_down(&mut self, shared: &Shared) {
        self.give_all_up(shared);
        let claimed = self.held.values_mut().filter(|held| held.is_claimed());
        claimed.for_each(|held| held.recall(shared));
    }

    pub fn reset(&mut self, shared: &Shared) {
        self.decoding.values_mut().for_each(Kv::outdate);
        self.held.values_mut().for_each(|held| held.recall(shared));
    }

    pub fn saved(&mut self, request: &str) {
        self.held.remove(request);
    }

    pub fn requests(&self) -> usize {
        self.decoding.len() + self.held.len()
    }
}

impl Held {
    fn is_claimed(&self) -> bool {
        matches!(self.stage, Stage::GivenUp(at) if at.elapsed() >= GRACE)
    }

    fn began_to_end_within(&self, time: Duration) -> bool {
        match self.stage {
            Stage::Waiting => false,
            Stage::GivenUp(at) | Stage::Recalled(at) => at.elapsed() < time,
            Stage::Released => true,
        }
    }

    /// Unlike a recall, this leaves the hold to a claim that it already has, and so fails no load.
    fn give_up(&mut self, shared: &Shared) {
        self.stage = Stage::GivenUp(Instant::now());
        if shared.engine.give_up(&self.ticket).is_err() {
            self.recall(shared);
        }
    }

    fn recall(&mut self, shared: &Shared) {
        if !matches!(self.stage, Stage::Recalled(_) | Stage::Released) {
            self.stage = Stage::Recalled(Instant::now());
            shared.engine.recall(&self.ticket);
        }
    }
}

fn offer(
    shared: &Shared,
    request: &dyn Request,
    kv: Kv,
    finish: Finish<'_>,
) -> Result<(WayBack, Held), Error> {
    let tokens = final_tokens(shared, request, kv, finish).map_err(Error::invalid)?;
    let trail = Trail::of(request, tokens)
        .ok_or_else(|| Error::invalid(format!("the host has no digest of {tokens} tokens")))?;
    let tables = tables_up_to(shared, finish.blocks, tokens);
    let real = |(table, group): (&Vec<_>, &GroupShape)| {
        table.iter().filter(|&&block| Some(block) != group.null_block).count() as u32
    };
    let blocks = tables.iter().zip(&shared.instance.groups).map(real).sum();
    let (id, digest, ranks_left) = (request.id(), trail.digest(), shared.instance.ranks);
    let (mut offer, unwritten) = match tokens > finish.settled_tokens {
        true => (Offer::growing(id, tokens, digest), Some(Unwritten { tables, ranks_left })),
        false => (Offer::new(id, tokens, digest, tables), None),
    };
    // A client gets the ticket of only one sample.
    if let Some(family) = request.family() {
        offer = offer.family(Digest::of(format!("the way back from {family}").as_bytes()));
    }
    if let Some(facets) = request.facets() {
        offer = offer.facets(facets);
    }
    let ticket = shared.engine.offer(offer.lease(shared.bidirectional.ttl))?;
    let way_back = WayBack { ticket: ticket.clone(), trail };
    Ok((way_back, Held { ticket, blocks, since: Instant::now(), stage: Stage::Waiting, unwritten }))
}

/// How many tokens another instance could compute on from.
fn final_tokens(
    shared: &Shared,
    request: &dyn Request,
    kv: Kv,
    finish: Finish<'_>,
) -> Result<u32, &'static str> {
    let groups = &shared.instance.groups;
    let is_divisible = groups.iter().all(GroupShape::is_full);
    let tokens = if is_divisible {
        // A host that speculates may have computed past the token at which the request stopped.
        shared.instance.loadable(finish.settled_tokens.min(request.tokens()))
    } else if groups.iter().any(|group| group.kind == GroupKind::State) {
        finish.settled_tokens.saturating_add(finish.in_flight_tokens)
    } else {
        finish.settled_tokens
    };
    if kv == Kv::Outdated {
        Err("the weights changed, or the cache was reset, while the request ran")
    } else if tokens == 0 {
        Err("the sequence is too short to hand any of it over")
    } else if tokens > request.tokens() {
        Err("a window or a state has moved past the sequence's end")
    } else if !request.is_offerable() {
        Err("the host cannot vouch for the KV of a sequence that was decoded in this way")
    } else {
        Ok(tokens)
    }
}

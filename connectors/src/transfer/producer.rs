//! Offers the prompts that a router asked for, and holds their blocks until they are released.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use kvferry_engine::layout::{BlockId, GroupKind};
use kvferry_engine::{Digest, Error, HoldId, Offer, ReleaseCause, Ticket, Whole};

use super::batches::Batches;
use super::params::{self, Order};
use super::pins::Pins;
use super::push::{Push, Stream};
use super::scheduler::Shared;
use super::{Chunk, TransferMode, TransferRole, keys};
use crate::stats::metric;
use crate::{Arrival, Blocks, Finish, Finished, Params, Place, Progress, Request, RequestId};

#[derive(Default)]
pub(super) struct Producer {
    requests: HashMap<RequestId, Handoff>,
    batches: Batches,
    pub pins: Pins,
}

struct Handoff {
    /// How many will be offered.
    tokens: u32,
    place: Option<Place>,
    /// Tells its call from an earlier one of the same name.
    call_number: u64,
    /// If decode may come for it by a key.
    push: Option<Push>,
    stage: Stage,
}

enum Stage {
    Prefilling(Kv),
    /// With the time of the offer, until it is recalled.
    Offered(Ticket, Option<Instant>),
}

/// What a request's blocks hold.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kv {
    Nothing,
    Current,
    /// Some of it is from before a reset.
    Outdated,
}

impl Kv {
    pub fn begin(&mut self) {
        if *self == Self::Nothing {
            *self = Self::Current;
        }
    }

    pub fn outdate(&mut self) {
        if *self == Self::Current {
            *self = Self::Outdated;
        }
    }
}

impl Producer {
    pub fn arrived(&mut self, shared: &Shared, request: &dyn Request, params: &Params) -> Arrival {
        let Some(Order { room, is_concurrent }) = Order::read(params) else {
            return Arrival::default();
        };
        let tokens = shared.instance.loadable(request.tokens());
        // A prompt with nothing to hand over must not be cut to none.
        let offers = tokens > 0 && shared.role != TransferRole::Consumer;
        let pushes = offers && (is_concurrent || shared.mode == TransferMode::Push);
        let push = pushes.then(|| Push::new(room, &keys::place_of(request)));
        let (place, stage) = (request.place(), Stage::Prefilling(Kv::Nothing));
        let call_number = place.as_ref().map_or(0, |place| self.batches.enter(place));
        let handoff = Handoff { tokens, place, call_number, push, stage };
        let former = self.requests.insert(request.id().into(), handoff);
        self.batches.exit(former.and_then(|former| former.place));
        Arrival::withholding(if offers { request.tokens() - tokens } else { 0 })
    }

    pub fn allocated(&mut self, request: &str) {
        if let Some(Handoff { stage: Stage::Prefilling(kv), .. }) = self.requests.get_mut(request) {
            kv.begin();
        }
    }

    pub fn preempted(&mut self, shared: &Shared, request: &str) {
        if let Some(Handoff { stage: Stage::Prefilling(kv), push, .. }) =
            self.requests.get_mut(request)
        {
            *kv = Kv::Nothing;
            push.iter_mut().for_each(|push| push.interrupt(shared));
        }
    }

    pub fn computed(&mut self, shared: &mut Shared, request: &dyn Request, progress: Progress<'_>) {
        let Some(handoff) = self.requests.get_mut(request.id()) else { return };
        let (Stage::Prefilling(kv), id) = (&handoff.stage, RequestId::from(request.id())) else {
            return;
        };
        // Steps past the prompt's end count too: a prefix hit may lie in blocks still unwritten.
        if progress.tokens.end >= handoff.tokens {
            shared.step.prefilled.push(id.clone());
        }
        if *kv == Kv::Outdated || !request.is_offerable() {
            return handoff.turn_away(shared, request);
        }
        if self.pins.are_kept()
            && let Some(chunk) = handoff.grow(shared, request, progress)
        {
            self.pins.extend(&id, chunk.ticket.hold(), &chunk.blocks);
            shared.step.chunks.push(chunk);
        }
    }

    pub fn finished(
        &mut self,
        shared: &mut Shared,
        request: &dyn Request,
        finish: Finish<'_>,
    ) -> Finished {
        let Some((id, mut handoff)) = self.requests.remove_entry(request.id()) else {
            return Finished::new(Blocks::Free);
        };
        let finished = self.hand_off(shared, request, &mut handoff, finish);
        match finished.blocks {
            Blocks::AfterSave => _ = self.requests.insert(id, handoff),
            _ => self.batches.exit(handoff.place),
        }
        finished
    }

    fn hand_off(
        &mut self,
        shared: &mut Shared,
        request: &dyn Request,
        handoff: &mut Handoff,
        finish: Finish<'_>,
    ) -> Finished {
        let ticket = match &handoff.stage {
            Stage::Offered(ticket, _) => ticket.clone(),
            Stage::Prefilling(_) if finish.aborted => {
                handoff.turn_away(shared, request);
                return Finished::new(Blocks::Free);
            }
            &Stage::Prefilling(kv) => match handoff.offer_whole(shared, request, kv, finish) {
                Ok(Some(ticket)) => {
                    shared.meter.add(metric::OFFERS, 1);
                    let place = handoff.place.as_ref().filter(|it| !self.is_outrun(request, it));
                    place.inspect(|place| self.batches.join(&shared.engine, place, &ticket));
                    handoff.stage = Stage::Offered(ticket.clone(), Some(Instant::now()));
                    ticket
                }
                Ok(None) => {
                    return Finished::new(Blocks::Free).with_params(handoff.reply(shared, None));
                }
                Err(error) => {
                    tracing::warn!(request = ?request.id(), %error, "no ticket: decode will prefill again");
                    shared.meter.add(metric::REFUSED_OFFERS, 1);
                    handoff.turn_away(shared, request);
                    return Finished::new(Blocks::Free);
                }
            },
        };
        let mut params = Params::new();
        if finish.aborted {
            shared.engine.withdraw(&ticket);
        } else {
            params = handoff.reply(shared, Some(&ticket));
        }
        Finished::new(Blocks::AfterSave).with_params(params)
    }

    /// Whether this is a first prompt's sample whose ticket no client gets: the last to end has that.
    fn is_outrun(&self, request: &dyn Request, place: &Place) -> bool {
        let is_unfinished_sibling = |other: &Handoff| {
            matches!(other.stage, Stage::Prefilling(_))
                && other.place.as_ref().is_some_and(|it| it.prompt == 0 && it.call == place.call)
        };
        place.prompt == 0
            && request.family().is_some()
            && self.requests.values().any(is_unfinished_sibling)
    }

    pub fn released(
        &mut self,
        shared: &mut Shared,
        request: RequestId,
        hold: HoldId,
        cause: ReleaseCause,
    ) {
        self.pins.released(&request, hold);
        let Some(Handoff { place, push, stage, .. }) = self.requests.get_mut(&request) else {
            return;
        };
        let whole = match &*stage {
            Stage::Offered(ticket, _) => Some(ticket),
            Stage::Prefilling(_) => None,
        };
        if let Some(ticket) = whole.filter(|ticket| ticket.hold() == hold) {
            place.iter().for_each(|place| self.batches.leave(place, ticket, cause));
            shared.step.released.push(request);
        } else if let Some(push) = push {
            push.released(shared, &request, (hold, cause), whole);
        }
    }

    /// Lets a pause end: whatever has stood still for `grace` ends as soon as it can.
    pub fn wind_down(&mut self, shared: &Shared, grace: Duration) {
        for handoff in self.requests.values_mut() {
            handoff.recall(shared, grace);
            handoff.push.iter_mut().for_each(|push| push.interrupt_if_idle(shared, grace));
        }
    }

    pub fn reset(&mut self, shared: &Shared) {
        for handoff in self.requests.values_mut() {
            handoff.recall(shared, Duration::ZERO);
            handoff.push.iter_mut().for_each(|push| push.interrupt(shared));
            if let Stage::Prefilling(kv) = &mut handoff.stage {
                kv.outdate();
            }
        }
    }

    pub fn saved(&mut self, request: &str) {
        self.batches.exit(self.requests.remove(request).and_then(|handoff| handoff.place));
    }

    pub fn requests(&self) -> usize {
        self.requests.len()
    }
}

impl Handoff {
    /// Opens the growing offer if it is due, and says how far a step takes it.
    fn grow(
        &mut self,
        shared: &Shared,
        request: &dyn Request,
        progress: Progress<'_>,
    ) -> Option<Chunk> {
        self.push.as_mut()?.interrupt_if_rewound(shared, progress.tokens.start);
        if matches!(self.push.as_ref()?.stream, Stream::Due) {
            let (opened, push) = (self.offer(shared, request, None), self.push.as_mut()?);
            match opened {
                Ok(ticket) => push.open(shared, request.id(), ticket),
                // It is tried again at the end, and a refusal is logged and counted then.
                Err(_) => push.stream = Stream::AtEnd,
            }
        }
        let Stream::Growing(growing) = &mut self.push.as_mut()?.stream else { return None };
        growing.keep_active();
        // A drafter that looks ahead rewrites the last tokens of every chunk.
        let tokens = shared.instance.loadable(progress.tokens.end).min(self.tokens);
        if tokens <= growing.tokens {
            return None;
        }
        growing.tokens = tokens;
        let mut blocks = tables_up_to(shared, &(progress.blocks)(), tokens);
        let groups = blocks.iter_mut().zip(&shared.instance.groups);
        groups.filter(|(_, group)| !group.is_full()).for_each(|(table, _)| table.clear());
        Some(Chunk { ticket: growing.ticket.clone(), tokens, blocks })
    }

    /// `None` if decode is known not to want it.
    fn offer_whole(
        &mut self,
        shared: &Shared,
        request: &dyn Request,
        kv: Kv,
        finish: Finish<'_>,
    ) -> Result<Option<Ticket>, Error> {
        check_offerable(shared, request, self.tokens, kv, finish).map_err(Error::invalid)?;
        let blocks = tables_up_to(shared, finish.blocks, self.tokens);
        let ticket = match self.push.as_ref().map(|push| &push.stream) {
            Some(Stream::Unwanted) => return Ok(None),
            Some(Stream::Growing(growing)) => {
                shared.engine.complete(&growing.ticket, Whole::new(blocks))?;
                growing.ticket.clone()
            }
            _ => {
                let ticket = self.offer(shared, request, Some(blocks))?;
                self.push.iter().for_each(|push| push.publish(shared, request.id(), &ticket));
                ticket
            }
        };
        self.push.iter_mut().for_each(|push| push.stream = Stream::AtEnd);
        Ok(Some(ticket))
    }

    /// An offer of `blocks`, or one that grows.
    fn offer(
        &self,
        shared: &Shared,
        request: &dyn Request,
        blocks: Option<Vec<Vec<BlockId>>>,
    ) -> Result<Ticket, Error> {
        let (id, tokens) = (request.id(), self.tokens);
        let digest = request
            .digest(tokens)
            .ok_or_else(|| Error::invalid(format!("the host has no digest of {tokens} tokens")))?;
        let mut offer = match blocks {
            Some(blocks) => Offer::new(id, tokens, digest, blocks),
            None => Offer::growing(id, tokens, digest),
        };
        if let Some(family) = self.family(request) {
            offer = offer.family(Digest::of(&[&digest.0, family.as_bytes()].concat()));
        }
        if let Some(facets) = request.facets() {
            offer = offer.facets(facets);
        }
        shared.engine.offer(offer)
    }

    /// Among offers of equal content, those of which decode may come for only one.
    fn family(&self, request: &dyn Request) -> Option<String> {
        match &self.place {
            _ if self.push.as_ref().is_some_and(|push| push.is_named) => None,
            Some(place) if place.prompt > 0 => {
                Some(format!("the rest of call {}", self.call_number))
            }
            _ => request.family(),
        }
    }

    /// Tells a decode that reads this prompt, or waits for it, that it will not get it.
    fn turn_away(&mut self, shared: &Shared, request: &dyn Request) {
        let is_awaited = self.push.as_ref().is_some_and(Push::is_awaited);
        let empty = is_awaited.then(|| self.offer(shared, request, None).ok()).flatten();
        let Some(push) = &mut self.push else { return };
        if let Some(ticket) = empty {
            push.open(shared, request.id(), ticket);
        }
        push.interrupt(shared);
    }

    /// Ends a hold of at least this `age` as soon as nobody is reading it.
    fn recall(&mut self, shared: &Shared, age: Duration) {
        if let Stage::Offered(ticket, since) = &mut self.stage
            && since.take_if(|since| since.elapsed() >= age).is_some()
        {
            shared.engine.recall(ticket);
        }
    }

    fn reply(&self, shared: &Shared, ticket: Option<&Ticket>) -> Params {
        let mut reply = params::handoff(ticket);
        reply.extend(self.push.iter().flat_map(|push| push.invitation(shared)));
        reply
    }
}

pub(super) fn tables_up_to(
    shared: &Shared,
    tables: &[Vec<BlockId>],
    tokens: u32,
) -> Vec<Vec<BlockId>> {
    let groups = shared.instance.groups.iter().enumerate();
    groups.map(|(index, group)| group.table_up_to(tables.get(index), tokens)).collect()
}

/// Judges by tokens alone: lookahead makes a block table longer than what was computed.
fn check_offerable(
    shared: &Shared,
    request: &dyn Request,
    tokens: u32,
    kv: Kv,
    finish: Finish<'_>,
) -> Result<(), String> {
    let settled = finish.settled_tokens;
    let absorbed = settled.saturating_add(finish.in_flight_tokens);
    let recurrent = shared.instance.groups.iter().any(|group| group.kind == GroupKind::State);
    if shared.role == TransferRole::Consumer {
        Err("this instance's role is `consumer`; prefill needs `producer` or `both`".into())
    } else if kv == Kv::Outdated {
        Err("the weights changed, or the cache was reset, while the prompt was computed".into())
    } else if tokens == 0 {
        Err("the prompt is too short to hand any of it over".into())
    } else if !request.is_offerable() {
        Err("the host could not stop short of the prompt's end".into())
    } else if settled < tokens {
        Err(format!("only {settled} of the prompt's {tokens} tokens were computed"))
    } else if recurrent && absorbed != tokens {
        Err(format!(
            "the recurrent state has absorbed {absorbed} tokens, not the {tokens} to hand over; \
             prefill must sample one token only"
        ))
    } else {
        Ok(())
    }
}

//! Offers the prompts that a router asked for, and holds their blocks until they are released.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use kvferry_engine::layout::GroupKind;
use kvferry_engine::{Digest, Error, HoldId, Offer, Ticket};
use serde_json::Value;

use super::scheduler::Shared;
use super::{REMOTE_DECODE_KEY, REMOTE_PREFILL_KEY, TICKET_KEY, TransferRole};
use crate::stats::metric;
use crate::{Arrival, Blocks, Finish, Finished, Params, Request, RequestId};

#[derive(Default)]
pub(super) struct Producer {
    requests: HashMap<RequestId, Stage>,
}

enum Stage {
    /// This many tokens will be offered.
    Prefilling(u32, Kv),
    /// With the time of the offer, until it is recalled.
    Offered(Ticket, Option<Instant>),
}

/// What a request's blocks hold.
#[derive(Clone, Copy, PartialEq)]
enum Kv {
    Nothing,
    Current,
    /// Some of it is from before a reset.
    Outdated,
}

impl Producer {
    pub fn arrived(&mut self, shared: &Shared, request: &dyn Request, params: &Params) -> Arrival {
        if params.get(REMOTE_DECODE_KEY) != Some(&Value::Bool(true)) {
            return Arrival::default();
        }
        let tokens = shared.instance.loadable(request.tokens());
        self.requests.insert(request.id().into(), Stage::Prefilling(tokens, Kv::Nothing));
        // A prompt with nothing to hand over must not be cut to none.
        let offers = tokens > 0 && shared.role != TransferRole::Consumer;
        Arrival::withholding(if offers { request.tokens() - tokens } else { 0 })
    }

    pub fn allocated(&mut self, request: &str) {
        if let Some(Stage::Prefilling(_, kv @ Kv::Nothing)) = self.requests.get_mut(request) {
            *kv = Kv::Current;
        }
    }

    pub fn preempted(&mut self, request: &str) {
        if let Some(Stage::Prefilling(_, kv)) = self.requests.get_mut(request) {
            *kv = Kv::Nothing;
        }
    }

    /// Steps past the prompt's end count too: a prefix hit may lie in blocks still unwritten.
    pub fn computed(&self, shared: &mut Shared, request: &str, end: u32) {
        if let Some((id, Stage::Prefilling(tokens, _))) = self.requests.get_key_value(request)
            && end >= *tokens
        {
            shared.step.prefilled.push(id.clone());
        }
    }

    pub fn finished(
        &mut self,
        shared: &mut Shared,
        request: &dyn Request,
        finish: Finish<'_>,
    ) -> Finished {
        let Some((id, stage)) = self.requests.remove_entry(request.id()) else {
            return Finished::new(Blocks::Free);
        };
        let (ticket, since) = match stage {
            Stage::Offered(ticket, since) => (ticket, since),
            Stage::Prefilling(..) if finish.aborted => return Finished::new(Blocks::Free),
            Stage::Prefilling(tokens, kv) => match offer(shared, request, tokens, kv, finish) {
                Ok(ticket) => (ticket, Some(Instant::now())),
                Err(error) => {
                    tracing::warn!(request = ?id, %error, "no ticket: decode will prefill again");
                    shared.meter.add(metric::REFUSED_OFFERS, 1);
                    return Finished::new(Blocks::Free);
                }
            },
        };
        let mut params = Params::new();
        if finish.aborted {
            shared.engine.withdraw(&ticket);
        } else {
            params.insert(REMOTE_PREFILL_KEY.into(), true.into());
            params.insert(REMOTE_DECODE_KEY.into(), false.into());
            params.insert(TICKET_KEY.into(), ticket.to_string().into());
        }
        self.requests.insert(id, Stage::Offered(ticket, since));
        Finished::new(Blocks::AfterSave).with_params(params)
    }

    pub fn released(&mut self, shared: &mut Shared, request: RequestId, hold: HoldId) {
        if matches!(self.requests.get(&request), Some(Stage::Offered(t, _)) if t.hold() == hold) {
            shared.step.released.push(request);
        }
    }

    /// Ends the holds of at least this `age`, each as soon as nobody is reading it.
    pub fn recall(&mut self, shared: &Shared, age: Duration) {
        for stage in self.requests.values_mut() {
            if let Stage::Offered(ticket, since) = stage
                && since.take_if(|since| since.elapsed() >= age).is_some()
            {
                shared.engine.recall(ticket);
            }
        }
    }

    pub fn reset(&mut self, shared: &Shared) {
        self.recall(shared, Duration::ZERO);
        for stage in self.requests.values_mut() {
            if let Stage::Prefilling(_, kv @ Kv::Current) = stage {
                *kv = Kv::Outdated;
            }
        }
    }

    pub fn forget(&mut self, request: &str) {
        self.requests.remove(request);
    }

    pub fn requests(&self) -> usize {
        self.requests.len()
    }
}

fn offer(
    shared: &mut Shared,
    request: &dyn Request,
    tokens: u32,
    kv: Kv,
    finish: Finish<'_>,
) -> Result<Ticket, Error> {
    check_offerable(shared, tokens, kv, finish).map_err(Error::invalid)?;
    let digest = request
        .digest(tokens)
        .ok_or_else(|| Error::invalid(format!("the host has no digest of {tokens} tokens")))?;
    let groups = shared.instance.groups.iter().enumerate();
    let blocks = groups.map(|(index, group)| group.table_up_to(finish.blocks.get(index), tokens));
    let mut offer = Offer::new(request.id(), tokens, digest, blocks.collect());
    if let Some(family) = request.family() {
        offer = offer.family(Digest::of(&[&digest.0, family.as_bytes()].concat()));
    }
    if let Some(facets) = request.facets() {
        offer = offer.facets(facets);
    }
    let ticket = shared.engine.offer(offer)?;
    shared.meter.add(metric::OFFERS, 1);
    Ok(ticket)
}

/// Judges by tokens alone: lookahead makes a block table longer than what was computed.
fn check_offerable(shared: &Shared, tokens: u32, kv: Kv, finish: Finish<'_>) -> Result<(), String> {
    let settled = finish.settled_tokens;
    let absorbed = settled.saturating_add(finish.in_flight_tokens);
    let recurrent = shared.instance.groups.iter().any(|group| group.kind == GroupKind::State);
    if shared.role == TransferRole::Consumer {
        Err("this instance's role is `consumer`; prefill needs `producer` or `both`".into())
    } else if kv == Kv::Outdated {
        Err("the weights changed, or the cache was reset, while the prompt was computed".into())
    } else if tokens == 0 {
        Err("the prompt is too short to hand any of it over".into())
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

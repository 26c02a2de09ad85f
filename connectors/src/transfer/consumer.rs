//! Takes each ticket from its claim to its one load.

use std::collections::HashMap;

use kvferry_engine::{Claim, ClaimId, Error, ErrorKind, Ticket};
use serde_json::Value;

use super::scheduler::Shared;
use super::{Load, REMOTE_PREFILL_KEY, TICKET_KEY, TransferRole};
use crate::stats::metric;
use crate::{Allocation, Completion, Params, Request, RequestId, Supply};

/// A ticket leaves `waiting` when its request gets blocks, and so is never advertised twice.
#[derive(Default)]
pub(super) struct Consumer {
    waiting: HashMap<RequestId, Waiting>,
    loading: HashMap<RequestId, Loading>,
}

enum Waiting {
    Claimed {
        claim: Claim,
        /// The producer's last word, once it has spoken.
        answer: Option<Result<(), Error>>,
        /// The host's hit at the last lookup.
        have: Vec<u32>,
    },
    /// It is counted only once the request is looked up. One that the host rejects never is, may
    /// not even carry its prompt, and gives the ticket up. One that goes on must not, since the
    /// ticket may be another request's.
    Unclaimed { ticket: Option<Ticket>, error: Error },
}

struct Loading {
    claim: Option<Claim>,
    tokens: u32,
}

impl Consumer {
    pub fn arrived(&mut self, shared: &Shared, request: &dyn Request, params: &Params) {
        let waiting = match ticket_in(params) {
            Ok(None) => return,
            Err(error) => Waiting::Unclaimed { ticket: None, error },
            Ok(Some(ticket)) => match claim(shared, request, &ticket) {
                Ok(claim) => Waiting::Claimed { claim, answer: None, have: Vec::new() },
                Err(error) => Waiting::Unclaimed { ticket: Some(ticket), error },
            },
        };
        if let Some(Waiting::Claimed { claim, .. }) =
            self.waiting.insert(request.id().into(), waiting)
        {
            shared.engine.release(&claim);
        }
    }

    pub fn answered(&mut self, request: &str, id: ClaimId, result: Result<(), Error>) {
        if let Some(Waiting::Claimed { claim, answer, .. }) = self.waiting.get_mut(request)
            && claim.id() == id
        {
            *answer = Some(result);
        }
    }

    pub fn lookup(
        &mut self,
        shared: &mut Shared,
        request: &dyn Request,
        hit: &[u32],
    ) -> Option<Supply> {
        // The host may have cut the prompt since the claim, to hand it on.
        if let Some(Waiting::Claimed { claim, answer, .. }) = self.waiting.get_mut(request.id())
            && let Err(error) = check_loadable(shared, request, claim.ticket())
        {
            *answer = Some(Err(error));
        }
        match self.waiting.get_mut(request.id()) {
            None => Some(Supply::default()),
            Some(Waiting::Claimed { claim, answer: answer @ (None | Some(Ok(()))), have }) => {
                hit.clone_into(have);
                let tokens =
                    claim.ticket().tokens().saturating_sub(shared.instance.first_token(hit));
                (answer.is_some() || tokens == 0).then(|| Supply::new(tokens))
            }
            Some(_) => {
                self.decline(shared, request.id());
                Some(Supply::default())
            }
        }
    }

    pub fn allocated(&mut self, shared: &mut Shared, request: &str, allocation: Allocation<'_>) {
        if allocation.tokens == 0 {
            return self.decline(shared, request);
        }
        let (claim, wanted) = match self.waiting.remove(request) {
            Some(Waiting::Claimed { claim, have, .. }) => {
                (Some(claim), shared.instance.wanted(&have, allocation))
            }
            _ => (None, Vec::new()),
        };
        let request = RequestId::from(request);
        shared.step.loads.push(Load { request: request.clone(), claim: claim.clone(), wanted });
        self.loading.insert(request, Loading { claim, tokens: allocation.tokens });
    }

    /// Whether the request is still loading.
    pub fn finished(&mut self, shared: &mut Shared, request: &str) -> bool {
        match self.waiting.remove(request) {
            Some(Waiting::Claimed { claim, .. }) => shared.engine.release(&claim),
            Some(Waiting::Unclaimed { ticket: Some(ticket), .. }) => {
                if let Err(error) = shared.engine.give_up(&ticket) {
                    tracing::debug!(request, %error, "could not give a ticket up");
                }
            }
            _ => {}
        }
        let loading = self.loading.contains_key(request);
        if loading {
            shared.step.cancels.push(request.into());
        }
        loading
    }

    pub fn completed(&mut self, shared: &mut Shared, completion: &Completion) {
        if let Some(Loading { claim, tokens }) = self.loading.remove(&completion.request) {
            // A rank that never began its pull has told the producer nothing.
            claim.inspect(|claim| shared.engine.release(claim));
            shared.meter.count_load(tokens, &completion.outcome);
        }
    }

    pub fn reset(&mut self, shared: &Shared) {
        for waiting in self.waiting.values_mut() {
            if let Waiting::Claimed { claim, .. } = waiting {
                shared.engine.release(claim);
                let cause = "the cache was reset after the ticket was claimed";
                let error = Error::new(ErrorKind::Cancelled, cause);
                *waiting = Waiting::Unclaimed { ticket: None, error };
            }
        }
    }

    pub fn requests(&self) -> usize {
        self.waiting.len() + self.loading.len()
    }

    /// The request goes on without its ticket.
    fn decline(&mut self, shared: &mut Shared, request: &str) {
        let error = match self.waiting.remove(request) {
            None => None,
            Some(Waiting::Unclaimed { error, .. }) => Some(error),
            Some(Waiting::Claimed { claim, answer, .. }) => {
                shared.engine.release(&claim);
                answer.and_then(Result::err)
            }
        };
        if let Some(error) = error {
            let reason = error.kind().name();
            tracing::warn!(request, reason, %error, "cannot use the ticket; computing locally");
            shared.meter.count(metric::UNUSABLE_TICKETS, ("reason", reason));
        }
    }
}

fn ticket_in(params: &Params) -> Result<Option<Ticket>, Error> {
    let malformed = |cause: String| Err(Error::new(ErrorKind::MalformedTicket, cause));
    match params.get(TICKET_KEY) {
        Some(Value::String(text)) => text.parse().map(Some),
        None | Some(Value::Null) if params.get(REMOTE_PREFILL_KEY) == Some(&Value::Bool(true)) => {
            malformed(format!(
                "`{REMOTE_PREFILL_KEY}` is set without `{TICKET_KEY}`; pass on all of prefill's \
                 transfer params"
            ))
        }
        None | Some(Value::Null) => Ok(None),
        Some(_) => malformed(format!("`{TICKET_KEY}` must be the string that prefill returned")),
    }
}

fn check_loadable(shared: &Shared, request: &dyn Request, ticket: &Ticket) -> Result<(), Error> {
    if ticket.tokens() <= shared.instance.loadable(request.tokens()) {
        return Ok(());
    }
    let cause = "the ticket covers the prompt's last tokens, which this instance must compute";
    Err(Error::new(ErrorKind::Incompatible, cause))
}

fn claim(shared: &Shared, request: &dyn Request, ticket: &Ticket) -> Result<Claim, Error> {
    let tokens = ticket.tokens();
    let digest = request.digest(tokens).ok_or_else(|| {
        let cause = format!("the ticket is for {tokens} tokens, and the prompt is shorter");
        Error::new(ErrorKind::DigestMismatch, cause)
    })?;
    let claim = shared.engine.claim_with(request.id(), ticket, digest, request.facets())?;
    let refusal = if shared.role == TransferRole::Producer {
        Error::config("this instance's role is `producer`; decode needs `consumer` or `both`")
    } else if let Err(error) = check_loadable(shared, request, ticket) {
        error
    } else {
        return Ok(claim);
    };
    // The ticket is this request's, so nobody else will come for it.
    shared.engine.release(&claim);
    Err(refusal)
}

//! Takes each ticket or key from its claim to its one load.

use std::collections::HashMap;
use std::time::Instant;

use kvferry_engine::{Claim, ClaimId, Digest, Error, ErrorKind, Ticket};

use super::params::Lead;
use super::resolver::Resolver;
use super::scheduler::Shared;
use super::search::{Search, Sequel, Venue};
use super::trail::{Overlap, WayBack};
use super::{Load, TransferRole, keys};
use crate::stats::metric;
use crate::{Allocation, Completion, Outcome, Params, Request, RequestId, Supply};

/// A ticket leaves `waiting` when its request gets blocks, and so is never advertised twice.
#[derive(Default)]
pub(super) struct Consumer {
    waiting: HashMap<RequestId, Waiting>,
    loading: HashMap<RequestId, Loading>,
    resolver: Resolver,
}

/// A request that the host rejects is never looked up, and may not even carry its prompt. So it
/// gives its ticket or key up, whatever that is for. One that goes on must not, since the offer may
/// be another request's; and only such a one is counted.
enum Waiting {
    Searching {
        search: Search,
        is_looked_up: bool,
    },
    Claimed {
        kept: Box<Kept>,
        /// The producer's last word, once it has spoken.
        answer: Option<Result<(), Error>>,
        /// The host's hit at the last lookup.
        have: Vec<u32>,
    },
    Unclaimed {
        ticket: Option<Ticket>,
        error: Error,
    },
    /// A decode's hold was not worth loading, and has been let go.
    Declined,
}

struct Kept {
    claim: Claim,
    sequel: Option<Sequel>,
    /// If the hold is a decode's, of which the request may share only a part.
    overlap: Option<Overlap>,
    since: Instant,
}

struct Loading {
    kept: Option<Box<Kept>>,
    tokens: u32,
}

impl Consumer {
    pub fn arrived(&mut self, shared: &Shared, request: &dyn Request, params: &Params) {
        let waiting = match Lead::read(params) {
            Ok(None) => return,
            Err(error) => Waiting::Unclaimed { ticket: None, error },
            Ok(Some(lead)) => self.follow(shared, request, lead),
        };
        if let Some(former) = self.waiting.insert(request.id().into(), waiting) {
            former.let_go(shared);
        }
    }

    fn follow(&mut self, shared: &Shared, request: &dyn Request, lead: Lead<'_>) -> Waiting {
        let in_room = |room: Option<&str>| {
            let place = keys::place_of(request);
            keys::in_room(room.unwrap_or(&place.call), &place)
        };
        let (venue, key) = match lead {
            Lead::Back(way_back) => return Waiting::back(shared, request, way_back),
            Lead::Address { host, port, room } => {
                (Venue::At(self.resolver.resolve(host), port), in_room(room))
            }
            Lead::Ticket(ticket, room @ Some(_)) => (Venue::Beside(ticket), in_room(room)),
            Lead::Ticket(ticket, None) => {
                let digest = request.digest(ticket.tokens());
                // A later prompt has a hold of its own, even if it begins with the first.
                let is_another = |prompt| prompt > 0 || digest != Some(ticket.digest());
                let own = (request.place().filter(|place| is_another(place.prompt)))
                    .and_then(|_| request.digest(shared.instance.loadable(request.tokens())));
                let Some(own) = own else { return Waiting::on(shared, request, ticket, digest) };
                let key = keys::in_batch(ticket.hold(), own);
                (Venue::Beside(ticket), key)
            }
        };
        let search = Search::begin(shared, request, venue, key);
        Waiting::Searching { search, is_looked_up: false }
    }

    pub fn found(&mut self, request: &str, claim: Claim) {
        if let Some(waiting) = self.waiting.get_mut(request)
            && let Waiting::Searching { search, .. } = waiting
            && search.is_for(claim.id())
        {
            *waiting = Waiting::claimed(claim, search.sequel(), None);
        }
    }

    pub fn answered(
        &mut self,
        shared: &Shared,
        request: &str,
        id: ClaimId,
        result: Result<(), Error>,
    ) {
        match (self.waiting.get_mut(request), result) {
            (Some(Waiting::Claimed { kept, answer, .. }), result) if kept.claim.id() == id => {
                *answer = Some(result);
            }
            (Some(Waiting::Searching { search, .. }), Err(error)) if search.is_for(id) => {
                search.fail(shared, error);
            }
            _ => {}
        }
    }

    pub fn lookup(
        &mut self,
        shared: &mut Shared,
        request: &dyn Request,
        hit: &[u32],
    ) -> Option<Supply> {
        let Some(waiting) = self.waiting.get_mut(request.id()) else {
            return Some(Supply::default());
        };
        waiting.update(shared, request);
        let first = shared.instance.first_token(hit);
        match waiting {
            Waiting::Searching { search, .. } => {
                (search.is_sent() && search.tokens <= first).then(Supply::default)
            }
            Waiting::Claimed { kept, answer: answer @ (None | Some(Ok(()))), have } => {
                hit.clone_into(have);
                let tokens = match kept.overlap {
                    Some(overlap) => overlap.gain(shared, request, first),
                    None => kept.claim.ticket().tokens().saturating_sub(first),
                };
                (answer.is_some() || tokens == 0).then(|| Supply::new(tokens))
            }
            _ => {
                self.decline(shared, request.id());
                Some(Supply::default())
            }
        }
    }

    pub fn allocated(&mut self, shared: &mut Shared, request: &str, allocation: Allocation<'_>) {
        if allocation.tokens == 0 {
            return self.decline(shared, request);
        }
        let (kept, wanted) = match self.waiting.remove(request) {
            Some(Waiting::Claimed { kept, have, .. }) => {
                (Some(kept), shared.instance.wanted(&have, allocation))
            }
            other => {
                other.inspect(|waiting| waiting.let_go(shared));
                (None, Vec::new())
            }
        };
        let (request, claim) = (RequestId::from(request), kept.as_ref().map(|it| it.claim.clone()));
        shared.step.loads.push(Load { request: request.clone(), claim, wanted });
        self.loading.insert(request, Loading { kept, tokens: allocation.tokens });
    }

    /// Whether the request is still loading.
    pub fn finished(&mut self, shared: &mut Shared, request: &str) -> bool {
        if let Some(waiting) = self.waiting.remove(request) {
            waiting.let_go(shared);
            let ticket = match &waiting {
                Waiting::Searching { search, is_looked_up: false } => {
                    search.give_key_up(shared);
                    search.ticket()
                }
                Waiting::Unclaimed { ticket, .. } => ticket.as_ref(),
                _ => None,
            };
            if let Some(Err(error)) = ticket.map(|ticket| shared.engine.give_up(ticket)) {
                tracing::debug!(request, %error, "could not give a ticket up");
            }
        }
        let loading = self.loading.contains_key(request);
        if loading {
            shared.step.cancels.push(request.into());
        }
        loading
    }

    pub fn completed(&mut self, shared: &mut Shared, completion: &Completion) {
        if let Some(Loading { kept, tokens }) = self.loading.remove(&completion.request) {
            let failure = match &completion.outcome {
                Outcome::LoadFailed(error) => Some(error),
                _ => None,
            };
            // A rank that never began its pull has told the producer nothing.
            kept.inspect(|kept| kept.release(shared, failure));
            shared.meter.count_load(tokens, &completion.outcome);
        }
    }

    pub fn reset(&mut self, shared: &Shared) {
        for waiting in self.waiting.values_mut() {
            if !matches!(waiting, Waiting::Unclaimed { .. } | Waiting::Declined) {
                waiting.let_go(shared);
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
        let Some(waiting) = self.waiting.remove(request) else { return };
        waiting.let_go(shared);
        if let Some(error) = waiting.failure() {
            let reason = error.kind().name();
            tracing::warn!(request, reason, %error, "cannot use the ticket; computing locally");
            shared.meter.count(metric::UNUSABLE_TICKETS, ("reason", reason));
        }
    }
}

impl Waiting {
    /// `digest` is the request's, of as many tokens as the ticket has.
    fn on(shared: &Shared, request: &dyn Request, ticket: Ticket, digest: Option<Digest>) -> Self {
        match claim(shared, request, &ticket, digest) {
            Ok(claim) => Self::claimed(claim, None, None),
            Err(error) => Self::Unclaimed { ticket: Some(ticket), error },
        }
    }

    /// A search beside a ticket has failed, but the ticket itself may do.
    fn after_search(
        shared: &Shared,
        request: &dyn Request,
        ticket: Option<Ticket>,
        error: Error,
    ) -> Self {
        let Some(ticket) = ticket else { return Self::Unclaimed { ticket: None, error } };
        let digest = request.digest(ticket.tokens());
        // If prefill has no such key, or knows no keys, the ticket's fault is the one to tell.
        let is_keyless = matches!(error.kind(), ErrorKind::Withdrawn | ErrorKind::Incompatible);
        if is_keyless || digest == Some(ticket.digest()) {
            return Self::on(shared, request, ticket, digest);
        }
        Self::Unclaimed { ticket: None, error }
    }

    /// A proxy gives a decode's ticket to one turn only, so one that is of no use is let go.
    fn back(shared: &Shared, request: &dyn Request, way_back: WayBack) -> Self {
        let (ticket, digest) = (&way_back.ticket, way_back.trail.digest());
        let claim = match shared.engine.claim_with(request.id(), ticket, digest, request.facets()) {
            Ok(claim) => claim,
            Err(error) => return Self::Unclaimed { ticket: Some(way_back.ticket), error },
        };
        let overlap = match shared.bidirectional.enabled {
            true => way_back.overlap(&shared.instance, request),
            false => Err(Error::config("this instance needs `bidirectional_kv_xfer` too")),
        };
        match overlap {
            Ok(overlap) if overlap.gain(shared, request, 0) > 0 => {
                Self::claimed(claim, None, Some(overlap))
            }
            useless => {
                shared.engine.release(&claim);
                useless.map_or_else(
                    |error| Self::Unclaimed { ticket: None, error },
                    |_| Self::Declined,
                )
            }
        }
    }

    fn claimed(claim: Claim, sequel: Option<Sequel>, overlap: Option<Overlap>) -> Self {
        let kept = Kept { claim, sequel, overlap, since: Instant::now() };
        Self::Claimed { kept: Box::new(kept), answer: None, have: Vec::new() }
    }

    /// Does what had to wait for the request to be at hand.
    fn update(&mut self, shared: &Shared, request: &dyn Request) {
        if let Self::Searching { search, is_looked_up } = self {
            *is_looked_up = true;
            search.go_on(shared, request);
            if let Some(error) = search.failure().cloned() {
                *self = Self::after_search(shared, request, search.ticket().cloned(), error);
            }
        }
        // Such a ticket is minutes old, and the load only saves time.
        if let Self::Claimed { kept, answer: answer @ None, .. } = self
            && kept.overlap.is_some()
            && kept.since.elapsed() > shared.patience_with_decode
        {
            let cause = format!("decode has not answered in {:?}", shared.patience_with_decode);
            *answer = Some(Err(Error::new(ErrorKind::PeerLost, cause)));
        }
        // The host may have cut the prompt since the claim, to hand it on.
        if let Self::Claimed { kept, answer, .. } = self
            && kept.overlap.is_none()
            && let Err(error) = check_loadable(shared, request, kept.claim.ticket())
        {
            *answer = Some(Err(error));
        }
    }

    fn failure(&self) -> Option<&Error> {
        match self {
            Self::Searching { search, .. } => search.failure(),
            Self::Claimed { answer, .. } => answer.as_ref()?.as_ref().err(),
            Self::Unclaimed { error, .. } => Some(error),
            Self::Declined => None,
        }
    }

    fn let_go(&self, shared: &Shared) {
        match self {
            Self::Searching { search, .. } => search.abandon(shared),
            Self::Claimed { kept, .. } => kept.release(shared, self.failure()),
            Self::Unclaimed { .. } | Self::Declined => {}
        }
    }
}

impl Kept {
    fn release(&self, shared: &Shared, failure: Option<&Error>) {
        shared.engine.release(&self.claim);
        if let (Some(sequel), Some(failure)) = (&self.sequel, failure) {
            sequel.give_up_after(shared, failure);
        }
    }
}

fn check_loadable(shared: &Shared, request: &dyn Request, ticket: &Ticket) -> Result<(), Error> {
    if ticket.tokens() <= shared.instance.loadable(request.tokens()) {
        return Ok(());
    }
    let cause = "the ticket covers the prompt's last tokens, which this instance must compute";
    Err(Error::new(ErrorKind::Incompatible, cause))
}

pub(super) fn wrong_role() -> Error {
    Error::config("this instance's role is `producer`; decode needs `consumer` or `both`")
}

fn claim(
    shared: &Shared,
    request: &dyn Request,
    ticket: &Ticket,
    digest: Option<Digest>,
) -> Result<Claim, Error> {
    let digest = digest.ok_or_else(|| {
        let tokens = ticket.tokens();
        let cause = format!("the ticket is for {tokens} tokens, and the prompt is shorter");
        Error::new(ErrorKind::DigestMismatch, cause)
    })?;
    let claim = shared.engine.claim_with(request.id(), ticket, digest, request.facets())?;
    let refusal = if shared.role == TransferRole::Producer {
        wrong_role()
    } else if let Err(error) = check_loadable(shared, request, ticket) {
        error
    } else {
        return Ok(claim);
    };
    // The ticket is this request's, so nobody else will come for it.
    shared.engine.release(&claim);
    Err(refusal)
}

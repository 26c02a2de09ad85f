//! One request's search for an offer whose ticket it does not have.

use std::net::SocketAddr;

use kvferry_engine::{ClaimId, Error, ErrorKind, Meeting, Ticket};

use super::consumer::wrong_role;
use super::resolver::Lookup;
use super::scheduler::Shared;
use super::{TransferRole, keys};
use crate::Request;

pub(super) struct Search {
    venue: Venue,
    key: String,
    /// How many the offer will have.
    pub tokens: u32,
    state: State,
}

pub(super) enum Venue {
    /// At the instance that minted this ticket, which is what the request falls back on.
    Beside(Ticket),
    At(Lookup, u16),
}

/// One for each address of the venue, with that address if it came from the request.
type Meetings = Vec<(Meeting, Option<SocketAddr>)>;

enum State {
    Unsent,
    Sent(ClaimId, Option<SocketAddr>),
    Failed(Error),
}

/// The offer that a prefill makes anew after it was preempted, or stalled.
pub(super) struct Sequel(Meeting);

impl Sequel {
    /// Decode no longer waits after a `failure`, so prefill must not hold the prompt for it.
    pub fn give_up_after(&self, shared: &Shared, failure: &Error) {
        if matches!(failure.kind(), ErrorKind::Withdrawn | ErrorKind::Expired)
            && let Err(error) = shared.engine.give_up_by_key(&self.0)
        {
            tracing::debug!(%error, "could not give a key up");
        }
    }
}

impl Search {
    pub fn begin(shared: &Shared, request: &dyn Request, venue: Venue, key: String) -> Self {
        let tokens = shared.instance.loadable(request.tokens());
        let mut search = Self { venue, key, tokens, state: State::Unsent };
        search.go_on(shared, request);
        search
    }

    /// Asks the producer, as soon as its address is known.
    pub fn go_on(&mut self, shared: &Shared, request: &dyn Request) {
        if matches!(self.state, State::Unsent)
            && let Some(meetings) = self.meetings()
        {
            let sent = meetings.and_then(|meetings| self.send(shared, request, meetings));
            self.state = sent.unwrap_or_else(State::Failed);
        }
    }

    /// Goes to the first of a name's addresses that the config allows.
    fn send(
        &self,
        shared: &Shared,
        request: &dyn Request,
        meetings: Meetings,
    ) -> Result<State, Error> {
        if shared.role == TransferRole::Producer {
            self.give_key_up(shared);
            return Err(wrong_role());
        }
        let too_short = || Error::new(ErrorKind::Incompatible, "the prompt is too short to load");
        let digest =
            request.digest(self.tokens).filter(|_| self.tokens > 0).ok_or_else(too_short)?;
        let mut refusals = Vec::new();
        for (meeting, address) in meetings {
            match shared.engine.claim_by_key(request.id(), &meeting, digest, request.facets()) {
                Ok(claim) => return Ok(State::Sent(claim, address)),
                Err(error) => refusals.push(error),
            }
        }
        Err(refusals.swap_remove(0))
    }

    /// At least one, or `None` while the name is being resolved.
    fn meetings(&self) -> Option<Result<Meetings, Error>> {
        match &self.venue {
            Venue::Beside(ticket) => Some(Ok(vec![(Meeting::beside(ticket, &self.key), None)])),
            Venue::At(lookup, port) => Some(lookup.addresses()?.map(|hosts| {
                let addresses = hosts.into_iter().map(|host| SocketAddr::new(host, *port));
                addresses.map(|address| (Meeting::at(address, &self.key), Some(address))).collect()
            })),
        }
    }

    pub fn is_for(&self, claim: ClaimId) -> bool {
        matches!(self.state, State::Sent(id, _) if id == claim)
    }

    pub fn is_sent(&self) -> bool {
        matches!(self.state, State::Sent(..))
    }

    /// What follows if the offer is cut short. An offer that a ticket leads to is whole already.
    pub fn sequel(&self) -> Option<Sequel> {
        let State::Sent(_, address) = self.state else { return None };
        Some(Sequel(Meeting::at(address?, &keys::again(&self.key))))
    }

    pub fn ticket(&self) -> Option<&Ticket> {
        if let Venue::Beside(ticket) = &self.venue { Some(ticket) } else { None }
    }

    pub fn failure(&self) -> Option<&Error> {
        if let State::Failed(error) = &self.state { Some(error) } else { None }
    }

    pub fn fail(&mut self, shared: &Shared, error: Error) {
        // A prefill that is only late would otherwise hold the prompt for its lease.
        if error.kind() == ErrorKind::Expired {
            self.give_key_up(shared);
        }
        self.sequel().inspect(|sequel| sequel.give_up_after(shared, &error));
        self.state = State::Failed(error);
    }

    pub fn abandon(&self, shared: &Shared) {
        if let State::Sent(claim, _) = self.state {
            shared.engine.abandon(claim);
        }
    }

    /// Ends the key's offer, whichever tokens it is for.
    pub fn give_key_up(&self, shared: &Shared) {
        let mut meetings = self.meetings().and_then(Result::ok).into_iter().flatten();
        if !meetings.any(|(meeting, _)| shared.engine.give_up_by_key(&meeting).is_ok()) {
            tracing::debug!("could not give a key up");
        }
    }
}

//! One request's way from a producer to a consumer, step by step or all at once.

use std::time::Duration;

use kvferry_engine::layout::BlockId;
use kvferry_engine::{Claim, Error, ErrorKind, ReleaseCause, Ticket};

use crate::host::{Load, Order, Page, Reply, Source};
use crate::instance::Crew;
use crate::process::await_reply;
use crate::{Call, Gone, Instance, eventually};

/// An offer that has been made.
pub struct Held {
    /// Its ticket.
    pub ticket: Ticket,
    pages: Vec<Page>,
    crew: Crew,
    offer: Call,
}

/// A claim that every rank has been told to pull.
pub struct Pulling {
    claim: Claim,
    crew: Crew,
    pulls: Vec<Call>,
}

impl Instance {
    /// Fills `blocks` with new contents, and offers them.
    pub fn hold(&self, blocks: &[BlockId], lease: Duration) -> Result<Held, Gone> {
        let crew = self.crew.read();
        let pages = crew.prefill(blocks)?;
        let offer = crew.scheduler.call(&Order::Offer(blocks.into(), lease));
        let ticket = await_reply!(offer, Reply::Offered(ticket, _) => ticket)?;
        Ok(Held { ticket, pages, crew: crew.clone(), offer })
    }

    /// Claims a ticket. The call goes on to say whether the producer keeps it.
    pub fn claim(&self, ticket: &Ticket) -> Result<(Claim, Call), Gone> {
        let call = self.crew.read().scheduler.call(&Order::Claim(ticket.clone()));
        Ok((await_reply!(call, Reply::Claimed(claim) => claim)?, call))
    }

    /// Has every rank pull `pages`, but for the first `cached`, and check them.
    pub fn pull(&self, claim: &Claim, pages: Vec<Page>, cached: usize) -> Pulling {
        let crew = self.crew.read().clone();
        let source = Source::Claim(claim.clone());
        let order = Order::Pull(Load { source, pages, cached, watched: true });
        let pulls = crew.ranks.iter().map(|rank| rank.call(&order)).collect();
        Pulling { claim: claim.clone(), crew, pulls }
    }

    /// Tells its scheduler something, without waiting for it.
    pub fn tell(&self, order: &Order) {
        self.crew.read().scheduler.call(order);
    }
}

impl Crew {
    fn prefill(&self, blocks: &[BlockId]) -> Result<Vec<Page>, Gone> {
        let pages: Vec<_> = blocks.iter().map(|&block| Page(block, fastrand::u64(..))).collect();
        let order = Order::Fill(pages.clone());
        let fills: Vec<_> = self.ranks.iter().map(|rank| rank.call(&order)).collect();
        fills.iter().try_for_each(|fill| await_reply!(fill, Reply::Done => ()))?;
        Ok(pages)
    }
}

impl Held {
    /// What a consumer's `blocks` must hold once they have been pulled into.
    pub fn copied_to(&self, blocks: &[BlockId]) -> Vec<Page> {
        assert_eq!(blocks.len(), self.pages.len());
        blocks.iter().zip(&self.pages).map(|(&block, page)| Page(block, page.1)).collect()
    }

    /// Waits for the hold to end, and overwrites its blocks at once, as their next request would.
    pub fn released(self) -> Result<ReleaseCause, Gone> {
        let cause = await_reply!(self.offer, Reply::Released(cause) => cause);
        if cause.is_err() {
            self.outlast_ranks();
        }
        let _ = self.crew.prefill(&self.pages.iter().map(|page| page.0).collect::<Vec<_>>());
        cause
    }

    /// With the scheduler gone, only the ranks can say that the blocks are free.
    fn outlast_ranks(&self) {
        let request = self.offer.number.to_string();
        eventually("the ranks let go of a dead scheduler's hold", || {
            let statuses = self.crew.ranks.iter().flat_map(|rank| rank.status());
            statuses.flat_map(|status| status.holds).all(|hold| *hold.request != request)
        });
    }
}

impl Pulling {
    /// Cancels every rank's pull.
    pub fn cancel(&self) {
        for (rank, pull) in self.crew.ranks.iter().zip(&self.pulls) {
            rank.call(&Order::Cancel(pull.number));
        }
    }

    /// Waits for every rank's ending. Returns a transport if all have the bytes, or else an error.
    pub fn ended(self) -> Result<Result<String, Error>, Gone> {
        let ending = |pull: &Call| {
            await_reply!(pull, Reply::Issued(_) => ())?;
            Ok(match pull.next()? {
                Reply::Pulled(transport, _) => Ok(transport),
                Reply::Failed(error) => Err(error),
                reply => panic!("a pull ended with {reply:?}"),
            })
        };
        let loaded = |ending: &Result<Result<_, _>, Gone>| matches!(ending, Ok(Ok(_)));
        let worst = self.pulls.iter().map(ending).min_by_key(loaded).unwrap();
        if !loaded(&worst) {
            self.crew.scheduler.call(&Order::Release(self.claim));
        }
        worst
    }
}

/// The course that a request takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// All of it is pulled.
    Whole,
    /// The consumer has its first half, and pulls the rest.
    PartialHit,
    /// The consumer has all of it, and releases its claim.
    FullHit,
    /// The consumer rejects it, and gives its ticket up.
    GivenUp,
    /// The consumer cancels its pull after this long.
    Cancelled(Duration),
    /// The producer takes it back, and reuses its blocks, this long after the pull has begun.
    Withdrawn(Duration),
}

/// How a request ended at its consumer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Every rank found the right bytes, which came over this transport.
    Loaded(String),
    /// Nothing was pulled.
    Skipped,
    /// Some rank failed.
    Failed(Error),
    /// A process was killed.
    Gone,
}

impl Outcome {
    /// The kind of its error, if it has one.
    pub fn failure(&self) -> Option<ErrorKind> {
        if let Self::Failed(error) = self { Some(error.kind()) } else { None }
    }
}

/// A request, from prefill to its ending on both sides.
pub struct Handoff<'a> {
    /// The producer, and the blocks that it offers.
    pub from: (&'a Instance, &'a [BlockId]),
    /// The consumer, and the blocks that it loads.
    pub to: (&'a Instance, &'a [BlockId]),
}

impl Handoff<'_> {
    /// Carries it out. Returns its ending at the consumer, and at the producer.
    pub fn run(&self, style: Style) -> (Outcome, Result<ReleaseCause, Gone>) {
        let (producer, blocks) = self.from;
        let Ok(held) = producer.hold(blocks, producer.setup().config.lease) else {
            return (Outcome::Gone, Err(Gone));
        };
        let (ticket, pages) = (held.ticket.clone(), held.copied_to(self.to.1));
        // The blocks are reused when the producer says so, wherever the consumer has got to.
        std::thread::scope(|scope| {
            let released = scope.spawn(|| held.released());
            let outcome = self.consume(style, ticket, pages).unwrap_or(Outcome::Gone);
            (outcome, released.join().unwrap())
        })
    }

    fn consume(&self, style: Style, ticket: Ticket, pages: Vec<Page>) -> Result<Outcome, Gone> {
        let (producer, consumer) = (self.from.0, self.to.0);
        if style == Style::GivenUp {
            consumer.tell(&Order::GiveUp(ticket));
            return Ok(Outcome::Skipped);
        }
        let (claim, _) = consumer.claim(&ticket)?;
        if style == Style::FullHit {
            consumer.tell(&Order::Release(claim));
            return Ok(Outcome::Skipped);
        }
        let cached = if style == Style::PartialHit { pages.len() / 2 } else { 0 };
        let pulling = consumer.pull(&claim, pages, cached);
        match style {
            Style::Cancelled(after) => {
                std::thread::sleep(after);
                pulling.cancel();
            }
            Style::Withdrawn(after) => {
                std::thread::sleep(after);
                producer.tell(&Order::Withdraw(ticket));
            }
            _ => {}
        }
        Ok(pulling.ended()?.map_or_else(Outcome::Failed, Outcome::Loaded))
    }
}

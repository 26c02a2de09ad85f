//! What the scheduler side has its ranks do outside any step.

use std::collections::BTreeSet;
use std::mem;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use kvferry_engine::layout::{Layout, Wanted};
use kvferry_engine::{Claim, Error, Line};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::offload::disk::{Faults, Reads, Stretch};
use crate::offload::peers::{decode, encode};

/// Between attempts to reach a rank.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub(in crate::offload) enum Order {
    /// Start an engine under this scheduler, with the arena as its cache.
    Share {
        scheduler: SocketAddr,
        layout: Layout,
    },
    Pull {
        claim: Claim,
        wanted: Vec<Wanted>,
    },
    Write(Vec<Stretch>),
    Read(Reads),
}

/// The slots that the drive failed, or why nothing was done.
pub(in crate::offload) type Outcome = Result<Faults, Error>;

#[derive(Serialize, Deserialize)]
pub(super) struct Envelope {
    /// Whoever has the secret can reach a rank's desk.
    pub password: u128,
    /// A rank serves only the first, whose numbers and engine it has.
    pub scheduler: u128,
    /// A rank carries an order out once, however often it comes.
    pub number: u64,
    /// The orders before this one have been answered.
    pub floor: u64,
    pub order: Order,
}

pub(in crate::offload) struct Rank {
    line: Line,
    password: u128,
    scheduler: u128,
    orders: Mutex<Orders>,
}

#[derive(Default)]
struct Orders {
    issued: u64,
    unanswered: BTreeSet<u64>,
    is_unreachable: bool,
    is_dismissed: bool,
}

impl Rank {
    pub fn new(line: Line, password: u128, scheduler: u128) -> Self {
        Self { line, password, scheduler, orders: Mutex::default() }
    }

    /// Its arena is not the store's any more, so its orders need no answer.
    pub fn dismiss(&self) {
        self.orders.lock().is_dismissed = true;
    }

    /// Returns once the rank is done with the order's slots, however long that takes. So it must
    /// not be dropped before.
    async fn order(&self, order: Order) -> Outcome {
        let (number, floor) = {
            let Orders { issued, unanswered, .. } = &mut *self.orders.lock();
            *issued += 1;
            unanswered.insert(*issued);
            (*issued, unanswered.first().copied().unwrap_or(*issued))
        };
        let (password, scheduler) = (self.password, self.scheduler);
        let question = encode(&Envelope { password, scheduler, number, floor, order });
        let mut pause = SHORTEST_PAUSE;
        let outcome = loop {
            match self.line.call(question.clone()).await {
                Ok(answer) => break decode::<Outcome>(&answer).flatten(),
                Err(error) if self.orders.lock().is_dismissed => break Err(error),
                Err(error) => self.warn_once(&error),
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        };
        let mut orders = self.orders.lock();
        orders.unanswered.remove(&number);
        orders.is_unreachable = false;
        outcome
    }

    fn warn_once(&self, error: &Error) {
        if !mem::replace(&mut self.orders.lock().is_unreachable, true) {
            let advice = "a rank on another node needs a `listen` host that is not loopback";
            tracing::warn!(%error, advice, "offload uses no disk or peer until it reaches a rank");
        }
    }
}

/// Gives each rank its order, if it has one, and waits for them all.
pub(in crate::offload) async fn order_all(ranks: &[Rank], orders: Vec<Option<Order>>) -> Outcome {
    let given = ranks.iter().zip(orders).filter_map(|(rank, order)| Some(rank.order(order?)));
    let outcomes = join_all(given.collect::<Vec<_>>()).await;
    outcomes.into_iter().collect::<Result<Vec<_>, _>>().map(|faults| faults.concat())
}

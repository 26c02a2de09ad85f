//! What the scheduler side has its ranks do outside any step.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use kvferry_engine::layout::{Layout, Wanted};
use kvferry_engine::{Claim, Error, Line};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::super::disk::{Faults, Reads, Stretch};
use crate::Message;

/// Between attempts to reach a rank.
const PAUSE: Duration = Duration::from_millis(100);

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
    /// A rank carries an order out once, however often it comes.
    pub number: u64,
    /// The orders before this one have been answered.
    pub floor: u64,
    pub order: Order,
}

pub(in crate::offload) struct Rank {
    line: Line,
    password: u128,
    orders: Mutex<Orders>,
}

#[derive(Default)]
struct Orders {
    issued: u64,
    unanswered: BTreeSet<u64>,
    is_unreachable: bool,
}

impl Rank {
    pub fn new(line: Line, password: u128) -> Self {
        Self { line, password, orders: Mutex::default() }
    }

    /// Returns once the rank is done with the order's slots, however long that takes. So it must
    /// not be dropped before.
    pub async fn order(&self, order: Order) -> Outcome {
        let envelope = {
            let mut orders = self.orders.lock();
            orders.issued += 1;
            let number = orders.issued;
            orders.unanswered.insert(number);
            let floor = orders.unanswered.first().copied().unwrap_or(number);
            Some(Envelope { password: self.password, number, floor, order })
        };
        let (question, number) = (Message::encode(&envelope)?, envelope.map_or(0, |it| it.number));
        let answer = loop {
            let error = match self.line.call(question.as_bytes().into()).await {
                Ok(answer) => break Message::from(answer),
                Err(error) => error,
            };
            if !std::mem::replace(&mut self.orders.lock().is_unreachable, true) {
                tracing::warn!(%error, "offload waits for a rank, and uses no disk or peer meanwhile");
            }
            tokio::time::sleep(PAUSE).await;
        };
        let mut orders = self.orders.lock();
        orders.unanswered.remove(&number);
        orders.is_unreachable = false;
        answer.decode::<Option<Outcome>>()?.unwrap_or_else(|| Err(crate::step::foreign_message()))
    }
}

/// Gives each rank its order, if it has one, and waits for them all.
pub(in crate::offload) async fn order_all(
    ranks: &[Rank],
    orders: impl IntoIterator<Item = Option<Order>>,
) -> Outcome {
    let given = ranks.iter().zip(orders).filter_map(|(rank, order)| Some(rank.order(order?)));
    let outcomes = join_all(given.collect::<Vec<_>>()).await;
    outcomes.into_iter().collect::<Result<Vec<_>, _>>().map(|faults| faults.concat())
}

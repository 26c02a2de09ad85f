//! Timed pulls between a producer and a consumer of one rank each.

use std::sync::Arc;
use std::time::Duration;

use kvferry_engine::layout::BlockId;
use kvferry_engine::{Claim, ErrorKind, Ticket};

use super::median;
use crate::host::{Geometry, Load, Order, Page, Reply, Source};
use crate::process::await_reply;
use crate::{Call, Instance, Member, PATIENCE, Setup};

/// The producer's blocks never change, and each has its id for a tag. So requests may share them.
pub(super) struct Pair {
    pub producer: Arc<Instance>,
    pub consumer: Arc<Instance>,
}

#[derive(Clone, Copy)]
pub(super) struct Times {
    pub offer_call: Duration,
    pub pull_call: Duration,
    pub elapsed: Duration,
}

pub(super) struct Offered {
    ticket: Ticket,
    pub pages: Vec<Page>,
    offer_call: Duration,
}

pub(super) struct Claimed(pub Offered, Claim);

pub(super) struct Issued {
    call: Call,
    times: Times,
}

impl Pair {
    /// Both pools are written beforehand, so that no pull meets a page fault.
    pub fn start(setup: &Setup, geometry: Geometry) -> Self {
        let pair = Self::untouched(setup, geometry);
        pair.touch(&(0..geometry.blocks).collect::<Vec<_>>());
        pair
    }

    pub fn untouched(setup: &Setup, geometry: Geometry) -> Self {
        Self { producer: start(setup, geometry), consumer: start(setup, geometry) }
    }

    pub fn touch(&self, blocks: &[BlockId]) {
        let pages = blocks.iter().map(|&block| Page(block, block.into())).collect();
        let filling = self.producer.process(Member::Rank).call(&Order::Fill(pages));
        self.wipe(blocks);
        await_reply!(filling, Reply::Done => ()).unwrap();
    }

    /// The same producer, with a new consumer that has a pool of `blocks`.
    pub fn with_new_consumer(&self, blocks: u32) -> Self {
        let setup = self.consumer.setup();
        let consumer = start(setup, Geometry { blocks, ..setup.geometry });
        let pair = Self { producer: self.producer.clone(), consumer };
        pair.wipe(&shuffled(&pair.consumer));
        pair
    }

    fn wipe(&self, blocks: &[BlockId]) {
        self.order(&Order::Fill(blocks.iter().map(|&block| Page(block, u64::MAX)).collect()));
    }

    pub fn check(&self, pages: &[Page]) {
        self.order(&Order::Check(pages.into()));
    }

    fn order(&self, order: &Order) {
        await_reply!(self.consumer.process(Member::Rank).call(order), Reply::Done => ()).unwrap();
    }

    pub fn offer(&self, sources: &[BlockId], targets: &[BlockId]) -> Offered {
        let order = Order::Offer(sources.into(), PATIENCE);
        let call = self.producer.process(Member::Scheduler).call(&order);
        let (ticket, offer_call) =
            await_reply!(call, Reply::Offered(ticket, took) => (ticket, took)).unwrap();
        let pages = targets.iter().zip(sources).map(|(&to, &from)| Page(to, from.into())).collect();
        Offered { ticket, pages, offer_call }
    }

    /// Offers any blocks for `targets`, and waits until they are kept for a claim.
    pub fn prepare(&self, targets: &[BlockId]) -> Claimed {
        self.claim(self.offer(&shuffled(&self.producer)[..targets.len()], targets))
    }

    pub fn claim(&self, offered: Offered) -> Claimed {
        let (_, news) = self.consumer.claim(&offered.ticket).unwrap();
        let claim = await_reply!(news, Reply::Kept(claim) => claim).unwrap();
        Claimed(offered, claim)
    }

    pub fn pull(&self, Claimed(offered, claim): &Claimed) -> Issued {
        self.issue(offered, Source::Claim(claim.clone()))
    }

    pub fn claim_and_pull(&self, offered: &Offered) -> Issued {
        self.issue(offered, Source::Ticket(offered.ticket.clone()))
    }

    fn issue(&self, offered: &Offered, source: Source) -> Issued {
        let load = Load { source, pages: offered.pages.clone(), cached: 0, watched: false };
        let call = self.consumer.process(Member::Rank).call(&Order::Pull(load));
        let pull_call = await_reply!(call, Reply::Issued(took) => took).unwrap();
        let times = Times { offer_call: offered.offer_call, pull_call, elapsed: Duration::ZERO };
        Issued { call, times }
    }

    /// Waits for the pull's event, and says whether the cancel came in time.
    pub fn cancel(&self, Issued { call, .. }: Issued) -> bool {
        self.order(&Order::Cancel(call.number));
        matches!(call.next().unwrap(), Reply::Failed(error) if error.kind() == ErrorKind::Cancelled)
    }

    /// The medians of pulls of `blocks`, one at a time. The last one is checked.
    pub fn repeat(&self, blocks: usize, rounds: usize) -> Times {
        let mut pages = Vec::new();
        let once = |_| {
            let claimed = self.prepare(&shuffled(&self.consumer)[..blocks]);
            pages.clone_from(&claimed.0.pages);
            self.pull(&claimed).wait()
        };
        let all: Vec<_> = (0..rounds).map(once).collect();
        self.check(&pages);
        let middle = |part: fn(&Times) -> Duration| median(all.iter().map(part));
        Times {
            offer_call: middle(|times| times.offer_call),
            pull_call: middle(|times| times.pull_call),
            elapsed: middle(|times| times.elapsed),
        }
    }
}

impl Issued {
    pub fn wait(self) -> Times {
        let elapsed = await_reply!(self.call, Reply::Pulled(_, elapsed) => elapsed).unwrap();
        Times { elapsed, ..self.times }
    }
}

pub(super) fn start(setup: &Setup, geometry: Geometry) -> Arc<Instance> {
    let mut setup = setup.clone();
    setup.geometry = geometry;
    setup.start("host", 1)
}

pub(super) fn shuffled(instance: &Instance) -> Vec<BlockId> {
    let mut blocks: Vec<_> = (0..instance.setup().geometry.blocks).collect();
    fastrand::shuffle(&mut blocks);
    blocks
}

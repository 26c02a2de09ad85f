//! Prefill and decode instances made of real processes. The command plays the router and the host.

pub(super) mod node;
mod pool;
mod prefill;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;

use self::node::{Checked, Order, Start};
pub(super) use self::node::{Offered, Prompt, Pulled};
pub(super) use self::pool::{Memory, Pools, check_room};
pub(super) use self::prefill::Prefill;
use super::process::{Launcher, Process};
use crate::layout::BlockId;
use crate::{Config, Error, ReleaseCause, Role, Ticket, model};

/// A request, and the blocks that it has in one instance.
pub(super) struct Request {
    pub prompt: Prompt,
    tables: Vec<Vec<BlockId>>,
}

impl Request {
    fn wanted(&self) -> Vec<crate::layout::Wanted> {
        model::wanted(&self.tables, 0..self.prompt.tokens)
    }
}

/// What the ranks of a consumer pulled for one request.
pub(super) struct Handoff {
    /// How long the claim took to be answered.
    pub claim: Duration,
    pub ranks: Vec<Pulled>,
}

impl Handoff {
    pub fn bytes(&self) -> u64 {
        self.ranks.iter().map(|rank| rank.bytes).sum()
    }

    /// From the first rank's call to the last rank's event.
    pub fn elapsed(&self) -> Duration {
        let first = self.ranks.iter().map(|rank| rank.started).min();
        first.map(|first| self.end_after(first)).unwrap_or_default()
    }

    /// From `moment` to the last rank's event.
    pub fn end_after(&self, moment: SystemTime) -> Duration {
        let ends = self.ranks.iter().map(|rank| rank.started + rank.elapsed);
        ends.filter_map(|end| end.duration_since(moment).ok()).max().unwrap_or_default()
    }
}

/// The names in `lists` such as `shm+tcp`, each once, in the same form.
pub(super) fn distinct<'a>(lists: impl IntoIterator<Item = &'a String>) -> String {
    let names: BTreeSet<_> = lists.into_iter().flat_map(|list| list.split('+')).collect();
    Vec::from_iter(names).join("+")
}

/// A scheduler and its ranks, each a process; or with one rank, one process that is both.
pub(super) struct Instance {
    ranks: Vec<Process>,
    scheduler: Option<Process>,
    address: SocketAddr,
    pools: Pools,
    /// The pool's ids, in the order in which the last request took them.
    ids: Vec<BlockId>,
}

impl Instance {
    /// Returns once every rank has registered its pool. Each allocates its own, because pages
    /// that were filled before a fork are several times slower to read from another process.
    pub fn start(
        launcher: &Launcher,
        side: &str,
        config: &Config,
        pools: Pools,
    ) -> anyhow::Result<Self> {
        let order = |role, scheduler: Option<SocketAddr>| {
            let mut engine = config.engine.clone();
            engine.scheduler = scheduler.map(|address| address.to_string());
            Start { engine, metrics_listen: config.metrics_listen.clone(), role }
        };
        let (count, mut ranks, mut scheduler) = (pools.ranks, Vec::new(), None);
        let address;
        if count == 1 {
            let mut solo = launcher.spawn("node", format!("the {side} process"))?;
            address = solo.ask(&order(Role::Solo, None))?;
            ranks.push(solo);
        } else {
            let process = launcher.spawn("node", format!("the {side} scheduler"))?;
            let role = Role::Scheduler { ranks: count };
            address = scheduler.insert(process).ask(&order(role, None))?;
            for rank in 0..count {
                let mut process = launcher.spawn("node", format!("{side} rank {rank}"))?;
                process.send(&order(Role::Rank { rank, ranks: count }, Some(address)))?;
                ranks.push(process);
            }
            ranks.iter_mut().try_for_each(|rank| rank.reply::<SocketAddr>().map(drop))?;
        }
        for (process, rank) in ranks.iter_mut().zip(0..) {
            process.send(&Order::Register { pools: Box::new(pools.clone()), rank })?;
        }
        ranks.iter_mut().try_for_each(Process::reply)?;
        let ids = pools.deployment.usable_blocks(pools.blocks).collect();
        Ok(Self { ranks, scheduler, address, pools, ids })
    }

    /// Ends its ranks with no chance to clean up.
    pub fn kill(mut self) {
        self.ranks.iter_mut().for_each(Process::kill);
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn processes(&self) -> u64 {
        self.ranks.len() as u64 + u64::from(self.scheduler.is_some())
    }

    /// Gives `prompt` blocks from all over the pool. They are its own until the next call.
    pub fn place(&mut self, prompt: Prompt) -> Result<Request, Error> {
        fastrand::shuffle(&mut self.ids);
        let tables = self.pools.deployment.tables(prompt.tokens, self.ids.iter().copied())?;
        Ok(Request { prompt, tables })
    }

    /// Writes the request's KV, as prefill would.
    pub fn fill(&mut self, request: &Request) -> anyhow::Result<()> {
        let order = Order::Fill { seed: request.prompt.seed, wanted: request.wanted() };
        self.ask_ranks::<u64>(&order).map(drop)
    }

    pub fn offer(
        &mut self,
        name: String,
        request: &Request,
        lease: Option<Duration>,
    ) -> anyhow::Result<Offered> {
        let (prompt, tables) = (request.prompt, request.tables.clone());
        self.scheduler().ask(&Order::Offer { name, prompt, tables, lease })
    }

    pub fn withdraw(&mut self, ticket: Ticket) -> anyhow::Result<()> {
        self.scheduler().ask::<String>(&Order::Withdraw(ticket)).map(drop)
    }

    /// Waits for the hold to end, and names the cause.
    pub fn await_release(&mut self, ticket: Ticket) -> anyhow::Result<String> {
        self.scheduler().ask(&Order::AwaitRelease(ticket))
    }

    /// Waits for the hold to end, which must be because its readers said so.
    pub fn await_read(&mut self, ticket: Ticket) -> anyhow::Result<()> {
        let cause = self.await_release(ticket)?;
        ensure!(cause == ReleaseCause::Read.name(), "a hold that was read ended as `{cause}`");
        Ok(())
    }

    /// Claims the ticket, and has every rank pull its share into the request's blocks.
    pub fn pull(&mut self, ticket: &Ticket, request: &Request) -> anyhow::Result<Handoff> {
        self.pull_while(ticket, request, || Ok(())).map(|(handoff, ())| handoff)
    }

    /// Offers the request before `prefill` has run, while `decode` pulls it into `target`. Also
    /// returns the time from the last advance to the pull's end.
    pub fn stream(
        &mut self,
        request: &Request,
        prefill: Prefill,
        decode: &mut Self,
        target: &Request,
    ) -> anyhow::Result<(Handoff, Duration)> {
        let ticket: Ticket = self.scheduler().ask(&Order::OfferGrowing(request.prompt))?;
        let (handoff, advanced_at) = decode.pull_while(&ticket, target, || {
            let own = || (ticket.clone(), request.tables.clone());
            let (ticket, tables) = own();
            let ends = self.ask_ranks::<SystemTime>(&Order::Play { prefill, ticket, tables })?;
            let (ticket, tables) = own();
            self.scheduler().ask::<()>(&Order::Complete { ticket, tables })?;
            ends.into_iter().max().context("prefill has no rank")
        })?;
        self.await_read(ticket)?;
        let exposed = handoff.end_after(advanced_at);
        Ok((handoff, exposed))
    }

    fn pull_while<T>(
        &mut self,
        ticket: &Ticket,
        request: &Request,
        meanwhile: impl FnOnce() -> anyhow::Result<T>,
    ) -> anyhow::Result<(Handoff, T)> {
        let start = Instant::now();
        let order = Order::Claim { ticket: ticket.clone(), prompt: request.prompt };
        let claim = self.scheduler().ask(&order)?;
        let claimed = start.elapsed();
        let order = Order::Pull { claim, wanted: request.wanted() };
        self.ranks.iter_mut().try_for_each(|rank| rank.send(&order))?;
        let outcome = meanwhile()?;
        let ranks = self.ranks.iter_mut().map(Process::reply).collect::<Result<_, _>>()?;
        Ok((Handoff { claim: claimed, ranks }, outcome))
    }

    /// Compares every byte that `handoff` should have written with what prefill computed.
    /// Describes the first difference.
    pub fn check(
        &mut self,
        request: &Request,
        handoff: &Handoff,
    ) -> anyhow::Result<Option<String>> {
        let order = Order::Check { seed: request.prompt.seed, wanted: request.wanted() };
        let checks = self.ask_ranks::<Checked>(&order)?;
        Ok(checks.into_iter().zip(&handoff.ranks).enumerate().find_map(
            |(rank, (check, pulled))| {
                let fault = match check {
                    Ok(bytes) if bytes == pulled.bytes => return None,
                    Ok(bytes) => {
                        format!("reported {} bytes for a request of {bytes}", pulled.bytes)
                    }
                    Err(mismatch) => mismatch,
                };
                Some(format!("decode rank {rank}: {fault}"))
            },
        ))
    }

    fn scheduler(&mut self) -> &mut Process {
        self.scheduler.as_mut().unwrap_or(&mut self.ranks[0])
    }

    fn ask_ranks<T: DeserializeOwned>(&mut self, order: &Order) -> anyhow::Result<Vec<T>> {
        self.ranks.iter_mut().try_for_each(|rank| rank.send(order))?;
        self.ranks.iter_mut().map(Process::reply).collect()
    }
}

/// Hands one request from `prefill` to `decode`, and fails unless every byte is right and the
/// hold has ended.
pub(super) fn checked_handoff(
    prefill: &mut Instance,
    decode: &mut Instance,
    prompt: Prompt,
) -> anyhow::Result<Handoff> {
    let (source, target) = (prefill.place(prompt)?, decode.place(prompt)?);
    prefill.fill(&source)?;
    let ticket = prefill.offer(prompt.name(), &source, None)?.ticket;
    let handoff = decode.pull(&ticket, &target)?;
    prefill.await_read(ticket)?;
    match decode.check(&target, &handoff)? {
        Some(fault) => anyhow::bail!("wrong bytes: {fault}"),
        None => Ok(handoff),
    }
}

//! Answers peers' questions about this store, and keeps what it offers them pinned.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use kvferry_engine::config::ByteSize;
use kvferry_engine::{Call, Error, ErrorKind, Offer};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::time::timeout;

use super::super::blocks::{Chain, Key, check_hashing};
use super::super::slabs::NULL_BLOCK;
use super::super::tiers::{Awaited, Core};
use super::protocol::{Answer, MAX_HASHES, Question, Wish, decode, encode};
use crate::instance::round_down;
use crate::stats::metric;

/// Over all ranks. The asker waits only so long for an offer to be read from the disk and pulled.
const OFFER_BYTES: u64 = 256 << 20;
const OFFERS_PER_QUOTA: u64 = 8;
/// Even an offer of nothing keeps its tables.
const HOLDS_PER_QUOTA: u64 = 32;
/// A bad record on the disk leaves a shorter hit, which may have another.
const ATTEMPTS: usize = 3;

/// The bytes of one rank that peers keep pinned.
struct Quotas {
    per_peer: u64,
    /// Whatever they call themselves.
    in_all: u64,
    used: Mutex<HashMap<u128, u64>>,
    freed: Notify,
}

/// A share of a quota, until it is dropped.
struct Allowance {
    quotas: Arc<Quotas>,
    asker: u128,
    bytes: u64,
}

impl Quotas {
    /// An asker that has read one offer may ask for the next before the first has ended here.
    async fn take(
        self: &Arc<Self>,
        asker: u128,
        bytes: u64,
        patience: Duration,
    ) -> Option<Allowance> {
        let turn = async {
            loop {
                let freed = self.freed.notified();
                match self.try_take(asker, bytes) {
                    None if bytes <= self.per_peer => freed.await,
                    outcome => break outcome,
                }
            }
        };
        timeout(patience, turn).await.ok().flatten()
    }

    fn try_take(self: &Arc<Self>, asker: u128, bytes: u64) -> Option<Allowance> {
        let mut used = self.used.lock();
        let (own, all) = (used.get(&asker).copied().unwrap_or(0), used.values().sum::<u64>());
        (own + bytes <= self.per_peer && all + bytes <= self.in_all).then(|| {
            used.insert(asker, own + bytes);
            Allowance { quotas: self.clone(), asker, bytes }
        })
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        let mut used = self.quotas.used.lock();
        if let Some(rest @ 1..) = used.remove(&self.asker).map(|own| own - self.bytes) {
            used.insert(self.asker, rest);
        }
        self.quotas.freed.notify_waiters();
    }
}

pub(in crate::offload) async fn answer(core: Arc<Core>, mut calls: mpsc::UnboundedReceiver<Call>) {
    let stated = core.settings.peer_quota.map(|quota| quota.0 / core.ranks.len() as u64);
    let per_peer = stated.unwrap_or(core.capacity_bytes / 4).min(core.capacity_bytes);
    let in_all = per_peer.max(core.capacity_bytes / 2);
    let quotas =
        Arc::new(Quotas { per_peer, in_all, used: Mutex::default(), freed: Notify::new() });
    while let Some(Call { question, answer }) = calls.recv().await {
        let (core, quotas) = (core.clone(), quotas.clone());
        tokio::spawn(async move {
            let reply = reply(&core, &quotas, &question).await;
            if let (Err(_), Ok(Answer::Offered { ticket, .. })) =
                (answer.send(reply.as_ref().map(encode).map_err(Error::clone)), &reply)
            {
                core.watched.engine.withdraw(ticket);
            }
        });
    }
}

async fn reply(core: &Arc<Core>, quotas: &Arc<Quotas>, question: &[u8]) -> Result<Answer, Error> {
    let question = decode(question)?;
    let (Question::Reach(wish) | Question::Offer(wish)) = &question;
    if wish.asker == core.peers.id {
        return Ok(Answer::Yourself);
    }
    let refusal = |cause| {
        Error::new(ErrorKind::Incompatible, format!("the peer shares nothing, and says: {cause}"))
    };
    let fingerprint =
        core.memory.fingerprint().ok_or_else(|| refusal("it has no fingerprint".into()))?;
    fingerprint.differences(&wish.fingerprint).map_or(Ok(()), Err).map_err(refusal)?;
    let ours = (core.instance.hash_tokens, core.instance.hashing.clone());
    check_hashing(ours, (wish.hash_tokens, wish.hashing.clone())).map_err(refusal)?;
    if wish.hashes.len() > MAX_HASHES {
        return Err(Error::invalid(format!("a question has at most {MAX_HASHES} hashes")));
    }

    let chain = Chain::new(&core.instance, &wish.hashes).in_steps_of(wish.hit_tokens);
    let reach = || core.with_stored(&fingerprint, |has| reach(core, chain, wish, has));
    if let Question::Reach(_) = question {
        // Its ranks get ready meanwhile.
        core.begin_sharing()?;
        return Ok(reach().map_or(Answer::Nothing, Answer::Reach));
    }
    core.share().await?;
    for _ in 0..ATTEMPTS {
        let Some(end) = reach() else { break };
        let (end, is_last, keys) = cut(core, quotas, chain, wish.prefix_end, end);
        let bytes = core.bytes_of(&keys).max(quotas.per_peer / HOLDS_PER_QUOTA).max(1);
        let allowance =
            quotas.take(wish.asker, bytes, core.settings.ask_timeout).await.ok_or_else(|| {
                let bytes = ByteSize(bytes * core.ranks.len() as u64);
                Error::new(
                    ErrorKind::Overloaded,
                    format!("{bytes} more are beyond the peer's `peer_quota`"),
                )
            })?;
        let gathered = core.gather(&fingerprint, chain, keys.clone()).await?;
        gathered.read_from_disk(core, &fingerprint).await;

        let store = core.memory.lock_as(&fingerprint)?;
        let slot_of =
            |&key: &Key| Some((key, store.find(&key).filter(|slot| gathered.pins.has(*slot))?));
        let (Some(slots), Some(digest)) =
            (keys.iter().map(slot_of).collect::<Option<Vec<_>>>(), chain.hash_at(end))
        else {
            continue;
        };
        let mut tables = core.tables(&slots);
        for (table, group) in tables.iter_mut().zip(&core.instance.groups) {
            table.resize((end / group.tokens_per_block) as usize, NULL_BLOCK);
        }
        let ticket = core.watched.engine.offer(Offer::new("offload", end, digest, tables))?;
        drop(store);
        let (released, core) = (core.watched.end_of(Awaited::Hold(ticket.hold())), core.clone());
        tokio::spawn(async move {
            if released.await.is_ok() {
                core.meter.add(metric::SHARED_BLOCKS, slots.len() as u64);
            }
            drop((gathered, allowance));
        });
        return Ok(Answer::Offered { ticket, is_last });
    }
    Ok(Answer::Nothing)
}

/// Where the asker could go on from with this store's help, if that is any further.
fn reach(core: &Core, chain: Chain<'_>, wish: &Wish, has: &dyn Fn(&Key) -> bool) -> Option<u32> {
    let groups = &core.instance.groups;
    let have =
        Vec::from_iter(groups.iter().map(|group| if group.is_full() { wish.end } else { 0 }));
    let is_theirs = |key: &Key| {
        groups[key.group].is_full() && chain.end_token(key.group, key.position) <= wish.prefix_end
    };
    let hit = chain.longest_hit(wish.limit, &have, |key| is_theirs(key) || has(key));
    Some(core.instance.first_token(&have) + hit.tokens).filter(|&end| end > wish.end)
}

/// The end of the next offer on the way from `start` to `end`, whether it is the last, and its blocks.
fn cut(
    core: &Core,
    quotas: &Quotas,
    chain: Chain<'_>,
    start: u32,
    end: u32,
) -> (u32, bool, Vec<Key>) {
    let most_bytes =
        (OFFER_BYTES / core.ranks.len() as u64).min(quotas.per_peer / OFFERS_PER_QUOTA);
    let (step, groups) = (chain.hit_tokens(), core.instance.groups.iter().zip(&core.strides));
    let step_bytes: u64 = (groups.filter(|(group, _)| group.is_full()))
        .map(|(group, stride)| stride * u64::from(step / group.tokens_per_block))
        .sum();
    let steps = most_bytes.checked_div(step_bytes).unwrap_or(u64::MAX).max(1);
    let tokens = u32::try_from(steps).unwrap_or(u32::MAX).saturating_mul(step);
    let cut = end.min(round_down(start, step).saturating_add(tokens));
    (cut, cut == end, chain.offered(start..cut, cut == end).unwrap_or_default())
}

//! Answers peers' questions about this store, and keeps what it offers them pinned.

use std::sync::Arc;

use kvferry_engine::{Call, Error, ErrorKind, Fingerprint, Offer, Ticket};
use tokio::sync::mpsc;

use super::protocol::{Answer, MAX_HASHES, Question, Wish, decode, encode};
use super::quota::Quotas;
use crate::instance::round_down;
use crate::offload::blocks::{Chain, Key, check_hashing};
use crate::offload::memory::Pins;
use crate::offload::slabs::NULL_BLOCK;
use crate::offload::tiers::{Awaited, Core};
use crate::stats::metric;

/// A bad record on the disk leaves a shorter hit, which may have another.
const ATTEMPTS: usize = 3;

pub(in crate::offload) async fn answer(core: Arc<Core>, mut calls: mpsc::UnboundedReceiver<Call>) {
    let quotas = Quotas::new(&core);
    while let Some(Call { question, answer }) = calls.recv().await {
        let (core, quotas) = (core.clone(), quotas.clone());
        tokio::spawn(async move {
            let reply = reply(&core, &quotas, &question).await;
            let is_heard = answer.send(reply.as_ref().map(encode).map_err(Error::clone)).is_ok();
            if !is_heard && let Ok(Answer::Offered { ticket, .. }) = &reply {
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
    let fingerprint = vet(core, wish).map_err(|cause| {
        Error::new(ErrorKind::Incompatible, format!("the peer shares nothing, and says: {cause}"))
    })?;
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
        let allowance = quotas.take(wish.asker, core.bytes_of(&keys)).await?;
        let gathered = core.gather(&fingerprint, chain, keys.clone()).await?;
        gathered.read_from_disk(core, &fingerprint).await;
        let Some(ticket) = offer(core, &fingerprint, chain, end, &keys, &gathered.pins)? else {
            continue;
        };
        let (released, core) = (core.watched.end_of(Awaited::Hold(ticket.hold())), core.clone());
        tokio::spawn(async move {
            if released.await.is_ok() {
                core.meter.add(metric::SHARED_BLOCKS, keys.len() as u64);
            }
            drop((gathered, allowance));
        });
        return Ok(Answer::Offered { ticket, is_last });
    }
    Ok(Answer::Nothing)
}

/// This store's fingerprint, if the asker could use its blocks.
fn vet(core: &Core, wish: &Wish) -> Result<Fingerprint, String> {
    if wish.hashes.len() > MAX_HASHES {
        return Err(format!("a question has at most {MAX_HASHES} hashes"));
    }
    let fingerprint = core.memory.fingerprint().ok_or("it has no fingerprint")?;
    fingerprint.differences(&wish.fingerprint).map_or(Ok(()), Err)?;
    let ours = (core.instance.hash_tokens, core.instance.hashing.clone());
    check_hashing(ours, (wish.hash_tokens, wish.hashing.clone())).map(|()| fingerprint)
}

/// `None` unless every block is in host memory, in a slot that has one of `pins`.
fn offer(
    core: &Core,
    fingerprint: &Fingerprint,
    chain: Chain<'_>,
    end: u32,
    keys: &[Key],
    pins: &Pins,
) -> Result<Option<Ticket>, Error> {
    // It stays locked, so that the offer carries the fingerprint of its blocks.
    let store = core.memory.lock_as(fingerprint)?;
    let slot_of = |&key: &Key| Some((key, store.find(&key).filter(|slot| pins.has(*slot))?));
    let slots: Option<Vec<_>> = keys.iter().map(slot_of).collect();
    let Some((slots, digest)) = slots.zip(chain.hash_at(end)) else { return Ok(None) };
    let mut tables = core.tables(&slots);
    for (table, group) in tables.iter_mut().zip(&core.instance.groups) {
        table.resize((end / group.tokens_per_block) as usize, NULL_BLOCK);
    }
    core.watched.engine.offer(Offer::new("offload", end, digest, tables)).map(Some)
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
    let (step, groups) = (chain.hit_tokens(), core.instance.groups.iter().zip(&core.strides));
    let step_bytes: u64 = (groups.filter(|(group, _)| group.is_full()))
        .map(|(group, stride)| stride * u64::from(step / group.tokens_per_block))
        .sum();
    let steps = quotas.offer_bytes().checked_div(step_bytes).unwrap_or(u64::MAX).max(1);
    let tokens = u32::try_from(steps).unwrap_or(u32::MAX).saturating_mul(step);
    let cut = end.min(round_down(start, step).saturating_add(tokens));
    (cut, cut == end, chain.offered(start..cut, cut == end).unwrap_or_default())
}

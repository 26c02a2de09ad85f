//! Loads a prefix from whichever peer has most of it.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use kvferry_engine::layout::Wanted;
use kvferry_engine::{Error, ErrorKind, Fingerprint, Ticket};
use tokio::time::timeout;

use super::directory::Peer;
use super::protocol::{Answer, MAX_HASHES, Question, Wish, encode};
use crate::instance::round_down;
use crate::offload::blocks::{Chain, Key};
use crate::offload::memory::Pins;
use crate::offload::slabs::{NULL_BLOCK, Slot};
use crate::offload::tiers::{Awaited, Core, Fetched, Gathered, Order, Want, order_all, within};
use crate::stats::metric;
use crate::{GroupShape, Supply, Tier};

/// What one offer has brought.
struct Brought {
    pins: Pins,
    keys: Vec<Key>,
    is_last: bool,
}

impl Wish {
    pub(super) fn for_nothing(core: &Core, fingerprint: Fingerprint) -> Self {
        let (hash_tokens, hashing) = (core.instance.hash_tokens, core.instance.hashing.clone());
        let (asker, hit_tokens) = (core.peers.id, Chain::new(&core.instance, &[]).hit_tokens());
        Self {
            asker,
            fingerprint,
            hash_tokens,
            hashing,
            hashes: Vec::new(),
            end: 0,
            prefix_end: 0,
            limit: 0,
            hit_tokens,
        }
    }

    /// For what lies beyond the `hit` in host memory.
    fn of(core: &Core, want: &Want, hit: Supply) -> Self {
        let wish = Self::for_nothing(core, want.fingerprint.clone());
        let (first, hashes) =
            (want.first_token(core), want.hashes.iter().copied().take(MAX_HASHES).collect());
        let prefix_end = round_down(first + hit.prefix_tokens, wish.hit_tokens);
        Self { hashes, end: first + hit.tokens, prefix_end, limit: want.limit, ..wish }
    }
}

/// Returns when a peer has given all that it has, or none could.
pub(in crate::offload) async fn load(
    core: &Arc<Core>,
    want: &Arc<Want>,
    fetched: &mut Fetched,
) -> Result<(), Error> {
    for peer in survey(core, Wish::of(core, want, want.hit_in_memory(core))).await {
        core.share().await?;
        fetched.wait_for_room(core, want).await;
        let before = want.hit_in_memory(core);
        let chain = Chain::new(&core.instance, &want.hashes);
        fetched.pins.push(core.pin(&want.fingerprint, &chain.promised(&want.have, before))?);
        load_from(core, &peer, want, fetched).await;
        if want.hit_in_memory(core).tokens > before.tokens {
            break;
        }
    }
    Ok(())
}

/// Whether any peer could take the request beyond `hit`.
pub(in crate::offload) async fn have_more(core: &Arc<Core>, want: &Want, hit: Supply) -> bool {
    !core.peers.usable().is_empty() && !survey(core, Wish::of(core, want, hit)).await.is_empty()
}

/// The peers that have more than this store, the best first.
async fn survey(core: &Arc<Core>, wish: Wish) -> Vec<Arc<Peer>> {
    let (end, whole) =
        (wish.end, Chain::new(&core.instance, &wish.hashes).furthest_end(wish.limit));
    let question = encode(&Question::Reach(wish));
    // Each on a task of its own, so that a slow peer is noticed even if nobody waits for it.
    let ask = |peer: Arc<Peer>| {
        let (core, question, patience) =
            (core.clone(), question.clone(), core.settings.ask_timeout);
        tokio::spawn(async move {
            let answer = timeout(patience, peer.call(question))
                .await
                .unwrap_or_else(|_| Err(peer.late(patience)));
            match answer.inspect_err(|error| peer.failed_to_answer(&core, error)) {
                Ok(Answer::Reach(reach)) if reach > end => Some((reach, peer)),
                _ => None,
            }
        })
    };
    let (mut answers, mut useful) =
        (FuturesUnordered::from_iter(core.peers.usable().into_iter().map(ask)), Vec::new());
    while let Some(answer) = answers.next().await {
        useful.extend(answer.ok().flatten());
        if useful.last().is_some_and(|(reach, _)| *reach >= whole) {
            break;
        }
    }
    useful.sort_by_key(|(reach, _)| Reverse(*reach));
    useful.into_iter().map(|(_, peer)| peer).collect()
}

/// Takes one offer after another.
async fn load_from(core: &Arc<Core>, peer: &Arc<Peer>, want: &Arc<Want>, fetched: &mut Fetched) {
    let patience = core.settings.load_timeout;
    loop {
        let _turn = peer.turns.acquire().await;
        let before = want.hit_in_memory(core);
        if !peer.is_usable() || want.is_met_by(core, before) {
            return;
        }
        let round = take_offer(core.clone(), peer.clone(), want.clone());
        let (slow, late_core) = (peer.clone(), core.clone());
        let overdue = move || slow.failed_to_deliver(&late_core, &slow.late(patience));
        match within(patience, round, overdue).await {
            Some(Ok(Some(Brought { pins, keys, is_last }))) => {
                fetched.take(pins, keys, Tier::Peer);
                if is_last || want.hit_in_memory(core) == before {
                    return;
                }
            }
            // The peer is well, and merely busy; or the weights here have changed.
            Some(Err(error))
                if matches!(error.kind(), ErrorKind::Overloaded | ErrorKind::Cancelled) =>
            {
                return core.meter.count(metric::PEER_FAILURES, ("reason", error.kind().name()));
            }
            Some(Err(error)) => return peer.failed_to_deliver(core, &error),
            Some(Ok(None)) | None => return,
        }
    }
}

async fn take_offer(
    core: Arc<Core>,
    peer: Arc<Peer>,
    want: Arc<Want>,
) -> Result<Option<Brought>, Error> {
    let hit = want.hit_in_memory(&core);
    let wish = Wish::of(&core, &want, hit);
    let (start, hit_tokens) = (wish.prefix_end, wish.hit_tokens);
    let Answer::Offered { ticket, is_last } = peer.call(encode(&Question::Offer(wish))).await?
    else {
        return Ok(None);
    };
    let result = if ticket.tokens() <= want.limit && ticket.tokens().is_multiple_of(hit_tokens) {
        pull(&core, &peer, &want, &ticket, (hit, start), is_last).await
    } else {
        Err(Error::new(ErrorKind::Incompatible, "the peer offers tokens that were not asked for"))
    };
    // Its hold ends now if nothing was pulled.
    let _ = core.watched.engine.give_up(&ticket);
    result
}

async fn pull(
    core: &Core,
    peer: &Peer,
    want: &Want,
    ticket: &Ticket,
    (hit, start): (Supply, u32),
    is_last: bool,
) -> Result<Option<Brought>, Error> {
    let (chain, end) = (Chain::new(&core.instance, &want.hashes), ticket.tokens());
    let unasked =
        || Error::new(ErrorKind::Incompatible, "the peer offers tokens that have no hash");
    let keys = chain.offered(start..end, is_last).ok_or_else(unasked)?;
    // Another request may be bringing the same.
    core.await_arrivals(&keys).await?;
    if want.hit_in_memory(core) != hit {
        let pins = core.pin(&want.fingerprint, &keys)?;
        return Ok(Some(Brought { pins, keys: Vec::new(), is_last: false }));
    }
    // A pull has no gaps, so even a block that is here already gets a slot.
    let Gathered { pins, missing: slots } =
        core.reserve(&want.fingerprint, chain, &keys, Pins::new(&core.memory))?;
    let fits = slots.len() == keys.len();
    let slots = if fits { slots } else { whole_prefix(core, chain, slots) };
    if slots.is_empty() {
        return Ok(None);
    }
    let engine = &core.watched.engine;
    let claim = engine.claim("offload", ticket, chain.hash_at(end).ok_or_else(unasked)?)?;
    let pulled = async {
        core.watched.end_of(Awaited::Claim(claim.id())).await?;
        let wanted = wanted(core, &slots);
        let order = |_| Some(Order::Pull { claim: claim.clone(), wanted: wanted.clone() });
        order_all(&core.ranks, core.ranks.iter().map(order).collect()).await
    };
    let pulled = pulled.await;
    engine.release(&claim);
    pulled?;
    peer.delivered();
    let written = HashSet::<_>::from_iter(slots.iter().map(|&(_, slot)| slot));
    pins.settle(|slot| written.contains(&slot));
    Ok(Some(Brought {
        pins,
        keys: slots.into_iter().map(|(key, _)| key).collect(),
        is_last: is_last || !fits,
    }))
}

/// Of the first blocks of an offer, those of the full-attention groups that end together.
fn whole_prefix(core: &Core, chain: Chain<'_>, mut slots: Vec<(Key, Slot)>) -> Vec<(Key, Slot)> {
    slots.retain(|(key, _)| core.instance.groups[key.group].is_full());
    let end_of = |(key, _): &(Key, Slot)| chain.end_token(key.group, key.position);
    let full = core.instance.groups.iter().enumerate().filter(|(_, group)| group.is_full());
    let reach = |(group, _)| slots.iter().filter(|it| it.0.group == group).map(end_of).max();
    let end = round_down(full.map(reach).min().flatten().unwrap_or(0), chain.hit_tokens());
    slots.retain(|slot| end_of(slot) <= end);
    slots
}

fn wanted(core: &Core, slots: &[(Key, Slot)]) -> Vec<Wanted> {
    let of_group = |(table, shape): (Vec<_>, &GroupShape)| {
        let first = table.iter().take_while(|&&block| block == NULL_BLOCK).count() as u32;
        Wanted::new(
            first * shape.tokens_per_block..table.len() as u32 * shape.tokens_per_block,
            table,
        )
    };
    core.tables(slots).into_iter().zip(&core.instance.groups).map(of_group).collect()
}

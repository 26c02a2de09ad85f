//! Looking into this engine, or another.

use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio::sync::mpsc;

use super::dial::{ask_cards, ask_ranks, dial};
use super::{Route, out_of_turn};
use crate::actors::LedgerInput;
use crate::config::limits::STATUS_ROWS;
use crate::link::Link;
use crate::runtime::Runtime;
use crate::wire::{Card, Query, Reply};
use crate::{Error, ErrorKind, Inspection, PeerStatus, RankReport, Role, Status};

pub(crate) async fn status(runtime: &Runtime) -> Result<Status, Error> {
    let (reply, mut from_ledger) = mpsc::unbounded_channel();
    runtime.actors.ledger.post(LedgerInput::Status(reply));
    let ledger = from_ledger.recv().await.unwrap_or_default();

    let (reply, mut from_caches) = mpsc::unbounded_channel();
    runtime.actors.plan_caches.ask_status(&reply);
    drop(reply);
    let (mut claim_count, mut pulls) = (0, Vec::new());
    while let Some((claims, mut more)) = from_caches.recv().await {
        claim_count += claims;
        pulls.append(&mut more);
    }
    let pull_count = pulls.len();
    pulls.sort_by_key(|pull| std::cmp::Reverse(pull.age));
    pulls.truncate(STATUS_ROWS);

    let mut peers: Vec<_> =
        runtime.links.iter().map(|it| PeerStatus { address: it.0.peer(), inbound: it.1 }).collect();
    peers.sort_by_key(|peer| (peer.inbound, peer.address));
    runtime.setup.health.check()?;
    Ok(Status {
        address: runtime.address,
        role: runtime.setup.role,
        hold_count: ledger.hold_count,
        holds: ledger.holds,
        pull_count,
        pulls,
        claim_count,
        early_messages: ledger.early_messages,
        peers,
    })
}

pub(crate) async fn inspect(
    runtime: &Arc<Runtime>,
    address: SocketAddr,
) -> Result<Inspection, Error> {
    let link = dial(runtime, address, |_, _| {}).await?;
    let status = ask_status(runtime, &link[0]).await?;
    let ranks = if let Role::Scheduler { .. } = status.role {
        let addresses = ask_ranks(runtime, &link[0]).await.map(|(_, it)| it).unwrap_or_default();
        let reports = addresses.into_iter().map(|address| async move {
            inspect_rank(runtime, &dial(runtime, address, |_, _| {}).await?[0]).await
        });
        try_join_all(reports).await?
    } else {
        vec![inspect_rank(runtime, &link[0]).await?]
    };
    Ok(Inspection { status, ranks })
}

async fn ask_status(runtime: &Runtime, link: &Link) -> Result<Status, Error> {
    match runtime.patiently(link.peer(), link.query(Query::Status)).await? {
        Reply::Status(status) => Ok(status),
        _ => Err(out_of_turn(link)),
    }
}

async fn inspect_rank(runtime: &Arc<Runtime>, link: &Link) -> Result<RankReport, Error> {
    let status = ask_status(runtime, link).await?;
    let card =
        ask_cards(runtime, std::slice::from_ref(link)).await.map(|mut cards| cards.remove(0));
    let layout = card.as_ref().ok().map(|card| (*card.layout).clone());
    let (transport, path) = match choose_transport(runtime, link, card).await {
        Ok((name, path)) => (Ok(name), path),
        Err(error) => (Err(error), None),
    };
    Ok(RankReport { address: link.peer(), status, layout, transport, path })
}

async fn choose_transport(
    runtime: &Arc<Runtime>,
    link: &Link,
    card: Result<Card, Error>,
) -> Result<(String, Option<String>), Error> {
    let cache = runtime.cache().map_err(|_| {
        Error::new(ErrorKind::Transport, "the inspecting engine has no cache to connect with")
    })?;
    let route = Arc::new(Route::new(runtime, &cache, link.clone(), card?.regions));
    let connected = route.next(runtime, &mut Vec::new()).await?;
    Ok((connected.name.to_string(), connected.connection.path()))
}

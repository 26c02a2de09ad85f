//! A link whose far end is slow to read, or whose secret changes.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::duplex;

use super::secrets::{Keyring, Keys};
use super::secure::{Channel, Handshake, Side};
use super::trust::Trust;
use super::*;
use crate::config::limits::BLOCKS_PLANNED_AT_ONCE;
use crate::ids::PullId;
use crate::message::Answer;
use crate::transport::GrantId;
use crate::wire::Version;

const LONG: Duration = Duration::from_secs(600);

async fn ends(patience: Duration) -> [(Link, Channel); 2] {
    let trust = Trust::with_secret(None, false);
    ends_with([&trust, &trust], Version::V2, patience).await
}

async fn ends_with(
    trusts: [&Trust; 2],
    newest: Version,
    patience: Duration,
) -> [(Link, Channel); 2] {
    let (near, far) = duplex(4096);
    let shake = |side, trust, stream| {
        let versions = Version::V1..=newest;
        Handshake { versions, ..Handshake::new(side, trust, patience) }.run(Box::new(stream))
    };
    let listener = shake(Side::Listener { full: false }, trusts[1], far);
    let channels = tokio::try_join!(shake(Side::Dialler, trusts[0], near), listener);
    let link = || Link::new(LinkId(0), ([127, 0, 0, 1], 1).into(), Features::ALL);
    <[Channel; 2]>::from(channels.unwrap()).map(|channel| (link(), channel))
}

/// Its ids lie far apart, and take five bytes each.
fn long_grant() -> Message {
    let blocks = Arc::new(vec![(0..100_000).map(|n| n % 2 * (u32::MAX / 2)).collect()]);
    Message::Answer(Answer::Granted {
        pull: PullId(0),
        grant: GrantId(0),
        blocks,
        fingerprint: None,
        attachment: None,
    })
}

#[tokio::test]
async fn a_burst_of_long_block_tables_waits_for_its_reader() {
    let ([(near, sending), (far, receiving)], grant) = (ends(LONG).await, long_grant());
    (0..4 * BACKLOG_BYTES / 500_000).for_each(|_| near.send(grant.clone()));
    let (heard, mut hearing) = tokio::sync::mpsc::unbounded_channel();
    tokio::select! {
        error = near.pump(sending, LONG, drop) => panic!("{error}"),
        error = far.pump(receiving, LONG, |it| heard.send(it).unwrap()) => panic!("{error}"),
        first = hearing.recv() => assert!(first == Some(grant)),
    }
}

#[tokio::test]
async fn tables_that_are_short_on_the_wire_are_taken_in_a_few_at_a_time() {
    let [(near, sending), (far, receiving)] = ends(LONG).await;
    let blocks = Arc::new(vec![(0..BLOCKS_PLANNED_AT_ONCE as u32).collect()]);
    let grant = Message::Answer(Answer::Granted {
        pull: PullId(0),
        grant: GrantId(0),
        blocks,
        fingerprint: None,
        attachment: None,
    });
    (0..50).for_each(|_| near.send(grant.clone()));
    near.close();
    near.pump(sending, LONG, drop).await;
    let mut heard = 0;
    assert!(far.pump(receiving, LONG, |_| heard += 1).now_or_never().is_none());
    assert_eq!(heard, 2);
}

#[tokio::test]
async fn a_peer_that_keeps_talking_but_reads_nothing_is_dropped() {
    let patience = Duration::from_millis(500);
    let [(near, sending), (_, mut deaf)] = ends(patience).await;
    near.send(long_grant());
    let talking = async {
        let mut record = Vec::new();
        for nonce in secure::FIRST_NONCE.. {
            pump::seal(&deaf.cipher, nonce, &[], &mut record).unwrap();
            tokio::io::AsyncWriteExt::write_all(&mut deaf.stream, &record).await.unwrap();
            tokio::time::sleep(patience / 50).await;
        }
    };
    tokio::select! {
        biased;
        error = near.pump(sending, patience, drop) => {
            assert!(error.to_string().contains("it has read nothing"), "{error}");
        }
        () = talking => {}
    }
}

#[tokio::test]
async fn messages_with_bytes_of_their_own_pile_up_only_so_far() {
    let [(near, _), _] = ends(LONG).await;
    let reply = Message::Reply { id: 0, reply: Reply::Transport(Ok(vec![0; BACKLOG_BYTES / 4])) };
    (0..4).for_each(|_| near.send(reply.clone()));
    assert!(near.query(Query::Card).await.unwrap_err().to_string().contains("stopped reading"));
}

const OLD: &[u8] = b"old";
const NEW: &[u8] = b"new";

fn trusting(secret: &[u8], also: Option<&[u8]>) -> Trust {
    let trust = Trust::with_secret(Some(secret), false);
    trust.keyring.send_modify(|keyring| keyring.also = also.map(Keys::derive));
    trust
}

/// Whether a link that was opened with the old secret lasts once its dialler has only the new.
async fn outlives_its_secret(far_end: &Trust, newest: Version) -> bool {
    let near_end = trusting(OLD, Some(NEW));
    let [(near, sending), (far, receiving)] = ends_with([&near_end, far_end], newest, LONG).await;
    let retire = |_| {
        near_end.keyring.send_replace(Keyring::of(Keys::derive(NEW)));
        near.send(Message::CloseService(2));
    };
    let (heard, mut hearing) = tokio::sync::mpsc::unbounded_channel();
    far.send(Message::CloseService(1));
    tokio::select! {
        biased;
        _ = far.pump(receiving, LONG, |it| heard.send(it).unwrap()) => false,
        error = near.pump(sending, LONG, retire) => {
            assert!(error.to_string().contains("no secret that is still accepted"), "{error}");
            false
        }
        _ = async { hearing.recv().await; tokio::task::yield_now().await } => true,
    }
}

#[tokio::test]
async fn a_link_outlives_its_secret_only_where_the_far_end_proves_the_next() {
    assert!(outlives_its_secret(&trusting(NEW, Some(OLD)), Version::V2).await);
    assert!(!outlives_its_secret(&trusting(OLD, None), Version::V2).await);
    assert!(!outlives_its_secret(&trusting(OLD, Some(b"another")), Version::V2).await);
    assert!(!outlives_its_secret(&trusting(NEW, Some(OLD)), Version::V1).await);
}

#[tokio::test]
async fn a_proof_counts_neither_sent_back_nor_on_another_link() {
    let both = trusting(OLD, Some(NEW));
    let [(_, near), (_, far)] = ends_with([&both, &both], Version::V2, LONG).await;
    let [_, (_, elsewhere)] = ends_with([&both, &both], Version::V2, LONG).await;
    let proofs = [&far, &near, &elsewhere].map(|channel| {
        let sent = Mutex::new(Vec::new());
        channel.credentials.keep_up(|proofs| sent.lock().extend(proofs)).now_or_never();
        sent.into_inner()
    });
    both.keyring.send_replace(Keyring::of(Keys::derive(NEW)));
    let lasts = proofs.map(|proofs| {
        *near.credentials.heard.lock() = proofs;
        near.credentials.keep_up(|_| {}).now_or_never().is_none()
    });
    assert_eq!(lasts, [true, false, false]);
}

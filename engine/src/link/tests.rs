//! A link whose far end is slow to read.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::duplex;

use super::secure::{Channel, Handshake, Side};
use super::trust::Trust;
use super::*;
use crate::config::limits::BLOCKS_PLANNED_AT_ONCE;
use crate::ids::PullId;
use crate::message::Answer;
use crate::transport::GrantId;

const LONG: Duration = Duration::from_secs(600);

async fn ends(patience: Duration) -> [(Link, Channel); 2] {
    let (trust, (near, far)) = (Trust::with_secret(None, false), duplex(4096));
    let shake = |side, stream| Handshake::new(side, &trust, patience).run(Box::new(stream));
    let channels =
        tokio::try_join!(shake(Side::Dialler, near), shake(Side::Listener { full: false }, far));
    let link = || Link::new(LinkId(0), ([127, 0, 0, 1], 1).into(), Features::ALL);
    <[Channel; 2]>::from(channels.unwrap()).map(|channel| (link(), channel))
}

/// Its ids lie far apart, and take five bytes each.
fn long_grant() -> Message {
    let blocks = Arc::new(vec![(0..100_000).map(|n| n % 2 * (u32::MAX / 2)).collect()]);
    Message::Answer(Answer::Granted { pull: PullId(0), grant: GrantId(0), blocks })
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
    let grant = Message::Answer(Answer::Granted { pull: PullId(0), grant: GrantId(0), blocks });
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

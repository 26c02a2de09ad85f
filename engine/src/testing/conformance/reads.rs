//! The cases that drive a transport directly.
#![allow(missing_docs, reason = "each is named for the behaviour that it protects")]

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::{join, join_all, poll_immediate};
use tokio::time::{sleep, timeout};

use super::{CANARY_WAIT, Link, Pair, Subject, contiguous, eventually, random_transfer};
use crate::memory;
use crate::transfer::{Axis, Ends, Shape, Transfer};
use crate::transport::{Caller, GrantId, Read, TransportError, async_trait};

const MIB: u64 = 1 << 20;

pub async fn an_unknown_option_is_refused_by_name(subject: &Subject) {
    let mut subject = subject.clone();
    subject.options["no_such_option"] = 1.into();
    match subject.start().err() {
        Some(TransportError::Config(cause)) => assert!(cause.contains("no_such_option"), "{cause}"),
        other => panic!("expected a config error, got {other:?}"),
    }
}

pub async fn strided_runs_land_exactly_and_nothing_else_is_written(subject: &Subject) {
    let lens = [MIB, MIB + 4097];
    let pair = Pair::start(subject, &lens).await;
    for seed in 0..8 + subject.large_bytes / MIB {
        pair.read_and_check(&random_transfer(seed, &lens, &lens), &format!("seed {seed}")).await;
    }
    pair.close().await;
}

pub async fn empty_reads_and_the_last_byte_of_a_region_are_served(subject: &Subject) {
    let pair = Pair::start(subject, &[5000]).await;
    pair.read_and_check(&Transfer::default(), "no batch").await;
    pair.read_and_check(&contiguous(7, 7, 0), "no byte").await;
    pair.read_and_check(&contiguous(4999, 0, 1), "from the last byte").await;
    pair.read_and_check(&contiguous(0, 4999, 1), "to the last byte").await;
    pair.close().await;
}

pub async fn a_long_read_lands_and_reports_its_progress(subject: &Subject) {
    let bytes = subject.large_bytes;
    let pair = Pair::start(subject, &[bytes + 3]).await;
    let progress = Arc::<AtomicU64>::default();
    let transfer = contiguous(3, 1, bytes);
    let expected = pair.expected_after(std::slice::from_ref(&transfer));
    let (read, mut fence) = Read::counted(pair.link.grant, transfer, progress.clone());
    assert_eq!(pair.link.connection.read(read).await, Ok(()));
    fence.wait().await;
    pair.consumer.assert_holds(&expected, "one long run");
    assert!(progress.load(Ordering::Relaxed) >= bytes / 2, "the read reported too little progress");

    // More runs than one system call or one work queue takes, as between token-major caches.
    let mut shreds = contiguous(0, 0, 0);
    let tokens = Axis { count: 16, stride: Ends { source: 1024, target: 256 } };
    shreds.batches[0].shape = Shape { outer: Axis::ONCE, inner: tokens, run_bytes: 256 };
    let page = |n: u64| Ends { source: bytes - (n + 1) * 16_384, target: n * 8192 };
    shreds.batches[0].pages = (0..bytes / 32_768).map(page).collect();
    pair.read_and_check(&shreds, "many short runs").await;
    pair.close().await;
}

pub async fn many_reads_on_several_connections_all_land(subject: &Subject) {
    let (count, slot) = (96, subject.large_bytes / 256);
    let pair = Pair::start(subject, &[count * slot]).await;
    let links = join_all((0..3).map(|_| pair.consumer.connect(&pair.producer))).await;
    let transfer = |n: u64| contiguous((count - 1 - n) * slot, n * slot, slot >> (n % 8));
    let transfers: Vec<_> = (0..count).map(transfer).collect();
    let expected = pair.expected_after(&transfers);
    let reads = links.iter().cycle().zip(&transfers).map(|(link, transfer)| link.read(transfer));
    join_all(reads).await.into_iter().for_each(|result| assert_eq!(result, Ok(())));
    pair.consumer.assert_holds(&expected, "after all reads");
    drop(links);
    pair.close().await;
}

pub async fn a_short_read_overtakes_a_long_one(subject: &Subject) {
    let bytes = subject.large_bytes;
    let pair = Pair::start(subject, &[bytes + 4096]).await;
    // The same bytes again and again make a read far longer than the memory, and than this
    // thread's naps even where they fit the processor's cache. It is cancelled once overtaken.
    let mut long = contiguous(0, 0, bytes);
    long.batches[0].bases =
        vec![Ends::default(); (subject.overtaken_bytes / bytes).max(32) as usize];
    let mut has_overtaken = false;
    // On a busy machine this thread may sleep through a whole long read, but not through them all.
    for _ in 0..5 {
        let progress = Arc::<AtomicU64>::default();
        let (read, mut fence) = Read::counted(pair.link.grant, long.clone(), progress.clone());
        let short = async {
            eventually("the long read is under way", || progress.load(Ordering::Relaxed) > 0).await;
            assert_eq!(pair.link.read(&contiguous(0, bytes, 4096)).await, Ok(()));
        };
        has_overtaken = tokio::select! {
            biased;
            _ = pair.link.connection.read(read) => false,
            () = short => progress.load(Ordering::Relaxed) < long.bytes() / 2,
        };
        fence.wait().await;
        if has_overtaken {
            break;
        }
    }
    assert!(has_overtaken, "the short read waited for the long one");
    pair.close().await;
}

pub async fn every_byte_has_landed_when_success_is_reported(subject: &Subject) {
    let (bytes, rounds) = (2_424_832, 400 * subject.large_bytes / (64 * MIB));
    let pair = Pair::start(subject, &[bytes + rounds]).await;
    let expected = pair.consumer.snapshot();
    for round in 0..rounds {
        let transfer = contiguous(round, 0, bytes);
        memory::copy(&transfer, &pair.producer.regions, &expected).unwrap();
        let (read, _fence) = Read::new(pair.link.grant, transfer);
        assert_eq!(pair.link.connection.read(read).await, Ok(()));
        pair.consumer.assert_holds(&expected, "at completion");
    }
    pair.close().await;
}

pub async fn a_read_outside_a_region_fails_and_writes_nothing(subject: &Subject) {
    let mut pair = Pair::start(subject, &[8192]).await;
    let canaries = pair.consumer.snapshot();
    let mut no_such_region = contiguous(0, 0, 1);
    no_such_region.batches[0].bases[0].source.region = 1;
    for (what, transfer) in [
        ("one byte past the source", contiguous(8191, 0, 2)),
        ("one byte past the target", contiguous(0, 8191, 2)),
        ("a source that wraps", contiguous(u64::MAX - 3, 0, 8)),
        ("a target that wraps", contiguous(0, u64::MAX - 3, 8)),
        ("a region that is not there", no_such_region),
    ] {
        assert!(pair.link.read(&transfer).await.is_err(), "{what} was read");
        pair.consumer.assert_holds(&canaries, what);
        pair.reconnect().await;
    }
    pair.read_and_check(&contiguous(0, 0, 8192), "after the refusals").await;
    pair.close().await;
}

/// Starts a read and cancels it once `after_bytes` have landed, or it has ended.
async fn cancel(link: &Link, transfer: Transfer, after_bytes: u64) {
    let progress = Arc::<AtomicU64>::default();
    let (read, mut fence) = Read::counted(link.grant, transfer, progress.clone());
    tokio::select! {
        biased;
        _ = link.connection.read(read) => {}
        () = eventually("bytes land", || progress.load(Ordering::Relaxed) >= after_bytes) => {}
    }
    fence.wait().await;
}

pub async fn nothing_is_written_after_the_fence_of_a_cancelled_read(subject: &Subject) {
    let bytes = subject.large_bytes;
    let mut pair = Pair::start(subject, &[bytes]).await;
    let canaries = pair.consumer.snapshot();
    for after_bytes in [0, 1] {
        cancel(&pair.link, contiguous(0, 0, bytes), after_bytes).await;
        // The last pages first, which a writer that was not stopped has yet to reach.
        for piece in contiguous(0, 0, bytes).chunks(MIB).iter().rev() {
            memory::copy(piece, &canaries, &pair.consumer.regions).unwrap();
        }
        sleep(CANARY_WAIT).await;
        pair.consumer.assert_holds(&canaries, "after the fence");
        pair.reconnect().await;
    }
    pair.close().await;
}

pub async fn a_cancelled_read_leaves_its_neighbours_whole(subject: &Subject) {
    let half = subject.large_bytes / 2;
    let pair = Pair::start(subject, &[2 * half]).await;
    let neighbour = contiguous(half, half, half);
    let cancelled = cancel(&pair.link, contiguous(0, 0, half), 1);
    assert_eq!(join(cancelled, pair.link.read(&neighbour)).await.1, Ok(()));
    assert_eq!(pair.link.read(&contiguous(0, 0, half)).await, Ok(()));
    pair.consumer.assert_holds(&pair.producer.regions, "after a cancel on the same connection");
    pair.close().await;
}

pub async fn only_a_one_sided_read_outlives_its_grant(subject: &Subject) {
    let bytes = subject.large_bytes;
    let mut pair = Pair::start(subject, &[bytes]).await;
    let is_one_sided = !pair.producer.transport.capabilities().serves_under_grant;
    let (grants, whole) = (pair.producer.grants.clone(), pair.link.grant);
    for (what, grant, bytes, has_ended) in [
        ("an unknown grant", GrantId(u64::MAX), bytes, true),
        ("a grant that ends during the only copy", grants.open(&[bytes], 0), 8, true),
        ("a grant that ends in mid-read", grants.open(&[bytes], 1), bytes, true),
        ("a grant on fewer bytes", grants.open(&[bytes - 1], u64::MAX), bytes, false),
    ] {
        pair.link.grant = grant;
        match pair.link.read(&contiguous(0, 0, bytes)).await {
            Ok(()) => assert!(is_one_sided, "{what} was served"),
            Err(error) => {
                assert_eq!(error == TransportError::GrantEnded, has_ended, "{what}: {error}")
            }
        }
    }
    pair.link.grant = whole;
    pair.read_and_check(&contiguous(1, 0, bytes - 1), "under a live grant").await;
    pair.close().await;
}

pub async fn a_read_whose_service_goes_is_fenced_and_the_next_connection_works(subject: &Subject) {
    let bytes = subject.large_bytes;
    let pair = Pair::start(subject, &[bytes]).await;
    let Link { connection, service, grant } = pair.consumer.connect(&pair.producer).await;
    let (read, mut fence) = Read::new(grant, contiguous(0, 0, bytes));
    // It may succeed, fail, or stall until the engine's deadline.
    let reading = timeout(Duration::from_secs(2), connection.read(read));
    let (result, ()) = join(reading, async { drop(service) }).await;
    drop(connection);
    fence.wait().await;
    if result == Ok(Ok(())) {
        pair.consumer.assert_holds(&pair.producer.regions, "a read that succeeded");
    }
    pair.read_and_check(&contiguous(1, 0, bytes - 1), "on another connection").await;
    pair.close().await;
}

pub async fn a_connect_may_be_dropped_at_any_point(subject: &Subject) {
    let mut pair = Pair::start(subject, &[8192]).await;
    for polls in 1..8 {
        let (_service, producer) = pair.producer.serve();
        let mut connecting = pin!(pair.consumer.endpoint.connect(producer));
        for _ in 0..polls {
            if poll_immediate(&mut connecting).await.is_some() {
                break;
            }
            tokio::task::yield_now().await;
        }
    }
    pair.reconnect().await;
    pair.read_and_check(&contiguous(0, 0, 8192), "after dropped connects").await;
    pair.close().await;
}

/// Passes calls on, and cuts each answer down to its first half or to nothing.
struct Truncating(Arc<dyn Caller>, usize);

#[async_trait]
impl Caller for Truncating {
    async fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        let mut answer = self.0.call(request).await?;
        answer.truncate(answer.len() / self.1);
        Ok(answer)
    }
}

pub async fn garbage_on_the_control_link_is_survived_by_both_ends(subject: &Subject) {
    let mut pair = Pair::start(subject, &[8192]).await;
    for request in [vec![], vec![0], vec![0xff; 9], vec![0xff; 100_000]] {
        let (service, _) = pair.producer.serve();
        // A service that takes no arguments may well answer.
        let _ = service.answer(request).await;
    }
    for divisor in [2, usize::MAX] {
        let (_service, mut producer) = pair.producer.serve();
        producer.service = Arc::new(Truncating(producer.service.clone(), divisor));
        let connected = pair.consumer.endpoint.connect(producer).await;
        assert!(connected.is_err(), "a truncated answer was accepted");
    }
    pair.reconnect().await;
    pair.read_and_check(&contiguous(0, 0, 8192), "after garbage").await;
    pair.close().await;
}

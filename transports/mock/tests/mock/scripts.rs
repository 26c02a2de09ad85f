//! Each kind of script does what it says.

use std::time::Duration;

use kvferry_engine::testing::conformance::{Pair, Subject, contiguous, eventually};
use kvferry_engine::transport::{Read, TransportError};
use kvferry_mock::{Gate, Mock, Outcome, Script};

fn with_pair(case: impl AsyncFnOnce(&Mock, &Pair)) {
    let mock = Mock::new();
    let subject = Subject::new(mock.clone());
    subject.run(async {
        let pair = Pair::start(&subject, &[4096]).await;
        case(&mock, &pair).await;
        pair.close().await;
    });
    assert_eq!((mock.open_connections(), mock.open_services()), (0, 0));
}

fn broken() -> TransportError {
    TransportError::Failed("scripted".into())
}

#[test]
fn a_failing_read_lands_exactly_the_scripted_bytes_from_either_end() {
    with_pair(async |mock, pair| {
        let expected = pair.expected_after(&[contiguous(0, 0, 100), contiguous(4095, 4095, 1)]);
        mock.next_read(Script::new().copy(100).fail(broken()));
        mock.next_read(Script::new().backwards().copy(1).fail(broken()));
        for _ in 0..2 {
            assert_eq!(pair.link.read(&contiguous(0, 0, 4096)).await, Err(broken()));
        }
        pair.consumer.assert_holds(&expected, "after two partial reads");
        assert_eq!(mock.reads().iter().map(|read| read.copied_bytes).collect::<Vec<_>>(), [100, 1]);
    });
}

#[test]
fn a_read_at_a_gate_is_overtaken() {
    with_pair(async |mock, pair| {
        let gate = Gate::new();
        mock.next_read(Script::new().wait(&gate));
        let transfer = contiguous(0, 0, 8);
        let (first, ()) = tokio::join!(biased; pair.link.read(&transfer), async {
            assert_eq!(pair.link.read(&contiguous(8, 8, 8)).await, Ok(()));
            assert_eq!(mock.reads()[0].outcome, None);
            gate.open();
        });
        assert_eq!(first, Ok(()));
    });
}

#[test]
fn only_a_writer_that_ignores_cancel_holds_its_fence() {
    with_pair(async |mock, pair| {
        let gate = Gate::new();
        mock.next_read(Script::new().wait(&gate));
        mock.next_read(Script::new().wait(&gate).ignoring_cancel());
        let mut fences = Vec::new();
        for arrivals in 1..=2 {
            let (read, fence) = Read::new(pair.link.grant, contiguous(0, 0, 8));
            tokio::select! {
                _ = pair.link.connection.read(read) => panic!("the read passed a closed gate"),
                () = eventually("it is at the gate", || gate.arrivals() == arrivals) => {}
            }
            fences.push(fence);
        }
        fences[0].wait().await;
        assert!(tokio::time::timeout(Duration::from_millis(50), fences[1].wait()).await.is_err());
        gate.open();
        fences[1].wait().await;
        let outcomes: Vec<_> = mock.reads().into_iter().flat_map(|read| read.outcome).collect();
        assert_eq!(outcomes, [Outcome::Cancelled, Outcome::Done]);
    });
}

#[test]
fn a_panic_fails_only_its_own_read() {
    with_pair(async |mock, pair| {
        mock.next_read(Script::new().panic());
        assert!(pair.link.read(&contiguous(0, 0, 8)).await.is_err());
        assert_eq!(mock.reads()[0].outcome, Some(Outcome::Panicked));
        pair.read_and_check(&contiguous(0, 0, 8), "after the panic").await;
    });
}

#[test]
fn connects_fail_until_the_script_is_lifted() {
    with_pair(async |mock, pair| {
        mock.fail_connect(Some(broken()));
        let (_service, producer) = pair.producer.serve();
        assert_eq!(pair.consumer.endpoint.connect(producer.clone()).await.err(), Some(broken()));
        mock.fail_connect(None);
        assert!(pair.consumer.endpoint.connect(producer).await.is_ok());
        assert_eq!(mock.connects(), 2);
    });
}

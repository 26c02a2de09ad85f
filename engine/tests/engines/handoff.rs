//! Handoffs in which nothing goes wrong.

use std::io::ErrorKind::WouldBlock;

use kvferry_engine::{Event, ReleaseCause, Role, Ticket, telemetry};
use kvferry_mock::Mock;

use crate::rig::*;

#[test]
fn a_pull_delivers_the_offered_bytes_and_releases_the_hold() {
    for mock in [Mock::new(), Mock::new().serving_under_grant()] {
        let (prefill, decode) = Rig::over(mock).pair();
        let ticket: Ticket = prefill.hold(&[5, 2, 9], 10).to_string().parse().unwrap();

        assert_eq!(decode.load(&ticket, &[1, 30, 0]).unwrap(), "mock");
        assert!(decode.holds(&[1, 30, 0], 10));
        assert_eq!(released(&prefill), ReleaseCause::Read);
        assert_drained(&prefill);
        assert_drained(&decode);
        assert_eq!(decode.counter(telemetry::PULLED_BYTES, &[("transport", "mock")]), 3 * 1024);
        assert_eq!(decode.counter(telemetry::PULLS, &[("transport", "mock")]), 1);
        assert_ne!(decode.counter(telemetry::PULL_MICROSECONDS, &[("transport", "mock")]), 0);
        assert_eq!(prefill.counter(telemetry::RELEASES, &[("cause", "read")]), 1);
    }
}

#[test]
fn instances_of_unequal_size_hand_off_in_both_directions() {
    let rig = Rig::new();
    let (two, four) = (rig.instance(2), rig.instance(4));
    for (prefill, decode, fill) in [(&two, &four, 1), (&four, &two, 100)] {
        let claim = claim(&decode.scheduler, &prefill.offer(&[7, 3], fill));
        for rank in &decode.ranks {
            rank.pull(pull_of(&claim, &[20, 21])).unwrap();
        }
        for rank in &decode.ranks {
            outcome(rank).unwrap();
            assert!(rank.holds(&[20, 21], fill));
        }
        assert_eq!(released(&prefill.scheduler), ReleaseCause::Read);
        assert_drained(&decode.scheduler);
    }
}

#[test]
fn an_engine_can_pull_from_itself() {
    let engine = Rig::new().solo();
    engine.load(&engine.hold(&[1], 7), &[2]).unwrap();
    assert!(engine.holds(&[2], 7));
}

#[test]
fn a_rank_that_starts_before_its_scheduler_serves_the_first_offer() {
    let rig = Rig::new();
    let rig_at_999 = rig.with(|config| config.listen = "127.0.0.1:999".into());
    let rank = rig_at_999.node(Role::Rank { rank: 0, ranks: 1 }, 0, 1);
    rank.fill(&[4], 9);
    let scheduler = rig_at_999.start(Role::Scheduler { ranks: 1 }).unwrap();
    let ticket = scheduler.offer(offer_of(&[4], 9)).unwrap();

    let decode = rig.solo();
    decode.load(&ticket, &[0]).unwrap();
    assert!(decode.holds(&[0], 9));
}

#[test]
fn a_full_prefix_hit_reads_nothing_and_releases() {
    let rig = Rig::new();
    let (prefill, decode) = rig.pair();
    assert_eq!(decode.load(&prefill.hold(&[1, 2], 1), &[]).unwrap(), "none");
    assert_eq!(released(&prefill), ReleaseCause::Read);
    assert!(rig.mock.reads().is_empty());
}

#[test]
fn an_async_host_takes_events_on_its_own_runtime() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        let (prefill, decode) = Rig::new().pair();
        let id = decode.start_pull(&prefill.hold(&[1], 1), &[2]);
        assert!(matches!(decode.next_event().await, Some(Event::Claimed { .. })));
        assert!(
            matches!(decode.next_event().await, Some(Event::Pulled { pull, .. }) if pull == id)
        );
        decode.shutdown();
        assert_eq!(decode.next_event().await, None);
    });
}

#[test]
fn the_descriptor_is_readable_exactly_while_events_wait_and_after_the_end() {
    let prefill = Rig::new().solo();
    let fd = prefill.event_fd().unwrap().try_clone_to_owned().unwrap();
    let socket = socket2::Socket::from(fd);
    let readable = || match socket.peek(&mut [std::mem::MaybeUninit::uninit()]) {
        Err(error) if error.kind() == WouldBlock => false,
        peeked => peeked.is_ok(),
    };
    assert!(!readable());
    prefill.withdraw(&prefill.hold(&[1], 1));
    prefill.withdraw(&prefill.hold(&[2], 2));
    assert_drained(&prefill);
    for _ in 0..2 {
        assert!(readable());
        assert!(prefill.poll().is_some());
    }
    assert!(!readable());
    prefill.shutdown();
    assert!(readable() && prefill.has_stopped());
}

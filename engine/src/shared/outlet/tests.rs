//! The outlet alone.

use std::time::Duration;

use futures_util::FutureExt;

use super::*;
use crate::ids::Incarnation;

const ME: Incarnation = Incarnation(1);

fn outlet() -> Outlet {
    Outlet::new(Role::Solo, Limits { holds: 2, pulls: 2, ..Limits::default() }, Arc::default())
}

fn producer(number: u64) -> ProducerId {
    ProducerId { address: ([127, 0, 0, 1], 1).into(), instance: Incarnation(number) }
}

fn hold(number: u64) -> HoldId {
    HoldId { instance: ME, number }
}

fn claim(number: u64) -> ClaimId {
    ClaimId { instance: ME, number }
}

fn released(number: u64, cause: ReleaseCause) -> Event {
    Event::Released { request: "r".into(), hold: hold(number), cause }
}

fn claim_failed(number: u64) -> Event {
    Event::ClaimFailed { request: "r".into(), claim: claim(number), error: Error::invalid("why") }
}

fn failed(number: u64) -> Event {
    Event::Failed { request: "r".into(), pull: PullId(number), error: Error::invalid("why") }
}

fn open_all(outlet: &Outlet, number: u64) -> [Option<ErrorKind>; 3] {
    let outcomes = [
        outlet.open_hold(hold(number), "r".into(), None),
        outlet.open_claim(claim(number), Some("r".into()), producer(number)),
        outlet.open_pull(PullId(number), "r".into(), producer(number), None),
    ];
    outcomes.map(|outcome| outcome.err().map(|error| error.kind()))
}

fn events(outlet: &Outlet) -> Vec<Event> {
    std::iter::from_fn(|| outlet.poll()).take(20).collect()
}

#[test]
fn each_operation_ends_once_and_counts_against_its_limit_until_its_event_is_taken() {
    let outlet = outlet();
    assert_eq!([0, 1].map(|number| open_all(&outlet, number)), [[None; 3]; 2]);
    assert_eq!((outlet.hold_count(), outlet.producer_of(PullId(1))), (2, Some(producer(1))));
    let endings = [released(0, ReleaseCause::Read), claim_failed(0), failed(0)];
    endings.iter().chain(&endings).for_each(|event| outlet.emit(event.clone()));
    assert_eq!(open_all(&outlet, 2), [Some(ErrorKind::Overloaded); 3]);
    assert_eq!(events(&outlet), endings);
    assert_eq!(open_all(&outlet, 2), [None; 3]);
    assert_eq!(open_all(&outlet, 3), [Some(ErrorKind::Overloaded); 3]);
}

#[test]
fn a_claim_is_answered_once_and_has_no_event_once_it_is_settled() {
    let (outlet, claimed) = (outlet(), Event::Claimed { request: "r".into(), claim: claim(0) });
    open_all(&outlet, 0);
    (0..2).for_each(|_| outlet.emit(claimed.clone()));
    assert!(outlet.has_claim(claim(0)));
    outlet.settle(claim(0));
    outlet.emit(claim_failed(0));
    assert_eq!((events(&outlet), outlet.has_claim(claim(0))), (vec![claimed], false));
}

#[test]
fn a_pulls_event_waits_for_its_last_writer_and_no_new_one_is_let_in() {
    let outlet = outlet();
    open_all(&outlet, 0);
    let writer = outlet.ending_of(PullId(0)).unwrap();
    outlet.emit(failed(0));
    assert!(outlet.poll().is_none() && outlet.ending_of(PullId(0)).is_none());
    drop(writer);
    assert_eq!(events(&outlet), [failed(0)]);
}

#[test]
fn failing_one_producers_work_spares_all_other_work() {
    let outlet = Outlet::new(Role::Solo, Limits::default(), Arc::default());
    for number in 0..2 {
        open_all(&outlet, number);
        outlet.open_claim(claim(10 + number), None, producer(number)).unwrap();
    }
    outlet.fail_work_with(producer(0), &Error::invalid("why"));
    assert_eq!(events(&outlet), [claim_failed(0), failed(0)]);
    assert_eq!([1, 10, 11].map(|number| outlet.has_claim(claim(number))), [true, false, true]);
}

#[test]
fn closing_ends_all_that_is_open_and_accepts_no_more() {
    let outlet = outlet();
    open_all(&outlet, 0);
    assert!(outlet.oldest_hold().is_some() && outlet.has_holds_to_record());
    outlet.close(&Error::invalid("why"));
    assert_eq!(open_all(&outlet, 1), [Some(ErrorKind::InvalidRequest); 3]);
    assert_eq!(events(&outlet), [released(0, ReleaseCause::Shutdown), claim_failed(0), failed(0)]);
    assert!(outlet.oldest_hold().is_none() && !outlet.has_holds_to_record());
}

#[test]
fn every_way_to_wait_hears_of_an_event_and_of_the_end() {
    let outlet = outlet();
    let is_readable = || {
        let mut waiter = libc::pollfd {
            fd: std::os::fd::AsRawFd::as_raw_fd(&outlet.fd().unwrap()),
            events: libc::POLLIN,
            revents: 0,
        };
        #[allow(unsafe_code)]
        // SAFETY: the pointer is to one local entry.
        (unsafe { libc::poll(&mut waiter, 1, 0) } == 1)
    };
    assert!(!is_readable() && outlet.next().now_or_never().is_none());
    (0..2).for_each(|number| _ = open_all(&outlet, number));
    (0..2).for_each(|number| outlet.emit(failed(number)));
    assert_eq!(outlet.wait(Instant::now() + Duration::from_secs(60)), Some(failed(0)));
    assert!(is_readable());
    assert_eq!(outlet.next().now_or_never(), Some(Some(failed(1))));
    assert!(!is_readable() && !outlet.is_finished());
    outlet.finish();
    assert!(is_readable() && outlet.is_finished());
    assert_eq!(outlet.next().now_or_never(), Some(None));
}

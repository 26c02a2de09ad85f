//! Taking an instance out of service, and ending its holds.

use kvferry_engine::{ErrorKind, ReleaseCause};
use kvferry_mock::{Gate, Script};

use crate::rig::*;

#[test]
fn a_draining_instance_takes_no_new_holds_and_serves_those_it_has() {
    let rig = Rig::new();
    let (prefill, decode) = (rig.instance(2), rig.solo());
    let (ticket, address) = (prefill.offer(&[1], 1), prefill.scheduler.address().to_string());
    let status = decode.set_draining_at(&address, true).unwrap();
    assert_eq!((status.draining, status.hold_count), (true, 1));
    let refusal = prefill.scheduler.offer(offer_of(&[2], 2)).unwrap_err();
    assert!(refusal.to_string().contains("draining"), "{refusal}");

    decode.load(&ticket, &[5]).unwrap();
    assert!(decode.holds(&[5], 1));
    assert_eq!(released(&prefill.scheduler), ReleaseCause::Read);
    assert!(!decode.set_draining_at(&address, false).unwrap().draining);
    decode.load(&prefill.offer(&[2], 2), &[6]).unwrap();
}

#[test]
fn an_operator_ends_one_requests_holds_although_they_are_claimed() {
    let rig = Rig::new();
    let (prefill, solo, decode) = (rig.instance(2), rig.solo(), rig.solo());
    for (producer, stuck, other) in [
        (&prefill.scheduler, prefill.offer(&[1], 1), prefill.offer(&[2], 2)),
        (&solo, solo.hold(&[1], 1), solo.hold(&[2], 2)),
    ] {
        claim(&decode, &stuck);
        claimed(&decode).unwrap();
        let address = producer.address().to_string();
        assert_eq!(decode.withdraw_at(&address, "prefill"), Ok(0));
        assert_eq!(decode.withdraw_at(&address, "prefill-1"), Ok(1));
        assert_eq!(released(producer), ReleaseCause::Withdrawn);
        assert_eq!(claimed(&decode).unwrap_err().kind(), ErrorKind::Withdrawn);
        decode.load(&other, &[5]).unwrap();
    }
}

#[test]
fn a_rank_sends_an_operator_to_its_scheduler() {
    let rig = Rig::new();
    let (prefill, operator) = (rig.instance(1), rig.solo());
    let address = prefill.ranks[0].address().to_string();
    let drain = operator.set_draining_at(&address, true).map(drop);
    for outcome in [drain, operator.withdraw_at(&address, "prefill-1").map(drop)] {
        assert!(outcome.unwrap_err().to_string().contains("is rank 0 of 1"));
    }
}

#[test]
fn an_instance_gives_its_own_tickets_up_without_dialling_and_leaves_a_claim_its_hold() {
    let rig = Rig::new();
    let (prefill, decode) = (rig.instance(2), rig.solo());
    let [unclaimed, queued] = [1, 2].map(|block| prefill.offer(&[block], block as u8));
    let claim = claim(&decode, &queued);
    claimed(&decode).unwrap();
    [&queued, &unclaimed].iter().for_each(|ticket| prefill.scheduler.give_up(ticket).unwrap());
    assert_eq!(released(&prefill.scheduler), ReleaseCause::GivenUp);
    assert_eq!(
        prefill.scheduler.counter(kvferry_engine::telemetry::LINKS, &[("direction", "outbound")]),
        0
    );
    decode.pull(pull_of(&claim, &[5])).unwrap();
    outcome(&decode).unwrap();
    assert!(decode.holds(&[5], 2));
    assert_eq!(released(&prefill.scheduler), ReleaseCause::Read);
}

#[test]
fn a_recall_ends_idle_holds_and_lets_a_pull_finish() {
    let (rig, gate) = (Rig::new(), Gate::new());
    let (prefill, decode) = (rig.instance(1), rig.instance(2));
    let [unclaimed, queued, read] = [1, 2, 3].map(|block| prefill.offer(&[block], block as u8));
    let claims = [&queued, &read].map(|ticket| claim(&decode.scheduler, ticket));
    claims.iter().for_each(|_| claimed(&decode.scheduler).unwrap());
    rig.mock.next_read(Script::new().wait(&gate));
    decode.ranks[0].pull(pull_of(&claims[1], &[5])).unwrap();
    assert!(gate.wait_for_arrivals(1, PATIENCE));
    // A read under a pass begins before the producer hears of it.
    let holds = || prefill.ranks[0].status().unwrap().holds;
    eventually("the producer knows of the read", || holds().iter().any(|it| it.grants == 1));

    [&read, &unclaimed, &queued].iter().for_each(|ticket| prefill.scheduler.recall(ticket));
    assert_eq!([(); 2].map(|()| released(&prefill.scheduler)), [ReleaseCause::Withdrawn; 2]);
    assert_eq!(claimed(&decode.scheduler).unwrap_err().kind(), ErrorKind::Withdrawn);
    claim(&decode.scheduler, &read);
    assert_eq!(claimed(&decode.scheduler).unwrap_err().kind(), ErrorKind::Withdrawn);

    // The second rank asks only when the first has finished.
    gate.open();
    outcome(&decode.ranks[0]).unwrap();
    decode.ranks[1].pull(pull_of(&claims[1], &[5])).unwrap();
    outcome(&decode.ranks[1]).unwrap();
    assert!(decode.ranks.iter().all(|rank| rank.holds(&[5], 3)));
    assert_eq!(released(&prefill.scheduler), ReleaseCause::Read);
}

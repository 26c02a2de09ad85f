//! `ports` and `advertise`. The network is in memory: nothing is bound or dialled.

use kvferry_engine::{EngineConfig, Role};

use crate::rig::*;

fn within(ports: [u16; 2], listen: &str, advertise: Option<&str>) -> Rig {
    Rig::new().with(|config| {
        (config.ports, config.listen, config.insecure) = (Some(ports), listen.into(), true);
        config.advertise = advertise.map(Into::into);
    })
}

fn rank(rig: &Rig, rank: u32) -> Node {
    rig.node(Role::Rank { rank, ranks: 2 }, rank, 2)
}

#[test]
fn ranks_that_start_first_leave_the_schedulers_of_a_shared_range_their_ports() {
    let first = within([5600, 5606], "127.0.0.1:5600", None);
    let rigs = [first.with(|it| it.listen = "127.0.0.1:5601".into()), first];
    let ranks = rigs.each_ref().map(|rig| vec![rank(rig, 0), rank(rig, 1)]);
    let decode = rigs[0].with(|it| it.listen = "127.0.0.1:0".into()).solo();
    let ports = ranks.iter().flatten().chain([&decode]).map(|node| node.address().port());
    assert_eq!(Vec::from_iter(ports), [5606, 5605, 5604, 5603, 5602]);

    for (rig, ranks) in rigs.iter().zip(ranks) {
        let scheduler = rig.start(Role::Scheduler { ranks: 2 }).unwrap();
        let prefill = Instance { scheduler, ranks };
        decode.load(&prefill.offer(&[1], 7), &[2]).unwrap();
        assert!(decode.holds(&[2], 7));
    }
}

#[test]
fn a_rank_finds_the_range_full_rather_than_take_its_schedulers_port() {
    let rig = within([5600, 5601], "127.0.0.1:5601", None);
    let first = rank(&rig, 0);
    assert_eq!(first.address().port(), 5600);
    let message = rig.start(Role::Rank { rank: 1, ranks: 2 }).unwrap_err().to_string();
    assert!(message.contains("no port of `ports` = [5600, 5601] is free"), "{message}");
}

#[test]
fn tickets_carry_the_advertised_address_in_each_of_its_forms() {
    for (advertise, expected) in [
        ("192.0.2.1", "192.0.2.1:5600"),
        (" 192.0.2.1:15600\n", "192.0.2.1:15600"),
        ("localhost:80", "127.0.0.1:80"),
        ("2001:db8::1:80", "[2001:db8::1:80]:5600"),
        ("[2001:db8::1]", "[2001:db8::1]:5600"),
        ("[2001:db8::1]:65526", "[2001:db8::1]:65526"),
    ] {
        let prefill = within([5600, 5609], "0.0.0.0:5600", Some(advertise)).solo();
        assert_eq!(prefill.hold(&[1], 1).address().to_string(), expected);
    }
}

#[test]
fn behind_a_forwarder_ranks_are_shifted_too_and_join_without_it() {
    for scheduler in [None, Some("192.0.2.1:4600".to_owned())] {
        let rig = within([5600, 5609], "127.0.0.1:5600", Some("192.0.2.1:4600"));
        let rig = rig.with(|it| it.scheduler = scheduler);
        let (rank, scheduler) = (rank(&rig, 0), rig.start(Role::Scheduler { ranks: 2 }).unwrap());
        assert_eq!(rank.address().to_string(), "192.0.2.1:4609");
        eventually("the rank joins", || !scheduler.status().unwrap().peers.is_empty());
    }
}

#[test]
fn a_range_or_a_forwarder_that_cannot_work_is_refused_by_name() {
    let good = within([5600, 5609], "127.0.0.1:5600", Some("192.0.2.1:15600"));
    let refusal = |change: fn(&mut EngineConfig)| {
        good.with(change).start(Role::Rank { rank: 0, ranks: 1 }).unwrap_err().to_string()
    };
    for (message, expected) in [
        (refusal(|it| it.ports = Some([5609, 5600])), "`ports` is [5609, 5600]; write the lower"),
        (refusal(|it| it.ports = Some([0, 5600])), "between 1 and 65535"),
        (refusal(|it| it.ports = Some([5601, 5609])), "port 5600, which is outside `ports`"),
        (refusal(|it| it.ports = None), "set `ports`"),
        (refusal(|it| it.listen = "127.0.0.1:0".into()), "`listen` needs a fixed one"),
        (refusal(|it| it.advertise = Some("192.0.2.1:65527".into())), "to [65527, 65536]"),
        (refusal(|it| it.advertise = Some("192.0.2.1:0".into())), "not a host or HOST:PORT"),
        (refusal(|it| it.advertise = Some("[::1]:65536".into())), "not a host or HOST:PORT"),
        (refusal(|it| it.advertise = Some("0.0.0.0:15600".into())), "cannot dial 0.0.0.0"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}

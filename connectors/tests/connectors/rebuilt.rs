//! Groups that a transfer brings and no store keeps. The host checks that it is told which it was.

use kvferry_connectors::testing::{Prompt, Setup};
use kvferry_connectors::{Outcome, metric};
use kvferry_engine::layout::GroupKind;

use crate::support::{Pair, offload, start};

const BLOCK_BYTES: u64 = 16 * 16;

/// Full attention, a ring, and a window that the host replays.
fn rebuilding() -> Setup {
    let window = GroupKind::Window { tokens: 40 };
    let mut setup =
        Setup::new(2, &[(GroupKind::Full, 16), (GroupKind::State, 1 << 31), (window, 8)]);
    setup.instance.groups[1..].iter_mut().for_each(|group| group.is_rebuilt = true);
    setup
}

#[test]
fn a_store_keeps_and_loads_only_the_other_groups() {
    let mut host = start(offload(1 << 20), rebuilding());
    for expected in [0, 96] {
        assert_eq!(host.serve(Prompt::new("request", 0..100)).loaded_tokens(), expected);
        host.settle();
    }
    assert_eq!(host.stat("offload", metric::STORED_BYTES), 6 * BLOCK_BYTES);
    assert_eq!(host.stat("offload", metric::LOADED_BYTES), 6 * BLOCK_BYTES);
}

#[test]
fn a_store_fails_a_load_that_would_end_where_a_ring_is_not_empty() {
    let mut host = start(offload(1 << 20), rebuilding());
    host.serve(Prompt::new("first", 0..100));
    host.settle();
    let served = host.serve(Prompt::new("second", 0..100).loading_at_most(50));
    assert!(matches!(served.outcomes[0], Outcome::LoadFailed(_)));
    assert_eq!(served.loaded_tokens(), 0);
}

#[test]
fn a_transfer_brings_all_of_them_after_a_store_or_the_hosts_own_hit() {
    for have in [0, 96] {
        let mut pair = Pair::stacked(rebuilding());
        pair.warm(0..70);
        let prompt = pair.prefill("request", 0..100).having(vec![have; 3]);
        let served = pair.decode.serve(prompt);
        let shares = ["offload", "transfer"].map(|name| served.tokens_from(name));
        assert_eq!(shares, if have == 0 { [64, 35] } else { [0, 3] });
        pair.run();
    }
}

#[test]
fn an_instance_needs_a_group_that_is_not_rebuilt_and_full_attention_never_is() {
    let refusal = |instance| offload(1 << 20).scheduler(&instance).err().unwrap().to_string();
    let mut instance = rebuilding().instance;
    instance.groups[0].is_rebuilt = true;
    assert!(refusal(instance.clone()).contains("group 0 is rebuilt after a hit, so it must be"));
    instance.groups.remove(0);
    assert!(refusal(instance).contains("has no group that a prefix hit restores"));
}

//! Ranks that share out a request's tokens. The host checks every cell that each of them holds.

use std::fs;
use std::path::Path;

use kvferry_connectors::StoreFolder;
use kvferry_connectors::testing::{Prompt, Setup};
use kvferry_engine::layout::GroupKind;
use kvferry_mock::Mock;
use tempfile::tempdir;

use crate::peers::{asker, holder};
use crate::support::{self, Pair, pushing, transfer};
use crate::tiers::{files, hit, on_disk, start, store, text};

/// Full attention in blocks of 32 over all ranks, beside a window and a state that are not split.
fn sharing(ranks: u32, interleave: u32) -> Setup {
    let window = GroupKind::Window { tokens: 20 };
    let groups = [(GroupKind::Full, 32), (window, 8), (GroupKind::State, 32)];
    let mut setup = Setup::new(ranks, &groups);
    setup.interleave = Some(interleave);
    setup
}

const DEALS: [(u32, u32); 4] = [(1, 1), (2, 1), (4, 1), (4, 8)];

#[test]
fn a_prompt_of_any_length_moves_between_any_two_deals_beyond_a_prefix_hit() {
    for (from, to) in DEALS.into_iter().zip(DEALS.into_iter().cycle().skip(2)) {
        let mut pair = Pair::transferring(sharing(from.0, from.1), sharing(to.0, to.1));
        for (tokens, have, loaded) in [(3, 0, 2), (150, 0, 149), (150, 64, 85)] {
            let request = pair.prefill(&format!("{tokens} after {have}"), 0..tokens);
            assert_eq!(pair.decode.serve(request.having([have; 3])).loaded_tokens(), loaded);
        }
        pair.settle();
    }
}

#[test]
fn a_prompt_is_streamed_to_ranks_that_take_turns_by_token() {
    let mock = Mock::new();
    let prefill = support::start(pushing(&mock), sharing(2, 4));
    let mut pair = Pair { prefill, decode: support::start(transfer(&mock), sharing(4, 1)), mock };
    let request = pair.prefill("first", 900..910);
    pair.decode.serve(request);
    let invitation = pair.prefill.served("first").invitation().unwrap();

    let reads = pair.mock.reads().len();
    pair.prefill.submit(Prompt::new("a", 0..140).for_remote_decode());
    pair.prefill.step();
    pair.decode.submit(Prompt::new("a", 0..140).params(invitation));
    pair.prefill.step();
    pair.decode.step_until(|_| pair.mock.reads().len() > reads);
    pair.run();
    assert_eq!(pair.decode.served("a").loaded_tokens(), 139);
}

#[test]
fn host_memory_keeps_each_ranks_own_tokens() {
    let mut host = start(&store(1 << 20), sharing(4, 1));
    let prompts = [0..3, 0..3, 0..1000, 0..1000];
    assert_eq!(prompts.map(|tokens| hit(&mut host, tokens)[0]), [0, 0, 0, 992]);
}

#[test]
fn what_one_deal_has_written_any_other_loads_from_the_disk() {
    for (writers, interleave) in [(1, 1), (4, 1)] {
        let folder = tempdir().unwrap();
        hit(&mut on_disk(folder.path(), sharing(writers, interleave)), text(0));
        for (readers, interleave) in DEALS {
            let mut host = on_disk(folder.path(), sharing(readers, interleave));
            assert_eq!(hit(&mut host, text(0)), [0, 160, 0], "{writers} to {readers}");
        }
    }
}

#[test]
fn a_peer_supplies_ranks_that_deal_otherwise() {
    for (theirs, ours) in [((4, 8), (2, 1)), ((1, 1), (4, 1))] {
        let mock = Mock::new();
        let (mut peer, at) = holder(store(1 << 20), &mock, sharing(theirs.0, theirs.1));
        hit(&mut peer, text(0));
        let mut host = asker(store(1 << 20), &[at], &mock, sharing(ours.0, ours.1));
        assert_eq!(hit(&mut host, text(0)), [0, 0, 160]);
    }
}

/// The files were written once, by two ranks that took turns by token, and are never written again.
#[test]
fn the_store_of_format_1_with_slices_opens_whole() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/store-v1-slices");
    let contents = StoreFolder::new(&stored).verify(|_| {}).unwrap();
    let model = &contents.models[0];
    assert_eq!((model.blocks, model.pieces, contents.damage.len()), (2, 2, 0));
    let folder = tempdir().unwrap();
    for file in files(&stored) {
        fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    assert_eq!(hit(&mut on_disk(folder.path(), Setup::dense(1)), 0..33), [0, 32, 0]);
}

//! Exactly one completion: faults that other systems' users have reported, replayed.

use kvferry_connectors::testing::{Prompt, Setup, Stage};
use kvferry_connectors::{Blocks, Finish, Outcome, metric};
use kvferry_engine::Error;
use kvferry_mock::{Gate, Script};

use crate::scripted::{Scripted, Stack};
use crate::support::Pair;

/// vllm-project/vllm#51786.
#[test]
fn two_loading_children_complete_once_when_the_slower_has() {
    for first in [Outcome::Loaded, Outcome::LoadFailed(Error::invalid("cut"))] {
        let (a, b) = (Scripted::loading(16), Scripted::loading(32));
        let completions = Stack::new(&a, &b).run(|step| match step {
            3 => a.report("a", first.clone()),
            7 => b.report("a", Outcome::Loaded),
            _ => {}
        });
        assert_eq!(completions, [(7, first)]);
    }
}

#[test]
fn a_child_that_reports_twice_or_for_a_stranger_completes_nothing() {
    let (a, b) = (Scripted::loading(16), Scripted::loading(32));
    let completions = Stack::new(&a, &b).run(|step| match step {
        1 | 2 => a.report("a", Outcome::Loaded),
        3 => b.report("a", Outcome::Saved),
        4 => b.report("stranger", Outcome::Loaded),
        7 | 8 => b.report("a", Outcome::Loaded),
        _ => {}
    });
    assert_eq!(completions, [(7, Outcome::Loaded)]);
}

/// vllm-project/vllm#53049.
#[test]
fn a_slow_child_keeps_an_ended_requests_blocks_until_it_writes_no_more() {
    let (mut pair, gate) = (Pair::stacked(Setup::dense(1)), Gate::new());
    pair.warm(0..32);
    pair.mock.next_read(Script::new().copy(64).wait(&gate).ignoring_cancel());
    let request = pair.prefill("a", 0..100);
    pair.decode.submit(request);
    pair.decode
        .step_until(|host| gate.arrivals() == 1 && host.stat("offload", metric::LOADED_BYTES) > 0);
    pair.decode.abort("a");
    (0..20).for_each(|_| pair.decode.step());
    assert_eq!(pair.decode.stage("a"), Stage::Loading);
    gate.open();
    pair.settle();
    assert_eq!(pair.decode.served("a").outcomes.len(), 1);
}

/// vllm-project/vllm#18246.
#[test]
fn two_saving_children_free_once_when_the_slower_has() {
    let (a, b) = (Scripted::saving(), Scripted::saving());
    let mut stack = Stack::new(&a, &b);
    assert_eq!(stack.finish(Finish::ran_to_end(&[vec![1, 2, 3, 4]], 64)), Blocks::AfterSave);
    let completions = stack.run(|step| match step {
        2 => b.report("a", Outcome::Saved),
        5 => a.report("a", Outcome::Saved),
        _ => {}
    });
    assert_eq!(completions, [(5, Outcome::Saved)]);
}

/// vllm-project/vllm#33377.
#[test]
fn an_abort_during_a_save_with_a_step_in_flight_frees_once() {
    let (a, b) = (Scripted::saving(), Scripted::default());
    let mut stack = Stack::new(&a, &b);
    let completed = [vec![1, 2, 3, 4]];
    assert_eq!(stack.finish(Finish::ran_to_end(&completed, 64)), Blocks::AfterSave);
    let in_flight = stack.scheduler.build_step().unwrap();
    assert_eq!(stack.finish(Finish::aborted()), Blocks::AfterSave);
    assert_eq!(stack.deliver(&in_flight), []);
    assert_eq!(stack.finish(Finish::ran_to_end(&completed, 64)), Blocks::AfterSave);
    let completions = stack.run(|step| {
        if step == 2 {
            a.report("a", Outcome::Saved);
        }
    });
    assert_eq!(completions, [(2, Outcome::Saved)]);
}

#[test]
fn an_abort_while_loading_gets_one_completion_in_all_even_if_another_child_saves() {
    let (a, b) = (Scripted::loading(16), Scripted::saving());
    let mut stack = Stack::new(&a, &b);
    assert_eq!(stack.step(), []);
    assert_eq!(stack.finish(Finish::aborted()), Blocks::AfterLoad);
    let completions = stack.run(|step| match step {
        2 => a.report("a", Outcome::Loaded),
        4 => b.report("a", Outcome::Saved),
        _ => {}
    });
    assert_eq!(completions, [(4, Outcome::Loaded)]);
}

/// vllm-project/vllm#43226. The host panics at any completion for a request that it does not hold.
#[test]
fn aborting_256_requests_at_random_points_completes_only_those_that_are_held() {
    let mut setup = Setup::dense(2);
    setup.pool_blocks = 2048;
    let (mut pair, mut random) = (Pair::stacked(setup), fastrand::Rng::with_seed(43226));
    pair.warm(0..32);
    let text = |number: u32| (0..32).chain(number * 100..number * 100 + 20);
    for number in 0..256 {
        pair.prefill.submit(Prompt::new(format!("{number}"), text(number)).for_remote_decode());
    }
    pair.prefill.step_until(|host| host.stage("255") == Stage::Held);

    let mut stages = Vec::new();
    for number in 0..256 {
        let id = format!("{number}");
        let params = pair.prefill.served(&id).handoff();
        pair.decode.submit(Prompt::new(&id, text(number)).params(params).generating(20));
        let computed = random.u32(..20);
        match random.u8(..3) {
            0 => (0..random.u8(..2)).for_each(|_| pair.decode.step()),
            1 => pair.decode.step_until(|host| host.stage(&id) != Stage::Waiting),
            _ => pair.decode.step_until(|host| host.served(&id).computed_tokens > computed),
        }
        stages.push(pair.decode.stage(&id));
        pair.decode.abort(&id);
    }
    pair.settle();
    assert!([Stage::Waiting, Stage::Loading, Stage::Running].iter().all(|s| stages.contains(s)));
}

//! What every connector must do, alone and inside a [`MultiConnector`].
//!
//! Each case first serves a prompt as prefill would, and then sends it again with the params that
//! came back. So it suits a store, a transfer that takes both roles, and any stack of them.
//! [`connector_conformance!`](crate::connector_conformance) makes a test of each case.

use std::ops::Range;

use serde_json::json;

use super::{Host, Prompt, Setup, Stage};
use crate::{Connector, MultiConnector, Outcome, Params, REMOTE_PREFILL_KEY, TICKET_KEY};

/// Defines a `#[test]` for each conformance case of a [`Subject`], which is evaluated in each.
///
/// ```no_run
/// use kvferry_connectors::OffloadConnector;
/// use kvferry_connectors::testing::conformance::Subject;
///
/// kvferry_connectors::connector_conformance!(Subject::new(|| {
///     Box::new(OffloadConnector::new("1MiB".parse().unwrap()))
/// }));
/// ```
#[macro_export]
macro_rules! connector_conformance {
    ($subject:expr) => {
        $crate::connector_conformance!($subject;
            supplies_what_it_was_given
            supplies_nothing_for_another_prompt
            loads_beside_a_local_hit
            lets_go_when_the_host_wants_nothing
            ends_a_load_that_the_host_cuts_short
            completes_once_wherever_an_abort_falls
            stays_right_under_preemption
            completes_once_across_a_sleep
            takes_any_params
        );
    };
    ($subject:expr; $($case:ident)*) => {$(
        #[test]
        fn $case() {
            $subject.run($crate::testing::conformance::$case);
        }
    )*};
}

/// A connector under test.
pub struct Subject {
    build: Box<dyn Fn() -> Box<dyn Connector>>,
    setups: Vec<Setup>,
}

impl Subject {
    /// Tests what `build` makes on a dense cache of one rank and a hybrid one of two.
    pub fn new(build: impl Fn() -> Box<dyn Connector> + 'static) -> Self {
        Self { build: Box::new(build), setups: vec![Setup::dense(1), Setup::hybrid(2)] }
    }

    /// Tests it on these hosts instead.
    #[must_use]
    pub fn on(self, setups: Vec<Setup>) -> Self {
        Self { setups, ..self }
    }

    /// Runs a case on each host, with the connector alone and then nested in two composers, and
    /// checks that nothing is left.
    pub fn run(&self, case: fn(&mut Host)) {
        let wrap = |child| -> Box<dyn Connector> { Box::new(MultiConnector::new(vec![child])) };
        for setup in &self.setups {
            for connector in [(self.build)(), wrap(wrap((self.build)()))] {
                println!("`{}` on {setup:?}", connector.name());
                let mut host = Host::start(&*connector, setup.clone()).expect("it starts");
                case(&mut host);
                host.settle();
            }
        }
    }
}

/// Some whole blocks and a part of one, unlike those of any other `round`.
fn text(round: u32) -> Range<u32> {
    round * 1000..round * 1000 + 70
}

/// Serves a text, and gives a request that the connector can then supply.
fn prime(host: &mut Host, round: u32) -> Prompt {
    let first = host.serve(Prompt::new(format!("first{round}"), text(round)).for_remote_decode());
    host.wait_for_saves();
    Prompt::new(format!("second{round}"), text(round)).params(first.handoff())
}

/// What it was given comes back, byte for byte, with one completion.
#[doc(hidden)]
pub fn supplies_what_it_was_given(host: &mut Host) {
    let again = prime(host, 0).generating(3);
    let served = host.serve(again);
    assert!(served.loaded_tokens() >= 64, "{served:?}");
    assert_eq!(served.loaded_tokens() + served.computed_tokens, 73);
    assert_eq!(served.outcomes, [Outcome::Loaded]);
}

/// A request with another's params gets nothing, and spoils nothing for their owner.
#[doc(hidden)]
pub fn supplies_nothing_for_another_prompt(host: &mut Host) {
    let again = prime(host, 0);
    let stranger = host.serve(Prompt::new("stranger", text(1)).params(again.params.clone()));
    assert_eq!((stranger.computed_tokens, stranger.outcomes), (70, vec![]));
    assert!(host.serve(again).loaded_tokens() >= 64);
}

/// It supplies only what the host lacks, whether or not the groups' hits agree.
#[doc(hidden)]
pub fn loads_beside_a_local_hit(host: &mut Host) {
    for (round, have) in [[32, 32, 32], [48, 0, 16]].into_iter().enumerate() {
        let again = prime(host, round as u32).having(have);
        let served = host.serve(again);
        assert_eq!(have[0] + served.loaded_tokens() + served.computed_tokens, 70);
        assert!(served.computed_tokens <= 6, "{served:?}");
    }
}

/// A request that loads nothing gets no completion, and what was kept for it is let go.
#[doc(hidden)]
pub fn lets_go_when_the_host_wants_nothing(host: &mut Host) {
    let declining = prime(host, 0).loading_at_most(0);
    assert_eq!(host.serve(declining).outcomes, []);
    let full_hit = prime(host, 1).having([70; 3]);
    assert_eq!(host.serve(full_hit).outcomes, []);
}

/// A host may take fewer tokens than were offered. The load is then right, or it fails.
#[doc(hidden)]
pub fn ends_a_load_that_the_host_cuts_short(host: &mut Host) {
    for tokens in [32, 41] {
        let again = prime(host, tokens).loading_at_most(tokens);
        let served = host.serve(again);
        assert!(!served.outcomes.is_empty());
        assert_eq!(served.loaded_tokens() + served.computed_tokens, 70);
    }
}

/// A request that is aborted, even twice, at any step gets at most one completion after that.
#[doc(hidden)]
pub fn completes_once_wherever_an_abort_falls(host: &mut Host) {
    let abort_twice = |host: &mut Host, id: &str| {
        let (stage, before) = (host.stage(id), host.served(id).outcomes.len());
        (0..2).for_each(|_| host.abort(id));
        host.step_until(|host| host.stage(id) == Stage::Gone);
        let after = host.served(id).outcomes.len() - before;
        assert!(after == 1 || (after == 0 && stage != Stage::Loading), "{after} from {stage:?}");
    };
    for steps in 0..5 {
        let id = format!("prefill{steps}");
        host.submit(Prompt::new(&id, text(100 + steps)).for_remote_decode());
        (0..steps).for_each(|_| host.step());
        abort_twice(host, &id);
    }
    for (round, stage) in [Stage::Waiting, Stage::Loading, Stage::Running].into_iter().enumerate() {
        let again = prime(host, round as u32).generating(40);
        let id = again.id.clone();
        host.submit(again);
        host.step_until(|host| host.stage(&id) == stage || !host.served(&id).outcomes.is_empty());
        abort_twice(host, &id);
    }
}

/// Blocks that a preemption hands to another request are neither stored nor offered.
#[doc(hidden)]
pub fn stays_right_under_preemption(host: &mut Host) {
    host.submit(Prompt::new("first", text(0)).for_remote_decode());
    for round in 1..3 {
        host.step();
        host.preempt("first");
        host.submit(Prompt::new(format!("another{round}"), text(round)));
    }
    host.step_until(|host| host.served("first").params.is_some());
    host.wait_for_saves();

    host.submit(
        Prompt::new("second", text(0)).params(host.served("first").handoff()).generating(30),
    );
    host.step_until(|host| host.served("second").computed_tokens > 20);
    assert!(host.served("second").loaded_tokens() >= 64);
    host.preempt("second");
}

/// Work that a deregistration cuts off still completes once, and the connector works afterwards.
#[doc(hidden)]
pub fn completes_once_across_a_sleep(host: &mut Host) {
    let again = prime(host, 0).generating(5);
    host.submit(again);
    host.step_until(|host| host.stage("second0") != Stage::Waiting);
    host.sleep_and_wake();
    host.settle();
    let again = prime(host, 1);
    assert!(host.serve(again).loaded_tokens() >= 64);
}

/// Whatever a client sends, its request is computed.
#[doc(hidden)]
pub fn takes_any_params(host: &mut Host) {
    let junk = [json!(null), json!(-1.5), json!(""), json!("\u{0}é".repeat(500)), json!([{}])];
    for (round, value) in junk.into_iter().enumerate() {
        let mut params = Params::from_iter([(REMOTE_PREFILL_KEY.into(), true.into())]);
        params.extend([TICKET_KEY, "do_remote_decode", ""].map(|key| (key.into(), value.clone())));
        let others = ["remote_host", "remote_port", "transfer_id", "remote_prefiller"];
        params.extend(others.map(|key| (key.into(), value.clone())));
        let served = host.serve(Prompt::new(format!("{round}"), text(round as u32)).params(params));
        assert_eq!((served.computed_tokens, served.outcomes), (70, vec![]));
    }
}

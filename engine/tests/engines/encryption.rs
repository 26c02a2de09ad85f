//! Which transports an instance uses under `encrypt`.

use std::sync::Arc;

use kvferry_engine::config::Secret;
use kvferry_engine::transport::{
    Context, Transport, TransportError, TransportFactory, TransportRegistry,
};
use kvferry_engine::{ErrorKind, Role, telemetry};
use kvferry_mock::Mock;

use crate::rig::Rig;

struct Protected(Mock);

impl TransportFactory for Protected {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError> {
        self.0.start(context)
    }

    fn protects_payload(&self) -> bool {
        true
    }
}

/// It prefers `clear`, which says nothing of its protection, to `safe`, and allows no fallback.
fn rig() -> Rig {
    let mut rig = Rig::over(Mock::new().named("clear"));
    let safe = Protected(Mock::new().named("safe"));
    rig.transports = TransportRegistry::default().with(rig.mock.clone()).with(safe);
    rig.with(|config| {
        config.secret = Some(Secret::new("a secret of sixteen bytes or more"));
        (config.transports, config.allow_fallback) = (vec!["clear".into(), "safe".into()], false);
    })
}

#[test]
fn either_ends_demand_rules_a_clear_transport_out_unless_that_end_trusts_the_fabric() {
    let (plain, strict, trusting) = ((false, false), (true, false), (true, true));
    for (producer, consumer, expected) in [
        (plain, plain, "clear"),
        (strict, plain, "safe"),
        (plain, strict, "safe"),
        (strict, trusting, "safe"),
        (trusting, strict, "safe"),
        (trusting, trusting, "clear"),
    ] {
        let rig = rig();
        let [prefill, decode] = [producer, consumer]
            .map(|keys| rig.with(|it| (it.encrypt, it.trusted_fabric) = keys).solo());
        assert_eq!(decode.load(&prefill.hold(&[1], 1), &[2]).unwrap(), expected);
        assert_eq!(rig.mock.reads().is_empty(), expected == "safe");
        for node in [prefill, decode] {
            assert_eq!(node.counter(telemetry::FALLBACKS, &[("transport", "clear")]), 0);
        }
    }
}

#[test]
fn a_consumer_with_only_a_clear_transport_is_told_of_the_producers_demand() {
    let rig = rig();
    let prefill = rig.with(|config| config.encrypt = true).solo();
    let decode = rig.with(|config| config.transports.truncate(1)).solo();
    let error = decode.load(&prefill.hold(&[1], 1), &[2]).unwrap_err().to_string();
    assert!(error.contains("`encrypt` is set without `trusted_fabric` at the producer"), "{error}");
    let report = &prefill.transports()[0];
    assert!(!report.usable && report.reason.contains("does not encrypt"), "{report:?}");
}

#[test]
fn a_demand_without_a_secret_or_a_transport_for_it_is_refused_at_the_start() {
    let rig = rig().with(|config| config.encrypt = true);
    for (rig, words) in [
        (rig.with(|it| (it.secret, it.insecure) = (None, true)), "`encrypt` needs a shared secret"),
        (rig.with(|it| it.transports.truncate(1)), "nothing in `transports` (clear) encrypts"),
    ] {
        for role in [Role::Solo, Role::Scheduler { ranks: 1 }] {
            let error = rig.start(role).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

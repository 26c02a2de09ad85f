//! Each module runs with its own `UCX_TLS`.

use serde_json::json;

use crate::rig::Fabric;

fn fabric(allow_emulation: bool, tokens: u32, restarts: u64) -> Fabric {
    Fabric { name: "ucx", options: json!({ "allow_emulation": allow_emulation }), tokens, restarts }
}

/// `UCX_TLS=cma,tcp`.
mod cma {
    use kvferry::model::Arrangement;

    use super::fabric;
    use crate::rig::{Instance, Remote};

    crate::handoffs::cases!(fabric(false, 250, 100));

    #[test]
    fn a_peer_without_the_fast_lane_is_a_counted_fallback_or_a_refusal() {
        let (ours, theirs) = (fabric(false, 250, 0), fabric(true, 250, 0));
        let mut producer =
            Remote::start_with(&theirs.settings_with_tcp_behind(), 250, &[("UCX_TLS", "tcp")]);
        let start = |settings| Instance::start(&settings, Arrangement::default(), ours.tokens);

        let lenient = start(ours.settings_with_tcp_behind());
        lenient.pull(&producer.offer(1), 1, "tcp");
        assert_eq!(lenient.fallbacks_from("ucx"), 1);

        let strict = start(ours.settings());
        strict.begin_pull(&producer.offer(2));
        let refusal = strict.outcomes().remove(0).unwrap_err();
        assert!(refusal.to_string().contains("emulated"), "{refusal}");
    }
}

/// `UCX_TLS=tcp`.
mod tcp {
    crate::handoffs::cases!(super::fabric(true, 250, 20));
}

/// `UCX_TLS=rc_verbs,ud_verbs`, in the guest.
mod rc {
    crate::handoffs::cases!(
        super::fabric(false, 32, 2);
        a_consumer_survives_producers_that_die_and_come_back
        a_cache_that_is_remapped_between_two_pulls_is_read_anew
    );
}

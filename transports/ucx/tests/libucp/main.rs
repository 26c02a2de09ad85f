//! Real UCX. It reads its settings from the environment, so each module runs in a process of its
//! own: `host` with none, `cma` and `tcp` with `UCX_TLS`, and `rc` in the guest of `tests/softroce`.

mod forged;
mod host;

use std::time::Duration;

use kvferry_engine::testing::conformance::{Pair, Side, Subject, contiguous};
use kvferry_ucx::Ucx;
use serde_json::json;

fn assert_path(subject: &Subject, expected: &str) {
    subject.run(async {
        let pair = Pair::start(subject, &[8192, 0]).await;
        assert_eq!(pair.link.connection.path().as_deref(), Some(expected));
        pair.read_and_check(&contiguous(0, 0, 8192), "beside an empty region").await;
        pair.close().await;
    });
}

/// As with packing, where each side registers its slots beside its cache.
fn assert_two_registrations_work(subject: &Subject) {
    const BYTES: u64 = 256 << 10;
    subject.run(async {
        let cache = Pair::start(subject, &[BYTES]).await;
        let beside = |first: &Side, seed| {
            let mut second = Side::start(subject, &[BYTES], seed);
            second.endpoint = first.transport.register(&second.regions).unwrap();
            second
        };
        let (producer, consumer) = (beside(&cache.producer, 3), beside(&cache.consumer, 4));
        let slots = Pair { link: consumer.connect(&producer).await, producer, consumer };
        let all = contiguous(0, 0, BYTES);
        tokio::join!(cache.read_and_check(&all, "the cache"), slots.read_and_check(&all, "slots"));
        slots.close().await;
        cache.read_and_check(&contiguous(1, 0, BYTES - 1), "after the other has closed").await;
        cache.close().await;
    });
}

mod cma {
    use super::*;

    fn subject() -> Subject {
        Subject::new(Ucx).large_bytes(32 << 20)
    }

    kvferry_engine::conformance!(subject());

    #[test]
    fn a_forged_address_or_key_is_refused_by_name() {
        forged::assert_refused_by_name(&subject());
    }

    #[test]
    fn the_path_names_the_lane() {
        assert_path(&subject(), "cma/memory");
    }

    #[test]
    fn two_registrations_reach_one_peer_at_once() {
        assert_two_registrations_work(&subject());
    }
}

mod tcp {
    use kvferry_engine::transport::{Read, TransportError};

    use super::*;

    fn subject() -> Subject {
        Subject::new(Ucx).options(json!({ "allow_emulation": true })).large_bytes(16 << 20)
    }

    kvferry_engine::conformance!(subject());

    #[test]
    fn a_forged_address_or_key_is_refused_by_name() {
        forged::assert_refused_by_name(&subject());
    }

    #[test]
    fn the_path_owns_up_to_emulation_and_keeps_to_the_engines_interface() {
        assert_path(&subject(), "emulated over tcp/lo");
    }

    #[test]
    fn a_producer_outlives_consumers_that_hang_up_in_mid_read() {
        let subject = subject();
        subject.run(async {
            let mut pair = Pair::start(&subject, &[16 << 20]).await;
            for _ in 0..20 {
                let (read, mut fence) = Read::new(pair.link.grant, contiguous(0, 0, 16 << 20));
                let moment = Duration::from_millis(1);
                let _ = tokio::time::timeout(moment, pair.link.connection.read(read)).await;
                pair.reconnect().await;
                fence.wait().await;
            }
            pair.read_and_check(&contiguous(0, 0, 8192), "after the hang-ups").await;
            pair.close().await;
        });
    }

    #[test]
    fn a_ucx_with_only_tcp_is_unusable_unless_emulation_is_allowed() {
        let Err(TransportError::Unusable(reason)) = Subject::new(Ucx).start() else {
            panic!("it must leave the pulls to the tcp transport");
        };
        assert!(reason.contains("only tcp") && reason.contains("allow_emulation"), "{reason}");
    }
}

mod rc {
    use super::*;

    fn subject() -> Subject {
        Subject::new(Ucx).large_bytes(2 << 20).patience(Duration::from_secs(240))
    }

    kvferry_engine::conformance!(subject());

    #[test]
    fn a_forged_address_or_key_is_refused_by_name() {
        forged::assert_refused_by_name(&subject());
    }

    #[test]
    fn the_path_names_the_lane() {
        assert_path(&subject(), "rc_verbs/rxe0:1");
    }

    #[test]
    fn two_registrations_reach_one_peer_at_once() {
        assert_two_registrations_work(&subject());
    }
}

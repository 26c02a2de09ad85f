//! Only the first claims wait for a producer that has hung.

use std::time::Duration;

use kvferry_engine::telemetry::LINKS;
use kvferry_engine::{ErrorKind, ReleaseCause};

use crate::rig::*;

#[test]
fn later_claims_fail_at_once_until_a_probe_finds_the_producer_again() {
    let rig = Rig::new().with(|config| config.peer_timeout = Duration::from_secs(2));
    let (prefill, decode) = (rig.with(|config| config.lease = PATIENCE * 2).solo(), rig.solo());
    let tickets = [1, 2, 3].map(|block| prefill.hold(&[block], block as u8));
    rig.network.freeze(prefill.address());
    for (ticket, is_first) in [(&tickets[0], true), (&tickets[1], false)] {
        claim(&decode, ticket);
        let error = claimed(&decode).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        assert_eq!(error.to_string().contains("still not answering"), !is_first, "{error}");
    }

    rig.network.thaw(prefill.address());
    eventually("a probe has got through", || decode.counter(LINKS, &[]) > 0);
    decode.load(&tickets[2], &[5]).unwrap();
    assert!(decode.holds(&[5], 3));
    while released(&prefill) != ReleaseCause::Read {}
}

//! This transport's protocol, as it was recorded. Released peers speak exactly this, so a
//! failure here calls for a new version, never for a new recording.

use base64::prelude::*;

use crate::pack::Keyed;
use crate::wire::{
    Address, Hello, Join, Listed, Memory, Message, Ports, Request, Welcome, decode, encode,
};

const HELLO: &str = include_str!("../tests/wire-v1/hello.txt");
const WELCOME: &str = include_str!("../tests/wire-v1/welcome.txt");
const ASK_FOR_PORTS: &str = include_str!("../tests/wire-v2/ask-for-ports.txt");
const PORTS: &str = include_str!("../tests/wire-v2/ports.txt");
const JOIN: &str = include_str!("../tests/wire-v2/join.txt");

fn assert_recorded<T: Message>(message: T, recording: &str) {
    let recorded = BASE64_STANDARD.decode(recording.trim()).unwrap();
    for message in [message, decode(&recorded).unwrap()] {
        assert_eq!(encode(&message).unwrap(), recorded);
    }
}

fn address() -> Address {
    let address = Address {
        ethernet: true,
        lid: 300,
        gid: "::ffff:192.0.2.1".parse().unwrap(),
        needs_grh: false,
        mtu_bytes: 4096,
        responder_reads: 16,
        queue_pairs: vec![17, 0xab_cdef],
    };
    assert_eq!(address.check(), Ok(()));
    address
}

#[test]
fn the_hello_has_its_recorded_encoding() {
    assert_recorded(Hello { address: address(), first_packet: 0x12_3456 }, HELLO);
}

#[test]
fn the_welcome_has_its_recorded_encoding() {
    let regions = vec![Keyed { address: 0x7f00_0000_0000, key: 0x89ab_cdef }, Keyed::default()];
    assert_recorded(Welcome { address: address(), regions }, WELCOME);
}

#[test]
fn the_list_of_ports_has_its_recorded_encoding() {
    assert_recorded(Request::Ports, ASK_FOR_PORTS);
    let (name, gid) = ("mlx5_3:1".into(), address().gid);
    assert_recorded(Ports(vec![Listed { id: 3, name, distance: 2, ethernet: true, gid }]), PORTS);
}

#[test]
fn the_join_has_its_recorded_encoding() {
    let hello = Hello { address: address(), first_packet: 0x12_3456 };
    let join = Join { port: 3, memory: Memory::Beacon, link: 300, kept: vec![7, 300], hello };
    assert_recorded(Request::Join(join), JOIN);
}

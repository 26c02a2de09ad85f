//! The exchanges over the control link.
//!
//! Version 1 has one, which joins two sets of queue pairs on the ports that each side prefers. In
//! version 2 the consumer asks for the producer's ports, and joins as many pairs as it likes.

use std::net::Ipv6Addr;

use kvferry_engine::transport::{Producer, TransportError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::options::MAX_QUEUE_PAIRS;
use crate::pack::Keyed;

/// Ports that one side lists.
pub(crate) const MAX_PORTS: usize = 16;
/// Sets of queue pairs that a producer keeps for one consumer: eight ports, each tried with eight.
pub(crate) const MAX_LINKS: usize = 64;
/// A device's name as libibverbs bounds it, and a port's number.
const MAX_NAME_BYTES: usize = 64 + ":255".len();

/// Queue pairs and packets are numbered below this.
pub(crate) const NUMBERS: u32 = 1 << 24;

/// One side's port and queue pairs.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Address {
    pub ethernet: bool,
    pub lid: u16,
    pub gid: Ipv6Addr,
    pub needs_grh: bool,
    pub mtu_bytes: u32,
    pub responder_reads: u8,
    pub queue_pairs: Vec<u32>,
}

/// The consumer asks for queue pairs. They replace any that it had.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub address: Address,
    /// Random, so that packets of earlier queue pairs with the same numbers are dropped.
    pub first_packet: u32,
}

/// The producer's queue pairs, and a key for each of its regions.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub address: Address,
    pub regions: Vec<Keyed>,
}

/// What a consumer of version 2 sends.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answered with [`Ports`].
    Ports,
    /// Answered with a [`Welcome`].
    Join(Join),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Join {
    /// The producer's, by its id.
    pub port: u8,
    pub memory: Memory,
    /// The consumer's number for these queue pairs. They replace any that had it.
    pub link: u64,
    /// The links that the consumer still has. The other earlier ones are ended.
    pub kept: Vec<u64>,
    pub hello: Hello,
}

/// What a link reads.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Memory {
    Cache,
    /// A byte that holds nothing, and shows only whether two ports connect.
    Beacon,
}

impl Memory {
    pub const BEACON_BYTES: u64 = 1;
}

/// A producer's ports, the nearest first.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Ports(pub Vec<Listed>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub id: u8,
    pub name: String,
    /// From the cache. The nearest have 0.
    pub distance: u8,
    pub ethernet: bool,
    pub gid: Ipv6Addr,
}

/// It is sent after the version that brought it.
pub(crate) trait Message: Serialize + DeserializeOwned {
    const VERSION: u8;
}

impl Message for Hello {
    const VERSION: u8 = 1;
}

impl Message for Welcome {
    const VERSION: u8 = 1;
}

impl Message for Request {
    const VERSION: u8 = 2;
}

impl Message for Ports {
    const VERSION: u8 = 2;
}

/// Stands for the port that the first release would choose. No listed port has this id.
pub(crate) const CUSTOMARY_PORT: u8 = u8::MAX;

impl Request {
    /// Takes either version, and checks it.
    pub fn decode(bytes: &[u8]) -> Result<Self, TransportError> {
        let request = if bytes.first() == Some(&Hello::VERSION) {
            let (memory, hello) = (Memory::Cache, decode(bytes)?);
            Self::Join(Join {
                port: CUSTOMARY_PORT,
                memory,
                link: u64::MAX,
                kept: Vec::new(),
                hello,
            })
        } else {
            decode(bytes)?
        };
        if let Self::Join(Join { hello, kept, .. }) = &request {
            hello.address.check()?;
            if kept.len() > MAX_PORTS * MAX_PORTS {
                return Err(malformed("it has more links than there are pairs of ports"));
            }
        }
        Ok(request)
    }
}

impl Ports {
    pub fn check(&self) -> Result<(), TransportError> {
        let is_valid = |(index, port): (usize, &Listed)| {
            (1..=MAX_NAME_BYTES).contains(&port.name.len())
                && port.name.bytes().all(|byte| byte.is_ascii_graphic())
                && self.0[..index].iter().all(|it| it.id != port.id && it.name != port.name)
        };
        let valid = self.0.len() <= MAX_PORTS
            && self.0.first().is_some_and(|port| port.distance == 0)
            && self.0.iter().enumerate().all(is_valid);
        valid.then_some(()).ok_or_else(|| malformed("its list of ports is impossible"))
    }
}

impl Address {
    pub fn check(&self) -> Result<(), TransportError> {
        let valid = (1..=MAX_QUEUE_PAIRS).contains(&self.queue_pairs.len())
            && self.queue_pairs.iter().all(|&number| number < NUMBERS)
            && [256, 512, 1024, 2048, 4096].contains(&self.mtu_bytes)
            && self.responder_reads > 0;
        valid.then_some(()).ok_or_else(|| malformed("its address is out of range"))
    }
}

impl Welcome {
    pub fn check(&self, queue_pairs: usize, region_lens: &[u64]) -> Result<(), TransportError> {
        self.address.check()?;
        let fits = |(region, len): (&Keyed, &u64)| region.address.checked_add(*len).is_some();
        let valid = self.address.queue_pairs.len() == queue_pairs
            && self.regions.len() == region_lens.len()
            && self.regions.iter().zip(region_lens).all(fits);
        let mismatch = || malformed("it does not match its regions or our queue pairs");
        valid.then_some(()).ok_or_else(mismatch)
    }
}

pub(crate) fn encode<T: Message>(message: &T) -> Result<Vec<u8>, TransportError> {
    postcard::to_extend(message, vec![T::VERSION]).map_err(TransportError::failed)
}

pub(crate) fn decode<T: Message>(bytes: &[u8]) -> Result<T, TransportError> {
    match bytes {
        [version, body @ ..] if *version == T::VERSION => {
            postcard::from_bytes(body).map_err(malformed)
        }
        _ => Err(malformed("it is of another version")),
    }
}

pub(crate) async fn call<T: Message>(
    producer: &Producer,
    request: &impl Message,
) -> Result<T, TransportError> {
    decode(&producer.service.call(encode(request)?).await?)
}

pub(crate) fn malformed(cause: impl std::fmt::Display) -> TransportError {
    TransportError::Failed(format!("the peer's verbs handshake is malformed: {cause}"))
}

/// Gives any bytes to each parser of a peer's input. It panics only on a fault of kvferry's.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    let _ = Request::decode(bytes);
    let _ = decode(bytes).and_then(|ports: Ports| ports.check());
    let _ = decode(bytes).and_then(|welcome: Welcome| welcome.check(2, &[4096, 0]));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_impossible_list_of_ports_is_refused() {
        let gid = Ipv6Addr::UNSPECIFIED;
        let port =
            |id| Listed { id, name: format!("mlx5_{id}:1"), distance: 0, ethernet: true, gid };
        let named = |name: &str| Listed { name: name.into(), ..port(1) };
        assert_eq!(Ports((0..16).map(port).collect()).check(), Ok(()));
        for ports in [
            Vec::new(),
            (0..17).map(port).collect(),
            vec![Listed { distance: 1, ..port(0) }],
            vec![port(0), Listed { id: 0, ..port(1) }],
            vec![port(0), named("mlx5_0:1")],
            vec![named("")],
            vec![named("two\nlines")],
            vec![named(&"x".repeat(69))],
        ] {
            assert!(Ports(ports.clone()).check().is_err(), "{ports:?}");
        }
    }
}

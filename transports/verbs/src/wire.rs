//! The one exchange over the control link, which joins two sets of queue pairs.

use std::net::Ipv6Addr;

use kvferry_engine::transport::TransportError;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::options::MAX_QUEUE_PAIRS;
use crate::pack::Keyed;

const VERSION: u8 = 1;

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

pub(crate) fn encode(message: &impl Serialize) -> Result<Vec<u8>, TransportError> {
    postcard::to_extend(message, vec![VERSION])
        .map_err(|cause| TransportError::Failed(cause.to_string()))
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, TransportError> {
    match bytes {
        [VERSION, body @ ..] => postcard::from_bytes(body).map_err(malformed),
        _ => Err(malformed("it is of another version")),
    }
}

pub(crate) fn malformed(cause: impl std::fmt::Display) -> TransportError {
    TransportError::Failed(format!("the peer's verbs handshake is malformed: {cause}"))
}

/// Gives any bytes to each parser of a peer's input. It panics only on a fault of kvferry's.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    let _ = decode(bytes).and_then(|hello: Hello| hello.address.check());
    let _ = decode(bytes).and_then(|welcome: Welcome| welcome.check(2, &[4096, 0]));
}

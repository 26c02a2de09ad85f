//! What is said over the control link, and on a stream.
//!
//! A stream starts with the two halves of a [`Token`]. Then the consumer sends [`Request`]s, each
//! behind its length, and the producer answers them in order: exactly the bytes asked for, then one
//! [`Status`]. A read that cannot be served is padded with zeros, so that the stream stays usable.

use std::io;

use kvferry_engine::transfer::{ChunkSize, Transfer};
use kvferry_engine::transport::GrantId;
use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u32 = 1;
/// Streams of one connection. Each costs the producer a descriptor and a request's buffer.
pub(crate) const MAX_STREAMS: usize = 128;
/// A connection's last streams, and at most half of them, are kept for reads of at most one chunk's
/// bytes, which so never queue behind a long read's bytes in the kernel's buffers.
pub(crate) const EXPRESS_STREAMS: usize = 2;
/// Cards at each end. Every pair of them may be dialled at once.
pub(crate) const MAX_RAILS: usize = 16;
/// Streams for long reads on one of those pairs.
pub(crate) const MAX_RAIL_STREAMS: usize = 16;
/// Payload of one request. It bounds the work, and the padding, that a peer can ask for at once.
pub(crate) const CHUNK_BYTES: u64 = 4 << 20;
/// What a consumer asks for at once. Tiny pieces keep a thread from its other streams for well under
/// a millisecond, and the request fits even if each page is a batch of the longest encoding.
pub(crate) const CHUNK: ChunkSize =
    ChunkSize { bytes: CHUNK_BYTES, runs: 16 << 10, pages: 2 << 10 };
/// One encoded request.
pub(crate) const REQUEST_BYTES: usize = 256 << 10;
pub(crate) const LENGTH_BYTES: usize = size_of::<u32>();

/// Asks, over the control link, for the tokens of a connection.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub version: u32,
    pub streams: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub port: u16,
    pub tokens: Vec<Token>,
}

pub(crate) type Key = [u8; 16];

/// Opens one stream, once. Each end shows the other that it is the peer on the control link.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Token {
    pub consumer: Key,
    pub producer: Key,
}

impl Token {
    pub fn random() -> Result<Self, getrandom::Error> {
        let mut keys = [Key::default(); 2];
        getrandom::fill(keys.as_flattened_mut())?;
        Ok(Self { consumer: keys[0], producer: keys[1] })
    }
}

#[derive(Deserialize)]
pub(crate) struct Request {
    pub grant: GrantId,
    pub transfer: Transfer,
}

impl Request {
    /// The frame that asks for `transfer`, unless it would be too long.
    pub fn encode(grant: GrantId, transfer: &Transfer) -> Option<Vec<u8>> {
        let mut frame = postcard::to_extend(&(grant, transfer), vec![0; LENGTH_BYTES]).ok()?;
        let len = frame.len() - LENGTH_BYTES;
        frame[..LENGTH_BYTES].copy_from_slice(&(len as u32).to_le_bytes());
        (len <= REQUEST_BYTES).then_some(frame)
    }

    /// Takes the first request out of `received`, if all of it is there.
    pub fn take(received: &mut Vec<u8>) -> io::Result<Option<Self>> {
        let Some(len) = Self::length(received)? else { return Ok(None) };
        let Some(body) = received[LENGTH_BYTES..].get(..len) else { return Ok(None) };
        let request = Self::decode(body)?;
        received.drain(..LENGTH_BYTES + len);
        Ok(Some(request))
    }

    /// The length that a frame starts with, if all of that is there.
    pub fn length(frame: &[u8]) -> io::Result<Option<usize>> {
        match frame.first_chunk().map(|len| u32::from_le_bytes(*len) as usize) {
            Some(len) if len > REQUEST_BYTES => {
                Err(invalid(format!("a request has {len} bytes; the limit is {REQUEST_BYTES}")))
            }
            len => Ok(len),
        }
    }

    pub fn decode(body: &[u8]) -> io::Result<Self> {
        let request: Self = postcard::from_bytes(body)
            .map_err(|cause| invalid(format!("a request is malformed: {cause}")))?;
        // An empty batch could still have endless runs to walk.
        if request.transfer.bytes() > CHUNK_BYTES
            || request.transfer.batches.iter().any(|batch| batch.bytes() == 0)
        {
            return Err(invalid(format!("a request must be for 1 to {CHUNK_BYTES} bytes")));
        }
        Ok(request)
    }
}

/// Whether the payload before it is the hold's. None is zero, so padding is never taken for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Status {
    Served = b'S',
    GrantEnded = b'E',
    NotHeld = b'N',
}

impl Status {
    pub fn decode(byte: u8) -> io::Result<Self> {
        let all = [Self::Served, Self::GrantEnded, Self::NotHeld];
        let status = all.into_iter().find(|status| *status as u8 == byte);
        status.ok_or_else(|| invalid(format!("the producer sent the unknown status {byte}")))
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

#[cfg(test)]
mod tests {
    use kvferry_engine::transfer::{Axis, Batch, Ends, Location, Shape};

    use super::*;

    #[test]
    fn the_longest_encoding_of_a_chunk_fits_in_a_request() {
        let at = Location { region: u32::MAX, offset: u64::MAX };
        let far = Ends { source: u64::MAX, target: u64::MAX };
        let axis = Axis { count: u64::MAX, stride: far };
        let shape = Shape { outer: axis, inner: axis, run_bytes: u64::MAX };
        let batch = Batch { bases: vec![Ends { source: at, target: at }], pages: vec![far], shape };
        let chunk = Transfer { batches: vec![batch; CHUNK.pages as usize] };
        assert!(Request::encode(GrantId(u64::MAX), &chunk).is_some());
    }
}

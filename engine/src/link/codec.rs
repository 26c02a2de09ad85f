//! Frames: a message after its length, as four little-endian bytes.

use crate::config::limits::FRAME_BYTES;
use crate::wire::{self, Message};

const HEADER_BYTES: usize = size_of::<u32>();

pub(crate) fn encode(message: &Message, into: &mut Vec<u8>) {
    let body = wire::to_bytes(message);
    into.extend(u32::try_from(body.len()).unwrap_or(u32::MAX).to_le_bytes());
    into.extend(body);
}

/// Turns a byte stream back into messages.
#[derive(Default)]
pub(crate) struct Decoder {
    buffer: Vec<u8>,
    consumed: usize,
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.consumed));
        self.buffer.extend(bytes);
    }

    /// The next message, or `None` until more bytes are fed.
    pub fn next(&mut self) -> Result<Option<Message>, String> {
        let Some((header, rest)) = self.buffer[self.consumed..].split_first_chunk() else {
            return Ok(None);
        };
        let len = u32::from_le_bytes(*header) as usize;
        if len > FRAME_BYTES {
            return Err(format!("it sent a frame of {len} bytes; the limit is {FRAME_BYTES}"));
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        self.consumed += HEADER_BYTES + len;
        wire::from_bytes(body)
            .map(Some)
            .map_err(|why| format!("it sent a malformed message: {why}"))
    }
}

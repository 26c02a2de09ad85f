//! Frames: a message after its length, as four little-endian bytes.

use crate::config::limits::FRAME_BYTES;
use crate::message::Message;
use crate::wire::{self, Version};

const HEADER_BYTES: usize = size_of::<u32>();

/// What a decoder keeps of its buffer after a long frame.
const KEPT_BYTES: usize = 256 << 10;

pub(crate) fn encode(version: Version, message: &Message, into: &mut Vec<u8>) {
    let start = into.len();
    into.extend([0; HEADER_BYTES]);
    wire::encode(version, message, into);
    let len = u32::try_from(into.len() - start - HEADER_BYTES).unwrap_or(u32::MAX);
    into[start..][..HEADER_BYTES].copy_from_slice(&len.to_le_bytes());
}

/// Turns a byte stream back into messages.
pub(crate) struct Decoder {
    version: Version,
    buffer: Vec<u8>,
    consumed: usize,
}

impl Decoder {
    pub fn new(version: Version) -> Self {
        Self { version, buffer: Vec::new(), consumed: 0 }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        if self.consumed > 0 {
            self.buffer.drain(..std::mem::take(&mut self.consumed));
            self.buffer.shrink_to(KEPT_BYTES);
        }
        self.buffer.extend(bytes);
    }

    /// The next message that this release knows, or `None` until more bytes are fed.
    pub fn next(&mut self) -> Result<Option<Message>, String> {
        while let Some((header, rest)) = self.buffer[self.consumed..].split_first_chunk() {
            let len = u32::from_le_bytes(*header) as usize;
            if len > FRAME_BYTES {
                return Err(format!("it sent a frame of {len} bytes; the limit is {FRAME_BYTES}"));
            }
            let Some(body) = rest.get(..len) else { break };
            self.consumed += HEADER_BYTES + len;
            match wire::decode(self.version, body) {
                Ok(Some(message)) => return Ok(Some(message)),
                Ok(None) => tracing::debug!("skipped a message of a later release"),
                Err(why) => return Err(format!("it sent a malformed message: {why}")),
            }
        }
        Ok(None)
    }
}

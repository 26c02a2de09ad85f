//! Frames: a message after its length, as four little-endian bytes.

use super::credentials::Proof;
use crate::config::limits::FRAME_BYTES;
use crate::message::Message;
use crate::wire::{self, Version};

const HEADER_BYTES: usize = size_of::<u32>();

/// What a decoder keeps of its buffer after a long frame.
const KEPT_BYTES: usize = 256 << 10;

/// Stands in place of a message's tag, and so is skipped by a release that does not know it.
const PROOFS: u8 = 127;
/// One for each secret that an engine can have.
const MOST_PROOFS: usize = 2;

pub(crate) fn encode(version: Version, message: &Message, into: &mut Vec<u8>) {
    frame(into, |body| wire::encode(version, message, body));
}

/// Version 1 has no room for them.
pub(super) fn encode_proofs(version: Version, proofs: &[Proof]) -> Vec<u8> {
    let mut bytes = Vec::new();
    if version > Version::V1 {
        frame(&mut bytes, |body| body.extend([&[PROOFS], proofs.as_flattened()].concat()));
    }
    bytes
}

fn frame(into: &mut Vec<u8>, write_body: impl FnOnce(&mut Vec<u8>)) {
    let start = into.len();
    into.extend([0; HEADER_BYTES]);
    write_body(into);
    let len = u32::try_from(into.len() - start - HEADER_BYTES).unwrap_or(u32::MAX);
    into[start..][..HEADER_BYTES].copy_from_slice(&len.to_le_bytes());
}

/// Turns a byte stream back into messages.
pub(crate) struct Decoder {
    version: Version,
    buffer: Vec<u8>,
    consumed: usize,
    /// The latest that were found between the messages.
    pub(super) proofs: Option<Vec<Proof>>,
}

impl Decoder {
    pub fn new(version: Version) -> Self {
        Self { version, buffer: Vec::new(), consumed: 0, proofs: None }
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
            if let [PROOFS, proofs @ ..] = body
                && self.version > Version::V1
            {
                self.proofs =
                    Some(proofs.as_chunks().0.iter().take(MOST_PROOFS).copied().collect());
                continue;
            }
            match wire::decode(self.version, body) {
                Ok(Some(message)) => return Ok(Some(message)),
                Ok(None) => tracing::debug!("skipped a message of a later release"),
                Err(why) => return Err(format!("it sent a malformed message: {why}")),
            }
        }
        Ok(None)
    }
}

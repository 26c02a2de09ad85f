//! How messages become bytes, in each version of the protocol.
//!
//! [`v1`] spells out the order and the tag of everything that is sent, apart from the types'
//! definitions. So a type can change without changing the wire, and a field or variant that has no
//! place on the wire does not compile. [`v2`] has what version 2 does differently.

mod format;
mod v1;
mod v2;

use self::format::{Format, Malformed, Reader, Writer};
use crate::message::{Card, Message};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Version {
    V1 = 1,
    V2 = 2,
}

impl Version {
    /// Oldest first.
    pub const ALL: [Self; 2] = [Self::V1, Self::V2];
}

pub(crate) fn encode(version: Version, message: &Message, bytes: &mut Vec<u8>) {
    message.put(&mut Writer { version, bytes });
}

/// From version 2 on, a receiver skips a message with a tag that it does not know, and ignores
/// what follows the fields that it knows.
pub(crate) fn decode(version: Version, bytes: &[u8]) -> Result<Option<Message>, String> {
    let mut reader = Reader { version, bytes };
    match (Message::take(&mut reader), version) {
        (Ok(_), Version::V1) if !reader.bytes.is_empty() => {
            Err(format!("{} bytes follow its end", reader.bytes.len()))
        }
        (Ok(message), _) => Ok(Some(message)),
        (Err(Malformed::UnknownTag(_)), Version::V2) => Ok(None),
        (Err(error), _) => Err(error.to_string()),
    }
}

/// How long a card is on the wire.
pub(crate) fn card_bytes(card: &Card) -> usize {
    let mut bytes = Vec::new();
    card.put(&mut Writer { version: Version::V1, bytes: &mut bytes });
    bytes.len()
}

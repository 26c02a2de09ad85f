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

#[cfg(test)]
mod tests {
    use base64::Engine as _;
    use base64::engine::general_purpose::STANDARD;

    use super::*;
    use crate::message::{Answer, Offering, Order};
    use crate::testing::fuzz::{appended_messages, sample_claim, sample_terms};
    use crate::types::ReleaseCause;

    fn encoded(version: Version, message: &Message) -> Vec<u8> {
        let mut bytes = Vec::new();
        encode(version, message, &mut bytes);
        bytes
    }

    #[test]
    fn what_version_2_has_gained_has_its_recorded_encoding() {
        let recorded = Vec::from_iter(include_str!("../../tests/wire-v2/appended.txt").lines());
        let messages = appended_messages();
        let lines = messages.iter().map(|it| STANDARD.encode(encoded(Version::V2, it)));
        assert_eq!(Vec::from_iter(lines), recorded);
        for message in messages {
            assert_eq!(decode(Version::V2, &encoded(Version::V2, &message)), Ok(Some(message)));
        }
    }

    #[test]
    fn version_1_gets_no_fingerprint_and_a_withdrawal_for_a_recall() {
        let expected = [
            Message::Order(Order::Withdraw(sample_terms().hold, ReleaseCause::Withdrawn)),
            Message::Order(Order::Offer(Offering { terms: sample_terms(), floor: 0 })),
            Message::Answer(Answer::Kept(sample_claim().id, None)),
        ];
        for (sent, heard) in appended_messages().iter().zip(expected) {
            assert_eq!(decode(Version::V1, &encoded(Version::V1, sent)), Ok(Some(heard)));
        }
    }

    #[test]
    fn a_fingerprint_of_too_many_facets_is_refused_before_any_is_read() {
        let mut bytes =
            encoded(Version::V2, &Message::Answer(Answer::Kept(sample_claim().id, None)));
        bytes.extend([1, 0xff, 0x7f]);
        assert!(decode(Version::V2, &bytes).unwrap_err().contains("at most 1024 facets"));
    }
}

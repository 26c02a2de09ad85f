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
    use crate::message::{Answer, Ask, Offering, Order, Reply, Request};
    use crate::testing::fuzz::{
        appended_messages, call_messages, lockstep_messages, sample_claim, sample_terms,
        sliced_card, streaming_messages,
    };
    use crate::types::ReleaseCause;

    fn encoded(version: Version, message: &Message) -> Vec<u8> {
        let mut bytes = Vec::new();
        encode(version, message, &mut bytes);
        bytes
    }

    #[test]
    fn what_version_2_has_gained_has_its_recorded_encoding() {
        let recorded = [
            include_str!("../../tests/wire-v2/appended.txt"),
            include_str!("../../tests/wire-v2/streaming.txt"),
            include_str!("../../tests/wire-v2/calls.txt"),
            include_str!("../../tests/wire-v2/lockstep.txt"),
        ];
        let recorded = Vec::from_iter(recorded.into_iter().flat_map(str::lines));
        let messages =
            [appended_messages(), streaming_messages(), call_messages(), lockstep_messages()]
                .concat();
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
    fn version_1_is_asked_for_no_pass_and_for_the_whole() {
        let heard = streaming_messages().into_iter().filter_map(|sent| {
            let is_request = matches!(sent, Message::Request(_));
            match is_request.then(|| decode(Version::V1, &encoded(Version::V1, &sent)))? {
                Ok(Some(Message::Request(Request { ask, .. }))) => Some(ask),
                other => panic!("{other:?}"),
            }
        });
        assert!(matches!(Vec::from_iter(heard)[..], [Ask::Claim(_), Ask::Read(_), Ask::Read(_)]));
    }

    #[test]
    fn a_card_with_slices_is_recorded_and_refused_by_whoever_cannot_read_them() {
        let sent = sliced_card();
        let bytes = encoded(Version::V2, &sent);
        assert_eq!(STANDARD.encode(&bytes), include_str!("../../tests/wire-v2/slices.txt").trim());
        assert_eq!(decode(Version::V2, &bytes), Ok(Some(sent.clone())));

        let without_slices = &bytes[..bytes.len() - 5];
        assert_eq!(without_slices, encoded(Version::V1, &sent));
        for version in Version::ALL {
            let Ok(Some(Message::Reply { reply: Reply::Card(card), .. })) =
                decode(version, without_slices)
            else {
                panic!("not a card");
            };
            assert!(card.layout.check_form().unwrap_err().contains("context parallelism"));
        }
    }

    #[test]
    fn an_attachment_beyond_the_limit_or_the_message_is_refused() {
        let with = |len: usize| {
            let mut terms = sample_terms();
            terms.contents.attachment = Some(vec![7; len].into());
            encoded(Version::V2, &Message::Order(Order::Offer(Offering { terms, floor: 0 })))
        };
        let largest = with(256 << 10);
        assert!(decode(Version::V2, &largest).is_ok());
        for bytes in [&largest[..largest.len() - 1], &with((256 << 10) + 1)] {
            assert!(decode(Version::V2, bytes).unwrap_err().contains("an attachment is cut short"));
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

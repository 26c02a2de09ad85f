//! The wire, as it was recorded. Later releases must still read and write exactly this, so a
//! failure here calls for a new version, never for a new recording.

use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

use super::secrets::Keys;
use super::secure::{Handshake, Side};
use super::trust::Trust;
use super::{Decoder, Link};
use crate::ids::LinkId;
use crate::message::{Message, Reply};
use crate::testing::fuzz::{sample_messages, sample_stream_in, sample_ticket};
use crate::ticket::{Ticket, TicketKey};
use crate::transport::{Features, TransportError};
use crate::wire::{self, Version};

const TICKET: &str = include_str!("../../tests/wire-v1/ticket.txt");

struct Recording {
    version: Version,
    messages: &'static str,
    dialler: &'static str,
    listener: &'static str,
}

const RECORDINGS: [Recording; 2] = [
    Recording {
        version: Version::V1,
        messages: include_str!("../../tests/wire-v1/messages.txt"),
        dialler: include_str!("../../tests/wire-v1/dialler.txt"),
        listener: include_str!("../../tests/wire-v1/listener.txt"),
    },
    Recording {
        version: Version::V2,
        messages: include_str!("../../tests/wire-v2/messages.txt"),
        dialler: include_str!("../../tests/wire-v2/dialler.txt"),
        listener: include_str!("../../tests/wire-v2/listener.txt"),
    },
];
const LISTENER: Side = Side::Listener { full: false };
const PATIENCE: Duration = Duration::from_secs(600);

fn bytes(recording: &str) -> Vec<u8> {
    STANDARD.decode(recording.split_whitespace().collect::<String>()).unwrap()
}

#[test]
fn the_recorded_ticket_parses_and_its_seal_holds() {
    let ticket: Ticket = TICKET.trim().parse().unwrap();
    assert_eq!(ticket, sample_ticket());
    assert_eq!(ticket.to_string(), TICKET.trim());
    assert_eq!(TicketKey([7; 32]).check(&ticket), Ok(()));
}

#[test]
fn a_secret_gives_the_recorded_ticket_key() {
    let key = Keys::derive(b"sixteen bytes or more").ticket;
    assert_eq!(STANDARD.encode(key.0), "dxKQD3vGGqLD3T0wMkKtRWV4PTl5BsyfmIfXZfBKDRM=");
}

fn decode_all(version: Version, stream: &[u8]) -> Result<Vec<Message>, String> {
    let mut decoder = Decoder::new(version);
    decoder.feed(stream);
    std::iter::from_fn(|| decoder.next().transpose()).collect()
}

#[test]
fn every_kind_of_message_has_its_recorded_encoding() {
    for Recording { version, messages, .. } in RECORDINGS {
        assert_eq!(STANDARD.encode(sample_stream_in(version)), STANDARD.encode(bytes(messages)));
        assert_eq!(decode_all(version, &bytes(messages)), Ok(sample_messages()));
    }
}

#[test]
fn from_version_2_on_unknown_messages_and_further_fields_are_passed_over() {
    let unknown_message = [2, 0, 0, 0, 99, 5];
    let unknown_answer = [3, 0, 0, 0, 2, 99, 5];
    let close_service_with_more = [3, 0, 0, 0, 7, 1, 5];
    let frames = [&unknown_message[..], &unknown_answer, &close_service_with_more];
    assert_eq!(decode_all(Version::V2, &frames.concat()), Ok(vec![Message::CloseService(1)]));
    assert!(frames.iter().all(|frame| decode_all(Version::V1, frame).is_err()));
}

#[test]
fn version_1_gets_an_older_variant_in_place_of_a_newer_one() {
    let reply = |error| Message::Reply { id: 1, reply: Reply::Transport(Err(error)) };
    let newer = TransportError::not_applicable("far");
    for (version, heard) in
        [(Version::V1, TransportError::unusable("far")), (Version::V2, newer.clone())]
    {
        let mut bytes = Vec::new();
        wire::encode(version, &reply(newer.clone()), &mut bytes);
        assert_eq!(wire::decode(version, &bytes), Ok(Some(reply(heard))));
    }
}

fn trust() -> Trust {
    Trust::with_secret(Some(b"sixteen bytes or more"), false)
}

/// Shakes hands, swaps one message, and returns what was agreed and heard.
async fn converse(
    side: Side,
    newest: Version,
    stream: DuplexStream,
) -> (Version, Features, Vec<Message>) {
    let (trust, ephemeral) = (trust(), [1 + u8::from(side == Side::Dialler); 32]);
    let handshake = Handshake {
        versions: Version::V1..=newest,
        features: Features::PACKING,
        ephemeral: Some(&ephemeral),
        ..Handshake::new(side, &trust, PATIENCE)
    };
    let channel = handshake.run(Box::new(stream)).await.unwrap();
    let (version, features) = (channel.version, channel.features);
    let (link, mut heard) =
        (Link::new(LinkId(0), ([127, 0, 0, 1], 1).into(), features), Vec::new());
    link.send(Message::CloseService(1));
    let hear = |message| {
        heard.push(message);
        link.close();
    };
    link.pump(channel, PATIENCE, hear).await;
    (version, features, heard)
}

fn outcome_in(version: Version) -> (Version, Features, Vec<Message>) {
    let features = if version == Version::V1 { Features::default() } else { Features::PACKING };
    (version, features, vec![Message::CloseService(1)])
}

#[tokio::test]
async fn either_side_talks_to_a_recording_of_the_other() {
    for Recording { version, dialler, listener, .. } in RECORDINGS {
        for (side, mine, theirs) in
            [(Side::Dialler, dialler, listener), (LISTENER, listener, dialler)]
        {
            let (near, mut far) = duplex(1 << 16);
            far.write_all(&bytes(theirs)).await.unwrap();
            let recording = async move {
                let mut said = Vec::new();
                far.read_to_end(&mut said).await.map(|_| said).unwrap()
            };
            let (outcome, said) = tokio::join!(converse(side, version, near), recording);
            assert_eq!((outcome, said), (outcome_in(version), bytes(mine)));
        }
    }
}

#[tokio::test]
async fn the_newest_common_version_is_spoken_whichever_side_dials() {
    for dialler in Version::ALL {
        for listener in Version::ALL {
            let (near, far) = duplex(1 << 16);
            let outcomes = tokio::join!(
                converse(Side::Dialler, dialler, near),
                converse(LISTENER, listener, far)
            );
            let expected = outcome_in(dialler.min(listener));
            assert_eq!(outcomes, (expected.clone(), expected));
        }
    }
}

#[tokio::test]
async fn a_replayed_dialler_does_not_get_a_link() {
    for Recording { version, dialler, .. } in RECORDINGS {
        let (trust, (near, mut far)) = (trust(), duplex(1 << 16));
        far.write_all(&bytes(dialler)).await.unwrap();
        let handshake = Handshake {
            versions: Version::V1..=version,
            ..Handshake::new(LISTENER, &trust, PATIENCE)
        };
        assert!(handshake.run(Box::new(near)).await.is_err());
    }
}

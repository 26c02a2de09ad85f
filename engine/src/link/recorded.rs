//! Wire version 1, as it was recorded. Later releases must still read and write exactly this, so a
//! failure here calls for a new version, never for a new recording.

use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use super::secure::{Handshake, Side};
use super::trust::Trust;
use super::{Decoder, Link};
use crate::Ticket;
use crate::ids::LinkId;
use crate::testing::fuzz::{sample_messages, sample_stream, sample_ticket};
use crate::ticket::TicketKey;
use crate::wire::Message;

const TICKET: &str = include_str!("../../tests/wire-v1/ticket.txt");
const MESSAGES: &str = include_str!("../../tests/wire-v1/messages.txt");
const DIALLER: &str = include_str!("../../tests/wire-v1/dialler.txt");
const LISTENER: &str = include_str!("../../tests/wire-v1/listener.txt");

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
    let key = Trust::with_secret(Some(b"sixteen bytes or more"), false).ticket_key;
    assert_eq!(STANDARD.encode(key.0), "dxKQD3vGGqLD3T0wMkKtRWV4PTl5BsyfmIfXZfBKDRM=");
}

#[test]
fn every_kind_of_message_has_its_recorded_encoding() {
    let mut decoder = Decoder::default();
    decoder.feed(&bytes(MESSAGES));
    let decoded: Vec<_> = std::iter::from_fn(|| decoder.next().unwrap()).collect();
    assert_eq!(decoded, sample_messages());
    assert_eq!(sample_stream(), bytes(MESSAGES));
}

/// Shakes hands, swaps one message, and returns what was heard.
async fn converse(side: Side, stream: tokio::io::DuplexStream) -> Vec<Message> {
    let trust = Trust::with_secret(Some(b"sixteen bytes or more"), false);
    let (patience, ephemeral) =
        (Duration::from_secs(600), [1 + u8::from(side == Side::Dialler); 32]);
    let handshake = Handshake { side, trust: &trust, patience, ephemeral: Some(&ephemeral) };
    let channel = handshake.run(Box::new(stream)).await.unwrap();
    let (link, mut heard) = (Link::new(LinkId(0), ([127, 0, 0, 1], 1).into()), Vec::new());
    link.send(&Message::CloseService(1));
    let hear = |message| {
        heard.push(message);
        link.close();
    };
    link.pump(channel, patience, hear).await;
    heard
}

#[tokio::test]
async fn either_side_talks_to_a_recording_of_the_other() {
    let listener = Side::Listener { full: false };
    for (side, mine, theirs) in [(Side::Dialler, DIALLER, LISTENER), (listener, LISTENER, DIALLER)]
    {
        let (near, mut far) = duplex(1 << 16);
        far.write_all(&bytes(theirs)).await.unwrap();
        let recording = async move {
            let mut said = Vec::new();
            far.read_to_end(&mut said).await.map(|_| said).unwrap()
        };
        let (heard, said) = tokio::join!(converse(side, near), recording);
        assert_eq!(heard, [Message::CloseService(1)]);
        assert_eq!(said, bytes(mine));
    }
}

#[tokio::test]
async fn a_replayed_dialler_does_not_get_a_link() {
    let (trust, (near, mut far)) =
        (Trust::with_secret(Some(b"sixteen bytes or more"), false), duplex(1 << 16));
    far.write_all(&bytes(DIALLER)).await.unwrap();
    let side = Side::Listener { full: false };
    let handshake =
        Handshake { side, trust: &trust, patience: Duration::from_secs(600), ephemeral: None };
    assert!(handshake.run(Box::new(near)).await.is_err());
}

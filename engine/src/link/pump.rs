//! Moves a link's messages over its channel, and notices when the far end falls silent.

use std::io;
use std::mem::take;
use std::pin::pin;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures_util::future::try_join;
use snow::StatelessTransportState;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use super::Link;
use super::codec::{Decoder, encode, encode_proofs};
use super::credentials::{Credentials, Proof};
use super::secure::{Channel, FIRST_NONCE, RECORD_BYTES, TAG_BYTES, read_record};
use crate::config::limits::{BLOCKS_PLANNED_AT_ONCE, LINGER, SHORTEST_PING_INTERVAL};
use crate::error::Error;
use crate::message::Message;
use crate::wire::Version;

const PINGS_PER_TIMEOUT: u32 = 4;
const PLAIN_BYTES: usize = RECORD_BYTES - TAG_BYTES;

/// For how many ticks each direction has made no progress.
#[derive(Default)]
struct Stalls {
    receiving: AtomicU32,
    sending: AtomicU32,
}

impl Link {
    /// Runs the link until it ends, and returns why. Replies go to their queries, and every other
    /// message to `deliver`.
    pub async fn pump(
        &self,
        channel: Channel,
        patience: Duration,
        deliver: impl FnMut(Message) + Send,
    ) -> Error {
        let (reader, writer) = tokio::io::split(channel.stream);
        let (cipher, version, stalls) = (&channel.cipher, channel.version, Stalls::default());
        let receiving =
            self.receive(reader, cipher, version, &stalls, &channel.credentials, deliver);
        let mut talking =
            pin!(try_join(receiving, self.transmit(writer, cipher, version, &stalls)));
        let why = tokio::select! {
            biased;
            () = self.closed() => {
                // Closing a socket with unread bytes resets it, and could cut off our last words.
                let _ = timeout(LINGER, talking).await;
                return self.why_closed();
            }
            () = channel.credentials.keep_up(|proofs| self.send_proofs(version, proofs)) => {
                tracing::warn!(peer = %self.peer(), "closed a link whose secret has been retired");
                io::Error::other("it has proved no secret that is still accepted")
            }
            Err(error) = &mut talking => error,
            trouble = self.watch(patience, channel.patience, &stalls) => {
                io::Error::other(format!("{trouble} for {patience:?}"))
            }
        };
        self.close_with(match why.kind() {
            io::ErrorKind::UnexpectedEof => self.lost("it closed the link"),
            _ => self.lost(why),
        });
        self.why_closed()
    }

    fn send_proofs(&self, version: Version, proofs: &[Proof]) {
        self.0.state.lock().proofs = encode_proofs(version, proofs);
        self.send(Message::Ping);
    }

    async fn receive(
        &self,
        reader: impl AsyncRead + Unpin,
        cipher: &StatelessTransportState,
        version: Version,
        stalls: &Stalls,
        credentials: &Credentials,
        mut deliver: impl FnMut(Message),
    ) -> io::Result<()> {
        let mut reader = BufReader::new(reader);
        let (mut record, mut plain, mut decoder) = (Vec::new(), Vec::new(), Decoder::new(version));
        let mut blocks = 0;
        for nonce in FIRST_NONCE.. {
            read_record(&mut reader, &mut record).await?;
            plain.resize(record.len(), 0);
            let len = cipher.read_message(nonce, &record, &mut plain).map_err(io::Error::other)?;
            stalls.receiving.store(0, Ordering::Relaxed);
            decoder.feed(&plain[..len]);
            while let Some(message) = decoder.next().map_err(io::Error::other)? {
                blocks += message.block_count();
                self.dispatch(message, &mut deliver);
                // A few bytes can stand for a long table, and those must not pile up in a mailbox.
                if blocks > BLOCKS_PLANNED_AT_ONCE {
                    blocks = 0;
                    yield_now().await;
                }
            }
            if let Some(proofs) = decoder.proofs.take() {
                *credentials.heard.lock() = proofs;
            }
            if len == PLAIN_BYTES {
                yield_now().await;
            }
        }
        Ok(())
    }

    fn dispatch(&self, message: Message, deliver: &mut impl FnMut(Message)) {
        let mut state = self.0.state.lock();
        match message {
            Message::Reply { id, reply } => {
                if let Some(asker) = state.queries.remove(&id) {
                    let _ = asker.send(reply);
                }
            }
            Message::Ping => {}
            _ if state.closed.is_some() => {}
            message => {
                drop(state);
                deliver(message);
            }
        }
    }

    async fn transmit(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        cipher: &StatelessTransportState,
        version: Version,
        stalls: &Stalls,
    ) -> io::Result<()> {
        let (mut nonce, mut record) = (FIRST_NONCE, Vec::new());
        loop {
            self.0.wake.notified().await;
            let (mut proofs, backlog, closed) = {
                let mut state = self.0.state.lock();
                state.backlog_bytes = 0;
                (take(&mut state.proofs), take(&mut state.backlog), state.closed.is_some())
            };
            let mut backlog = backlog.into_iter().peekable();
            while backlog.peek().is_some() {
                let (mut frames, mut blocks) = (take(&mut proofs), 0);
                while let Some(message) = backlog
                    .next_if(|_| frames.len() < PLAIN_BYTES && blocks < BLOCKS_PLANNED_AT_ONCE)
                {
                    encode(version, &message, &mut frames);
                    blocks += message.block_count();
                }
                for plain in frames.chunks(PLAIN_BYTES) {
                    seal(cipher, nonce, plain, &mut record)?;
                    nonce += 1;
                    writer.write_all(&record).await?;
                    stalls.sending.store(0, Ordering::Relaxed);
                    // A long backlog shares the control thread.
                    if plain.len() == PLAIN_BYTES || backlog.peek().is_some() {
                        yield_now().await;
                    }
                }
            }
            if closed {
                return writer.shutdown().await;
            }
        }
    }

    /// Counts ticks rather than time, so that a pause of this process is not blamed on the peer.
    /// Both sides send a keep-alive every tick, so neither direction of a sound link stands still.
    async fn watch(&self, patience: Duration, peer_patience: Duration, stalls: &Stalls) -> &str {
        let tick = (patience.min(peer_patience) / PINGS_PER_TIMEOUT).max(SHORTEST_PING_INTERVAL);
        let has_lasted =
            |stall: &AtomicU32| tick * stall.fetch_add(1, Ordering::Relaxed) >= patience;
        loop {
            if has_lasted(&stalls.receiving) {
                return "it was silent";
            }
            if has_lasted(&stalls.sending) {
                return "it has read nothing";
            }
            sleep(tick).await;
            self.send(Message::Ping);
        }
    }
}

pub(super) fn seal(
    cipher: &StatelessTransportState,
    nonce: u64,
    plain: &[u8],
    record: &mut Vec<u8>,
) -> io::Result<()> {
    let len = plain.len() + TAG_BYTES;
    record.clear();
    record.extend((len as u16).to_le_bytes());
    record.resize(2 + len, 0);
    cipher.write_message(nonce, plain, &mut record[2..]).map(drop).map_err(io::Error::other)
}

//! Moves a link's messages over its channel, and notices when the far end falls silent.

use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures_util::future::try_join;
use snow::StatelessTransportState;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::time::{sleep, timeout};

use super::Link;
use super::codec::Decoder;
use super::secure::{Channel, FIRST_NONCE, RECORD_BYTES, TAG_BYTES, read_record};
use crate::Error;
use crate::config::limits::{LINGER, SHORTEST_PING_INTERVAL};
use crate::wire::Message;

const PINGS_PER_TIMEOUT: u32 = 4;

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
        let silent_ticks = AtomicU32::new(0);
        let receiving = self.receive(reader, &channel.cipher, &silent_ticks, deliver);
        let mut talking = pin!(try_join(receiving, self.transmit(writer, &channel.cipher)));
        let why = tokio::select! {
            biased;
            () = self.closed() => {
                // Closing a socket with unread bytes resets it, and could cut off our last words.
                let _ = timeout(LINGER, talking).await;
                return self.why_closed();
            }
            Err(error) = &mut talking => error,
            () = self.watch(patience, channel.patience, &silent_ticks) => {
                io::Error::other(format!("it was silent for {patience:?}"))
            }
        };
        self.close_with(match why.kind() {
            io::ErrorKind::UnexpectedEof => self.lost("it closed the link"),
            _ => self.lost(why),
        });
        self.why_closed()
    }

    async fn receive(
        &self,
        reader: impl AsyncRead + Unpin,
        cipher: &StatelessTransportState,
        silent_ticks: &AtomicU32,
        mut deliver: impl FnMut(Message),
    ) -> io::Result<()> {
        let mut reader = BufReader::new(reader);
        let (mut record, mut plain, mut decoder) = (Vec::new(), Vec::new(), Decoder::default());
        for nonce in FIRST_NONCE.. {
            read_record(&mut reader, &mut record).await?;
            plain.resize(record.len(), 0);
            let len = cipher.read_message(nonce, &record, &mut plain).map_err(io::Error::other)?;
            silent_ticks.store(0, Ordering::Relaxed);
            decoder.feed(&plain[..len]);
            while let Some(message) = decoder.next().map_err(io::Error::other)? {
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
        }
        Ok(())
    }

    async fn transmit(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        cipher: &StatelessTransportState,
    ) -> io::Result<()> {
        let (mut nonce, mut record) = (FIRST_NONCE, Vec::new());
        loop {
            self.0.wake.notified().await;
            let (backlog, closed) = {
                let mut state = self.0.state.lock();
                (std::mem::take(&mut state.backlog), state.closed.is_some())
            };
            for plain in backlog.chunks(RECORD_BYTES - TAG_BYTES) {
                let len = plain.len() + TAG_BYTES;
                record.clear();
                record.extend((len as u16).to_le_bytes());
                record.resize(2 + len, 0);
                cipher.write_message(nonce, plain, &mut record[2..]).map_err(io::Error::other)?;
                nonce += 1;
                writer.write_all(&record).await?;
            }
            if closed {
                return writer.shutdown().await;
            }
        }
    }

    /// Counts ticks rather than time, so that a pause of this process is not blamed on the peer.
    async fn watch(&self, patience: Duration, peer_patience: Duration, silent_ticks: &AtomicU32) {
        let tick = (patience.min(peer_patience) / PINGS_PER_TIMEOUT).max(SHORTEST_PING_INTERVAL);
        while tick * silent_ticks.fetch_add(1, Ordering::Relaxed) < patience {
            sleep(tick).await;
            self.send(&Message::Ping);
        }
    }
}

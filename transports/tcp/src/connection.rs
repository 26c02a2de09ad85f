//! The consumer's end of a connection: opens the streams, and shares each read out among them.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use kvferry_engine::transfer::Ends;
use kvferry_engine::transport::{Connection, Producer, Read, TransportError, async_trait};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::Shared;
use crate::job::Job;
use crate::listener::HANDSHAKE_TIMEOUT;
use crate::payload::Memory;
use crate::pool::Handle;
use crate::receiver::{Order, Receiver};
use crate::share::Share;
use crate::socket::{Driven, break_if_unanswered, into_driven};
use crate::wire::{CHUNK, EXPRESS_STREAMS, Hello, Key, Token, VERSION, Welcome, invalid};

/// A read whose pieces are so small that it has more chunks than this is a long one too.
const EXPRESS_CHUNKS: u64 = 8;

pub(crate) struct TcpConnection {
    bulk: Vec<StreamHandle>,
    express: Vec<StreamHandle>,
    /// Rotates the stream that gets a read's first chunk.
    reads: AtomicUsize,
    region_lens: Ends<Vec<u64>>,
}

struct StreamHandle {
    orders: mpsc::Sender<Order>,
    handle: Handle,
}

impl StreamHandle {
    fn order(&self, order: Order) -> Result<(), TransportError> {
        self.orders.send(order).map_err(|_| closed())?;
        self.handle.wake();
        Ok(())
    }
}

impl TcpConnection {
    pub async fn open(
        shared: &Shared,
        memory: Arc<Memory>,
        producer: Producer,
    ) -> Result<Self, TransportError> {
        let bulk_streams = shared.options.streams();
        let streams = bulk_streams + bulk_streams.min(EXPRESS_STREAMS);
        let hello = postcard::to_stdvec(&Hello { version: VERSION, streams })
            .map_err(TransportError::failed)?;
        let welcome = postcard::from_bytes(&producer.service.call(hello).await?).ok();
        let Welcome { port, tokens } = welcome
            .filter(|welcome: &Welcome| welcome.tokens.len() == streams)
            .ok_or_else(|| TransportError::failed("the producer's answer is malformed"))?;

        let address = SocketAddr::new(producer.host, port);
        // Not `Unusable`, which the engine is slow to try again: an outage may be brief.
        let unreachable = |cause: io::Error| {
            if kvferry_engine::process::is_shortage(&cause) {
                let cause = kvferry_engine::process::explain(&cause);
                return TransportError::failed(format!("cannot open a stream: {cause}"));
            }
            TransportError::failed(format!(
                "cannot open a stream to {address}: {cause}; if a firewall lies between, it must let \
                 through the producer's `ports`"
            ))
        };
        let dials = try_join_all(
            tokens.into_iter().map(|token| dial(address, token, shared.stall_timeout)),
        );
        let latest = Instant::now() + HANDSHAKE_TIMEOUT;
        let deadline = producer.deadline.map_or(latest, |deadline| deadline.min(latest));
        let sockets = tokio::time::timeout_at(deadline.into(), dials).await;
        let sockets = sockets.map_err(io::Error::from).flatten().map_err(unreachable)?;

        let drive = |(socket, seat)| {
            let (orders, inbox) = mpsc::channel();
            let receiver = Receiver::new(socket, memory.clone(), inbox, shared.options.window.0);
            Ok(StreamHandle {
                orders,
                handle: shared.pool.drive(seat, receiver).map_err(TransportError::failed)?,
            })
        };
        let seated = sockets.into_iter().zip(shared.pool.reserve(streams));
        let mut bulk = seated.map(drive).collect::<Result<Vec<_>, TransportError>>()?;
        let express = bulk.split_off(bulk_streams);
        let source = producer.regions.iter().map(|region| region.len).collect();
        let region_lens = Ends { source, target: memory.lens.clone() };
        Ok(Self { bulk, express, reads: AtomicUsize::new(0), region_lens })
    }
}

async fn dial(address: SocketAddr, token: Token, patience: Duration) -> io::Result<Driven> {
    let mut socket = tokio::net::TcpStream::connect(address).await?;
    break_if_unanswered(&socket, patience)?;
    socket.write_all(&token.consumer).await?;
    let mut answer = Key::default();
    socket.read_exact(&mut answer).await?;
    if answer != token.producer {
        return Err(invalid("what listens there is not the producer"));
    }
    into_driven(socket)
}

#[async_trait]
impl Connection for TcpConnection {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        let (transfer, Ends { source, target }) = (read.transfer(), &self.region_lens);
        transfer.check_bounds(source, target).await.map_err(TransportError::failed)?;
        let is_short =
            transfer.bytes() <= CHUNK.bytes && CHUNK.fewest_chunks(transfer) <= EXPRESS_CHUNKS;
        let streams = if is_short { &self.express } else { &self.bulk };
        let mut guard = AbandonOnDrop { streams, abandoned: Arc::default() };
        let (job, verdict) = Job::new(read, guard.abandoned.clone());

        let first = self.reads.fetch_add(1, Ordering::Relaxed) % streams.len();
        for (share, stream) in
            Share::deal(job, streams.len()).zip(streams.iter().cycle().skip(first))
        {
            stream.order(Order::Read(share))?;
        }
        verdict.await.map_err(|_| closed())??;
        guard.streams = &[];
        Ok(())
    }
}

/// Makes the streams let go of a read that failed or was cancelled.
struct AbandonOnDrop<'a> {
    streams: &'a [StreamHandle],
    abandoned: Arc<AtomicBool>,
}

impl Drop for AbandonOnDrop<'_> {
    fn drop(&mut self) {
        self.abandoned.store(true, Ordering::Release);
        for stream in self.streams {
            // A stream that has closed holds nothing.
            let _ = stream.order(Order::Sweep);
        }
    }
}

fn closed() -> TransportError {
    TransportError::failed("a stream to the producer has closed")
}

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
use crate::cipher::Cipher;
use crate::greeting::{self, Admission, ONLY_ENCRYPTED, Terms, Wishes};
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
    is_encrypted: bool,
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
        let (port, admissions) = match greet(&producer, streams, shared.encrypt).await {
            Err(TransportError::Unusable(cause)) if cause == ONLY_ENCRYPTED => {
                greet(&producer, streams, true).await
            }
            answer => answer,
        }?;
        let is_encrypted = admissions.iter().all(|admission| admission.keys.is_some());
        let address = SocketAddr::new(producer.host, port);
        let mut bulk =
            open_streams(shared, &memory, address, admissions, producer.deadline).await?;
        let express = bulk.split_off(bulk_streams);
        let source = producer.regions.iter().map(|region| region.len).collect();
        let region_lens = Ends { source, target: memory.lens.clone() };
        Ok(Self { bulk, express, reads: AtomicUsize::new(0), region_lens, is_encrypted })
    }
}

/// Returns the producer's port, and what admits each stream there.
async fn greet(
    producer: &Producer,
    streams: usize,
    encrypt: bool,
) -> Result<(u16, Vec<Admission>), TransportError> {
    let wishes = Wishes { cipher: encrypt.then(Cipher::fastest_here) };
    let hello = greeting::encode(&Hello { version: VERSION, streams }, &wishes)?;
    let malformed = || TransportError::failed("the producer's answer is malformed");
    let (Welcome { port, tokens }, Terms { encryption }) =
        greeting::decode(&producer.service.call(hello).await?).ok_or_else(malformed)?;
    if encrypt && encryption.is_none() {
        return Err(TransportError::unusable(
            "`encrypt` is set, and the producer cannot encrypt; upgrade it",
        ));
    }
    let secrets = encryption.as_ref().map_or(streams, |it| it.secrets.len());
    if tokens.len() != streams || secrets != streams {
        return Err(malformed());
    }
    Ok((port, Admission::of_each(tokens, encryption)))
}

/// Opens a stream to `address` for each admission: those for long reads, then the express ones.
async fn open_streams(
    shared: &Shared,
    memory: &Arc<Memory>,
    address: SocketAddr,
    admissions: Vec<Admission>,
    deadline: Option<Instant>,
) -> Result<Vec<StreamHandle>, TransportError> {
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
    let dials =
        try_join_all(admissions.iter().map(|it| dial(address, it.token, shared.stall_timeout)));
    let latest = Instant::now() + HANDSHAKE_TIMEOUT;
    let deadline = deadline.map_or(latest, |deadline| deadline.min(latest));
    let sockets = tokio::time::timeout_at(deadline.into(), dials).await;
    let sockets = sockets.map_err(io::Error::from).flatten().map_err(unreachable)?;

    let drive = |((socket, Admission { keys, .. }), seat)| {
        let (orders, inbox) = mpsc::channel();
        let receiver = Receiver::new(socket, keys, memory.clone(), inbox, shared.options.window.0);
        let handle = shared.pool.drive(seat, receiver).map_err(TransportError::failed)?;
        Ok(StreamHandle { orders, handle })
    };
    let seats = shared.pool.reserve(sockets.len());
    sockets.into_iter().zip(admissions).zip(seats).map(drive).collect()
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

    fn path(&self) -> Option<String> {
        self.is_encrypted.then(|| "encrypted".into())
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

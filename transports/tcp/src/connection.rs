//! The consumer's end of a connection, which shares each read out among its streams.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use kvferry_engine::transfer::Ends;
use kvferry_engine::transport::{Connection, Read, TransportError, async_trait};

use crate::job::Job;
use crate::pool::Handle;
use crate::receiver::Order;
use crate::share::Share;
use crate::wire::{CHUNK, EXPRESS_STREAMS};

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

pub(crate) struct StreamHandle {
    pub orders: mpsc::Sender<Order>,
    pub handle: Handle,
}

impl StreamHandle {
    fn order(&self, order: Order) -> Result<(), TransportError> {
        self.orders.send(order).map_err(|_| closed())?;
        self.handle.wake();
        Ok(())
    }
}

impl TcpConnection {
    /// The streams for long reads come first, and then the express ones.
    pub fn new(
        mut bulk: Vec<StreamHandle>,
        region_lens: Ends<Vec<u64>>,
        is_encrypted: bool,
    ) -> Self {
        let express = bulk.split_off(bulk.len() - (bulk.len() / 2).min(EXPRESS_STREAMS));
        Self { bulk, express, reads: AtomicUsize::new(0), region_lens, is_encrypted }
    }
}

#[async_trait]
impl Connection for TcpConnection {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        let (transfer, Ends { source, target }) = (read.transfer(), &self.region_lens);
        transfer.check_bounds(source, target).await.map_err(TransportError::failed)?;
        let is_short =
            read.whole_bytes() <= CHUNK.bytes && CHUNK.fewest_chunks(transfer) <= EXPRESS_CHUNKS;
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

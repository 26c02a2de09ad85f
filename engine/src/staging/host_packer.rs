//! A second way through a transport that is slow on scattered host memory: the producer gathers
//! small pieces into its slots, and the transport moves each slot whole.
//!
//! Most caches never have such pieces, so both ends set it up only for the first read that does.

use std::sync::Arc;

use tokio::sync::OnceCell;

use super::FallBack;
use super::endpoint::connect_staged;
use super::packer::path_with_packing;
use super::protocol::{Peer, Request};
use super::stage;
use crate::transfer::{Batch, Ends, Shape, Transfer};
use crate::transport::{
    Connection, Endpoint, Grants, JobPool, Producer, Read, Service, TransportError, async_trait,
};

/// Fewer pieces are read directly, since packing costs three round trips.
const FEWEST_PIECES: u64 = 1 << 10;
/// Enough to tell whether a batch's pages follow each other, without holding up the control thread.
const SAMPLED_PAGES: usize = 256;

type Registration = Result<Arc<dyn Endpoint>, TransportError>;

/// The producer's end: the transport again, over slots.
pub(super) struct Slots {
    endpoint: OnceCell<Arc<dyn Endpoint>>,
    /// It blocks, and so runs on the copier.
    register: Arc<dyn Fn() -> Registration + Send + Sync>,
    copier: Arc<JobPool>,
}

impl Slots {
    pub fn new(
        copier: Arc<JobPool>,
        register: impl Fn() -> Registration + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { endpoint: OnceCell::new(), register: Arc::new(register), copier })
    }

    async fn endpoint(&self) -> Result<&Arc<dyn Endpoint>, TransportError> {
        let register = self.register.clone();
        let on_copier = || async {
            stage::start(&self.copier)?;
            self.copier.run(move || register()).await
        };
        self.endpoint.get_or_try_init(on_copier).await
    }

    pub fn serve(self: &Arc<Self>, grants: Arc<dyn Grants>) -> Arc<dyn Service> {
        Arc::new(SlotService { slots: self.clone(), grants, service: OnceCell::new() })
    }
}

struct SlotService {
    slots: Arc<Slots>,
    grants: Arc<dyn Grants>,
    service: OnceCell<Arc<dyn Service>>,
}

#[async_trait]
impl Service for SlotService {
    async fn answer(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        let serve = || async { self.slots.endpoint().await?.serve(self.grants.clone()) };
        self.service.get_or_try_init(serve).await?.answer(request).await
    }
}

/// What one engine needs to read and serve in this way.
#[derive(Clone)]
pub(super) struct HostPacker {
    /// The transport, over the cache.
    pub direct: Arc<dyn Endpoint>,
    /// `None` for a cache that consumers map, which they gather from as fast as the producer could.
    pub slots: Option<Arc<Slots>>,
    pub below_bytes: u64,
    pub serves_under_grant: bool,
    pub on_fallback: FallBack,
}

impl HostPacker {
    pub fn beside(&self, direct: Arc<dyn Connection>, producer: Producer) -> Arc<dyn Connection> {
        let producer = Producer { deadline: None, ..producer };
        Arc::new(HostPackingConnection {
            direct,
            packed: OnceCell::new(),
            producer,
            packer: self.clone(),
        })
    }

    async fn connect(&self, mut producer: Producer) -> Result<Packed, TransportError> {
        let peer = Peer(producer.service);
        producer.service = peer.nested(Request::Packed);
        let connecting = async {
            if !peer.ask::<bool>(Request::Packs).await? {
                return Ok(None);
            }
            connect_staged(&*self.direct, producer, self.serves_under_grant).await.map(Some)
        };
        match connecting.await {
            Ok(packed) => Ok(packed),
            Err(error) if (self.on_fallback)(&format!("small pieces go unpacked: {error}")) => {
                Ok(None)
            }
            Err(error) => {
                Err(TransportError::Unusable(format!("small pieces cannot be packed: {error}")))
            }
        }
    }
}

/// `None` if the producer does not pack.
type Packed = Option<Arc<dyn Connection>>;

struct HostPackingConnection {
    direct: Arc<dyn Connection>,
    packed: OnceCell<Packed>,
    producer: Producer,
    packer: HostPacker,
}

#[async_trait]
impl Connection for HostPackingConnection {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        let (bytes, pieces) = (read.transfer().bytes(), source_pieces(read.transfer()));
        if pieces < FEWEST_PIECES || bytes / pieces >= self.packer.below_bytes {
            return self.direct.read(read).await;
        }
        let packed = self.packed.get_or_try_init(|| self.packer.connect(self.producer.clone()));
        packed.await?.as_ref().unwrap_or(&self.direct).read(read).await
    }

    fn path(&self) -> Option<String> {
        match self.packed.get() {
            Some(Some(_)) => Some(path_with_packing(&*self.direct)),
            _ => self.direct.path(),
        }
    }
}

/// About how many separate stretches of the producer's memory a transfer reads.
fn source_pieces(transfer: &Transfer) -> u64 {
    let of_batch = |Batch { bases, pages, shape }: &Batch| {
        let (Shape { outer, inner, run_bytes }, sample) =
            (*shape, pages.iter().take(SAMPLED_PAGES));
        let mut axes = [inner, outer];
        axes.sort_by_key(|axis| axis.stride.source);
        let stretch_bytes = axes.iter().fold(run_bytes, |bytes, axis| {
            if axis.stride.source == bytes { bytes.saturating_mul(axis.count) } else { bytes }
        });
        let follows = |(page, next): &(&Ends<u64>, &Ends<u64>)| {
            stretch_bytes == shape.bytes()
                && page.source.saturating_add(stretch_bytes) == next.source
        };
        let joined = sample.clone().zip(sample.clone().skip(1)).filter(follows).count();
        let apart = pages.len() - joined * pages.len() / sample.len().max(1);
        let in_page = shape.bytes() / stretch_bytes.max(1);
        in_page.saturating_mul(apart as u64).saturating_mul(bases.len() as u64)
    };
    transfer.batches.iter().map(of_batch).fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transfer::Axis;

    #[test]
    fn pieces_that_touch_at_the_source_count_as_one_wherever_they_land() {
        let pieces = |run_stride, page_stride| {
            let inner = Axis { count: 4, stride: Ends { source: run_stride, target: 900 } };
            let pages = (0..100).map(|n| Ends { source: n * page_stride, target: n * 9000 });
            let shape = Shape { inner, ..Shape::contiguous(10) };
            let batch = Batch { bases: vec![Ends::default(); 3], pages: pages.collect(), shape };
            source_pieces(&Transfer { batches: vec![batch] })
        };
        assert_eq!([pieces(20, 80), pieces(10, 80), pieces(10, 40)], [1200, 300, 3]);
    }
}

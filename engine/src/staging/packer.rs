//! A second way through a transport that reaches the device but is slow on small pieces: those are
//! staged through slots on the device, and the transport moves each slot whole.

use std::sync::Arc;

use super::protocol::{Peer, Request};
use crate::transport::{
    Connection, Endpoint, Features, Producer, Read, TransportError, async_trait,
};

/// Fewer pieces are read directly, since packing costs two round trips and two launches.
const FEWEST_PIECES: u64 = 32;

pub(super) struct Packer {
    /// The transport again, staged through slots on the device.
    pub endpoint: Arc<dyn Endpoint>,
    pub below_bytes: u64,
}

impl Packer {
    /// `direct` itself, unless the producer packs too.
    pub async fn connect_beside(
        &self,
        direct: Arc<dyn Connection>,
        mut producer: Producer,
    ) -> Result<Arc<dyn Connection>, TransportError> {
        let peer = Peer(producer.service);
        if !producer.features.contains(Features::PACKING)
            || !peer.ask::<bool>(Request::Packs).await?
        {
            return Ok(direct);
        }
        producer.service = peer.nested(Request::Packed);
        let packed = self.endpoint.connect(producer).await?;
        Ok(Arc::new(PackingConnection { direct, packed, below_bytes: self.below_bytes }))
    }
}

pub(super) fn path_with_packing(direct: &dyn Connection) -> String {
    let packed = "small pieces packed";
    direct.path().map_or_else(|| packed.into(), |path| format!("{path}, {packed}"))
}

struct PackingConnection {
    direct: Arc<dyn Connection>,
    packed: Arc<dyn Connection>,
    below_bytes: u64,
}

#[async_trait]
impl Connection for PackingConnection {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        let (bytes, pieces) = (read.transfer().bytes(), read.transfer().run_count());
        let packs = pieces >= FEWEST_PIECES && bytes / pieces < self.below_bytes;
        if packs { &self.packed } else { &self.direct }.read(read).await
    }

    fn path(&self) -> Option<String> {
        Some(path_with_packing(&*self.direct))
    }
}

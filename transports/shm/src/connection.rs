//! The consumer's end: reads from the producer for as long as its process lives.

use std::io;
use std::sync::Arc;

use kvferry_engine::transport::{Connection, Read, TransportError, async_trait};
use parking_lot::Mutex;
use tokio::task::AbortHandle;

use crate::peer::{Peer, exited};
use crate::pool::Pool;

pub(crate) struct ShmConnection {
    link: Arc<Link>,
    is_mapped: bool,
    watcher: AbortHandle,
}

struct Link {
    peer: Mutex<Option<Arc<Peer>>>,
    pool: Arc<Pool>,
}

impl Link {
    fn close(&self) {
        if let Some(peer) = self.peer.lock().take() {
            self.pool.close(peer);
        }
    }
}

impl ShmConnection {
    pub fn open(peer: Peer, pool: Arc<Pool>) -> io::Result<Self> {
        pool.start()?;
        let exit = peer.watch()?;
        let is_mapped = peer.is_mapped();
        let link = Arc::new(Link { peer: Mutex::new(Some(Arc::new(peer))), pool });
        // A mapping keeps a dead producer's memory allocated, and its replacement needs that.
        let watched = Arc::downgrade(&link);
        let watcher = tokio::spawn(async move {
            if exit.readable().await.is_ok()
                && let Some(link) = watched.upgrade()
            {
                link.close();
            }
        });
        Ok(Self { link, is_mapped, watcher: watcher.abort_handle() })
    }
}

#[async_trait]
impl Connection for ShmConnection {
    async fn read(&self, read: Read) -> Result<(), TransportError> {
        let peer = self.link.peer.lock().clone().ok_or_else(exited)?;
        peer.check_bounds(read.transfer()).await?;
        self.link.pool.copy(peer, read).await
    }

    fn path(&self) -> Option<String> {
        self.is_mapped.then(|| "mapped".into())
    }
}

impl Drop for ShmConnection {
    fn drop(&mut self) {
        self.watcher.abort();
        self.link.close();
    }
}

//! Starts the ranks' engines and transports, the first time that a peer needs them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_engine::layout::{GroupKind, Layout};
use kvferry_engine::{Error, ErrorKind};
use tokio::time::timeout;

use super::{Core, Order, order_all};
use crate::offload::slabs::NULL_BLOCK;

/// After a start that failed, as for want of a port.
const PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub(super) enum Sharing {
    #[default]
    Unneeded,
    Starting,
    Ready,
    Failed(Error, Instant),
}

impl Core {
    /// Returns at once, with the error of a recent attempt.
    pub fn begin_sharing(self: &Arc<Self>) -> Result<(), Error> {
        match self.sharing.borrow().clone() {
            Sharing::Starting | Sharing::Ready => return Ok(()),
            Sharing::Failed(error, at) if at.elapsed() < PAUSE => return Err(error),
            Sharing::Unneeded | Sharing::Failed(..) => {}
        }
        self.sharing.send_replace(Sharing::Starting);
        let core = self.clone();
        tokio::spawn(async move {
            let scheduler = core.watched.engine.inner_address();
            let order = |slots| Some(Order::Share { scheduler, layout: core.arena_layout(slots) });
            let outcome = order_all(&core.ranks, core.slots.iter().map(order).collect()).await;
            core.sharing.send_replace(match outcome {
                Ok(_) => Sharing::Ready,
                Err(error) => {
                    tracing::error!(%error, "offload can exchange no blocks with peers");
                    Sharing::Failed(error, Instant::now())
                }
            });
        });
        Ok(())
    }

    /// Returns once the ranks can pull and be pulled from.
    pub async fn share(self: &Arc<Self>) -> Result<(), Error> {
        self.begin_sharing()?;
        let mut states = self.sharing.subscribe();
        let ended = states.wait_for(|state| !matches!(state, Sharing::Starting));
        let _ = timeout(self.settings.load_timeout, ended).await;
        match &*self.sharing.borrow() {
            Sharing::Ready => Ok(()),
            Sharing::Failed(error, _) => Err(error.clone()),
            _ => Err(Error::new(ErrorKind::Overloaded, "the store's transports are starting")),
        }
    }

    /// A rank's arena as a cache. A window's blocks are stored whole, like those of full attention.
    fn arena_layout(&self, slots: &Layout) -> Layout {
        let mut layout = slots.clone();
        for (group, &stride) in layout.groups.iter_mut().zip(&self.strides) {
            group.blocks = (self.capacity_bytes / stride) as u32;
            group.null_block = Some(NULL_BLOCK);
            group.parts.iter_mut().for_each(|part| part.strides.block = stride);
            if let GroupKind::Window { .. } = group.kind {
                group.kind = GroupKind::Full;
            }
        }
        layout
    }
}

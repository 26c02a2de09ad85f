//! The tasks that talk to other engines, on behalf of the actors.

mod dial;
mod inspect;
mod read;
mod route;
mod serve;
mod services;

use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;

pub(crate) use self::dial::{Links, plan, reach_ranks, stay_joined};
pub(crate) use self::inspect::{inspect, status};
pub(crate) use self::read::read;
pub(crate) use self::route::Route;
pub(crate) use self::serve::accept;
use crate::ids::LinkId;
use crate::link::Link;
use crate::link::network::Stream;
use crate::link::secure::{Channel, Handshake, Side};
use crate::runtime::Runtime;
use crate::telemetry::LINKS;
use crate::transport::TransportError;
use crate::wire::Message;
use crate::{Error, ErrorKind};

impl Runtime {
    async fn secure(&self, stream: Box<dyn Stream>, side: Side) -> Result<Channel, Error> {
        let (trust, patience) = (&self.setup.trust, self.config().peer_timeout);
        Handshake { side, trust, patience, ephemeral: None }.run(stream).await
    }

    /// Runs a link on a task of its own. `hear` gets each message, and last the reason for its end.
    fn run_link(
        self: &Arc<Self>,
        channel: Channel,
        peer: SocketAddr,
        inbound: bool,
        mut hear: impl FnMut(&Link, Result<Message, Error>) + Send + 'static,
    ) -> Link {
        let link = Link::new(LinkId(self.next_number()), peer);
        self.links.insert(link.id(), (link.clone(), inbound));
        let direction = if inbound { "inbound" } else { "outbound" };
        self.setup.telemetry.count(LINKS, &[("direction", direction)]);
        let (runtime, running) = (self.clone(), link.clone());
        self.spawn(async move {
            let patience = runtime.config().peer_timeout;
            let why = running.pump(channel, patience, |message| hear(&running, Ok(message))).await;
            tracing::debug!(why = ?why.to_string(), "a link ended");
            hear(&running, Err(why));
            drop(hear);
            runtime.links.remove(&running.id());
        });
        link
    }

    /// Bounds a wait for the engine at `peer`.
    async fn patiently<T>(
        &self,
        peer: SocketAddr,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let patience = self.config().peer_timeout;
        tokio::time::timeout(patience, work).await.unwrap_or_else(|_| {
            Err(Error::new(
                ErrorKind::PeerLost,
                format!("{peer} did not answer within {patience:?}"),
            ))
        })
    }

    /// Runs a transport's code, so that its panic fails one call.
    async fn contained<T>(
        &self,
        transport: &str,
        work: impl Future<Output = Result<T, TransportError>>,
    ) -> Result<T, TransportError> {
        AssertUnwindSafe(work)
            .catch_unwind()
            .await
            .unwrap_or_else(|_| Err(self.panicked(transport)))
    }

    fn panicked(&self, transport: &str) -> TransportError {
        self.setup.health.panicked(transport);
        TransportError::Failed("it panicked".into())
    }
}

fn out_of_turn(link: &Link) -> Error {
    link.lost("it replied to another question than was asked")
}

//! kvferry's TCP transport. It works between any two hosts, and serves only bytes of a live hold.
//!
//! A connection is a few persistent streams, opened with single-use tokens that came over the
//! control link. The consumer cuts a read into chunks and pipelines their requests; the producer
//! answers each with its payload, straight from the blocks, and a status. A fixed set of threads
//! drives all streams of all peers, without blocking. If either end demands it, a stream carries
//! the same bytes in encrypted records. Where both ends list rails, each pair of cards that
//! connects has streams of its own.

mod cards;
mod cipher;
mod connection;
mod dialler;
mod fuzz;
mod greeting;
mod job;
mod listener;
mod options;
mod payload;
mod pool;
mod rails;
mod receiver;
#[cfg(test)]
mod recorded;
mod records;
mod sender;
mod service;
mod share;
mod socket;
mod vectored;
mod wire;

use std::sync::Arc;

use kvferry_engine::memory::Region;
use kvferry_engine::transport::{
    Capabilities, Connection, Context, Endpoint, Grants, OptionTable, Producer, Service, Transport,
    TransportError, TransportFactory, async_trait, option_table,
};

use crate::cards::Card;
use crate::cipher::Cipher;
use crate::dialler::Dialler;
pub use crate::fuzz::fuzz;
use crate::listener::Listener;
use crate::options::Options;
use crate::payload::Memory;
use crate::pool::Pool;
use crate::service::TcpService;

/// Starts the transport named `tcp`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp;

impl TransportFactory for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    fn default_options(&self) -> OptionTable {
        option_table(&Options::default())
    }

    fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError> {
        let options = context.parse_options::<Options>()?.checked()?;
        let ports = options.ports_within(&context.ports)?;
        let cards = Card::find_all(&options.rails).map_err(TransportError::Config)?;
        context.rails.declare(&Vec::from_iter(cards.iter().map(|it| it.address().to_string())));
        let listener = Arc::new(Listener::new(context.listen, ports, options.clone()));
        let rail_listeners = cards.iter().map(|card| listener.on(card).into()).collect();
        let pool = Pool::new(context.workers.clone(), options.threads);
        let shared = Shared { options, cards, listener, rail_listeners, pool, context };
        Ok(Arc::new(TcpTransport(Arc::new(shared))))
    }

    fn pins_memory(&self) -> bool {
        false
    }

    fn protects_payload(&self) -> bool {
        true
    }
}

/// What all connections of one engine share.
struct Shared {
    options: Options,
    cards: Vec<Card>,
    listener: Arc<Listener>,
    /// One for each card.
    rail_listeners: Vec<Arc<Listener>>,
    pool: Pool,
    context: Context,
}

struct TcpTransport(Arc<Shared>);

#[async_trait]
impl Transport for TcpTransport {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.pins_memory = false;
        capabilities.serves_under_grant = true;
        capabilities
    }

    fn describe(&self) -> String {
        let Shared { options, cards, context, .. } = &*self.0;
        let (streams, threads) = (options.streams(), options.threads);
        let cipher =
            context.encrypt.then(|| format!(", encrypted ({})", Cipher::fastest_here().name()));
        let cipher = cipher.unwrap_or_default();
        let mut text = format!("kernel TCP, {streams} streams a peer on {threads} threads{cipher}");
        for (index, Card { net, device }) in cards.iter().enumerate() {
            let device = device.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
            text +=
                &format!("{}{}{device}", if index == 0 { "; rails " } else { ", " }, net.addr());
        }
        text
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        Ok(Arc::new(TcpEndpoint { shared: self.0.clone(), memory: Memory::new(regions)? }))
    }

    async fn drain(&self) {
        for listener in self.0.rail_listeners.iter().chain([&self.0.listener]) {
            listener.close().await;
        }
        self.0.pool.stop().await;
    }
}

struct TcpEndpoint {
    shared: Arc<Shared>,
    memory: Arc<Memory>,
}

#[async_trait]
impl Endpoint for TcpEndpoint {
    fn serve(&self, grants: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        Ok(Arc::new(TcpService::new(self.shared.clone(), self.memory.clone(), grants)))
    }

    async fn connect(&self, producer: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        let dialler =
            Dialler { shared: self.shared.clone(), memory: self.memory.clone(), producer };
        let invited = dialler.greet_first().await?;
        if self.shared.cards.is_empty() {
            if !invited.rails.is_empty() {
                let producer = dialler.producer.host;
                tracing::warn!(%producer, "it has `rails`, but this node lists none, so one card is used");
            }
            return dialler.open_direct(invited).await;
        }
        rails::connect(dialler, invited).await
    }
}

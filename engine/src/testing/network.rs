//! Control links in memory, which a test can freeze or cut.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::io::{DuplexStream, copy_bidirectional, duplex};
use tokio::sync::{mpsc, watch};

use crate::api::EngineBuilder;
use crate::link::network::{Listener, Network, Stream};

const BUFFER_BYTES: usize = 64 << 10;

/// Carries the control links of the engines that are started on it. Clones share it.
#[derive(Clone, Default)]
pub struct MemoryNetwork(Arc<Mutex<Hosts>>);

#[derive(Default)]
struct Hosts {
    listeners: HashMap<SocketAddr, mpsc::UnboundedSender<DuplexStream>>,
    weather: HashMap<SocketAddr, watch::Sender<Weather>>,
    last_port: u16,
}

#[derive(Clone, Copy, Default)]
struct Weather {
    frozen: bool,
    cuts: u64,
}

impl MemoryNetwork {
    /// Stops every byte to and from the engine at `address`, as if its process were stopped.
    pub fn freeze(&self, address: SocketAddr) {
        self.change(address, |weather| weather.frozen = true);
    }

    /// Lets the bytes flow again.
    pub fn thaw(&self, address: SocketAddr) {
        self.change(address, |weather| weather.frozen = false);
    }

    /// Breaks the links that were dialled to `address`. New ones can be made.
    pub fn cut(&self, address: SocketAddr) {
        self.change(address, |weather| weather.cuts += 1);
    }

    fn change(&self, address: SocketAddr, change: fn(&mut Weather)) {
        self.0.lock().weather.entry(address).or_default().send_modify(change);
    }
}

impl EngineBuilder {
    /// Puts the engine's control links on `network`, in place of TCP.
    pub fn network(mut self, network: &MemoryNetwork) -> Self {
        self.network = Arc::new(network.clone());
        self
    }
}

#[async_trait]
impl Network for MemoryNetwork {
    fn listen(&self, mut address: SocketAddr) -> io::Result<(Box<dyn Listener>, SocketAddr)> {
        let mut hosts = self.0.lock();
        if address.port() == 0 {
            hosts.last_port += 1;
            address.set_port(hosts.last_port);
        }
        if hosts.listeners.get(&address).is_some_and(|listener| !listener.is_closed()) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        let (sender, receiver) = mpsc::unbounded_channel();
        hosts.listeners.insert(address, sender);
        Ok((Box::new(MemoryListener(receiver, address)), address))
    }

    async fn dial(&self, address: SocketAddr) -> io::Result<Box<dyn Stream>> {
        let ((dialler, near), (far, listener)) = (duplex(BUFFER_BYTES), duplex(BUFFER_BYTES));
        let mut hosts = self.0.lock();
        let accepted = hosts.listeners.get(&address).and_then(|it| it.send(listener).ok());
        accepted.ok_or(io::ErrorKind::ConnectionRefused)?;
        tokio::spawn(relay(near, far, hosts.weather.entry(address).or_default().subscribe()));
        Ok(Box::new(dialler))
    }
}

async fn relay(
    mut near: DuplexStream,
    mut far: DuplexStream,
    mut weather: watch::Receiver<Weather>,
) {
    let cuts = weather.borrow().cuts;
    let mut copying = std::pin::pin!(copy_bidirectional(&mut near, &mut far));
    let present = weather.clone();
    while weather.borrow_and_update().cuts == cuts {
        // Under the weather's lock, so that no byte passes once `freeze` has returned.
        let copy = poll_fn(|task| match present.borrow() {
            now if now.frozen => Poll::Pending,
            _now => copying.as_mut().poll(task),
        });
        tokio::select! {
            biased;
            Ok(()) = weather.changed() => {}
            _ = copy => return,
        }
    }
}

struct MemoryListener(mpsc::UnboundedReceiver<DuplexStream>, SocketAddr);

#[async_trait]
impl Listener for MemoryListener {
    async fn accept(&mut self) -> io::Result<(Box<dyn Stream>, SocketAddr)> {
        let stream = self.0.recv().await.ok_or(io::ErrorKind::NotConnected)?;
        Ok((Box::new(stream), SocketAddr::new(self.1.ip(), 0)))
    }
}

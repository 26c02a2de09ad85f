//! The `[transport.tcp]` table.

use std::num::NonZero;

use kvferry_engine::config::ByteSize;
use kvferry_engine::transport::{Ports, TransportError};
use serde::{Deserialize, Serialize};
use tokio::net::TcpSocket;

use crate::socket::set_congestion_control;
use crate::wire::MAX_STREAMS;

/// Enough by default to fill a fast card, while every rank of a host has as many.
const DEFAULT_THREADS: usize = 8;
const MAX_THREADS: usize = MAX_STREAMS / 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    /// Threads that move the bytes of all peers' long reads. Short ones have as many again.
    pub threads: usize,
    /// Streams over which a long read is spread; by default one for each thread.
    streams: Option<usize>,
    /// Bytes asked for ahead, on each stream.
    pub window: ByteSize,
    /// The first and last port that may be listened on; by default any of the instance's.
    ports: [u16; 2],
    /// The algorithm with which a producer sends; by default the system's, unless that is BBR.
    pub congestion_control: Option<String>,
    /// This node's cards, each by an address, a subnet or an interface.
    pub rails: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads = cores.min(DEFAULT_THREADS);
        Self {
            threads,
            streams: None,
            window: ByteSize(16 << 20),
            ports: [0, 0],
            congestion_control: None,
            rails: Vec::new(),
        }
    }
}

impl Options {
    pub fn checked(self) -> Result<Self, TransportError> {
        let wrong = |message| Err(TransportError::Config(message));
        for (key, count) in [("threads", self.threads), ("streams", self.streams())] {
            if !(1..=MAX_THREADS).contains(&count) {
                return wrong(format!(
                    "`{key}` is {count}; it must lie between 1 and {MAX_THREADS}"
                ));
            }
        }
        if self.window.0 == 0 {
            return wrong(
                "`window` is 0; give the link's rate times its round trip, or more".into(),
            );
        }
        if let Some(name) = &self.congestion_control
            && let Ok(socket) = TcpSocket::new_v4()
            && let Err(cause) = set_congestion_control(&socket, Some(name))
        {
            return wrong(format!(
                "`congestion_control` is {name:?}, which the kernel refuses: {cause}; the sysctl \
                 net.ipv4.tcp_allowed_congestion_control lists those that it takes"
            ));
        }
        Ok(self)
    }

    pub fn ports_within(&self, instance: &Ports) -> Result<Ports, TransportError> {
        match self.ports {
            [0, _] => Ok(instance.clone()),
            own => instance.within("transport.tcp.ports", own).map_err(TransportError::Config),
        }
    }

    pub fn streams(&self) -> usize {
        self.streams.unwrap_or(self.threads)
    }
}

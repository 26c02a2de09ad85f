//! A kvferry transport for tests: it copies within one process, and misbehaves on request.
//!
//! Give a clone of one [`Mock`] to each engine. The clones share a script and a record, so the test
//! keeps one to say what the next read does, and to see what was read.
//!
//! ```
//! use kvferry_engine::transport::{TransportError, TransportRegistry};
//! use kvferry_mock::{Gate, Mock, Script};
//!
//! let mock = Mock::new();
//! let transports = TransportRegistry::default().with(mock.clone());
//!
//! // The next read lands 100 bytes, waits until the test opens the gate, and then breaks.
//! let gate = Gate::new();
//! let broken = TransportError::Failed("the cable was pulled".into());
//! mock.next_read(Script::new().copy(100).wait(&gate).fail(broken));
//! ```

mod reader;
mod script;
mod transport;

use std::collections::VecDeque;
use std::sync::Arc;

use kvferry_engine::transport::{
    Capabilities, Context, GrantId, Transport, TransportError, TransportFactory,
};
use parking_lot::Mutex;
pub use script::{Gate, Script};

/// The transport's factory, and the handle by which a test scripts it.
///
/// Reads and connects follow the script of the consumer's `Mock`.
#[derive(Clone)]
pub struct Mock {
    name: Arc<str>,
    capabilities: Capabilities,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    next_reads: VecDeque<Script>,
    every_read: Script,
    start_error: Option<TransportError>,
    register_error: Option<TransportError>,
    serve_error: Option<TransportError>,
    connect_error: Option<TransportError>,
    connect_gate: Option<Gate>,
    reads: Vec<ReadRecord>,
    connects: usize,
    open_connections: usize,
    open_services: usize,
}

/// What became of one read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReadRecord {
    /// The grant that it named.
    pub grant: GrantId,
    /// The bytes that it asked for.
    pub bytes: u64,
    /// The runs that it asked for.
    pub runs: u64,
    /// The bytes that have landed so far.
    pub copied_bytes: u64,
    /// How it ended, once it can write no more.
    pub outcome: Option<Outcome>,
}

/// How a read ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Every byte landed.
    Done,
    /// The script, the grant or the producer's going made it fail.
    Failed(TransportError),
    /// The engine stopped waiting, and the read stopped.
    Cancelled,
    /// Its thread panicked, as scripted.
    Panicked,
}

impl Mock {
    /// A transport named `mock` that reads host memory one-sidedly, and never fails.
    pub fn new() -> Self {
        let mut capabilities = Capabilities::default();
        capabilities.pins_memory = false;
        Self { name: "mock".into(), capabilities, state: Arc::default() }
    }

    /// Gives it another name, so that a config can list several.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Makes it copy under the producer's grant, as `tcp` does, and not one-sidedly.
    #[must_use]
    pub fn serving_under_grant(mut self) -> Self {
        self.capabilities.serves_under_grant = true;
        self
    }

    /// Makes it claim to pin memory, as an RDMA transport does.
    #[must_use]
    pub fn pinning_memory(mut self) -> Self {
        self.capabilities.pins_memory = true;
        self
    }

    /// Makes it copy device memory itself, so that the engine does not stage.
    #[must_use]
    pub fn reaching_devices(mut self) -> Self {
        self.capabilities.device_memory = true;
        self
    }

    /// Makes it ask for pieces of device memory below this size to be packed, as RDMA does.
    #[must_use]
    pub fn packing_below(mut self, bytes: u64) -> Self {
        self.capabilities.pack_below_bytes = bytes;
        self
    }

    /// Queues a script for one read.
    pub fn next_read(&self, script: Script) {
        self.state.lock().next_reads.push_back(script);
    }

    /// Sets the script of every read for which none is queued.
    pub fn every_read(&self, script: Script) {
        self.state.lock().every_read = script;
    }

    /// Makes starting the transport fail, until called with `None`.
    pub fn fail_start(&self, error: Option<TransportError>) {
        self.state.lock().start_error = error;
    }

    /// Makes registering memory fail, until called with `None`.
    pub fn fail_register(&self, error: Option<TransportError>) {
        self.state.lock().register_error = error;
    }

    /// Makes the producer refuse new connections, until called with `None`.
    pub fn fail_serve(&self, error: Option<TransportError>) {
        self.state.lock().serve_error = error;
    }

    /// Makes connecting fail, until called with `None`.
    pub fn fail_connect(&self, error: Option<TransportError>) {
        self.state.lock().connect_error = error;
    }

    /// Makes every connect wait until `gate` is open.
    pub fn hold_connects(&self, gate: &Gate) {
        self.state.lock().connect_gate = Some(gate.clone());
    }

    /// Every read so far, in the order in which they started.
    pub fn reads(&self) -> Vec<ReadRecord> {
        self.state.lock().reads.clone()
    }

    /// How many connections were ever made.
    pub fn connects(&self) -> usize {
        self.state.lock().connects
    }

    /// How many connections consumers still hold.
    pub fn open_connections(&self) -> usize {
        self.state.lock().open_connections
    }

    /// How many connections producers still serve.
    pub fn open_services(&self) -> usize {
        self.state.lock().open_services
    }
}

impl Default for Mock {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct NoOptions {}

impl TransportFactory for Mock {
    fn name(&self) -> &str {
        &self.name
    }

    fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError> {
        let NoOptions {} = context.parse_options()?;
        self.state.lock().start_error.clone().map_or(Ok(()), Err)?;
        Ok(Arc::new(transport::MockTransport { mock: self.clone(), workers: context.workers }))
    }

    fn pins_memory(&self) -> bool {
        self.capabilities.pins_memory
    }
}

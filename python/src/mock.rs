//! The scriptable transport, as `kvferry.testing` has it. The doc comments are Python's docstrings.

use std::time::Instant;

use kvferry::transport::{TransportError, TransportRegistry};
use kvferry::{Config, Error};
use kvferry_mock::{Outcome, ReadRecord};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::raise;
use crate::numbers::{argument, to_duration, to_timeout};
use crate::waiting::SIGNAL_INTERVAL;

/// The mocks whose `with` blocks are open, outermost first.
static ENTERED: Mutex<Vec<Py<Mock>>> = Mutex::new(Vec::new());

/// The transports that `config` can name. If it names none, mocks take the place of them all,
/// since a real one would otherwise make good every scripted failure.
pub fn transports_for(config: &mut Config) -> TransportRegistry {
    let entered = ENTERED.lock();
    let names = &mut config.engine.transports;
    let names_none = names.is_empty();
    entered.iter().map(Py::get).fold(kvferry::transports(), |registry, Mock { name, mock }| {
        if names_none && !names.contains(name) {
            names.push(name.clone());
        }
        registry.with(mock.clone())
    })
}

/// A transport that copies within one process, and misbehaves on request.
///
/// An `Engine` or a `Stack` that is made inside `with mock:`, on any thread, has it for good, and
/// uses no other unless its config lists `transports`. Reads and connects follow the consumer's
/// mock. With `serves_under_grant` it copies only while the producer's hold lasts, as `tcp` does,
/// and otherwise one-sidedly, as RDMA does.
#[pyclass(frozen, module = "kvferry.testing")]
pub struct Mock {
    /// The name by which a config lists it, and a pull's event names it.
    #[pyo3(get)]
    name: String,
    mock: kvferry_mock::Mock,
}

#[pymethods]
impl Mock {
    #[new]
    #[pyo3(signature = (name="mock", *, serves_under_grant=false, pins_memory=false, reaches_devices=false))]
    fn new(name: &str, serves_under_grant: bool, pins_memory: bool, reaches_devices: bool) -> Self {
        let name = name.trim().to_lowercase();
        let mut mock = kvferry_mock::Mock::new().named(&name);
        if serves_under_grant {
            mock = mock.serving_under_grant();
        }
        if pins_memory {
            mock = mock.pinning_memory();
        }
        if reaches_devices {
            mock = mock.reaching_devices();
        }
        Self { name, mock }
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        ENTERED.lock().push(this.clone().unbind());
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(this: Bound<'_, Self>, _exception: &Bound<'_, PyTuple>) {
        let mut entered = ENTERED.lock();
        if let Some(index) = entered.iter().rposition(|mock| mock.is(&this)) {
            entered.remove(index);
        }
    }

    /// Queues a script for one read.
    fn next_read(&self, script: &Script) {
        self.mock.next_read(script.0.clone());
    }

    /// Sets the script of every read for which none is queued.
    fn every_read(&self, script: &Script) {
        self.mock.every_read(script.0.clone());
    }

    /// Makes starting the transport fail for this cause, until called with `None`.
    fn fail_start(&self, cause: Option<&str>) {
        self.mock.fail_start(cause.map(TransportError::unusable));
    }

    /// Makes registering a cache fail for this cause, until called with `None`.
    fn fail_register(&self, cause: Option<&str>) {
        self.mock.fail_register(cause.map(TransportError::unusable));
    }

    /// Makes the producer refuse new connections for this cause, until called with `None`.
    fn fail_serve(&self, cause: Option<&str>) {
        self.mock.fail_serve(cause.map(TransportError::failed));
    }

    /// Makes connecting fail for this cause, until called with `None`.
    fn fail_connect(&self, cause: Option<&str>) {
        self.mock.fail_connect(cause.map(TransportError::failed));
    }

    /// Makes every connect wait until `gate` is open.
    fn hold_connects(&self, gate: &Gate) {
        self.mock.hold_connects(&gate.0);
    }

    /// Every read so far, as it stands now, in the order in which they began.
    #[getter]
    fn reads(&self) -> Vec<Read> {
        self.mock.reads().into_iter().map(Read::from).collect()
    }

    /// How many connections were ever made.
    #[getter]
    fn connects(&self) -> usize {
        self.mock.connects()
    }

    /// How many connections consumers still hold.
    #[getter]
    fn open_connections(&self) -> usize {
        self.mock.open_connections()
    }

    /// How many connections producers still serve.
    #[getter]
    fn open_services(&self) -> usize {
        self.mock.open_services()
    }
}

/// What has become of one read.
#[pyclass(frozen, get_all, module = "kvferry.testing")]
#[derive(Debug)]
pub struct Read {
    /// The bytes that it asked for.
    bytes: u64,
    /// The contiguous pieces that it asked for.
    runs: u64,
    /// The bytes that have landed.
    copied_bytes: u64,
    /// `done`, `failed` or `cancelled`, and `None` for as long as it may write.
    outcome: Option<&'static str>,
}

impl From<ReadRecord> for Read {
    fn from(ReadRecord { bytes, runs, copied_bytes, outcome, .. }: ReadRecord) -> Self {
        let outcome = outcome.map(|outcome| match outcome {
            Outcome::Done => "done",
            Outcome::Cancelled => "cancelled",
            _ => "failed",
        });
        Self { bytes, runs, copied_bytes, outcome }
    }
}

#[pymethods]
impl Read {
    fn __repr__(&self) -> String {
        let Self { bytes, copied_bytes, outcome, .. } = self;
        format!("<Read of {copied_bytes}/{bytes} bytes, {}>", outcome.unwrap_or("under way"))
    }
}

/// The steps of one read, in order. Whatever they leave uncopied is copied after the last.
/// Each method returns a new script.
#[pyclass(frozen, module = "kvferry.testing")]
pub struct Script(kvferry_mock::Script);

#[pymethods]
impl Script {
    #[new]
    fn new() -> Self {
        Self(kvferry_mock::Script::new())
    }

    /// Lands this many more bytes, or all that are left.
    #[pyo3(signature = (bytes=None))]
    fn copy(&self, bytes: Option<i64>) -> PyResult<Self> {
        let bytes = bytes.map(|bytes| argument("bytes", bytes)).transpose()?;
        Ok(Self(self.0.clone().copy(bytes.map_or(u64::MAX, u64::from))))
    }

    /// Moves nothing for this long.
    fn sleep(&self, seconds: f64) -> PyResult<Self> {
        Ok(Self(self.0.clone().sleep(to_duration("the sleep", seconds)?)))
    }

    /// Moves nothing until `gate` is open. Later reads overtake this one.
    fn wait(&self, gate: &Gate) -> Self {
        Self(self.0.clone().wait(&gate.0))
    }

    /// Ends the read as a broken connection does.
    #[pyo3(signature = (cause="the mock was scripted to fail"))]
    fn fail(&self, cause: &str) -> Self {
        Self(self.0.clone().fail(TransportError::failed(cause)))
    }

    /// Lands the read's last bytes first.
    fn backwards(&self) -> Self {
        Self(self.0.clone().backwards())
    }

    /// Pauses for `seconds` before every piece, and makes none longer than `piece_bytes`.
    fn throttled(&self, piece_bytes: i64, seconds: f64) -> PyResult<Self> {
        let piece_bytes = argument("piece_bytes", piece_bytes)?;
        if piece_bytes == 0 {
            return Err(raise(Error::invalid("piece_bytes is 0; it must be at least 1")));
        }
        Ok(Self(self.0.clone().throttled(piece_bytes.into(), to_duration("the pause", seconds)?)))
    }

    /// Carries on, and writes, after the read was cancelled, as a network card would.
    fn ignoring_cancel(&self) -> Self {
        Self(self.0.clone().ignoring_cancel())
    }
}

/// A point at which reads or connects wait until the test lets them go. It starts closed.
#[pyclass(frozen, module = "kvferry.testing")]
pub struct Gate(kvferry_mock::Gate);

#[pymethods]
impl Gate {
    #[new]
    fn new() -> Self {
        Self(kvferry_mock::Gate::new())
    }

    /// Lets everything through, now and from now on.
    fn open(&self) {
        self.0.open();
    }

    /// How many have reached the gate, whether or not they have passed it.
    #[getter]
    fn arrivals(&self) -> usize {
        self.0.arrivals()
    }

    /// Blocks until `count` have reached the gate. False if `timeout` seconds pass first.
    #[pyo3(signature = (count=1, timeout=None))]
    fn wait_for_arrivals(
        &self,
        py: Python<'_>,
        count: i64,
        timeout: Option<f64>,
    ) -> PyResult<bool> {
        let (count, timeout) = (argument("count", count)? as usize, to_timeout(timeout)?);
        let started = Instant::now();
        loop {
            let left = timeout.saturating_sub(started.elapsed());
            let arrived = py.detach(|| self.0.wait_for_arrivals(count, left.min(SIGNAL_INTERVAL)));
            if arrived || left.is_zero() {
                return Ok(arrived);
            }
            py.check_signals()?;
        }
    }
}

//! Carries `tracing` events to a Python thread, which hands them to `logging`.
//!
//! An engine's threads only ever queue: one that waited for the GIL would stall transfers behind
//! the host's Python.

use std::fmt::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use parking_lot::{Mutex, RwLock};
use pyo3::prelude::*;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

/// Records that wait for the GIL. A burst beyond this is counted and dropped.
const BACKLOG: usize = 4096;

/// Python's level, the Rust module, and the text.
type Record = (u8, &'static str, String);

static QUEUE: RwLock<Option<SyncSender<Record>>> = RwLock::new(None);
static LEVEL: RwLock<LevelFilter> = RwLock::new(LevelFilter::OFF);
static DROPPED: AtomicU64 = AtomicU64::new(0);

const LEVELS: [(Level, u8); 5] = [
    (Level::TRACE, 5),
    (Level::DEBUG, 10),
    (Level::INFO, 20),
    (Level::WARN, 30),
    (Level::ERROR, 40),
];

fn python_level(level: Level) -> u8 {
    LEVELS.iter().find(|(known, _)| *known == level).map_or(0, |(_, number)| *number)
}

/// The process's log records from now on, as an iterator that waits for the next.
#[pyclass(frozen, module = "kvferry._native")]
pub struct Logs(Mutex<Receiver<Record>>);

#[pymethods]
impl Logs {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = sync_channel(BACKLOG);
        *QUEUE.write() = Some(sender);
        // It fails only when it has been done, as in the child of a fork.
        let _ = tracing::subscriber::set_global_default(Forwarder);
        Self(Mutex::new(receiver))
    }

    /// Records below this level of `logging` are never formatted.
    #[staticmethod]
    fn set_level(least: i64) {
        let level = LEVELS.iter().find(|(_, number)| i64::from(*number) >= least);
        *LEVEL.write() = level.map(|(level, _)| *level).into();
        tracing::callsite::rebuild_interest_cache();
    }

    /// Ends the iteration, after the records that are queued.
    #[staticmethod]
    fn close() {
        *QUEUE.write() = None;
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> Option<Record> {
        match DROPPED.swap(0, Ordering::Relaxed) {
            0 => py.detach(|| self.0.lock().recv().ok()),
            dropped => {
                let text = format!("dropped {dropped} log records that came too fast");
                Some((python_level(Level::WARN), module_path!(), text))
            }
        }
    }
}

struct Forwarder;

impl Subscriber for Forwarder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= *LEVEL.read()
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = Text::default();
        event.record(&mut text);
        let metadata = event.metadata();
        let record =
            (python_level(*metadata.level()), metadata.target(), text.message + &text.fields);
        if QUEUE.read().as_ref().is_some_and(|queue| queue.try_send(record).is_err()) {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
    }

    // Spans are never enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[derive(Default)]
struct Text {
    message: String,
    fields: String,
}

impl Visit for Text {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        // Writing to a string cannot fail.
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.fields, " {name}={value:?}"),
        };
    }
}

//! The thread that asks device events whether they have completed, so that the control thread
//! never calls a driver.
//!
//! It polls, because a driver's wait could not be given up, and would hide every other event.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;
use tokio::time::timeout;

use super::Basics;
use crate::error::{Error, ErrorKind};
use crate::memory::DeviceEvent;
use crate::transport::Workers;

/// The pause between polls is an eighth of the newest event's wait so far, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

type Outcome = Option<Result<(), Error>>;

pub(crate) struct DeviceEvents {
    shared: Arc<Shared>,
    workers: Workers,
    patience: Duration,
    /// The thread keeps a receiver.
    running: watch::Sender<()>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// By address, since a step's holds and pulls share one event. Their limits bound it.
    pending: HashMap<usize, (Arc<dyn DeviceEvent>, watch::Sender<Outcome>)>,
    /// Whether an event has come since the last poll began.
    has_news: bool,
    stopped: bool,
}

impl DeviceEvents {
    pub fn new(basics: &Basics) -> Self {
        Self {
            shared: Arc::default(),
            workers: basics.health.workers("events"),
            patience: basics.config.device_timeout,
            running: watch::Sender::new(()),
        }
    }

    /// Waits for at most `device_timeout`. An event is polled only while a future waits for it.
    pub async fn completion_of(&self, event: &Arc<dyn DeviceEvent>) -> Result<(), Error> {
        let (mut outcome, patience) = (self.watch(event)?, self.patience);
        let why = match timeout(patience, outcome.wait_for(Option::is_some)).await {
            Ok(outcome) => match outcome.ok().and_then(|outcome| outcome.clone()) {
                Some(outcome) => return outcome,
                None => "the query of a device event panicked".into(),
            },
            Err(_) => {
                format!("a device event did not complete within {patience:?} (`device_timeout`)")
            }
        };
        Err(Error::new(ErrorKind::Device, why))
    }

    /// Returns when the thread has ended.
    pub async fn stop(&self) {
        self.shared.state.lock().stopped = true;
        self.shared.changed.notify_one();
        self.running.closed().await;
    }

    fn watch(&self, event: &Arc<dyn DeviceEvent>) -> Result<watch::Receiver<Outcome>, Error> {
        if self.running.is_closed() {
            self.start()?;
        }
        let mut state = self.shared.state.lock();
        let State { pending, has_news, .. } = &mut *state;
        let (_, outcome) = pending.entry(Arc::as_ptr(event).addr()).or_insert_with(|| {
            *has_news = true;
            self.shared.changed.notify_one();
            (event.clone(), watch::Sender::new(None))
        });
        Ok(outcome.subscribe())
    }

    fn start(&self) -> Result<(), Error> {
        let (shared, running, mut asking) = (self.shared.clone(), self.running.subscribe(), None);
        let body = move || {
            let _running = &running;
            // After a panic, the event that caused it fails its waiters and is not asked again.
            let culprit = asking.take().and_then(|key| shared.state.lock().pending.remove(&key));
            drop(culprit);
            shared.poll(&mut asking);
        };
        self.workers.spawn("events", body).map(drop).map_err(|error| {
            let message = format!("cannot start the thread that waits for device events: {error}");
            Error::new(ErrorKind::Overloaded, message)
        })
    }
}

impl Shared {
    /// No event is asked or dropped under the lock, which the control thread takes.
    fn poll(&self, asking: &mut Option<usize>) {
        let mut waited = Duration::ZERO;
        while let Some(events) = self.next_round(&mut waited) {
            for (key, event) in events {
                *asking = Some(key);
                let answer = event.is_complete();
                *asking = None;
                let mut state = self.state.lock();
                let Entry::Occupied(entry) = state.pending.entry(key) else { continue };
                let outcome = match answer {
                    Ok(false) if !entry.get().1.is_closed() => continue,
                    Ok(false) => None,
                    Ok(true) => Some(Ok(())),
                    Err(error) => Some(Err(error.into())),
                };
                let (_, waiters) = entry.remove();
                drop(state);
                waiters.send_replace(outcome);
            }
        }
        let unanswered = std::mem::take(&mut self.state.lock().pending);
        drop(unanswered);
    }

    /// Sleeps until events are due to be asked. `None` once the engine has stopped.
    fn next_round(&self, waited: &mut Duration) -> Option<Vec<(usize, Arc<dyn DeviceEvent>)>> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.pending.is_empty() && !state.stopped);
        let pause = (*waited / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.changed.wait_while_for(&mut state, |state| !state.has_news && !state.stopped, pause);
        *waited =
            if std::mem::take(&mut state.has_news) { Duration::ZERO } else { *waited + pause };
        let events = state.pending.iter().map(|(key, (event, _))| (*key, event.clone()));
        (!state.stopped).then(|| events.collect())
    }
}

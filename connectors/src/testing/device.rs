//! A device stream that runs its work as late as it may.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvferry_engine::memory::{DeviceEvent, MemoryError};
use parking_lot::Mutex;

type Work = Box<dyn FnOnce() -> Result<(), String> + Send>;

/// Work runs only when something waits for it, so a connector that skips an event sees old bytes.
#[derive(Clone, Default)]
pub(super) struct Stream(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    work: VecDeque<Work>,
    done: usize,
    fault: Option<String>,
}

impl Stream {
    pub fn push(&self, work: impl FnOnce() -> Result<(), String> + Send + 'static) {
        self.0.lock().work.push_back(Box::new(work));
    }

    pub fn position(&self) -> usize {
        let queue = self.0.lock();
        queue.done + queue.work.len()
    }

    /// An event that completes no sooner than `lag` from now.
    pub fn record(&self, lag: Duration) -> Arc<dyn DeviceEvent> {
        Arc::new(Event {
            stream: self.clone(),
            position: self.position(),
            due: Instant::now() + lag,
        })
    }

    /// Runs the work before `position`, and gives the first fault that any work has found.
    pub fn run_to(&self, position: usize) -> Option<String> {
        let mut queue = self.0.lock();
        while queue.done < position {
            let fault = queue.work.pop_front().and_then(|work| work().err());
            queue.fault = queue.fault.take().or(fault);
            queue.done += 1;
        }
        queue.fault.clone()
    }
}

struct Event {
    stream: Stream,
    position: usize,
    due: Instant,
}

impl DeviceEvent for Event {
    fn is_complete(&self) -> Result<bool, MemoryError> {
        if Instant::now() < self.due {
            return Ok(false);
        }
        self.wait().map(|()| true)
    }

    fn wait(&self) -> Result<(), MemoryError> {
        std::thread::sleep(self.due.saturating_duration_since(Instant::now()));
        self.stream.run_to(self.position);
        Ok(())
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({})", self.position)
    }
}

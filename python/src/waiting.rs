//! Waits that a signal's handler can end by raising, as Ctrl-C's does.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;

/// How long a wait goes without running the handlers of signals.
pub const SIGNAL_INTERVAL: Duration = Duration::from_millis(200);

/// Runs `call` on a thread of its own. If a handler raises meanwhile, the call goes on unwatched.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> T + Clone + Send + 'static,
) -> PyResult<T> {
    let (sender, outcome) = channel();
    let (outcome, apart) = (Mutex::new(outcome), call.clone());
    let work = move || drop(sender.send(apart()));
    let Ok(thread) = thread::Builder::new().name("kvferry-call".into()).spawn(work) else {
        // A process that is out of threads must still be able to shut its engine down.
        return Ok(py.detach(call));
    };
    loop {
        match py.detach(|| outcome.lock().recv_timeout(SIGNAL_INTERVAL)) {
            Ok(value) => return Ok(value),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                std::panic::resume_unwind(thread.join().expect_err("it sends unless it panics"))
            }
        }
    }
}

/// Ends the calling thread's [`thread::park_timeout`].
pub fn unparker() -> Waker {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    Arc::new(Unpark(thread::current())).into()
}

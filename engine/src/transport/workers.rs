//! Supervised threads for transports.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;

/// Starts threads that the engine supervises. The default one belongs to no engine, and never
/// restarts a thread.
#[derive(Clone)]
pub struct Workers {
    /// Counts a panic, and says whether to carry on.
    on_panic: Arc<dyn Fn() -> bool + Send + Sync>,
}

impl Workers {
    pub(crate) fn new(on_panic: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { on_panic: Arc::new(on_panic) }
    }

    /// Runs `body` on a new thread until it returns. After a panic, which is counted, it is called
    /// again; endless panics fail the engine.
    ///
    /// # Errors
    /// The system could not start a thread.
    pub fn spawn(
        &self,
        name: &str,
        mut body: impl FnMut() + Send + 'static,
    ) -> io::Result<JoinHandle<()>> {
        let on_panic = self.on_panic.clone();
        std::thread::Builder::new().name(format!("kvf-{name}")).spawn(move || {
            while catch_unwind(AssertUnwindSafe(&mut body)).is_err() && on_panic() {}
        })
    }
}

impl Default for Workers {
    fn default() -> Self {
        Self::new(|| false)
    }
}

//! The thread that frees. The driver may wait for the whole device before it frees, unmaps or
//! unpins anything, and the last owner of a region is often the engine's control thread.

use std::sync::mpsc;

use crate::CudaError;

type Chore = Box<dyn FnOnce() + Send>;

#[derive(Debug)]
pub(crate) struct Janitor(mpsc::Sender<Chore>);

impl Janitor {
    pub fn start() -> Result<Self, CudaError> {
        let (sender, chores) = mpsc::channel::<Chore>();
        std::thread::Builder::new()
            .name("kvf-cuda-free".into())
            .spawn(move || chores.into_iter().for_each(|chore| chore()))
            .map_err(|error| CudaError::Host(format!("cannot start a thread: {error}")))?;
        Ok(Self(sender))
    }

    pub fn queue(&self, chore: impl FnOnce() + Send + 'static) {
        // The thread lasts as long as the process.
        let _ = self.0.send(Box::new(chore));
    }

    /// Waits until every chore that is queued now has been done.
    pub fn catch_up(&self) {
        let (done, waiting) = mpsc::channel::<()>();
        self.queue(move || drop(done));
        let _ = waiting.recv();
    }
}

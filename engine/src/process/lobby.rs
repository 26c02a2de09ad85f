//! Accepting connections that may never speak.

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout_at};

use super::descriptors::{self, explain, is_shortage};

/// Strangers at one port may have this share of the process's descriptors.
const ONE_DESCRIPTOR_IN: u64 = 16;
const PLACES: RangeInclusive<u64> = 16..=512;
/// A real peer sends its first bytes as soon as it has connected.
const SILENT_GRACE: Duration = Duration::from_millis(200);
/// The rest of its handshake may have to wait for a busy processor at either end.
const SPOKEN_GRACE: Duration = Duration::from_secs(5);
/// A failed `accept` would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// The connections at one port that have yet to say who they are. When it is full, one makes way,
/// so that silent ones neither lock a peer out nor use up the host's descriptors.
pub struct Lobby {
    places: Arc<Semaphore>,
    strangers: Vec<(Arc<Stranger>, AbortHandle)>,
    has_warned: bool,
}

/// A connection in a lobby.
pub struct Stranger {
    since: Instant,
    has_spoken: AtomicBool,
}

impl Stranger {
    /// Gives it longer, since it has begun as a peer would.
    pub fn has_spoken(&self) {
        self.has_spoken.store(true, Ordering::Relaxed);
    }

    fn safe_until(&self) -> Instant {
        self.since
            + if self.has_spoken.load(Ordering::Relaxed) { SPOKEN_GRACE } else { SILENT_GRACE }
    }
}

impl Default for Lobby {
    fn default() -> Self {
        let places =
            (descriptors::limit() / ONE_DESCRIPTOR_IN).clamp(*PLACES.start(), *PLACES.end());
        Self {
            places: Arc::new(Semaphore::new(places as usize)),
            strangers: Vec::new(),
            has_warned: false,
        }
    }
}

impl Lobby {
    /// Takes the outcome of an `accept`, and runs `greet` on a new connection as a task of its own.
    /// That task may be dropped at any point.
    pub async fn receive<C, F>(
        &mut self,
        accepted: io::Result<C>,
        greet: impl FnOnce(C, Arc<Stranger>) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let connection = match accepted {
            Ok(connection) => connection,
            Err(error) => {
                if is_shortage(&error) && !std::mem::replace(&mut self.has_warned, true) {
                    tracing::warn!(error = explain(&error), "cannot accept a connection");
                }
                return sleep(ACCEPT_PAUSE).await;
            }
        };
        let place = loop {
            self.strangers.retain(|(_, task)| !task.is_finished());
            let due = self.strangers.iter().map(|(stranger, _)| stranger.safe_until()).min();
            let place = self.places.clone().acquire_owned();
            if let Ok(place) = timeout_at(due.unwrap_or_else(Instant::now), place).await {
                break place;
            }
            // After a pause of this thread, they all get to read what has arrived meanwhile.
            tokio::task::yield_now().await;
            let first = self.strangers.iter().min_by_key(|(stranger, _)| stranger.safe_until());
            if let Some((_, task)) = first.filter(|(it, _)| it.safe_until() <= Instant::now()) {
                task.abort();
                tokio::task::yield_now().await;
            }
        };
        let stranger = Arc::new(Stranger { since: Instant::now(), has_spoken: false.into() });
        let greeting = greet(connection, stranger.clone());
        let task = tokio::spawn(async move {
            greeting.await;
            drop(place);
        });
        self.strangers.push((stranger, task.abort_handle()));
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn a_silent_stranger_makes_way_before_an_older_one_that_has_spoken() {
        let mut lobby = Lobby { places: Arc::new(Semaphore::new(2)), ..Lobby::default() };
        let mut connections = Vec::new();
        for speaks in [true, false, false] {
            let (near, far) = oneshot::channel::<()>();
            connections.push(near);
            let greet = |far: oneshot::Receiver<()>, stranger: Arc<Stranger>| async move {
                if speaks {
                    stranger.has_spoken();
                }
                let _ = far.await;
            };
            lobby.receive(Ok(far), greet).await;
        }
        assert_eq!(
            Vec::from_iter(connections.iter().map(|it| it.is_closed())),
            [false, true, false]
        );
    }
}

//! Accepting connections that may never speak.

use std::collections::VecDeque;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout_at};

use super::descriptors::{self, explain, is_shortage};

/// Strangers at one port may have this share of the process's descriptors.
const ONE_DESCRIPTOR_IN: u64 = 16;
const PLACES: RangeInclusive<u64> = 16..=512;
/// A real peer introduces itself within this time, and is never turned out before.
const GRACE: Duration = Duration::from_millis(200);
/// A failed `accept` would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// The connections at one port that have yet to say who they are. When it is full, the oldest makes
/// way, so that silent ones neither lock a peer out nor use up the host's descriptors.
pub struct Lobby {
    places: Arc<Semaphore>,
    strangers: VecDeque<(Instant, AbortHandle)>,
    has_warned: bool,
}

impl Default for Lobby {
    fn default() -> Self {
        let places =
            (descriptors::limit() / ONE_DESCRIPTOR_IN).clamp(*PLACES.start(), *PLACES.end());
        Self {
            places: Arc::new(Semaphore::new(places as usize)),
            strangers: VecDeque::new(),
            has_warned: false,
        }
    }
}

impl Lobby {
    /// Takes the outcome of an `accept`, and runs `greet` on a new connection as a task of its own.
    /// That task may be dropped at any point.
    pub async fn receive<C, F>(&mut self, accepted: io::Result<C>, greet: impl FnOnce(C) -> F)
    where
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
            let oldest = self.strangers.front().map_or_else(Instant::now, |(since, _)| *since);
            match timeout_at(oldest + GRACE, self.places.clone().acquire_owned()).await {
                Ok(place) => break place,
                Err(_) => {
                    self.strangers.pop_front().inspect(|(_, task)| task.abort());
                    tokio::task::yield_now().await;
                }
            }
        };
        let greeting = greet(connection);
        let task = tokio::spawn(async move {
            greeting.await;
            drop(place);
        });
        self.strangers.push_back((Instant::now(), task.abort_handle()));
    }
}

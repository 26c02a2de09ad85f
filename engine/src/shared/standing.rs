//! What a host or an operator has said of the instance as a whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::error::Error;
use crate::layout::Layout;
use crate::telemetry::DRAINING;
use crate::types::Fingerprint;

#[derive(Default)]
pub(crate) struct Standing {
    pub fingerprint: Mutex<Option<Fingerprint>>,
    /// The layouts of the ranks that pull this engine's claims.
    pub readers: Mutex<Option<Arc<[Layout]>>>,
    draining: AtomicBool,
}

impl Standing {
    pub fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }

    pub fn set_draining(&self, draining: bool) {
        if self.draining.swap(draining, Ordering::Relaxed) != draining {
            let state = if draining { "takes no new holds" } else { "takes holds again" };
            metrics::gauge!(DRAINING).set(u8::from(draining));
            tracing::info!("this instance {state}");
        }
    }

    /// That of one request, which has facets of its `own`.
    pub fn fingerprint_with(&self, own: Option<Fingerprint>) -> Result<Option<Fingerprint>, Error> {
        match (self.fingerprint.lock().clone(), own) {
            (Some(common), Some(own)) => {
                Fingerprint::new(common.facets().chain(own.facets())).map(Some)
            }
            (common, None) => Ok(common),
            // Alone they would stand for the whole model.
            (None, Some(_)) => Err(Error::invalid(
                "a request has facets, but its instance has no fingerprint to add them to",
            )),
        }
    }
}

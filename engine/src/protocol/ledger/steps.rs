//! Which model step's event an offer waits for.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use crate::config::limits::NAMED_STEPS;
use crate::memory::DeviceEvent;

type Step = (HashSet<Arc<str>>, Arc<dyn DeviceEvent>);

/// The latest steps, oldest first, each with the requests whose KV it completes.
#[derive(Default)]
pub(super) struct Steps(VecDeque<Step>);

impl Steps {
    pub fn push(&mut self, requests: Vec<Arc<str>>, event: Arc<dyn DeviceEvent>) {
        // A step that names nobody may have written anybody's KV.
        let kept = if requests.is_empty() { 0 } else { NAMED_STEPS - 1 };
        self.0.drain(..self.0.len().saturating_sub(kept));
        self.0.push_back((requests.into_iter().collect(), event));
    }

    /// That of the last step to name the request, or else the newest, which comes after all others.
    pub fn event_for(&self, request: &str) -> Option<Arc<dyn DeviceEvent>> {
        let named = self.0.iter().rfind(|(requests, _)| requests.contains(request));
        named.or(self.0.back()).map(|(_, event)| event.clone())
    }
}

//! One rank's side: pulls, advances growing offers, and reports what the scheduler has released.

use std::collections::{HashMap, HashSet};
use std::mem;
use std::sync::Arc;

use kvferry_engine::layout::GroupKind;
use kvferry_engine::memory::{Cache, DeviceEvent};
use kvferry_engine::{Advance, Engine, Error, ErrorKind, Event, Pull, PullId};

use super::{Chunk, Load, Report, Step};
use crate::stats::{Meter, metric};
use crate::{Completion, Instance, Message, Outcome, Output, RequestId, Stat, WorkerSide};

pub(super) struct TransferWorker {
    engine: Engine,
    instance: Instance,
    rank: u32,
    ever_offers: bool,
    meter: Meter,
    registered: bool,
    unstarted: Vec<Load>,
    /// The requests whose prefill ends in this step. `None` until a step has named one, since a
    /// host that never calls `computed` may end a prefill in any step.
    prefilled: Option<Vec<RequestId>>,
    chunks: Vec<Chunk>,
    /// The layers that can be read before a prompt's end.
    streamed_layers: HashSet<String>,
    pulls: HashMap<RequestId, PullId>,
    completions: Vec<Completion>,
    fences: Vec<RequestId>,
}

impl TransferWorker {
    pub fn new(
        name: &str,
        engine: Engine,
        instance: Instance,
        rank: u32,
        ever_offers: bool,
    ) -> Self {
        let (registered, unstarted, prefilled, pulls, completions) = Default::default();
        let (chunks, streamed_layers, fences) = Default::default();
        let meter = Meter::new(name);
        Self {
            engine,
            instance,
            rank,
            ever_offers,
            meter,
            registered,
            unstarted,
            prefilled,
            chunks,
            streamed_layers,
            pulls,
            completions,
            fences,
        }
    }

    fn pull(&self, load: Load, after: Option<Arc<dyn DeviceEvent>>) -> Result<PullId, Error> {
        let unclaimed = || Error::invalid("the host asked for tokens that no ticket covers");
        let mut pull = Pull::new(&load.claim.ok_or_else(unclaimed)?, load.wanted);
        if let Some(event) = after {
            pull = pull.after(event);
        }
        self.engine.pull(pull)
    }

    /// Takes this step's offers on, in one `layer` or in all. The engine needs their tables once.
    fn advance(&mut self, layer: Option<&str>, after: Option<&Arc<dyn DeviceEvent>>) {
        for Chunk { ticket, tokens, blocks } in &mut self.chunks {
            let mut advance = Advance::new(*tokens, mem::take(blocks));
            if let Some(layer) = layer {
                advance = advance.layers([layer]);
            }
            if let Some(event) = after {
                advance = advance.after(event.clone());
            }
            if let Err(error) = self.engine.advance(ticket, advance) {
                tracing::warn!(%error, "a chunk cannot be streamed");
            }
        }
    }

    fn cancel(&mut self, request: RequestId) {
        if let Some(&pull) = self.pulls.get(&request) {
            self.engine.cancel(pull);
        } else if let Some(index) = self.unstarted.iter().position(|load| load.request == request) {
            self.unstarted.remove(index);
            self.fail(request, Error::new(ErrorKind::Cancelled, "the request was aborted"));
        }
    }

    fn fail(&mut self, request: RequestId, error: Error) {
        if error.kind() != ErrorKind::Cancelled {
            tracing::warn!(?request, %error, "a load failed");
        }
        self.completions.push(Completion::new(request, Outcome::LoadFailed(error)));
    }
}

impl WorkerSide for TransferWorker {
    fn register(&mut self, cache: Cache) -> Result<Message, Error> {
        self.instance.check_layout(cache.layout())?;
        let layout = Some((self.rank, (**cache.layout()).clone()));
        let full = cache.layout().groups.iter().filter(|group| group.kind == GroupKind::Full);
        let layers = full.flat_map(|group| &group.parts).map(|part| part.name.clone()).collect();
        self.engine.register(cache)?;
        self.streamed_layers = layers;
        self.registered = true;
        Message::encode(&Report { layout, ..Report::default() })
    }

    fn deregister(&mut self) -> Result<(), Error> {
        if self.registered {
            self.engine.deregister()?;
            self.registered = false;
        }
        Ok(())
    }

    fn begin_step(&mut self, metadata: &Message) -> Result<(), Error> {
        let Step { loads, cancels, released, prefilled, chunks, fences } = metadata.decode()?;
        self.fences.extend(fences);
        self.chunks.extend(chunks);
        if !prefilled.is_empty() {
            self.prefilled.get_or_insert_default().extend(prefilled);
        }
        self.unstarted.extend(loads);
        cancels.into_iter().for_each(|request| self.cancel(request));
        let saved = released.into_iter().map(|request| Completion::new(request, Outcome::Saved));
        self.completions.extend(saved);
        Ok(())
    }

    fn start_loads(&mut self, after: Option<Arc<dyn DeviceEvent>>) {
        for load in mem::take(&mut self.unstarted) {
            let request = load.request.clone();
            match self.pull(load, after.clone()) {
                Ok(pull) => drop(self.pulls.insert(request, pull)),
                Err(error) => self.fail(request, error),
            }
        }
    }

    fn layer_written(&mut self, layer: &str, after: Option<Arc<dyn DeviceEvent>>) {
        if self.streamed_layers.contains(layer) {
            self.advance(Some(layer), after.as_ref());
        }
    }

    fn start_saves(&mut self, after: Option<Arc<dyn DeviceEvent>>) {
        self.advance(None, after.as_ref());
        self.chunks.clear();
        let prefilled = self.prefilled.as_mut().map(mem::take);
        let Some(event) = after.filter(|_| self.ever_offers) else { return };
        if prefilled.as_ref().is_none_or(|requests| !requests.is_empty()) {
            self.engine.step_completes(prefilled.unwrap_or_default(), event);
        }
    }

    fn poll(&mut self) -> Result<Output, Error> {
        while let Some(event) = self.engine.poll() {
            match event {
                Event::Pulled { request, bytes, .. } => {
                    self.pulls.remove(&request);
                    self.meter.add(metric::LOADED_BYTES, bytes);
                    self.completions.push(Completion::new(request, Outcome::Loaded));
                }
                Event::Failed { request, error, .. } => {
                    self.pulls.remove(&request);
                    self.fail(request, error);
                }
                _ => {}
            }
        }
        if let Some(error) = self.engine.failure() {
            return Err(error);
        }
        let report =
            Message::encode(&Report { layout: None, fences: mem::take(&mut self.fences) })?;
        Ok(Output { completions: mem::take(&mut self.completions), report })
    }

    fn stats(&self) -> Vec<Stat> {
        self.meter.stats_with(&self.engine)
    }
}

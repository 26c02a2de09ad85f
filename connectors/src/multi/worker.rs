//! Turns the children's completions on one rank into one.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use kvferry_engine::Error;
use kvferry_engine::memory::{Cache, DeviceEvent};

use super::{Bundle, Children, Step};
use crate::{Completion, Message, Outcome, Output, RequestId, Stat, WorkerSide};

pub(super) struct MultiWorker {
    names: Vec<String>,
    children: Vec<Box<dyn WorkerSide>>,
    waits: HashMap<RequestId, Wait>,
    completions: Vec<Completion>,
}

/// The children that can still touch a request's blocks. They are listed, not counted, so that
/// one that reports twice cannot stand in for another.
#[derive(Default)]
struct Wait {
    loading: Children,
    saving: Children,
    /// What the host is told at the end; nothing if it has had its one completion.
    outcome: Option<Outcome>,
}

impl MultiWorker {
    pub fn new(names: Vec<String>, children: Vec<Box<dyn WorkerSide>>) -> Self {
        Self { names, children, waits: HashMap::new(), completions: Vec::new() }
    }

    fn wait_for(&mut self, request: RequestId, wait: Wait) {
        if wait.loading.is_empty() && wait.saving.is_empty() {
            self.completions.extend(wait.outcome.map(|outcome| Completion { request, outcome }));
        } else {
            self.waits.insert(request, wait);
        }
    }

    fn child_completed(&mut self, child: usize, completion: Completion) {
        let Completion { request, outcome } = completion;
        let mut wait = self.waits.remove(&request).unwrap_or_default();
        let children = if outcome == Outcome::Saved { &mut wait.saving } else { &mut wait.loading };
        if children.contains(&child) {
            children.retain(|&other| other != child);
            if matches!((&wait.outcome, &outcome), (Some(Outcome::Loaded), Outcome::LoadFailed(_)))
            {
                wait.outcome = Some(outcome);
            }
        } else {
            let connector = &self.names[child];
            tracing::warn!(connector, ?request, ?outcome, "dropped an undue completion");
        }
        self.wait_for(request, wait);
    }
}

impl WorkerSide for MultiWorker {
    fn register(&mut self, cache: Cache) -> Result<Message, Error> {
        let mut reports = Vec::new();
        for index in 0..self.children.len() {
            match self.children[index].register(cache.clone()) {
                Ok(report) => reports.push(report),
                Err(error) => {
                    self.children[..index].iter_mut().try_for_each(|child| child.deregister())?;
                    return Err(error);
                }
            }
        }
        Message::encode(&Bundle::new(reports))
    }

    fn deregister(&mut self) -> Result<(), Error> {
        // Every child lets go of the memory, even after one has failed to.
        let results: Vec<_> = self.children.iter_mut().map(|child| child.deregister()).collect();
        results.into_iter().collect()
    }

    fn begin_step(&mut self, metadata: &Message) -> Result<(), Error> {
        let step: Step = metadata.decode()?;
        let messages = step.children.open(self.children.len())?;
        for (request, loading) in step.loads {
            let outcome = Some(if loading.is_empty() {
                Outcome::LoadFailed(Error::invalid("the stack has no connector to load from"))
            } else {
                Outcome::Loaded
            });
            self.wait_for(request, Wait { loading, outcome, ..Wait::default() });
        }
        for (request, saving) in step.saves {
            let outcome = Some(Outcome::Saved);
            self.wait_for(request, Wait { saving, outcome, ..Wait::default() });
        }
        for (request, saving) in step.saves_within_loads {
            self.waits.entry(request).or_default().saving = saving;
        }
        self.children.iter_mut().zip(messages).try_for_each(|(child, step)| child.begin_step(&step))
    }

    fn start_loads(&mut self, after: Option<Arc<dyn DeviceEvent>>) {
        self.children.iter_mut().for_each(|child| child.start_loads(after.clone()));
    }

    fn layer_written(&mut self, layer: &str, after: Option<Arc<dyn DeviceEvent>>) {
        self.children.iter_mut().for_each(|child| child.layer_written(layer, after.clone()));
    }

    fn start_saves(&mut self, after: Option<Arc<dyn DeviceEvent>>) {
        self.children.iter_mut().for_each(|child| child.start_saves(after.clone()));
    }

    fn poll(&mut self) -> Result<Output, Error> {
        let mut reports = Vec::with_capacity(self.children.len());
        for child in 0..self.children.len() {
            let Output { completions, report } = self.children[child].poll()?;
            reports.push(report);
            completions.into_iter().for_each(|completion| self.child_completed(child, completion));
        }
        let report = Message::encode(&Bundle::new(reports))?;
        Ok(Output { completions: mem::take(&mut self.completions), report })
    }

    fn stats(&self) -> Vec<Stat> {
        self.children.iter().flat_map(|child| child.stats()).collect()
    }
}

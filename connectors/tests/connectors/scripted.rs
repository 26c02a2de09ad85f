//! A connector that does as a test says, and a stack of them stepped by hand.

use std::sync::Arc;

use kvferry_connectors::testing::{Prompt, Setup};
use kvferry_connectors::*;
use kvferry_engine::Error;
use kvferry_engine::memory::{Cache, DeviceEvent};
use parking_lot::Mutex;

/// All three roles in one. Its clones share what they are to report.
#[derive(Clone, Default)]
pub struct Scripted {
    pub supplies: u32,
    pub saves: bool,
    reports: Arc<Mutex<Vec<Completion>>>,
}

impl Scripted {
    pub fn loading(tokens: u32) -> Self {
        Self { supplies: tokens, ..Self::default() }
    }

    pub fn saving() -> Self {
        Self { saves: true, ..Self::default() }
    }

    pub fn report(&self, request: &str, outcome: Outcome) {
        self.reports.lock().push(Completion::new(request, outcome));
    }
}

impl Connector for Scripted {
    fn name(&self) -> &str {
        "scripted"
    }
    fn scheduler(&self, _: &Instance) -> Result<Box<dyn SchedulerSide>, Error> {
        Ok(Box::new(self.clone()))
    }
    fn worker(&self, _: &Instance, _: u32) -> Result<Box<dyn WorkerSide>, Error> {
        Ok(Box::new(self.clone()))
    }
}

impl SchedulerSide for Scripted {
    fn arrived(&mut self, _: &dyn Request, _: &Params) -> Arrival {
        Arrival::default()
    }
    fn lookup(&mut self, _: &dyn Request, _: &[u32]) -> Option<Supply> {
        Some(Supply::new(self.supplies))
    }
    fn allocated(&mut self, _: &dyn Request, allocation: Allocation<'_>) -> Vec<Source> {
        Source::sole("scripted", allocation.tokens)
    }
    fn preempted(&mut self, _: &str) {}
    fn computed(&mut self, _: &dyn Request, _: Progress<'_>) {}
    fn finished(&mut self, _: &dyn Request, _: Finish<'_>) -> Finished {
        Finished::new(if self.saves { Blocks::AfterSave } else { Blocks::Free })
    }
    fn build_step(&mut self) -> Result<Message, Error> {
        Ok(Message::default())
    }
    fn absorb(&mut self, _: &Message) -> Result<(), Error> {
        Ok(())
    }
    fn completed(&mut self, _: &Completion) {}
    fn reset(&mut self) {}
    fn stats(&self) -> Vec<Stat> {
        Vec::new()
    }
}

impl WorkerSide for Scripted {
    fn register(&mut self, _: Cache) -> Result<Message, Error> {
        Ok(Message::default())
    }
    fn deregister(&mut self) -> Result<(), Error> {
        Ok(())
    }
    fn begin_step(&mut self, _: &Message) -> Result<(), Error> {
        Ok(())
    }
    fn start_loads(&mut self, _: Option<Arc<dyn DeviceEvent>>) {}
    fn start_saves(&mut self, _: Option<Arc<dyn DeviceEvent>>) {}
    fn poll(&mut self) -> Result<Output, Error> {
        Ok(Output::new(std::mem::take(&mut self.reports.lock()), Message::default()))
    }
    fn stats(&self) -> Vec<Stat> {
        Vec::new()
    }
}

/// Two sides that share nothing but their messages, and the one request `"a"`.
pub struct Stack {
    pub scheduler: Box<dyn SchedulerSide>,
    pub worker: Box<dyn WorkerSide>,
    request: Prompt,
}

impl Stack {
    /// Admits the request with all that the children supply. The second is in a stack of its own.
    pub fn new(first: &Scripted, second: &Scripted) -> Self {
        let build = || {
            let inner = MultiConnector::new(vec![Box::new(second.clone())]);
            MultiConnector::new(vec![Box::new(first.clone()), Box::new(inner)])
        };
        let (instance, request) = (Setup::dense(1).instance, Prompt::new("a", 0..64));
        let mut scheduler = build().scheduler(&instance).unwrap();
        let _ = scheduler.arrived(&request, &Params::new());
        let supply = scheduler.lookup(&request, &[0]).unwrap();
        assert_eq!(supply.tokens, first.supplies + second.supplies);
        scheduler.allocated(&request, Allocation::new(&[vec![1, 2, 3, 4]], supply.tokens));
        Self { scheduler, worker: build().worker(&instance, 0).unwrap(), request }
    }

    pub fn finish(&mut self, finish: Finish<'_>) -> Blocks {
        self.scheduler.finished(&self.request, finish).blocks
    }

    pub fn step(&mut self) -> Vec<Outcome> {
        let metadata = self.scheduler.build_step().unwrap();
        self.deliver(&metadata)
    }

    pub fn deliver(&mut self, metadata: &Message) -> Vec<Outcome> {
        self.worker.begin_step(&metadata.as_bytes().to_vec().into()).unwrap();
        let completions = self.worker.poll().unwrap().completions;
        completions.iter().for_each(|completion| self.scheduler.completed(completion));
        completions.into_iter().map(|completion| completion.outcome).collect()
    }

    /// Runs steps 1 to 9, each after `before`, and lists the completions with their steps.
    pub fn run(&mut self, mut before: impl FnMut(u32)) -> Vec<(u32, Outcome)> {
        let step = |number| {
            before(number);
            self.step().into_iter().map(move |outcome| (number, outcome))
        };
        (1..10).flat_map(step).collect()
    }
}

//! A connector that knows one block table: the offload, seen through the flat interface.

use std::ops::Range;

use kvferry_connectors::testing::conformance::Subject;
use kvferry_connectors::testing::{Host, Setup};
use kvferry_connectors::*;
use kvferry_engine::layout::BlockId;
use kvferry_engine::{Error, ErrorKind};

use crate::support::{multi, offload};

struct Flat<T>(T);

fn flat() -> Box<dyn Connector> {
    Box::new(SingleGroup(Flat(offload(1 << 20))))
}

impl SingleGroupConnector for Flat<Box<dyn Connector>> {
    fn name(&self) -> &str {
        "flat"
    }
    fn scheduler(&self, instance: &Instance) -> Result<Box<dyn SingleGroupScheduler>, Error> {
        Ok(Box::new(Flat(self.0.scheduler(instance)?)))
    }
    fn worker(&self, instance: &Instance, rank: u32) -> Result<Box<dyn WorkerSide>, Error> {
        self.0.worker(instance, rank)
    }
}

impl SingleGroupScheduler for Flat<Box<dyn SchedulerSide>> {
    fn arrived(&mut self, request: &dyn Request, params: &Params) -> Arrival {
        self.0.arrived(request, params)
    }
    fn lookup(&mut self, request: &dyn Request, have: u32) -> Option<u32> {
        Some(self.0.lookup(request, &[have])?.tokens)
    }
    fn allocated(&mut self, request: &dyn Request, blocks: &[BlockId], tokens: u32) {
        self.0.allocated(request, Allocation::new(&[blocks.into()], tokens));
    }
    fn preempted(&mut self, request: &str) {
        self.0.preempted(request);
    }
    fn computed(
        &mut self,
        request: &dyn Request,
        tokens: Range<u32>,
        blocks: &dyn Fn() -> Vec<BlockId>,
    ) {
        self.0.computed(request, Progress::new(tokens, &|| vec![blocks()]));
    }
    fn finished(
        &mut self,
        request: &dyn Request,
        blocks: &[BlockId],
        settled: Option<u32>,
    ) -> Finished {
        let tables = [blocks.to_vec()];
        self.0.finished(
            request,
            settled.map_or(Finish::aborted(), |n| Finish::ran_to_end(&tables, n)),
        )
    }
    fn build_step(&mut self) -> Result<Message, Error> {
        self.0.build_step()
    }
    fn absorb(&mut self, report: &Message) -> Result<(), Error> {
        self.0.absorb(report)
    }
    fn completed(&mut self, completion: &Completion) {
        self.0.completed(completion);
    }
    fn reset(&mut self) {
        self.0.reset();
    }
    fn stats(&self) -> Vec<Stat> {
        self.0.stats()
    }
}

connector_conformance!(Subject::new(flat).on(vec![Setup::dense(2)]));

#[test]
fn a_stack_with_a_single_group_connector_is_refused_on_a_hybrid_cache() {
    let (stack, setup) = (multi([offload(1 << 20), multi([flat()])]), Setup::hybrid(1));
    let worker_error = stack.worker(&setup.instance, 0).err().unwrap();
    for error in [worker_error, Host::start(&*stack, setup).err().unwrap()] {
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains("`flat` handles a single full-attention group"));
    }
}

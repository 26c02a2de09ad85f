//! The scheduler side: routes the host's calls and the engine's events to the roles.

use std::mem;
use std::time::Duration;

use kvferry_engine::layout::Layout;
use kvferry_engine::{Engine, Error, Event, Fingerprint};

use super::consumer::Consumer;
use super::keeper::Keeper;
use super::producer::Producer;
use super::{Report, Step, TransferConnector, TransferMode, TransferRole};
use crate::stats::{Meter, metric};
use crate::step::foreign_message;
use crate::{
    Allocation, Arrival, Bidirectional, Blocks, Completion, Finish, Finished, Instance, Message,
    Outcome, Params, PinChange, Progress, Request, SchedulerSide, Source, Stat, Supply,
};

/// How old a hold may get while the host pauses: enough for a handoff that is on its way.
const GRACE_IN_A_PAUSE: Duration = Duration::from_secs(1);

/// What the roles work with.
pub(super) struct Shared {
    pub engine: Engine,
    pub instance: Instance,
    pub role: TransferRole,
    pub mode: TransferMode,
    pub bidirectional: Bidirectional,
    pub patience_with_decode: Duration,
    pub meter: Meter,
    pub step: Step,
}

pub(super) struct TransferScheduler {
    shared: Shared,
    producer: Producer,
    consumer: Consumer,
    keeper: Keeper,
    /// By rank.
    layouts: Vec<Option<Layout>>,
    paused: bool,
}

impl TransferScheduler {
    pub fn new(connector: &TransferConnector, engine: Engine, instance: Instance) -> Self {
        let TransferConnector { ref name, role, mode, bidirectional, .. } = *connector;
        let (meter, step) = (Meter::new(name), Step::default());
        let layouts = vec![None; instance.ranks as usize];
        let patience_with_decode = connector.config.peer_timeout / 5;
        let shared = Shared {
            engine,
            instance,
            role,
            mode,
            bidirectional,
            patience_with_decode,
            meter,
            step,
        };
        let (producer, consumer, keeper) = Default::default();
        Self { shared, producer, consumer, keeper, layouts, paused: false }
    }

    fn take_events(&mut self) {
        while let Some(event) = self.shared.engine.poll() {
            match event {
                Event::Released { request, hold, cause, .. } => {
                    self.keeper.released(&mut self.shared, &request, hold);
                    self.producer.released(&mut self.shared, request, hold, cause);
                }
                Event::Found { request, claim, .. } => self.consumer.found(&request, *claim),
                Event::Claimed { request, claim, .. } => {
                    self.consumer.answered(&self.shared, &request, claim, Ok(()));
                }
                Event::ClaimFailed { request, claim, error, .. } => {
                    self.consumer.answered(&self.shared, &request, claim, Err(error));
                }
                _ => {}
            }
        }
    }

    fn offer_or_free(&mut self, request: &dyn Request, finish: Finish<'_>) -> Finished {
        let kept = self.keeper.finished(&mut self.shared, request, finish);
        kept.unwrap_or_else(|| self.producer.finished(&mut self.shared, request, finish))
    }

    fn update_gauges(&mut self) {
        let requests = self.producer.requests() + self.consumer.requests() + self.keeper.requests();
        self.shared.meter.set(metric::REQUESTS, requests as u64);
        if let Some(blocks) = self.producer.pins.block_count() {
            self.shared.meter.set(metric::STREAMED_BLOCKS, blocks);
        }
    }
}

impl SchedulerSide for TransferScheduler {
    fn arrived(&mut self, request: &dyn Request, params: &Params) -> Arrival {
        let arrival = self.producer.arrived(&self.shared, request, params);
        self.consumer.arrived(&self.shared, request, params);
        self.keeper.arrived(&self.shared, request.id(), params);
        arrival
    }

    fn lookup(&mut self, request: &dyn Request, have: &[u32]) -> Option<Supply> {
        self.take_events();
        self.consumer.lookup(&mut self.shared, request, have)
    }

    fn allocated(&mut self, request: &dyn Request, allocation: Allocation<'_>) -> Vec<Source> {
        self.producer.allocated(request.id());
        self.keeper.allocated(request.id());
        self.consumer.allocated(&mut self.shared, request.id(), allocation);
        self.shared.meter.sources(allocation.tokens)
    }

    fn preempted(&mut self, request: &str) {
        self.keeper.preempted(request);
        self.producer.preempted(&self.shared, request);
    }

    fn computed(&mut self, request: &dyn Request, progress: Progress<'_>) {
        self.keeper.computed(&mut self.shared, request, &progress);
        self.producer.computed(&mut self.shared, request, progress);
    }

    fn finished(&mut self, request: &dyn Request, finish: Finish<'_>) -> Finished {
        self.take_events();
        let finished = if self.consumer.finished(&mut self.shared, request.id()) {
            let _ = self.offer_or_free(request, Finish::aborted());
            Finished::new(Blocks::AfterLoad)
        } else {
            self.offer_or_free(request, finish)
        };
        self.update_gauges();
        finished
    }

    fn build_step(&mut self) -> Result<Message, Error> {
        self.take_events();
        if let Some(error) = self.shared.engine.failure() {
            return Err(error);
        }
        if self.shared.engine.is_draining() {
            self.keeper.give_all_up(&self.shared);
        }
        if self.paused {
            self.producer.wind_down(&self.shared, GRACE_IN_A_PAUSE);
            self.keeper.wind_down(&self.shared);
        }
        self.update_gauges();
        Message::encode(&mem::take(&mut self.shared.step))
    }

    fn take_pins(&mut self) -> Vec<PinChange> {
        self.take_events();
        self.producer.pins.take_changes()
    }

    fn reclaim(&mut self, blocks: u32) -> bool {
        self.take_events();
        self.keeper.reclaim(&self.shared, blocks)
    }

    fn absorb(&mut self, report: &Message) -> Result<(), Error> {
        let Report { layout, fences } = report.decode()?;
        fences.iter().for_each(|request| self.keeper.fence_reached(&self.shared, request));
        let Some((rank, layout)) = layout else { return Ok(()) };
        *self.layouts.get_mut(rank as usize).ok_or_else(foreign_message)? = Some(layout);
        if self.layouts.contains(&None) {
            return Ok(());
        }
        self.shared.engine.check_claims_against(self.layouts.iter().flatten().cloned().collect())
    }

    fn completed(&mut self, completion: &Completion) {
        match completion.outcome {
            Outcome::Saved => {
                self.keeper.saved(&completion.request);
                self.producer.saved(&completion.request);
            }
            _ => self.consumer.completed(&mut self.shared, completion),
        }
        self.update_gauges();
    }

    fn reset(&mut self) {
        self.producer.reset(&self.shared);
        self.keeper.reset(&self.shared);
        self.consumer.reset(&self.shared);
    }

    fn identify(&mut self, fingerprint: &Fingerprint) {
        // It fails only once the engine has, which `build_step` reports.
        let _ = self.shared.engine.set_fingerprint(fingerprint.clone());
    }

    fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
    }

    fn stats(&self) -> Vec<Stat> {
        self.shared.meter.stats_with(&self.shared.engine)
    }
}

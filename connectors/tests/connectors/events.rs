//! Which step's event an offer waits for.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use kvferry_connectors::testing::Prompt;
use kvferry_connectors::{
    Finish, Instance, Params, Progress, REMOTE_DECODE_KEY, SchedulerSide, WorkerSide,
};
use kvferry_engine::layout::{Group, GroupKind, Layout, Part, Span, Strides};
use kvferry_engine::memory::{Cache, DeviceEvent, MemoryError, Region};
use kvferry_mock::Mock;

use crate::support::{multi, transfer};

const TOKENS: u32 = 32;

/// A completed event that names its step to whoever asks about it.
#[derive(Debug)]
struct Named(&'static str, Sender<&'static str>);

impl DeviceEvent for Named {
    fn is_complete(&self) -> Result<bool, MemoryError> {
        self.wait().map(|()| true)
    }

    fn wait(&self) -> Result<(), MemoryError> {
        let _ = self.1.send(self.0);
        Ok(())
    }
}

struct Prefill {
    scheduler: Box<dyn SchedulerSide>,
    worker: Box<dyn WorkerSide>,
    asked: (Sender<&'static str>, Receiver<&'static str>),
}

impl Prefill {
    fn start() -> Self {
        let strides = Strides { block: 16, token: 1, ..Strides::default() };
        let part = Part::new("kv", "u8", Span::whole(1), Span::whole(1), strides);
        let layout = Layout::new("test", vec![Group::new(GroupKind::Full, 16, 4, vec![part])]);
        let (connector, instance) = (multi([transfer(&Mock::new())]), Instance::of(&layout, 1));
        let scheduler = connector.scheduler(&instance).unwrap();
        let mut worker = connector.worker(&instance, 0).unwrap();
        worker.register(Cache::new(layout, vec![Region::allocate(64).unwrap()]).unwrap()).unwrap();
        Self { scheduler, worker, asked: channel() }
    }

    fn arrive(&mut self, id: &str, offered: bool) -> Prompt {
        let request = Prompt::new(id, 0..TOKENS);
        let params = Params::from_iter([(REMOTE_DECODE_KEY.into(), offered.into())]);
        let _ = self.scheduler.arrived(&request, &params);
        request
    }

    fn step(&mut self, name: &'static str, computes: &[(&Prompt, Range<u32>)]) {
        for (request, tokens) in computes {
            self.scheduler.computed(*request, Progress::new(tokens.clone(), &Vec::new));
        }
        self.worker.begin_step(&self.scheduler.build_step().unwrap()).unwrap();
        self.worker.start_saves(Some(Arc::new(Named(name, self.asked.0.clone()))));
    }

    /// Offers the request, and returns the name of the step that its hold waits for.
    fn offer(&mut self, request: &Prompt) -> &'static str {
        let _ = self.scheduler.finished(request, Finish::ran_to_end(&[vec![0, 1]], TOKENS));
        self.asked.1.recv_timeout(Duration::from_secs(60)).unwrap()
    }
}

#[test]
fn an_offer_does_not_wait_for_later_steps_that_end_no_offered_prompt() {
    let mut prefill = Prefill::start();
    let (request, next) = (prefill.arrive("request", true), prefill.arrive("next", true));
    let local = prefill.arrive("local", false);
    prefill.step("begins", &[(&request, 0..16)]);
    prefill.step("ends", &[(&request, 16..TOKENS)]);
    prefill.step("others", &[(&next, 0..TOKENS - 1), (&local, 0..TOKENS)]);
    prefill.step("empty", &[]);
    assert_eq!(prefill.offer(&request), "ends");
}

#[test]
fn each_offer_waits_for_its_own_step_although_the_next_ends_another_prompt() {
    let mut prefill = Prefill::start();
    let requests = ["first", "second"].map(|id| prefill.arrive(id, true));
    prefill.step("first", &[(&requests[0], 0..TOKENS)]);
    prefill.step("second", &[(&requests[1], 0..TOKENS)]);
    assert_eq!(requests.each_ref().map(|request| prefill.offer(request)), ["first", "second"]);
}

#[test]
fn a_prompt_that_is_computed_again_is_offered_after_its_second_end() {
    let mut prefill = Prefill::start();
    let request = prefill.arrive("request", true);
    prefill.step("first", &[(&request, 0..TOKENS)]);
    prefill.scheduler.preempted("request");
    prefill.step("second", &[(&request, 0..TOKENS + 1)]);
    assert_eq!(prefill.offer(&request), "second");
}

#[test]
fn an_offer_waits_for_the_newest_step_of_a_host_that_tells_of_no_progress() {
    let mut prefill = Prefill::start();
    let request = prefill.arrive("request", true);
    prefill.step("older", &[]);
    prefill.step("newest", &[]);
    assert_eq!(prefill.offer(&request), "newest");
}

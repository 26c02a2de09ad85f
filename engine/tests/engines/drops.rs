//! Destructors of what a host lends, which may call a driver and wait for it.

use std::sync::{Arc, Mutex, mpsc};

use kvferry_engine::memory::{Cache, DeviceEvent, MemoryError};
use kvferry_engine::testing::{Actor, Moment};
use kvferry_engine::{Engine, ReleaseCause};

use crate::rig::*;

/// Says which thread drops it, and then keeps that thread until its [`Watch`] is dropped.
#[derive(Debug)]
struct Lent(mpsc::Sender<String>, Mutex<mpsc::Receiver<()>>);

struct Watch {
    dropper: mpsc::Receiver<String>,
    _finish: mpsc::Sender<()>,
}

fn lent() -> (Lent, Watch) {
    let ((tell, dropper), (_finish, finished)) = (mpsc::channel(), mpsc::channel());
    (Lent(tell, Mutex::new(finished)), Watch { dropper, _finish })
}

impl Drop for Lent {
    fn drop(&mut self) {
        let thread = std::thread::current().name().unwrap().to_owned();
        let is_janitor = thread == "kvf-janitor";
        if self.0.send(thread).is_ok() && is_janitor {
            let _ = self.1.lock().unwrap().recv();
        }
    }
}

impl DeviceEvent for Lent {
    fn is_complete(&self) -> Result<bool, MemoryError> {
        Ok(true)
    }

    fn wait(&self) -> Result<(), MemoryError> {
        Ok(())
    }
}

impl Watch {
    #[track_caller]
    fn await_janitor(&self) {
        assert_eq!(self.dropper.recv_timeout(PATIENCE).unwrap(), "kvf-janitor");
    }
}

/// Leaves the engine with the only hold on its cache's owner.
fn lend_cache(node: &Node) -> Watch {
    let (owner, watch) = lent();
    let region = node.cache.regions()[0].guarded(owner);
    node.deregister().unwrap();
    node.register(Cache::new((**node.cache.layout()).clone(), vec![region]).unwrap()).unwrap();
    watch
}

#[test]
fn an_events_slow_destructor_holds_up_no_work() {
    let (prefill, decode) = Rig::new().pair();
    let ((for_offer, offer_watch), (for_pull, pull_watch)) = (lent(), lent());
    let ticket = prefill.offer(offer_of(&[1], 1).after(Arc::new(for_offer))).unwrap();
    decode.pull(pull_of(&claim(&decode, &ticket), &[1]).after(Arc::new(for_pull))).unwrap();
    offer_watch.await_janitor();
    pull_watch.await_janitor();
    outcome(&decode).unwrap();
    assert_eq!(released(&prefill), ReleaseCause::Read);
    decode.load(&prefill.hold(&[2], 2), &[2]).unwrap();
}

#[test]
fn a_steps_event_goes_to_the_janitor_when_the_next_replaces_it_or_the_engine_stops() {
    let prefill = Rig::new().solo();
    let ((first, first_watch), (last, Watch { dropper, _finish })) = (lent(), lent());
    prefill.offers_wait_for(Arc::new(first));
    prefill.offers_wait_for(Arc::new(last));
    first_watch.await_janitor();
    drop((first_watch, _finish));
    prefill.shutdown();
    assert_eq!(dropper.try_recv().unwrap(), "kvf-janitor");
}

#[test]
fn deregistering_waits_for_the_caches_destructor_while_the_engine_answers() {
    let (prefill, decode) = Rig::new().pair();
    let watches = [lend_cache(&prefill), lend_cache(&decode)];
    decode.load(&prefill.hold(&[1], 1), &[1]).unwrap();
    for (node, watch) in [&prefill, &decode].into_iter().zip(watches) {
        std::thread::scope(|scope| {
            let (deregistering, watch) = (scope.spawn(|| node.deregister().unwrap()), watch);
            watch.await_janitor();
            node.status().unwrap();
            assert!(!deregistering.is_finished());
        });
    }
}

#[test]
fn an_engine_that_shuts_down_or_fails_hands_its_cache_to_the_janitor() {
    let fail: fn(&Engine) = |engine| {
        engine.script_panics(Actor::NotificationLedger, [Moment::Before]);
        engine.status().unwrap_err();
    };
    for stop in [fail, Engine::shutdown] {
        let node = Rig::new().with(|config| config.limits.restarts = 0).solo();
        let Watch { dropper, _finish } = lend_cache(&node);
        drop(_finish);
        stop(&node);
        assert_eq!(dropper.recv_timeout(PATIENCE).unwrap(), "kvf-janitor");
    }
}

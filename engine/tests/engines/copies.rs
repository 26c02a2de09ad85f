//! A copy out of the cache that is still running when its hold ends.

use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use kvferry_engine::memory::Region;
use kvferry_engine::transport::{
    Capabilities, Connection, Context, Endpoint, Grants, Producer, Service, Transport,
    TransportError, TransportFactory, TransportRegistry, async_trait,
};
use kvferry_engine::{Engine, ErrorKind, Event, ReleaseCause, Ticket};
use kvferry_mock::{Gate, Script};

use crate::rig::*;

/// Long enough for an event that is wrongly early to show itself.
const A_WHILE: Duration = Duration::from_millis(150);

type Served = Arc<Mutex<Option<Arc<dyn Grants>>>>;

/// A transport that lets the test copy under the grants that it serves.
struct Tap<T>(T, Served);

impl<T: TransportFactory> TransportFactory for Tap<T> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn start(&self, context: Context) -> Result<Arc<dyn Transport>, TransportError> {
        Ok(Arc::new(Tap(self.0.start(context)?, self.1.clone())))
    }
}

#[async_trait]
impl Transport for Tap<Arc<dyn Transport>> {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn describe(&self) -> String {
        self.0.describe()
    }

    async fn drain(&self) {
        self.0.drain().await;
    }

    fn register(&self, regions: &[Region]) -> Result<Arc<dyn Endpoint>, TransportError> {
        Ok(Arc::new(Tap(self.0.register(regions)?, self.1.clone())))
    }
}

#[async_trait]
impl Endpoint for Tap<Arc<dyn Endpoint>> {
    fn serve(&self, grants: Arc<dyn Grants>) -> Result<Arc<dyn Service>, TransportError> {
        *self.1.lock().unwrap() = Some(grants.clone());
        self.0.serve(grants)
    }

    async fn connect(&self, producer: Producer) -> Result<Arc<dyn Connection>, TransportError> {
        self.0.connect(producer).await
    }
}

fn tapped() -> (Rig, Served) {
    let (mut rig, served) = (Rig::new(), Served::default());
    rig.transports = TransportRegistry::default().with(Tap(rig.mock.clone(), served.clone()));
    (rig, served)
}

struct SlowCopy(mpsc::Sender<()>, JoinHandle<Result<(), TransportError>>);

impl SlowCopy {
    /// Starts the producer's first pull, which goes no further, and a copy under its grant.
    fn start(rig: &Rig, served: &Served, decode: &Node, ticket: &Ticket) -> Self {
        let gate = Gate::new();
        rig.mock.next_read(Script::new().wait(&gate));
        decode.start_pull(ticket, &[1]);
        assert!(gate.wait_for_arrivals(1, PATIENCE));
        let grant = served.lock().unwrap().take().unwrap().get(rig.mock.reads()[0].grant).unwrap();
        let ((enter, entered), (finish, finished)) = (mpsc::channel(), mpsc::channel());
        let thread = std::thread::spawn(move || {
            grant.while_live(&mut || {
                enter.send(()).unwrap();
                let _ = finished.recv();
            })
        });
        entered.recv().unwrap();
        Self(finish, thread)
    }

    fn finish(self) {
        drop(self.0);
        assert_eq!(self.1.join().unwrap(), Err(TransportError::GrantEnded));
    }
}

#[test]
fn links_keep_answering_while_a_holds_end_waits_for_a_copy() {
    let (rig, served) = tapped();
    let (prefill, decode) = rig.pair();
    let ticket = prefill.hold(&[1], 1);
    let copy = SlowCopy::start(&rig, &served, &decode, &ticket);
    prefill.withdraw(&ticket);
    assert_eq!(outcome(&decode).unwrap_err().kind(), ErrorKind::Withdrawn);

    decode.load(&prefill.hold(&[2], 2), &[2]).unwrap();
    assert_eq!(released(&prefill), ReleaseCause::Read);
    assert_eq!((prefill.status().unwrap().hold_count, prefill.poll()), (1, None));
    copy.finish();
    assert_eq!(released(&prefill), ReleaseCause::Withdrawn);
    assert_drained(&prefill);
}

#[test]
fn deregistering_and_shutting_down_free_nothing_while_a_copy_runs() {
    let deregister: fn(&Engine) = |engine| engine.deregister().unwrap();
    for (stop, cause) in
        [(deregister, ReleaseCause::Deregistered), (Engine::shutdown, ReleaseCause::Shutdown)]
    {
        let (rig, served) = tapped();
        let (prefill, decode) = (rig.instance(1), rig.solo());
        let copy = SlowCopy::start(&rig, &served, &decode, &prefill.offer(&[1], 1));
        std::thread::scope(|scope| {
            let stopping = scope.spawn(|| stop(&prefill.ranks[0]));
            outcome(&decode).unwrap_err();
            let early = (prefill.scheduler.wait(A_WHILE), prefill.ranks[0].poll());
            let has_stopped = stopping.is_finished();
            copy.finish();
            assert_eq!((early, has_stopped), ((None, None), false));
        });
        assert_eq!(released(&prefill.scheduler), cause);
        assert_eq!(prefill.ranks[0].failure(), None);
    }
}

#[test]
fn a_copy_that_outlasts_fence_timeout_fails_the_engine_before_its_hold_ends() {
    let withdraw: fn(&Engine, &Ticket) = Engine::withdraw;
    for end in [withdraw, |engine, _| engine.shutdown()] {
        let (rig, served) = tapped();
        let hasty =
            rig.with(|it| (it.fence_timeout, it.peer_timeout) = (A_WHILE, Duration::from_secs(2)));
        let (prefill, decode) = (hasty.solo(), rig.solo());
        let ticket = prefill.hold(&[1], 1);
        let copy = SlowCopy::start(&rig, &served, &decode, &ticket);
        end(&prefill, &ticket);

        let events: Vec<_> = std::iter::from_fn(|| prefill.wait(PATIENCE)).collect();
        let [Event::EngineFailed { error, .. }, Event::Released { .. }] = &events[..] else {
            panic!("{events:?}");
        };
        assert!(error.to_string().contains("a copy out of the cache took over"), "{error}");
        copy.finish();
    }
}

//! One behaviour suite for every transport, those of other crates too.
//!
//! [`conformance!`](crate::conformance) makes one `#[test]` of each case. Both ends of every case
//! run in the test's process, unless [`Subject::producer`] leads elsewhere. [`Side`] and [`Pair`]
//! drive a transport with no engine, for tests of what only that transport does.

mod grants;
#[doc(hidden)]
pub mod handoffs;
mod node;
mod pair;
mod pause;
#[doc(hidden)]
pub mod reads;
mod transfers;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use grants::TestGrants;
pub use pair::{Link, Pair, Side};
pub use transfers::{contiguous, random_transfer};

use crate::memory::Region;
use crate::transport::{Context, Ports, Transport, TransportError, TransportFactory};

/// Long enough for a writer that was not stopped to show itself.
const CANARY_WAIT: Duration = Duration::from_millis(200);

/// Makes one `#[test]` of each case of the conformance suite.
///
/// Takes an expression for the [`Subject`](crate::testing::conformance::Subject), which each test
/// evaluates anew: `conformance!(Subject::new(MyTransport));`.
#[macro_export]
macro_rules! conformance {
    ($subject:expr) => {
        $crate::conformance!(@cases $subject, reads:
            an_unknown_option_is_refused_by_name
            strided_runs_land_exactly_and_nothing_else_is_written
            empty_reads_and_the_last_byte_of_a_region_are_served
            a_long_read_lands_and_reports_its_progress
            many_reads_on_several_connections_all_land
            a_short_read_overtakes_a_long_one
            every_byte_has_landed_when_success_is_reported
            a_read_outside_a_region_fails_and_writes_nothing
            nothing_is_written_after_the_fence_of_a_cancelled_read
            a_cancelled_read_leaves_its_neighbours_whole
            only_a_one_sided_read_outlives_its_grant
            a_read_whose_service_goes_is_fenced_and_the_next_connection_works
            a_connect_may_be_dropped_at_any_point
            garbage_on_the_control_link_is_survived_by_both_ends
        );
        $crate::conformance!(@cases $subject, handoffs:
            a_handoff_between_unequal_tp_sizes_delivers_each_head
            a_growing_offer_is_read_as_it_grows_and_never_ahead
            ranks_read_under_the_pass_of_their_schedulers_claim
            a_spent_or_expired_ticket_fails_by_name_and_loads_nothing
            a_stale_or_foreign_ticket_fails_by_name_and_loads_nothing
            a_pull_whose_hold_is_withdrawn_in_mid_read_fails
            a_pull_whose_lease_ends_in_mid_read_fails
            nothing_is_written_after_the_event_of_a_cancelled_pull
            either_side_can_deregister_under_a_pull_and_register_anew
            a_producer_that_goes_fails_its_pull_and_no_other
        );
    };
    (@cases $subject:expr, $module:ident: $($case:ident)*) => {$(
        #[test]
        fn $case() {
            let subject = $subject;
            subject.run($crate::testing::conformance::$module::$case(&subject));
        }
    )*};
}

/// The transport under test, and how to run it.
#[derive(Clone)]
#[must_use]
pub struct Subject {
    factory: Arc<dyn TransportFactory>,
    options: serde_json::Value,
    listen: IpAddr,
    ports: Option<[u16; 2]>,
    encrypt: bool,
    allocate: Arc<dyn Fn(u64) -> Region + Send + Sync>,
    large_bytes: u64,
    overtaken_bytes: u64,
    patience: Duration,
    producer: Option<Box<Self>>,
}

impl Subject {
    /// A transport with default options, on loopback and ordinary memory.
    pub fn new(factory: impl TransportFactory + 'static) -> Self {
        Self {
            factory: Arc::new(factory),
            options: Context::default().options,
            listen: Ipv4Addr::LOCALHOST.into(),
            ports: None,
            encrypt: false,
            allocate: Arc::new(|bytes| Region::allocate(bytes).expect("memory for a test")),
            large_bytes: 64 << 20,
            overtaken_bytes: 2 << 30,
            patience: Duration::from_secs(60),
            producer: None,
        }
    }

    /// Sets its table in the config.
    pub fn options(self, options: serde_json::Value) -> Self {
        Self { options, ..self }
    }

    /// Sets the address of this machine that both ends listen on and dial.
    pub fn listen(self, listen: IpAddr) -> Self {
        Self { listen, ..self }
    }

    /// Sets the first and last port that both ends may listen on.
    pub fn ports(self, ports: [u16; 2]) -> Self {
        Self { ports: Some(ports), ..self }
    }

    /// Runs it as under `encrypt = true`.
    pub fn encrypted(self) -> Self {
        Self { encrypt: true, ..self }
    }

    /// Sets where the regions of both ends come from.
    pub fn allocator(self, allocate: impl Fn(u64) -> Region + Send + Sync + 'static) -> Self {
        Self { allocate: Arc::new(allocate), ..self }
    }

    /// Sets the size of a long read, 64 MiB by default and at least 1 MiB. Round counts follow it.
    pub fn large_bytes(self, bytes: u64) -> Self {
        Self { large_bytes: bytes.max(1 << 20), ..self }
    }

    /// Sets the size of the read that a short one must overtake, 2 GiB by default. It has to last
    /// for several milliseconds, and takes no memory of its own.
    pub fn overtaken_bytes(self, overtaken_bytes: u64) -> Self {
        Self { overtaken_bytes, ..self }
    }

    /// Sets how long one case may take, a minute by default.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Sets another subject for the end that is read, such as a proxy for a second process.
    pub fn producer(self, producer: Self) -> Self {
        Self { producer: Some(Box::new(producer)), ..self }
    }

    fn producing(&self) -> &Self {
        self.producer.as_deref().unwrap_or(self)
    }

    /// Runs `case` on a single-threaded runtime, as the engine runs a transport.
    ///
    /// # Panics
    /// The case panicked, or took longer than the subject's patience.
    pub fn run<T>(&self, case: impl Future<Output = T>) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let limited = async { tokio::time::timeout(self.patience, case).await };
        let ended = tokio::task::LocalSet::new().block_on(&runtime.expect("a runtime"), limited);
        ended.unwrap_or_else(|_| panic!("the case did not end within {:?}", self.patience))
    }

    /// Starts the transport.
    ///
    /// # Errors
    /// The factory's.
    pub fn start(&self) -> Result<Arc<dyn Transport>, TransportError> {
        let (listen, encrypt, options) = (self.listen, self.encrypt, self.options.clone());
        let ports = Ports::new(self.ports, 0, 0).map_err(TransportError::Config)?;
        self.factory.start(Context { listen, ports, encrypt, options, ..Context::default() })
    }
}

/// Waits, within [`Subject::run`], until `condition` holds.
///
/// # Panics
/// It did not within half a minute; the message says `what` was awaited.
pub async fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(30), "waited in vain until {what}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

//! An engine's settings.

pub(crate) mod limits;
mod parse;
mod range;
mod size;
pub(crate) mod staging;

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use limits::Limits;
#[doc(hidden)]
pub use parse::{from_value, unknown};
pub use range::AddressRange;
pub use size::ByteSize;
pub use staging::StagingConfig;

use crate::error::{Error, ErrorKind};

/// An engine's settings. The scheduler and the ranks of an instance can share one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EngineConfig {
    /// `HOST:PORT` of the instance; port 0 takes a free one. A rank takes a free port on this host.
    pub listen: String,
    /// The first and last port that the instance may listen on; by default any.
    pub ports: Option<[u16; 2]>,
    /// The host that peers dial, where it is not the one in `listen`. As `HOST:PORT`, it is where a
    /// forwarder shows `listen`, and every other port is shifted alike.
    pub advertise: Option<String>,
    /// `HOST:PORT` at which a rank finds its scheduler; by default `listen`. With port 0 it
    /// looks for none, and only pulls.
    pub scheduler: Option<String>,
    /// Names the instance. A rank joins only a scheduler of the same name.
    pub instance: String,
    /// Transports in order of preference. Empty for every usable one, fastest first.
    pub transports: Vec<String>,
    /// Whether a transport that does not work may be passed over for the next.
    pub allow_fallback: bool,
    /// The shared secret. By default it comes from `secret_file`, or else from `KVFERRY_SECRET`.
    #[serde(skip)]
    pub secret: Option<Secret>,
    /// A file that holds the shared secret, and may change while the engine runs. The same path
    /// with `.also` added may hold a second one to accept.
    pub secret_file: Option<PathBuf>,
    /// How much later than this engine its peers may see that `secret_file` was overwritten.
    #[serde(with = "humantime_serde")]
    pub secret_overlap: Duration,
    /// Allows addresses other than loopback without a secret.
    pub insecure: bool,
    /// Lets no payload cross a network unencrypted, whatever a peer's config says. Needs a secret.
    pub encrypt: bool,
    /// With `encrypt`, still uses the transports that cannot, such as RDMA.
    pub trusted_fabric: bool,
    /// Refuses peers that have no fingerprint, in place of going by their model's name.
    pub require_fingerprint: bool,
    /// The addresses that a claim by key may name. A ticket's address is sealed, and need not be here.
    pub allowed_producers: Vec<AddressRange>,
    /// How long a claim by key waits for its offer to be made.
    #[serde(with = "humantime_serde")]
    pub key_timeout: Duration,
    /// How long a hold lasts when nobody renews it.
    #[serde(with = "humantime_serde")]
    pub lease: Duration,
    /// How long renewals can keep a hold. Never less than its first lease.
    #[serde(with = "humantime_serde")]
    pub max_lease: Duration,
    /// How long a peer may be silent, or leave a question unanswered, before it counts as gone.
    #[serde(with = "humantime_serde")]
    pub peer_timeout: Duration,
    /// How long a transport may move no byte before it counts as broken.
    #[serde(with = "humantime_serde")]
    pub stall_timeout: Duration,
    /// How long a transport may take to stop writing before the engine fails.
    #[serde(with = "humantime_serde")]
    pub fence_timeout: Duration,
    /// How long a device event, such as the end of a model step, may take to complete.
    #[serde(with = "humantime_serde")]
    pub device_timeout: Duration,
    /// How long the links and the plan for an unused producer are kept.
    #[serde(with = "humantime_serde")]
    pub idle_timeout: Duration,
    /// Bounds on what the engine keeps.
    pub limits: Limits,
    /// Buffers for device memory that a transport cannot reach.
    pub staging: StagingConfig,
    /// Each transport's own options, by its name.
    pub transport: BTreeMap<String, serde_json::Value>,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self {
            listen: "127.0.0.1:0".into(),
            ports: None,
            advertise: None,
            scheduler: None,
            instance: String::new(),
            transports: Vec::new(),
            allow_fallback: true,
            secret: None,
            secret_file: None,
            secret_overlap: Duration::from_secs(180),
            insecure: false,
            encrypt: false,
            trusted_fabric: false,
            require_fingerprint: false,
            allowed_producers: AddressRange::loopback(),
            key_timeout: Duration::from_secs(30),
            lease: Duration::from_secs(30),
            max_lease: Duration::from_secs(600),
            peer_timeout: Duration::from_secs(10),
            stall_timeout: Duration::from_secs(10),
            fence_timeout: Duration::from_secs(30),
            device_timeout: Duration::from_secs(300),
            idle_timeout: Duration::from_secs(3600),
            limits: Limits::default(),
            staging: StagingConfig::default(),
            transport: BTreeMap::new(),
        }
    }
}

impl EngineConfig {
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.check_durations()?;
        self.check_limits()?;
        self.staging.check()
    }

    /// Whether a transport may be used, going by whether it protects its payload.
    pub(crate) fn admits(&self, protects_payload: bool) -> bool {
        protects_payload || !self.encrypt || self.trusted_fabric
    }

    /// Whether a request may make this engine dial `address`.
    pub(crate) fn check_producer(&self, address: SocketAddr) -> Result<(), Error> {
        if self.allowed_producers.iter().any(|range| range.contains(address.ip())) {
            return Ok(());
        }
        let message = format!("a request names {address}, which `allowed_producers` does not have");
        Err(Error::new(ErrorKind::Untrusted, message))
    }

    /// An engine can work without early messages or restarts, so those two may be 0.
    fn check_limits(&self) -> Result<(), Error> {
        let Limits { holds, pulls, peers, early_messages: _, restarts: _ } = self.limits;
        let limits = [("holds", holds), ("pulls", pulls), ("peers", peers)];
        limits.into_iter().find(|(_, limit)| *limit == 0).map_or(Ok(()), |(key, _)| {
            Err(Error::config(format!("`limits.{key}` is 0; it must be at least 1")))
        })
    }

    fn check_durations(&self) -> Result<(), Error> {
        [
            ("secret_overlap", self.secret_overlap),
            ("key_timeout", self.key_timeout),
            ("lease", self.lease),
            ("max_lease", self.max_lease),
            ("peer_timeout", self.peer_timeout),
            ("stall_timeout", self.stall_timeout),
            ("fence_timeout", self.fence_timeout),
            ("device_timeout", self.device_timeout),
            ("idle_timeout", self.idle_timeout),
        ]
        .into_iter()
        .try_for_each(|(key, value)| check_duration(key, value).map_err(Error::config))
    }
}

pub(crate) fn check_duration(key: &str, value: Duration) -> Result<(), String> {
    if (Duration::from_millis(1)..=limits::LONGEST_DURATION).contains(&value) {
        return Ok(());
    }
    Err(format!("`{key}` is {value:?}; it must lie between 1ms and 30days"))
}

/// A secret that all engines of a deployment share. It is never printed.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub(crate) Vec<u8>);

impl Secret {
    /// A secret made of these bytes.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(bytes.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

//! The transports that an engine runs, and their hold on its cache.

use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::{RwLock, RwLockReadGuard};
use tokio::sync::mpsc;

use super::health::Health;
use super::occupancy::Occupancy;
use crate::config::EngineConfig;
use crate::error::{Error, ErrorKind};
use crate::memory::{Cache, Place, Region};
use crate::message::Card;
use crate::plan::PayloadMap;
use crate::staging;
use crate::telemetry::Telemetry;
use crate::transport::{
    Capabilities, Context, Endpoint, Ports, Rails, Transport, TransportError, TransportFactory,
    TransportRegistry, Workers,
};
use crate::types::TransportReport;

/// Stands for a transport's name where it is the device's own fast copies that fell back.
const DEVICE_COPIES: &str = "copy_kernel";
/// Why a transport is ruled out.
pub(crate) const UNPROTECTED: &str =
    "it does not encrypt, and `encrypt` is set without `trusted_fabric`";

#[derive(Default)]
pub(crate) struct Transports {
    pub reports: Vec<TransportReport>,
    pub rails: Vec<Rails>,
    running: Vec<Running>,
    ruled_out: Vec<Arc<str>>,
}

struct Running {
    name: Arc<str>,
    /// What it can do without staging.
    unstaged: Capabilities,
    transport: Arc<dyn Transport>,
}

/// A cache, and each transport's endpoint for it, in order of preference.
pub(crate) struct Registered {
    pub card: Card,
    pub generation: u64,
    pub endpoints: Vec<NamedEndpoint>,
    /// The transports that `encrypt` kept from starting.
    pub ruled_out: Vec<Arc<str>>,
    pub payload: Arc<PayloadMap>,
    pub occupancy: Arc<Occupancy>,
    pub in_use: InUse,
}

/// The registered cache, while there is one.
#[derive(Default)]
pub(crate) struct CacheSlot(RwLock<Option<Arc<Registered>>>);

impl CacheSlot {
    pub fn get(&self) -> Result<Arc<Registered>, Error> {
        self.lock().clone().ok_or_else(no_cache)
    }

    /// Holds a deregistration off, so that it comes after whatever the caller posts meanwhile.
    pub fn lock(&self) -> RwLockReadGuard<'_, Option<Arc<Registered>>> {
        self.0.read()
    }

    pub fn set(&self, cache: Option<Arc<Registered>>) {
        *self.0.write() = cache;
    }
}

pub(crate) fn no_cache() -> Error {
    Error::invalid("no cache is registered; call `register` first")
}

#[derive(Clone)]
pub(crate) struct NamedEndpoint {
    pub name: Arc<str>,
    pub host_memory: bool,
    /// A shortcut that the config did not ask for, and so cannot be held to.
    pub is_optional: bool,
    pub serves_under_grant: bool,
    pub endpoint: Arc<dyn Endpoint>,
}

/// Held by whatever may touch a cache. Nothing is sent: the channel closes with the last holder.
pub(crate) type InUse = mpsc::Sender<()>;

/// The factories that a config asks for, in order.
pub(crate) fn chosen<'a>(
    config: &EngineConfig,
    registry: &'a TransportRegistry,
) -> Result<Vec<&'a dyn TransportFactory>, Error> {
    config.transport.keys().try_for_each(|name| registry.get(name).map(drop))?;
    let mut chosen: Vec<&dyn TransportFactory> = Vec::new();
    for name in &config.transports {
        let factory = registry.get(name)?;
        if chosen.iter().any(|earlier| earlier.name() == factory.name()) {
            return Err(Error::config(format!("`transports` lists `{}` twice", factory.name())));
        }
        chosen.push(factory);
    }
    if chosen.is_empty() {
        return Ok(registry.iter().collect());
    }
    if !chosen.iter().any(|factory| config.admits(factory.protects_payload())) {
        return Err(Error::config(format!(
            "`encrypt` is set, but nothing in `transports` ({}) encrypts; add `tcp`, or set \
             `trusted_fabric` if nobody else can read or alter the fabric's packets",
            config.transports.join(", ")
        )));
    }
    Ok(chosen)
}

impl Transports {
    pub fn start(
        config: &EngineConfig,
        factories: &[&dyn TransportFactory],
        listen: IpAddr,
        ports: &Ports,
        health: &Arc<Health>,
        telemetry: &Arc<Telemetry>,
    ) -> Result<Self, Error> {
        let named = !config.transports.is_empty();
        let mut transports = Self::default();
        for factory in factories {
            let name: Arc<str> = factory.name().into();
            if !config.admits(factory.protects_payload()) {
                tracing::info!(transport = &*name, cause = UNPROTECTED, "does not apply");
                let (usable, reason) = (false, UNPROTECTED.into());
                transports.reports.push(TransportReport { name: name.to_string(), usable, reason });
                transports.ruled_out.push(name);
                continue;
            }
            let (health, actor) = (health.clone(), name.clone());
            let workers = Workers::new(move || health.panicked(&actor));
            let rails = Rails::new(name.clone(), telemetry.clone(), config.stall_timeout);
            transports.rails.push(rails.clone());
            let mut context = Context {
                rails,
                listen,
                ports: ports.clone(),
                named,
                encrypt: config.encrypt,
                stall_timeout: config.stall_timeout,
                workers: workers.clone(),
                fall_back: Arc::new(fall_back(config, telemetry, &name)),
                ..Context::default()
            };
            if let Some((_, options)) =
                config.transport.iter().find(|(key, _)| key.eq_ignore_ascii_case(&name))
            {
                context.options = options.clone();
            }
            let (usable, reason) = match factory.start(context) {
                Ok(inner) => {
                    let reason = inner.describe();
                    let unstaged = inner.capabilities();
                    let fall_back = fall_back(config, telemetry, &name);
                    let transport =
                        staging::staged(inner, workers, config.staging.clone(), fall_back);
                    transports.running.push(Running { name: name.clone(), unstaged, transport });
                    (true, reason)
                }
                Err(TransportError::Config(why)) => {
                    return Err(Error::config(format!("`transport.{name}`: {why}")));
                }
                Err(error) if named && !fall_back(config, telemetry, &name)(&error.to_string()) => {
                    return Err(forbidden(&name, &error));
                }
                Err(error) => {
                    if !named {
                        tracing::info!(transport = &*name, %error, "not usable here");
                    }
                    (false, error.to_string())
                }
            };
            transports.reports.push(TransportReport { name: name.to_string(), usable, reason });
        }
        if transports.running.is_empty() {
            let causes = transports.reports.iter().map(|it| format!("{}: {}", it.name, it.reason));
            return Err(Error::config(none_usable("here", causes)));
        }
        Ok(transports)
    }

    /// Blocks while transports pin memory. The receiver closes when the cache is out of use.
    pub fn register(
        &self,
        cache: &Cache,
        generation: u64,
        config: &EngineConfig,
        telemetry: &Arc<Telemetry>,
    ) -> Result<(Registered, mpsc::Receiver<()>), Error> {
        let infos: Vec<_> = cache.regions().iter().map(|region| region.info()).collect();
        let on_device = infos.iter().filter(|info| info.place == Place::Device).count();
        if on_device != 0 && on_device != infos.len() {
            return Err(Error::config(
                "a cache's regions must all be on the host, or all on a device",
            ));
        }
        if let Some(device) = cache.regions().iter().find_map(Region::device)
            && let Err(error) = device.prepare()
            && !fall_back(config, telemetry, &DEVICE_COPIES.into())(&error.to_string())
        {
            let message = format!("{error}; `allow_fallback` would let the driver copy instead");
            return Err(Error::new(ErrorKind::Device, message));
        }
        let mut order: Vec<_> = self.running.iter().collect();
        if on_device != 0 && config.transports.is_empty() {
            order.sort_by_key(|it| (!it.unstaged.device_links, !it.unstaged.device_memory));
        }

        let (in_use, out_of_use) = mpsc::channel(1);
        let regions: Vec<_> = cache.regions().iter().map(|it| it.guarded(in_use.clone())).collect();
        let (mut endpoints, mut causes) = (Vec::new(), Vec::new());
        for Running { name, transport, .. } in order {
            let Capabilities { host_memory, serves_under_grant, .. } = transport.capabilities();
            let is_optional = !host_memory && config.transports.is_empty();
            match transport.register(&regions) {
                Ok(endpoint) => {
                    let name = name.clone();
                    endpoints.push(NamedEndpoint {
                        name,
                        host_memory,
                        is_optional,
                        serves_under_grant,
                        endpoint,
                    });
                }
                Err(TransportError::NotApplicable(cause)) => {
                    causes.push(format!("{name}: {cause}"));
                }
                Err(error) if config.allow_fallback || is_optional => {
                    telemetry.fallback(name, &error.to_string());
                    causes.push(format!("{name}: {error}"));
                }
                Err(error) => return Err(forbidden(name, &error)),
            }
        }
        if endpoints.is_empty() {
            return Err(Error::new(ErrorKind::Transport, none_usable("for this cache", causes)));
        }
        let card = Card { layout: cache.layout().clone(), regions: infos };
        let (payload, occupancy) =
            (PayloadMap::new(&card.layout), Occupancy::new(card.layout.clone()));
        let ruled_out = self.ruled_out.clone();
        let registered =
            Registered { card, generation, endpoints, ruled_out, payload, occupancy, in_use };
        Ok((registered, out_of_use))
    }

    pub async fn drain(&self) {
        futures_util::future::join_all(self.running.iter().map(|it| it.transport.drain())).await;
    }
}

/// Says whether the config allows a fallback, and reports it if so.
fn fall_back(
    config: &EngineConfig,
    telemetry: &Arc<Telemetry>,
    name: &Arc<str>,
) -> impl Fn(&str) -> bool + Send + Sync + 'static + use<> {
    let (allowed, telemetry, name) = (config.allow_fallback, telemetry.clone(), name.clone());
    move |cause| {
        if allowed {
            telemetry.fallback(&name, cause);
        }
        allowed
    }
}

fn forbidden(name: &str, error: &TransportError) -> Error {
    Error::config(format!("transport `{name}` is unusable, and `allow_fallback` is off: {error}"))
}

pub(crate) fn none_usable(place: &str, causes: impl IntoIterator<Item = String>) -> String {
    let causes: Vec<_> = causes.into_iter().collect();
    if causes.is_empty() {
        return "the engine was given no transports".into();
    }
    format!("no transport works {place} ({})", causes.join("; "))
}

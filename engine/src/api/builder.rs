//! Starting an engine.

use std::sync::Arc;

use crate::api::Engine;
use crate::config::EngineConfig;
use crate::config::limits::RANKS;
use crate::error::Error;
use crate::ids::Incarnation;
use crate::link::network::{Network, Tcp};
use crate::link::trust::Trust;
use crate::peer::calls::Desk;
use crate::runtime::{self, Addresses, Setup};
use crate::shared::health::Health;
use crate::shared::transports::{self, Transports};
use crate::telemetry::Telemetry;
use crate::transport::TransportRegistry;
use crate::types::Role;

/// An engine that has not started yet.
#[must_use]
pub struct EngineBuilder {
    config: EngineConfig,
    role: Role,
    transports: TransportRegistry,
    desk: Desk,
    is_beside: bool,
    pub(crate) network: Arc<dyn Network>,
}

impl EngineBuilder {
    pub(super) fn new(config: EngineConfig) -> Self {
        let (role, transports, desk, is_beside) = Default::default();
        Self { config, role, transports, desk, is_beside, network: Arc::new(Tcp) }
    }

    /// Sets its part in its instance. The default is [`Role::Solo`].
    pub fn role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// Sets the transports that its config can choose from.
    pub fn transports(self, transports: TransportRegistry) -> Self {
        Self { transports, ..self }
    }

    /// Sets where the calls go that peers make to this engine.
    #[doc(hidden)]
    pub fn desk(self, desk: Desk) -> Self {
        Self { desk, ..self }
    }

    /// Leaves `listen` to another engine of the instance, and takes a free port as a rank does.
    #[doc(hidden)]
    pub fn beside(self) -> Self {
        Self { is_beside: true, ..self }
    }

    /// Checks the config as [`start`](Self::start) would, without listening or starting anything.
    ///
    /// # Errors
    /// Names the setting that is wrong.
    pub fn check(&self) -> Result<(), Error> {
        self.resolve().map(drop)
    }

    /// Starts the engine's thread and its transports, and listens.
    ///
    /// # Errors
    /// A setting is wrong, the address is taken, or no transport works here.
    pub fn start(self) -> Result<Engine, Error> {
        let (trust, addresses) = self.resolve()?;
        let Self { config, role, transports, desk, network, .. } = self;
        let random = getrandom::u64()
            .map_err(|error| Error::config(format!("the system has no random numbers: {error}")))?;
        let telemetry = Arc::new(Telemetry::default());
        let health = Arc::new(Health::new(config.limits.restarts, telemetry.clone()));
        let transports = if role.has_memory() {
            let factories = transports::chosen(&config, &transports)?;
            let (host, ports) = (addresses.listen.ip(), &addresses.ports);
            Transports::start(&config, &factories, host, ports, &health, &telemetry)?
        } else {
            Transports::default()
        };
        let incarnation = Incarnation(random);
        let setup = Setup {
            config,
            role,
            incarnation,
            trust,
            addresses,
            network,
            transports,
            telemetry,
            health,
            desk,
        };
        let (runtime, thread) = runtime::start(setup)?;
        Ok(Engine::new(runtime, thread))
    }

    fn resolve(&self) -> Result<(Trust, Addresses), Error> {
        let Self { config, role, .. } = self;
        config.check()?;
        transports::chosen(config, &self.transports)?;
        if role.ranks() > RANKS || role.rank() >= role.ranks() {
            let role = role.in_words();
            let message =
                format!("{role} is impossible: an instance has 1 to {RANKS} ranks, from 0");
            return Err(Error::config(message));
        }

        let trust = Trust::new(config)?;
        let mut addresses = Addresses::new(config, *role, &trust)?;
        if self.is_beside {
            addresses.listen.set_port(0);
        }
        Ok((trust, addresses))
    }
}

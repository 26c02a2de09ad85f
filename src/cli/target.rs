//! The running instance that a command asks about, or acts on.

use std::path::PathBuf;

use super::options::{beside, load_config};
use crate::{Config, Engine, EngineConfig, Error, Role};

#[derive(Debug, clap::Args)]
pub(super) struct Target {
    /// The HOST:PORT that the instance listens on
    #[arg(value_name = "ADDR")]
    pub address: String,
    /// A config to take the secret and timeouts from
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Target {
    pub fn observer(&self) -> Result<Engine, Error> {
        observer(&load_config(self.config.as_deref())?)
    }
}

/// An engine that only asks others about themselves.
pub(super) fn observer(config: &Config) -> Result<Engine, Error> {
    let mut observer = Config { engine: beside(config).engine, ..Config::default() };
    (observer.engine.listen, observer.engine.advertise) = (EngineConfig::default().listen, None);
    observer.engine.transports = vec!["tcp".into()];
    observer.start(Role::Solo)
}

//! Flags that several commands share.

use std::path::{Path, PathBuf};

use crate::{Config, Error};

/// Where a command's engines get their settings.
#[derive(Debug, clap::Args)]
pub(super) struct EngineArgs {
    /// A TOML or JSON config
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The one transport to use, or several in order of preference [default: fastest that works]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub transport: Vec<String>,
}

impl EngineArgs {
    /// The config with the flags applied. Its transports' names are known to exist.
    pub fn load(&self) -> Result<Config, Error> {
        let mut config = self.config.as_ref().map_or_else(|| Ok(trial_config()), Config::load)?;
        if !self.transport.is_empty() {
            config.engine.transports.clone_from(&self.transport);
            config.engine.allow_fallback &= self.transport.len() > 1;
        }
        // These commands allocate their own memory, whatever PyTorch is told to do.
        config.stable_pool = true;
        config.check()?;
        Ok(config)
    }
}

/// The settings of a trial that was given no config. Its caches hold only a test pattern, so its
/// processes may let each other in where Yama would otherwise rule `shm` out.
fn trial_config() -> Config {
    let mut config = Config { stable_pool: true, ..Config::default() };
    config.engine.transport.insert("shm".into(), serde_json::json!({ "allow_ptrace": true }));
    config
}

pub(super) fn load_config(path: Option<&Path>) -> Result<Config, Error> {
    path.map_or_else(|| Ok(Config::default()), Config::load)
}

/// `config` for an engine that runs beside the one that it was written for: same host, free ports.
pub(super) fn beside(config: &Config) -> Config {
    let mut config = config.clone();
    if let Some((host, _port)) = config.engine.listen.rsplit_once(':') {
        config.engine.listen = format!("{host}:0");
    }
    config.engine.scheduler = None;
    config.metrics_listen = None;
    config
}

//! Flags that several commands share.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use kvferry_connectors::{ConnectorConfig, Params};
use serde_json::Value;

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

/// A secret for engines that meet no others than those that this command starts.
pub(super) fn throwaway_secret() -> Result<String, Error> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::config(format!("the system has no random numbers: {error}")))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

pub(super) fn load_config(path: Option<&Path>) -> Result<Config, Error> {
    path.map_or_else(|| Ok(Config::default()), Config::load)
}

/// `config` for an engine that runs beside the one that it was written for: on the same host, but
/// on free ports of its own, and not behind its forwarder.
pub(super) fn beside(config: &Config) -> Config {
    let mut config = config.clone();
    let engine = &mut config.engine;
    if let Some((host, _port)) = engine.listen.rsplit_once(':') {
        engine.listen = format!("{host}:0");
    }
    let wildcard =
        engine.listen.trim().parse().ok().filter(|it: &SocketAddr| it.ip().is_unspecified());
    engine.advertise = wildcard.map(|it| if it.is_ipv4() { "127.0.0.1" } else { "::1" }.into());
    (engine.ports, engine.scheduler, config.metrics_listen) = (None, None, None);
    engine.transport.iter_mut().for_each(free_tcp_ports);
    inherit_addresses(&mut config.connectors);
    config
}

/// Calls `visit` with the options of each offload connector of a stack.
pub(super) fn each_store(stack: &mut [ConnectorConfig], visit: &mut impl FnMut(&mut Params)) {
    for connector in stack {
        if connector.is_kind("offload") {
            visit(&mut connector.options);
        }
        each_store(&mut connector.connectors, visit);
    }
}

fn inherit_addresses(connectors: &mut [ConnectorConfig]) {
    for ConnectorConfig { options, connectors, .. } in connectors {
        options.retain(|key, _| !["listen", "ports", "advertise", "scheduler"].contains(&&**key));
        let transports = options.get_mut("transport").and_then(Value::as_object_mut);
        transports.into_iter().flatten().for_each(free_tcp_ports);
        inherit_addresses(connectors);
    }
}

fn free_tcp_ports((transport, options): (&String, &mut Value)) {
    if let Some(options) = options.as_object_mut().filter(|_| transport.eq_ignore_ascii_case("tcp"))
    {
        options.remove("ports");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_beside_an_instance_keeps_off_its_ports_and_its_forwarder() {
        let instance = "ports = [5600, 5609]\nadvertise = '192.0.2.1:15600'\n\
                        transport.tcp = { ports = [5608, 5609], streams = 2 }";
        let (rest, transfer) = ("transport.tcp.streams = 2", "[[connectors]]\nkind = 'transfer'");
        for (host, advertise) in [
            ("10.0.0.5", ""),
            ("0.0.0.0", "advertise = '127.0.0.1'"),
            ("[::]", "advertise = '::1'"),
        ] {
            let keys = format!("listen = '{host}:5600'\n{instance}");
            let config: Config = format!("{keys}\n{transfer}\n{keys}").parse().unwrap();
            let expected = format!("listen = '{host}:0'\n{advertise}\n{rest}\n{transfer}\n{rest}");
            let keys_of = |config: Config| serde_json::to_value(config).unwrap();
            assert_eq!(keys_of(beside(&config)), keys_of(expected.parse().unwrap()));
        }
    }
}

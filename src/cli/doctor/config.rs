//! Judges a config as the instance that it is written for would.

use std::collections::HashSet;
use std::io::{self, Write};
use std::net::UdpSocket;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::tiers::Tiers;
use crate::cli::options::beside;
use crate::cli::output::{Report, escaped, table};
use crate::connectors::{ConnectorConfig, ConnectorRegistry};
use crate::settings::{Reading, Server, shortage};
use crate::{Config, Engine, EngineConfig, Error, Role, input, prometheus, transports};

#[derive(Serialize)]
pub(super) struct Review {
    #[serde(flatten)]
    first: Stack,
    /// vLLM's MultiConnector may have several of kvferry's among its children.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    other_connectors: Vec<Stack>,
    #[serde(flatten)]
    tiers: Tiers,
    warnings: Vec<String>,
    #[serde(skip)]
    pub verdict: Result<(), Error>,
}

#[derive(Serialize)]
struct Stack {
    #[serde(serialize_with = "filled_in")]
    config: Config,
    /// The adapter's own options, and what it would tell vLLM.
    #[serde(skip_serializing_if = "Option::is_none")]
    vllm: Option<Value>,
}

impl Review {
    /// Fails if the file cannot be read as a config. Any other fault is the verdict.
    pub fn of(path: &Path) -> Result<Self, Error> {
        let document = input::read_document(path)?;
        let in_file = |cause| input::in_file(path, cause);
        let server = Server::plain(crate::cuda::probe().is_ok());
        let Reading { adapters, mut warnings } =
            Reading::of(&document, &server).map_err(in_file)?;
        let (mut stacks, mut verdict) = (Vec::new(), Ok(()));
        for mut adapter in adapters {
            adapter.config = adapter.config.with_paths_beside(path);
            let settings = adapter.build().map(|(_, settings)| serde_json::json!(settings));
            verdict = verdict.and(settings.clone().map(drop));
            stacks.push(Stack { config: adapter.config, vllm: settings.ok() });
        }
        if stacks.is_empty() {
            let config = Config::from_value(&document).map_err(in_file)?.with_paths_beside(path);
            // Its host may start an engine, in place of the stack.
            verdict = config.check().and_then(|()| rehearse(&config));
            stacks.push(Stack { config, vllm: None });
        }
        let stored_bytes = verdict.and_then(|()| rehearse_together(&stacks));
        warnings.extend(stored_bytes.clone().ok().and_then(shortage));
        let mut tiers = Tiers::default();
        let examine = |stack: &Stack| tiers.examine(&stack.config, &mut warnings);
        let verdict =
            stored_bytes.and_then(|_| stacks.iter().try_for_each(examine)).map_err(in_file);
        Ok(Self { first: stacks.remove(0), other_connectors: stacks, tiers, warnings, verdict })
    }

    pub fn config(&self) -> Config {
        self.first.config.clone()
    }
}

/// Rehearses each transfer of an instance, and returns how many bytes its stores may hold.
fn rehearse_together(stacks: &[Stack]) -> Result<u64, Error> {
    let (registry, mut taken) = (ConnectorRegistry::new(transports()), HashSet::new());
    let mut stored_bytes = 0;
    for Stack { config, .. } in stacks {
        let (_, members) = registry.build_with_members(&config.stack())?;
        stored_bytes = members.stored_bytes().saturating_add(stored_bytes);
        for engine in members.transfers {
            let listen = engine.listen.trim().to_owned();
            if !listen.ends_with(":0") && !taken.insert(listen.clone()) {
                let advice = "give each a `listen` of its own";
                return Err(Error::config(format!(
                    "two transfers cannot listen on {listen}; {advice}"
                )));
            }
            rehearse(&Config { engine, ..config.clone() })?;
        }
        if let Some(listen) = &config.metrics_listen {
            let host = prometheus::address(listen, Role::Solo)?.ip();
            UdpSocket::bind((host, 0)).map_err(|cause| {
                Error::config(format!("`metrics_listen`: cannot serve on {host}: {cause}"))
            })?;
        }
    }
    Ok(stored_bytes)
}

/// Starts an engine as an instance would, short of taking its ports.
fn rehearse(config: &Config) -> Result<(), Error> {
    let rank = Role::Rank { rank: 0, ranks: 1 };
    Engine::builder(config.engine.clone()).role(rank).transports(transports()).check()?;
    beside(config).start(Role::Solo).map(drop)
}

fn filled_in<S: serde::Serializer>(config: &Config, serializer: S) -> Result<S::Ok, S::Error> {
    with_transports_defaults(config.clone()).serialize(serializer)
}

fn with_transports_defaults(mut config: Config) -> Config {
    let EngineConfig { transports: chosen, transport: tables, .. } = &mut config.engine;
    let registry = transports();
    for factory in registry.iter() {
        let name = factory.name().to_owned();
        if chosen.is_empty() || chosen.contains(&name) {
            let mut options = factory.default_options();
            options
                .extend(tables.get(&name).and_then(Value::as_object).cloned().unwrap_or_default());
            tables.insert(name, options.into());
        }
    }
    config
}

/// TOML has no null.
fn drop_nulls(value: &mut Value) {
    if let Value::Object(table) = value {
        table.retain(|_, value| !value.is_null());
        table.values_mut().for_each(drop_nulls);
    }
}

fn drop_nulls_within(connectors: &mut [ConnectorConfig]) {
    for ConnectorConfig { options, connectors, .. } in connectors {
        options.retain(|_, value| !value.is_null());
        options.values_mut().for_each(drop_nulls);
        drop_nulls_within(connectors);
    }
}

impl Report for Review {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        for Stack { config, vllm, .. } in [&self.first].into_iter().chain(&self.other_connectors) {
            if let Some(Value::Object(settings)) = vllm {
                writeln!(out, "\nvLLM adapter")?;
                let shown = settings.iter().filter(|(name, _)| *name != "addresses");
                table(out, shown.map(|(name, value)| [name.clone(), escaped(value)]))?;
            }
            writeln!(out, "\nConfig, with the defaults filled in")?;
            let mut config = with_transports_defaults(config.clone());
            config.engine.transport.values_mut().for_each(drop_nulls);
            drop_nulls_within(&mut config.connectors);
            let text = toml::to_string(&config).map_err(io::Error::other)?;
            table(out, text.lines().map(|line| [line.to_owned()]))?;
        }
        self.tiers.describe(out)?;
        self.warnings
            .iter()
            .try_for_each(|warning| writeln!(out, "\nwarning: {}", escaped(warning)))
    }
}

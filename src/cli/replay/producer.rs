//! The prefill processes of a replay.

use std::io;
use std::net::TcpListener;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::stacks::Stacks;
use crate::cli::host::{Geometry, Host, Leftovers, Prompt, Served};
use crate::cli::process::{Launcher, Parent, Process};
use crate::connectors::{ConnectorConfig, Params, REMOTE_DECODE_KEY, TransferRole, metric};
use crate::{Config, EngineConfig, Error};

#[derive(Serialize, Deserialize)]
struct Start {
    engine: EngineConfig,
    connectors: Vec<ConnectorConfig>,
    geometry: Geometry,
    waits_for_saves: bool,
}

#[derive(Serialize, Deserialize)]
enum Order {
    Identify,
    /// Wait until so many peers answer.
    Meet(u64),
    Prefill(Prompt),
    Drain,
}

/// Instances that take requests in turn.
pub struct Fleet {
    instances: Vec<Process>,
    pub served: Vec<Served>,
}

impl Fleet {
    pub fn start(
        launcher: &Launcher,
        stacks: &Stacks,
        geometry: &Geometry,
    ) -> anyhow::Result<Self> {
        let (count, engine) = (stacks.prefill_instances, &stacks.decode.engine);
        // Peers know each other's ports beforehand, so each is kept until its instance starts.
        let ports = (0..count).filter(|_| stacks.has_peers());
        let ports = ports.map(|_| TcpListener::bind(engine.listen.trim()));
        let ports = ports.collect::<io::Result<Vec<_>>>().context("cannot find free ports")?;
        let peers = ports.iter().map(TcpListener::local_addr).collect::<io::Result<Vec<_>>>()?;
        let (mut ports, mut instances) = (ports.into_iter(), Vec::new());
        for index in 0..count {
            let name = match count {
                1 => "the prefill process".into(),
                _ => format!("prefill instance {index}"),
            };
            let (mut process, mut engine) =
                (launcher.spawn("replay-producer", name)?, engine.clone());
            if let Some(port) = ports.next() {
                engine.listen = port.local_addr()?.to_string();
            }
            let (connectors, geometry) = (stacks.of_prefill(index, &peers), geometry.clone());
            let waits_for_saves = stacks.waits_for_saves;
            process.ask::<()>(&Start { engine, connectors, geometry, waits_for_saves })?;
            instances.push(process);
        }
        // All at once, or the first would warn that the others are not there.
        instances.iter_mut().try_for_each(|process| process.send(&Order::Identify))?;
        instances.iter_mut().try_for_each(Process::reply::<()>)?;
        for process in instances.iter_mut().take(peers.len()) {
            process.ask::<()>(&Order::Meet(count as u64 - 1))?;
        }
        Ok(Self { instances, served: Vec::new() })
    }

    /// Has the next instance load or compute the prompt, and offer it. The params carry its ticket.
    pub fn prefill(&mut self, prompt: &Prompt) -> anyhow::Result<Params> {
        let Some(turn) = self.served.len().checked_rem(self.instances.len()) else {
            return Ok(Params::new());
        };
        let (served, params) = self.instances[turn].ask(&Order::Prefill(prompt.clone()))?;
        self.served.push(served);
        Ok(params)
    }

    pub fn drain(&mut self) -> anyhow::Result<Vec<Leftovers>> {
        self.instances.iter_mut().map(|process| process.ask(&Order::Drain)).collect()
    }
}

pub fn run() -> anyhow::Result<()> {
    let parent = Parent::connect()?;
    let Some(Start { engine, connectors, geometry, waits_for_saves }) = parent.order()? else {
        return Ok(());
    };
    // A store learns only in a step that its blocks have been saved.
    let (role, keeps_stepping) = (TransferRole::Producer, !connectors.is_empty());
    let config = Config { engine, role, connectors, stable_pool: true, ..Config::default() };
    let started = Host::start_alone(&config, geometry);
    parent.reply(started.as_ref().map(drop).map_err(Error::clone));
    let Ok(mut host) = started else { return Ok(()) };
    let params = Params::from_iter([(REMOTE_DECODE_KEY.into(), true.into())]);
    let step =
        |host: &mut Host| Ok(keeps_stepping && !host.is_idle() && host.step().map(|_| true)?);
    while let Some(order) = parent.order_during(|| step(&mut host))? {
        match order {
            Order::Identify => {
                host.identify();
                parent.reply(Ok(()));
            }
            Order::Meet(peers) => parent.reply(
                host.await_none(|host| peers.saturating_sub(host.total(metric::USABLE_PEERS))),
            ),
            Order::Prefill(prompt) => parent.reply(host.serve(prompt, &params).and_then(|reply| {
                if waits_for_saves {
                    host.await_saves()?;
                }
                Ok(reply)
            })),
            Order::Drain => parent.reply(host.drain()),
        }
    }
    Ok(())
}

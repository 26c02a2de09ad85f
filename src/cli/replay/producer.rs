//! The prefill process of a replay.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::host::{Geometry, Host, Leftovers, Update};
use super::trace::Prompt;
use crate::cli::process::{Launcher, Parent, Process};
use crate::connectors::{Params, TransferRole};
use crate::{Config, EngineConfig, Error};

/// For the last notifications to arrive. Blocks that are held after it count as leaked.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
enum Order {
    Prefill(Prompt),
    Drain,
}

pub struct Producer(Process);

impl Producer {
    pub fn start(
        launcher: &Launcher,
        engine: &EngineConfig,
        geometry: &Geometry,
    ) -> anyhow::Result<Self> {
        let mut process = launcher.spawn("replay-producer", "the prefill process".into())?;
        process.ask::<()>(&(engine, geometry))?;
        Ok(Self(process))
    }

    /// Computes the prompt and offers it. The params carry its ticket.
    pub fn prefill(&mut self, prompt: &Prompt) -> anyhow::Result<Params> {
        self.0.ask(&Order::Prefill(prompt.clone()))
    }

    pub fn drain(&mut self) -> anyhow::Result<Leftovers> {
        self.0.ask(&Order::Drain)
    }
}

pub fn run() -> anyhow::Result<()> {
    let parent = Parent::connect()?;
    let Some((engine, geometry)) = parent.order()? else { return Ok(()) };
    let role = TransferRole::Producer;
    let config = Config { engine, role, stable_pool: true, ..Config::default() };
    let started = Host::start(&config, geometry);
    parent.reply(started.as_ref().map(drop).map_err(Error::clone));
    let Ok(mut host) = started else { return Ok(()) };
    while let Some(order) = parent.order()? {
        match order {
            Order::Prefill(prompt) => parent.reply(prefill(&mut host, prompt)),
            Order::Drain => parent.reply(drain(&mut host)),
        }
    }
    Ok(())
}

fn prefill(host: &mut Host, prompt: Prompt) -> Result<Params, Error> {
    host.submit(prompt, &Params::from_iter([("do_remote_decode".into(), true.into())]));
    loop {
        for update in host.step()? {
            if let Update::Finished(_, params) = update {
                return Ok(params);
            }
        }
    }
}

fn drain(host: &mut Host) -> Result<Leftovers, Error> {
    let start = Instant::now();
    while !host.is_idle() && start.elapsed() < PATIENCE {
        host.step()?;
    }
    Ok(host.leftovers())
}

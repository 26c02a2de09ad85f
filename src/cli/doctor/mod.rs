//! `kvferry doctor`: what works on this machine, with this config, and towards that peer.

mod config;
mod machine;
mod peer;
mod self_test;
mod tiers;

use std::io::{self, Write};
use std::path::PathBuf;

use serde::Serialize;

use self::config::Review;
use self::machine::Machine;
use self::peer::{Peer, Reader};
use self::self_test::SelfTest;
use super::handoff::Memory;
use super::options::{beside, throwaway_secret};
use super::output::{Report, table};
use super::process::Launcher;
use crate::config::Secret;
use crate::model::ModelArgs;
use crate::{Config, Engine, EngineConfig, Error, TransportReport, input};

const EXAMPLES: &str = "\
Examples:
  kvferry doctor
  kvferry doctor --config kvferry.toml
  kvferry doctor --peer 10.0.0.5:5600
  kvferry doctor --peer 10.0.0.5:5600 --decode 10.0.0.6:5600
  kvferry doctor --self-test        (on a machine with a GPU)
  kvferry doctor --self-test host";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// Check a config as its server would, and print it with the defaults filled in
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Shake hands with the instance at this HOST:PORT
    #[arg(long, value_name = "ADDR")]
    peer: Option<String>,
    /// With --peer: compare its cache with that of the decode instance at this HOST:PORT
    #[arg(long, value_name = "ADDR", requires = "peer", conflicts_with = "model")]
    decode: Option<String>,
    /// Hand a cache between two processes over each usable transport. On GPU memory, cuda_ipc
    /// and the copy kernel must work [default: cuda]
    #[arg(long, value_name = "MEMORY", ignore_case = true)]
    #[arg(num_args = 0..=1, default_missing_value = "cuda")]
    self_test: Option<Memory>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "With --peer, a model to compare its cache with")]
    model: ModelArgs,
}

impl Args {
    fn reader(&self) -> Result<Reader, Error> {
        if self.model.model.is_none() && self.model.kv_dtype.is_none() {
            return Ok(self.decode.clone().map_or(Reader::Any, Reader::Instance));
        }
        if self.peer.is_none() {
            return Err(Error::config(
                "--model and --kv-dtype describe a peer's cache; add --peer",
            ));
        }
        self.model.load().map(Reader::Model)
    }
}

#[derive(Serialize)]
struct Findings {
    version: &'static str,
    transports: Vec<TransportReport>,
    machine: Machine,
    #[serde(flatten)]
    review: Option<Review>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peer: Option<Peer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    self_test: Option<SelfTest>,
}

pub(super) fn run(args: Args, launcher: &Launcher, out: &mut dyn Write) -> anyhow::Result<()> {
    let review = args.config.as_deref().map(Review::of).transpose()?;
    let config = review.as_ref().map(Review::config).unwrap_or_default();
    let reader = args.reader()?;
    let transports = survey(&config).map_err(|cause| match &args.config {
        Some(path) => input::in_file(path, cause),
        None => cause,
    })?;

    // What follows runs on memory of its own, beside any instance that uses this config.
    let own = Config { stable_pool: true, ..beside(&config) };
    let findings = Findings {
        version: env!("CARGO_PKG_VERSION"),
        machine: Machine::examine(),
        peer: args.peer.map(|address| Peer::meet(&own, address, &reader)),
        self_test: args.self_test.map(|memory| SelfTest::run(launcher, &own, &transports, memory)),
        review,
        transports,
    };
    findings.print(args.json, out)?;

    findings.review.map(|review| review.verdict).transpose()?;
    findings.peer.as_ref().map(Peer::verdict).transpose()?;
    findings.self_test.as_ref().map(SelfTest::verdict).transpose()?;
    Ok(())
}

/// Starts every transport, whether or not the config names it, with the config's options.
fn survey(config: &Config) -> Result<Vec<TransportReport>, Error> {
    let registry = crate::transports();
    let mut engine = EngineConfig::default();
    engine.transports = registry.iter().map(|factory| factory.name().to_owned()).collect();
    engine.transport.clone_from(&config.engine.transport);
    (engine.encrypt, engine.trusted_fabric) = (config.engine.encrypt, config.engine.trusted_fabric);
    // Whether the config has a secret of its own is for the review to say.
    engine.secret = Some(Secret::new(throwaway_secret()?));
    Ok(Engine::builder(engine).transports(registry).start()?.transports())
}

impl Report for Findings {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "kvferry {}\n\nTransports, fastest first", self.version)?;
        let rows = self.transports.iter().map(|transport| {
            let usable = if transport.usable { "usable" } else { "unusable" };
            [transport.name.clone(), usable.to_owned(), transport.reason.clone()]
        });
        table(out, rows)?;
        writeln!(out, "\nMachine")?;
        self.machine.describe(out)?;
        self.review.iter().try_for_each(|review| review.describe(out))?;
        self.peer.iter().try_for_each(|peer| peer.describe(out))?;
        self.self_test.iter().try_for_each(|test| test.describe(out))
    }
}

//! `kvferry replay`: plays a request trace through a prefill process and a decode stack.

mod blocks;
mod host;
pub(super) mod producer;
mod summary;
mod trace;

use std::io::Write;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use self::blocks::Blocks;
use self::host::{Geometry, Host, Served, Update};
use self::producer::Producer;
use self::summary::Summary;
use self::trace::Prompt;
use super::handoff::check_room;
use super::options::{EngineArgs, beside};
use super::output::{Report, progress};
use super::process::Launcher;
use crate::config::ByteSize;
use crate::connectors::{ConnectorConfig, Params, TransferRole};
use crate::model::{Arrangement, Deployment, ModelArgs};
use crate::{Config, Error};

const EXAMPLES: &str = "\
Examples:
  kvferry replay trace.jsonl --model qwen3-0.6b --offload 4GiB --requests 100
  kvferry replay trace.jsonl --model path/to/config.json --config stack.toml --concurrency 8

A line of the trace is one request, with one hash per 512 tokens:
  {\"timestamp\": 0, \"input_length\": 1200, \"hash_ids\": [0, 1, 2]}";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A trace in Mooncake's format
    trace: PathBuf,
    #[command(flatten)]
    model: ModelArgs,
    /// The size of decode's prefix cache, such as 4GiB [default: none, or the config's stack]
    #[arg(long, value_name = "SIZE")]
    offload: Option<ByteSize>,
    #[command(flatten)]
    engine: EngineArgs,
    /// Play only the first N requests
    #[arg(long, visible_alias = "limit", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    requests: Option<u32>,
    /// How many requests may be under way at once
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    concurrency: u16,
    /// Keep to the trace's timestamps, this many times faster [default: do not wait]
    #[arg(long, value_name = "FACTOR", value_parser = parse_speed)]
    speed: Option<f64>,
    /// Tokens that one of the trace's hashes stands for
    #[arg(long, value_name = "N", default_value_t = 512)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    chunk_tokens: u32,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

fn parse_speed(text: &str) -> Result<f64, String> {
    let speed = text.parse().ok().filter(|speed| (1e-3..=1e9).contains(speed));
    speed.ok_or_else(|| "write a number from 0.001 up, such as 1 or 2.5".into())
}

impl Args {
    fn decode_config(&self) -> Result<Config, Error> {
        let loaded = self.engine.load()?;
        let mut config = beside(&loaded);
        (config.role, config.metrics_listen) = (TransferRole::Consumer, loaded.metrics_listen);
        if let Some(size) = self.offload {
            if !config.connectors.is_empty() {
                return Err(Error::config("the config lists its connectors; leave --offload out"));
            }
            if size.0 > 0 {
                let offload = ConnectorConfig::new("offload").option("size", size.to_string());
                config.connectors = vec![offload, ConnectorConfig::new("transfer")];
            }
        }
        Ok(config)
    }

    /// A pool in which the longest requests can all be under way at once.
    fn geometry(&self, deployment: Deployment, prompts: &[Prompt]) -> Result<Geometry, Error> {
        let mut lengths: Vec<_> = prompts.iter().map(|prompt| prompt.tokens).collect();
        lengths.sort_unstable();
        let longest = lengths.into_iter().rev().take(self.concurrency.into());
        let pool_blocks = Blocks::pool_for(&deployment, longest);

        let bytes = |blocks: u64| blocks.saturating_mul(deployment.block_bytes(0));
        let new_blocks = trace::new_tokens(prompts).map(|tokens| deployment.blocks_for(tokens));
        let stored = bytes(new_blocks.map(u64::from).sum()).min(self.offload.unwrap_or_default().0);
        check_room(
            bytes(2 * u64::from(pool_blocks)).saturating_add(stored),
            "take a smaller model, or lower --offload, --requests or --concurrency",
        )?;
        Ok(Geometry { deployment, pool_blocks, chunk_tokens: self.chunk_tokens })
    }
}

pub(super) fn run(args: Args, launcher: &Launcher, out: &mut dyn Write) -> anyhow::Result<()> {
    let (config, model) = (args.decode_config()?, args.model.load()?);
    let limit = args.requests.map_or(usize::MAX, |requests| requests as usize);
    let prompts = trace::read(&args.trace, args.chunk_tokens, limit)?;
    let geometry = args.geometry(Deployment::new(&model, Arrangement::default())?, &prompts)?;
    let mut prefill = transfers(&config.connectors)
        .then(|| Producer::start(launcher, &config.engine, &geometry))
        .transpose()?;
    let mut decode = Host::start(&config, geometry)?;

    let start = Instant::now();
    let served = thread::scope(|scope| {
        let (arrivals, arrived) = sync_channel(args.concurrency.into());
        let (places, free_places) = sync_channel(args.concurrency.into());
        (0..args.concurrency).try_for_each(|_| places.send(()))?;
        let (prompts, prefill) = (&prompts[..], prefill.as_mut());
        scope.spawn(move || route(prompts, args.speed, prefill, &free_places, &arrivals));
        serve(&mut decode, prompts.len(), &arrived, &places)
    })?;
    let elapsed = start.elapsed();

    let mut leftovers = vec![decode.leftovers()];
    leftovers.extend(prefill.as_mut().map(Producer::drain).transpose()?);
    let input_tokens = prompts.iter().map(|prompt| u64::from(prompt.tokens)).sum();
    let summary = Summary::new(model.to_string(), input_tokens, &served, &leftovers, elapsed);
    summary.print(args.json, out)?;
    summary.verdict()
}

/// Whether the stack takes tickets; if not, there is no use for a prefill process.
fn transfers(stack: &[ConnectorConfig]) -> bool {
    let takes_tickets = |connector: &ConnectorConfig| {
        !connector.kind.to_lowercase().contains("offload") && transfers(&connector.connectors)
    };
    stack.is_empty() || stack.iter().any(takes_tickets)
}

type Arrival = anyhow::Result<(Prompt, Params)>;

/// The router: sends each request to prefill and then on to decode, once a place is free.
fn route(
    prompts: &[Prompt],
    speed: Option<f64>,
    mut prefill: Option<&mut Producer>,
    free_places: &Receiver<()>,
    arrivals: &SyncSender<Arrival>,
) {
    let (start, first) = (Instant::now(), prompts[0].arrival);
    for prompt in prompts {
        if let Some(speed) = speed {
            let due = prompt.arrival.saturating_sub(first).as_secs_f64() / speed;
            let early = Duration::try_from_secs_f64(due - start.elapsed().as_secs_f64());
            thread::sleep(early.unwrap_or_default());
        }
        let Ok(()) = free_places.recv() else { return };
        let params = prefill.as_mut().map(|prefill| prefill.prefill(prompt)).transpose();
        let arrival = params.map(|params| (prompt.clone(), params.unwrap_or_default()));
        let Ok(()) = arrivals.send(arrival) else { return };
    }
}

/// Steps decode until `requests` have come and gone.
fn serve(
    decode: &mut Host,
    requests: usize,
    arrived: &Receiver<Arrival>,
    places: &SyncSender<()>,
) -> anyhow::Result<Vec<Served>> {
    let bar = progress(requests as u64, "replaying");
    let mut served = Vec::with_capacity(requests);
    while served.len() < requests || !decode.is_idle() {
        let awaited = decode.is_idle().then(|| arrived.recv()).transpose()?;
        for arrival in awaited.into_iter().chain(arrived.try_iter()) {
            let (prompt, params) = arrival?;
            decode.submit(prompt, &params);
        }
        for update in decode.step()? {
            match update {
                Update::Finished(request, _) => served.push(request),
                // The router has left if it has sent the last request.
                Update::Freed => drop(places.send(())),
            }
        }
        bar.set_position(served.len() as u64);
    }
    Ok(served)
}

//! `kvferry replay`: plays a request trace through prefill processes and a decode stack.

pub(super) mod producer;
mod stacks;
mod summary;
mod trace;

use std::io::Write;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use self::producer::Fleet;
use self::stacks::StackArgs;
use self::summary::Summary;
use super::handoff::check_room;
use super::host::{Blocks, Geometry, Host, Prompt, Served, Update};
use super::output::{Report, progress};
use super::process::Launcher;
use crate::Error;
use crate::connectors::Params;
use crate::model::{Arrangement, Deployment, ModelArgs};

const EXAMPLES: &str = "\
Examples:
  kvferry replay trace.jsonl --model qwen3-0.6b --offload 4GiB --requests 100
  kvferry replay trace.jsonl --model path/to/config.json --config stack.toml --concurrency 8
  kvferry replay trace.jsonl --model qwen3-0.6b --offload 1GiB --disk /nvme/replay --instances 4

A line of the trace is one request, with one hash per 512 tokens:
  {\"timestamp\": 0, \"input_length\": 1200, \"hash_ids\": [0, 1, 2]}";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// A trace in Mooncake's format
    trace: PathBuf,
    #[command(flatten)]
    model: ModelArgs,
    /// Tokens in a block [default: 16, or what the model needs]
    #[arg(long, value_name = "TOKENS")]
    block_size: Option<u32>,
    #[command(flatten)]
    stacks: StackArgs,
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
    /// A pool in which the longest requests can all be under way at once.
    fn geometry(&self, deployment: Deployment, prompts: &[Prompt]) -> Result<Geometry, Error> {
        let mut lengths: Vec<_> = prompts.iter().map(|prompt| prompt.tokens).collect();
        lengths.sort_unstable();
        let longest = lengths.into_iter().rev().take(self.concurrency.into());
        let pool_blocks = Blocks::pool_for(&deployment, longest);

        let bytes = |blocks: u64| blocks.saturating_mul(deployment.block_bytes(0));
        let new_blocks = trace::new_tokens(prompts).map(|tokens| deployment.blocks_for(tokens));
        let stored = bytes(new_blocks.map(u64::from).sum()).min(self.stacks.offload_bytes());
        let (pool, instances) = (bytes(pool_blocks.into()), self.stacks.instances().into());
        check_room(
            pool.saturating_add(stored).saturating_mul(instances).saturating_add(pool),
            "take a smaller model, or lower --offload, --requests or --concurrency",
        )?;
        Ok(Geometry { deployment, pool_blocks, chunk_tokens: self.chunk_tokens })
    }
}

pub(super) fn run(args: Args, launcher: &Launcher, out: &mut dyn Write) -> anyhow::Result<()> {
    let (stacks, model) = (args.stacks.load()?, args.model.load()?);
    let limit = args.requests.map_or(usize::MAX, |requests| requests as usize);
    let prompts = trace::read(&args.trace, args.chunk_tokens, limit)?;
    let arrangement = Arrangement { tokens_per_block: args.block_size, ..Arrangement::default() };
    let geometry = args.geometry(Deployment::new(&model, arrangement)?, &prompts)?;
    let mut prefill = Fleet::start(launcher, &stacks, &geometry)?;
    let mut decode = Host::start(&stacks.decode, geometry)?;

    let start = Instant::now();
    let served = thread::scope(|scope| {
        let (arrivals, arrived) = sync_channel(args.concurrency.into());
        let (places, free_places) = sync_channel(args.concurrency.into());
        (0..args.concurrency).try_for_each(|_| places.send(()))?;
        let (prompts, prefill) = (&prompts[..], &mut prefill);
        scope.spawn(move || route(prompts, args.speed, prefill, &free_places, &arrivals));
        serve(&mut decode, prompts.len(), stacks.waits_for_saves, &arrived, &places)
    })?;
    let elapsed = start.elapsed();

    let mut leftovers = vec![decode.drain()?];
    leftovers.extend(prefill.drain()?);
    let sides = [&prefill.served[..], &served];
    let summary = Summary::new(model.to_string(), &stacks, &prompts, sides, &leftovers, elapsed);
    summary.print(args.json, out)?;
    summary.verdict()
}

type Arrival = anyhow::Result<(Prompt, Params)>;

/// The router: sends each request to prefill and then on to decode, once a place is free.
fn route(
    prompts: &[Prompt],
    speed: Option<f64>,
    prefill: &mut Fleet,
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
        let arrival = prefill.prefill(prompt).map(|params| (prompt.clone(), params));
        let Ok(()) = arrivals.send(arrival) else { return };
    }
}

/// Steps decode until `requests` have come and gone.
fn serve(
    decode: &mut Host,
    requests: usize,
    waits_for_saves: bool,
    arrived: &Receiver<Arrival>,
    places: &SyncSender<()>,
) -> anyhow::Result<Vec<Served>> {
    let bar = progress(requests as u64, "replaying");
    let mut served = Vec::with_capacity(requests);
    while served.len() < requests || !decode.is_idle() {
        if waits_for_saves && decode.is_idle() {
            decode.await_saves()?;
        }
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

//! `kvferry bench`: times pulls between processes or hosts, or the disk tier, and checks the bytes.

mod disk;
mod measure;
mod source;
mod stream;
mod workload;

use std::io::Write;
use std::path::PathBuf;

use anyhow::bail;

use self::measure::{Rounds, measure};
use self::source::{Local, Remote};
use self::stream::StreamArgs;
use self::workload::Scenario;
pub use self::workload::Workload;
use super::handoff::{Instance, Memory, Pools, Prompt, check_room};
use super::options::{EngineArgs, beside, throwaway_secret};
use super::output::{Report, spinner};
use super::process::Launcher;
use crate::Error;
use crate::model::{HandoffArgs, ModelArgs};

const EXAMPLES: &str = "\
Examples:
  kvferry bench --workload chat --transport shm
  kvferry bench --workload chat --transport tcp --encrypt
  kvferry bench --workload long --memory shared --json
  kvferry bench --workload long --stream --by-layers
  kvferry bench --workload long --tier disk --dir /nvme/kv
  kvferry bench --model path/to/config.json --prefill-tp 2 --decode-tp 4 --tokens 4096

Between two hosts, with the same KVFERRY_SECRET on both:
  kvferry bench --workload chat --listen 10.0.0.5:5600
  kvferry bench --workload chat --connect 10.0.0.5:5600";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// What to move [default: chat, unless --model is given]
    #[arg(long, value_name = "NAME", ignore_case = true)]
    workload: Option<Workload>,
    #[command(flatten)]
    engine: EngineArgs,
    /// As `encrypt = true` in a config. Only tcp encrypts; shm and cuda_ipc have no need to
    #[arg(long)]
    encrypt: bool,
    /// Where the caches lie
    #[arg(long, value_name = "KIND", default_value = "host", ignore_case = true)]
    memory: Memory,
    /// Blocks in each rank's pool [default: the workload's, or twice the request]
    #[arg(long, value_name = "N")]
    pool_blocks: Option<u32>,
    #[command(flatten)]
    rounds: Rounds,
    #[command(flatten)]
    stream: StreamArgs,
    /// Be the prefill side only, and serve on this HOST:PORT until stopped
    #[arg(long, value_name = "ADDR", conflicts_with = "connect")]
    listen: Option<String>,
    /// Be the decode side only, and pull from `bench --listen` at this HOST:PORT
    #[arg(long, value_name = "ADDR")]
    connect: Option<String>,
    /// Time the saves and loads of this tier of an offload store, in place of pulls
    #[arg(long, value_name = "TIER", ignore_case = true, requires = "dir")]
    #[arg(conflicts_with_all = ["listen", "connect", "stream", "memory", "transport", "config"])]
    #[arg(conflicts_with_all = ["pool_blocks", "check_all", "encrypt"])]
    tier: Option<Tier>,
    /// With --tier disk: a folder on the drive. What it holds is left alone
    #[arg(long, value_name = "DIR", requires = "tier")]
    dir: Option<PathBuf>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "In place of a workload")]
    model: ModelArgs,
    #[command(flatten)]
    handoff: HandoffArgs,
}

#[derive(Clone, Copy, Debug, serde::Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Tier {
    Disk,
}

impl Args {
    fn scenario(&self) -> Result<Scenario, Error> {
        let has_model_flags =
            self.model.model.is_some() || self.model.kv_dtype.is_some() || !self.handoff.is_empty();
        let mut scenario = match (self.workload, has_model_flags) {
            (workload, false) => Scenario::of_workload(workload.unwrap_or(Workload::Chat))?,
            (None, true) => Scenario::of_model(&self.model.load()?, &self.handoff)?,
            (Some(_), true) => {
                return Err(Error::config(
                    "a workload fixes the model, the ranks and the tokens; \
                     give either --workload, or --model and its flags",
                ));
            }
        };
        if let Some(blocks) = self.pool_blocks {
            scenario.set_pool_blocks(blocks)?;
        }
        (scenario.prefill.memory, scenario.decode.memory) = (self.memory, self.memory);
        if self.connect.is_none() {
            scenario.decode.first_device = scenario.prefill.ranks;
        }
        let sides = [(&scenario.prefill, &self.connect), (&scenario.decode, &self.listen)];
        let here = sides.into_iter().filter(|(_, elsewhere)| elsewhere.is_none());
        let bytes = here.map(|(pools, _)| pools.host_bytes()).fold(0, u64::saturating_add);
        check_room(bytes, "lower --pool-blocks or --tokens")?;
        Ok(scenario)
    }
}

pub(super) fn run(args: Args, launcher: &Launcher, out: &mut dyn Write) -> anyhow::Result<()> {
    let (mut config, scenario) = (args.engine.load()?, args.scenario()?);
    if let Some(folder) = &args.dir {
        let measurement = disk::measure(&scenario, folder, args.rounds.rounds, launcher)?;
        measurement.print(args.json, out)?;
        return measurement.mismatch.map_or(Ok(()), |mismatch| bail!(mismatch));
    }
    config.engine.encrypt |= args.encrypt;
    let has_both_sides = args.listen.is_none() && args.connect.is_none();
    let secret = (args.encrypt && has_both_sides).then(throwaway_secret).transpose()?;
    let launcher = &launcher.with_secret(secret);
    let starting = spinner("allocating the pools");
    if let Some(address) = args.listen {
        config.engine.listen = address;
        // A listener lives long and has the secret, so only its config may let others trace it.
        if args.engine.config.is_none() {
            config.engine.transport.clear();
        }
        let prefill = Instance::start(launcher, "prefill", &config, scenario.prefill.clone())?;
        drop(starting);
        return source::listen(prefill, &scenario, args.json, out);
    }

    let config = beside(&config);
    let start = |side, pools: &Pools| Instance::start(launcher, side, &config, pools.clone());
    let measurement = if let Some(address) = &args.connect {
        let mut source = Remote::find(&config, address, &scenario)?;
        let mut decode = start("decode", &scenario.decode)?;
        drop(starting);
        measure(&scenario, &mut source, &mut decode, &args.rounds)?
    } else {
        let prompt = Prompt { seed: 0, tokens: scenario.tokens };
        let mut source = Local { prefill: start("prefill", &scenario.prefill)?, prompt };
        let mut decode = start("decode", &scenario.decode)?;
        drop(starting);
        let mut whole = measure(&scenario, &mut source, &mut decode, &args.rounds)?;
        args.stream.measure(&mut source, &mut decode, &args.rounds, &mut whole)?;
        whole
    };
    measurement.print(args.json, out)?;
    match measurement.mismatch {
        Some(mismatch) => bail!("wrong bytes: {mismatch}"),
        None => Ok(()),
    }
}

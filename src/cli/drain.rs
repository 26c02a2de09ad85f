//! `kvferry drain`: taking an instance out of service without losing a handoff.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::bail;

use super::output::count;
use super::target::Target;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  kvferry drain 127.0.0.1:5600
  kvferry drain 127.0.0.1:5600 --timeout 5m
  kvferry drain 127.0.0.1:5600 --cancel")]
pub(super) struct Args {
    #[command(flatten)]
    target: Target,
    /// How long to wait for its last hold to end
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Let it take holds again
    #[arg(long, conflicts_with = "timeout")]
    cancel: bool,
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    let (observer, address) = (args.target.observer()?, &args.target.address);
    let (start, mut status) = (Instant::now(), observer.set_draining_at(address, !args.cancel)?);
    if args.cancel {
        return Ok(writeln!(out, "{address} takes holds again")?);
    }
    while status.hold_count > 0 {
        if start.elapsed() >= args.timeout {
            let holds = count(status.hold_count as u64, "hold");
            bail!("{address} is draining, and still has {holds}; `kvferry status` lists them");
        }
        std::thread::sleep(POLL_INTERVAL);
        status = observer.inspect(address)?.status;
        if !status.draining {
            bail!("{address} is no longer draining: it was restarted, or told to take holds again");
        }
    }
    Ok(writeln!(out, "{address} has no holds, and takes no new ones")?)
}

//! The `kvferry` command.

mod bench;
mod demo;
mod doctor;
mod drain;
mod fingerprint;
mod handoff;
mod host;
mod options;
mod output;
mod plan;
mod process;
mod release;
mod replay;
mod scratch;
mod spread;
mod status;
mod store;
mod target;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{Parser, Subcommand};
use tracing_subscriber::filter::LevelFilter;

pub use self::bench::Workload;
use self::output::Stdout;
use self::process::Launcher;
use crate::{Error, Remedy};

const EXIT_FAILED: u8 = 1;
const EXIT_BAD_INPUT: u8 = 2;

const AFTER_HELP: &str = "\
Examples:
  kvferry demo
  kvferry doctor --config kvferry.toml
  kvferry bench --workload chat --transport tcp
  kvferry plan --model llama-3.1-70b --prefill-tp 4 --decode-tp 8 --tokens 4096
  kvferry replay trace.jsonl --model qwen3-0.6b --offload 4GiB
  kvferry status 10.0.0.5:5600
  kvferry store /nvme/kv --verify
  kvferry fingerprint /models/Qwen3-0.6B

Environment:
  KVFERRY_SECRET  The secret shared with engines on other hosts
  KVFERRY_LOG     What to log on standard error: off, error, warn (default), info, debug, trace

Exit codes: 0 done, 1 the work failed, 2 a flag, file or setting is wrong.";

/// Moves a language model's KV cache from prefill workers to decode workers.
#[derive(Debug, Parser)]
#[command(name = "kvferry", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Hand a cache from prefill to decode processes and check every byte
    Demo(demo::Args),
    /// Time pulls between processes or hosts, or the disk tier, and check the bytes
    Bench(bench::Args),
    /// Show who reads what from whom; moves nothing
    Plan(plan::Args),
    /// Play a request trace through a connector stack
    Replay(replay::Args),
    /// Say which transports work here, and why others do not
    Doctor(doctor::Args),
    /// List a running engine's peers, holds and pulls
    Status(status::Args),
    /// Make an instance take no new holds, and wait until it has none
    Drain(drain::Args),
    /// End a request's hold
    Release(release::Args),
    /// Show, verify or trim the folder of a disk tier
    Store(store::Args),
    /// Print the digest by which a checkpoint's weights are known
    Fingerprint(fingerprint::Args),
    #[command(hide = true)]
    Node,
    #[command(hide = true)]
    ReplayProducer,
    #[command(hide = true)]
    Scratch,
}

/// Runs the command with the arguments that follow its name, and returns its exit code.
///
/// Commands that need more processes start this executable again.
pub fn run(args: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    run_as(Vec::new(), args)
}

/// As [`run`], where the executable is not `kvferry` itself, such as an interpreter.
///
/// `launcher` is a program and its first arguments. It must pass the rest on to this function.
pub fn run_as(launcher: Vec<OsString>, args: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let args = std::iter::once("kvferry".into()).chain(args.into_iter().map(Into::into));
    let command = match Cli::try_parse_from(args) {
        Ok(cli) => cli.command,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { EXIT_BAD_INPUT } else { 0 };
        }
    };
    match execute(command, &Launcher::new(launcher)) {
        Ok(()) => 0,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            exit_code(&error)
        }
    }
}

fn execute(command: Command, launcher: &Launcher) -> anyhow::Result<()> {
    // The doctor's report has every fallback that an engine would warn of.
    let is_doctor = matches!(command, Command::Doctor(_));
    output::start_logging(if is_doctor { LevelFilter::ERROR } else { LevelFilter::WARN })?;
    let out = &mut Stdout;
    match command {
        Command::Demo(args) => demo::run(args, launcher, out),
        Command::Bench(args) => bench::run(args, launcher, out),
        Command::Plan(args) => plan::run(args, out),
        Command::Replay(args) => replay::run(args, launcher, out),
        Command::Doctor(args) => doctor::run(args, launcher, out),
        Command::Status(args) => status::run(args, out),
        Command::Drain(args) => drain::run(args, out),
        Command::Release(args) => release::run(args, out),
        Command::Store(args) => store::run(args, out),
        Command::Fingerprint(args) => fingerprint::run(args, out),
        Command::Node => handoff::node::run(),
        Command::ReplayProducer => replay::producer::run(),
        Command::Scratch => scratch::keep(),
    }?;
    Ok(out.flush()?)
}

fn exit_code(error: &anyhow::Error) -> u8 {
    match error.downcast_ref::<Error>().map(|error| error.kind().remedy()) {
        Some(Remedy::FixConfig) => EXIT_BAD_INPUT,
        _ => EXIT_FAILED,
    }
}

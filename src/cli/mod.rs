//! The `kvferry` command.

mod output;
mod plan;

use std::ffi::OsString;

use clap::Parser;

/// Moves a language model's KV cache from prefill workers to decode workers.
#[derive(Debug, Parser)]
#[command(name = "kvferry", version)]
enum Command {
    /// Show who reads what from whom; moves nothing
    Plan(plan::Args),
}

/// Runs the command with the arguments that follow its name, and returns its exit code.
pub fn run(args: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let args = std::iter::once("kvferry".into()).chain(args.into_iter().map(Into::into));
    let Command::Plan(args) = Command::parse_from(args);
    match plan::run(args, &mut std::io::stdout()) {
        Ok(()) => 0,
        Err(error) => {
            eprintln!("error: {error:#}");
            1
        }
    }
}

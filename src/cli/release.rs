//! `kvferry release`: ending a hold that is stuck.

use std::io::Write;

use anyhow::bail;

use super::output::{count, printable};
use super::target::Target;

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  kvferry release 10.0.0.5:5600 cmpl-7f3a-0-91c2e0b4")]
pub(super) struct Args {
    #[command(flatten)]
    target: Target,
    /// The request's id, as `kvferry status` lists it under HOLD
    #[arg(value_name = "REQUEST")]
    request: String,
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    let (address, request) = (&args.target.address, printable(&args.request));
    match args.target.observer()?.withdraw_at(address, &args.request)? {
        0 => bail!("{address} has no hold for `{request}`; `kvferry status` lists its holds"),
        holds => Ok(writeln!(out, "ended {} of `{request}`", count(holds as u64, "hold"))?),
    }
}

//! `kvferry plan`: who reads what from whom.

use std::io::Write;

#[derive(Debug, clap::Args)]
pub(super) struct Args {}

pub(super) fn run(_args: Args, _out: &mut dyn Write) -> anyhow::Result<()> {
    anyhow::bail!("no model was given")
}

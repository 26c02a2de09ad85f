//! `kvferry fingerprint`: the digest of a checkpoint's weights.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use serde::Serialize;

use super::output::{Report, count, size, spinner};
use crate::checkpoint::{self, Coverage};

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  kvferry fingerprint /models/Qwen3-0.6B
  kvferry fingerprint model-*.safetensors --full --json")]
pub(super) struct Args {
    /// The weight files of one checkpoint, or its folder
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// Read every byte, and not only a sample
    #[arg(long)]
    full: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Hashed {
    weights: String,
    files: usize,
    tensors: usize,
    bytes: u64,
    hashed_bytes: u64,
    seconds: f64,
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    let coverage = if args.full { Coverage::Full } else { Coverage::Sample };
    let (start, reading) = (Instant::now(), spinner("reading weights"));
    let checksum = checkpoint::digest(&args.paths, coverage)?;
    drop(reading);
    let hashed = Hashed {
        weights: checksum.to_string(),
        files: checksum.files,
        tensors: checksum.tensors,
        bytes: checksum.bytes,
        hashed_bytes: checksum.hashed_bytes,
        seconds: start.elapsed().as_secs_f64(),
    };
    Ok(hashed.print(args.json, out)?)
}

impl Report for Hashed {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "{}", self.weights)?;
        let mut contents = count(self.files as u64, "file");
        if self.tensors > 0 {
            contents += &format!(", {}", count(self.tensors as u64, "tensor"));
        }
        let (hashed, all) = (size(self.hashed_bytes), size(self.bytes));
        writeln!(out, "  {contents}: hashed {hashed} of {all} in {:.2} s", self.seconds)
    }
}

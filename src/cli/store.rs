//! `kvferry store`: shows, verifies and trims the folder of a disk tier.

use std::io::{self, Write};
use std::path::PathBuf;

use indicatif::HumanCount;
use serde::Serialize;

use super::output::{Report, count, escaped, printable, progress, size, spinner, table};
use crate::config::ByteSize;
use crate::connectors::{Contents, Damage, StoreFolder, StoredModel};

const EXAMPLES: &str = "\
Examples:
  kvferry store /nvme/kv
  kvferry store /nvme/kv --verify
  kvferry store /nvme/kv --trim 500GiB

Servers may be using the folder meanwhile.";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// An offload connector's `disk.path`
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Read every record and check it as a load would; exit with 1 if any is damaged
    #[arg(long)]
    verify: bool,
    /// First delete the store's oldest files until it takes at most this, such as 500GiB or 0
    #[arg(long, value_name = "SIZE")]
    trim: Option<ByteSize>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Survey {
    path: String,
    blocks: u64,
    files: u64,
    bytes: u64,
    models: Vec<StoredModel>,
    newer_files: u64,
    damage: Vec<Flaw>,
    /// Entries of the folder that are not the store's files.
    other_entries: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    deleted_files: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    verified: Option<bool>,
}

/// A [`Damage`], whose folder's name need not be UTF-8.
#[derive(Serialize)]
struct Flaw {
    file: String,
    record: Option<u32>,
    cause: String,
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    let (folder, reading) = (StoreFolder::new(&args.folder), spinner("reading the folder"));
    let deleted_files = args.trim.map(|size| folder.trim(size.0)).transpose()?;
    let mut contents = folder.contents()?;
    drop(reading);
    if args.verify {
        let bar = progress(contents.bytes.div_ceil(1_000_000), "verifying, in MB");
        let mut done = 0_u64;
        contents = folder.verify(|bytes| {
            done = done.saturating_add(bytes);
            bar.set_position(done / 1_000_000);
        })?;
    }
    let Contents { files, bytes, models, newer_files, damage, .. } = contents;
    let flaw = |Damage { path, record, cause, .. }| {
        let file = path.file_name().unwrap_or_default().display().to_string();
        Flaw { file, record, cause }
    };
    let survey = Survey {
        path: args.folder.display().to_string(),
        blocks: models.iter().map(|model| model.blocks).sum(),
        other_entries: (args.folder.read_dir()?.count() as u64).saturating_sub(files),
        verified: args.verify.then_some(damage.is_empty()),
        damage: damage.into_iter().map(flaw).collect(),
        files,
        bytes,
        models,
        newer_files,
        deleted_files,
    };
    survey.print(args.json, out)?;
    anyhow::ensure!(
        survey.verified != Some(false),
        "the store is damaged in {}; servers compute those blocks again",
        count(survey.damage.len() as u64, "place")
    );
    Ok(())
}

impl Report for Survey {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        if let Some(files) = self.deleted_files {
            writeln!(out, "Deleted {}.", count(files, "file"))?;
        }
        let path = escaped(&self.path);
        match (self.files, self.other_entries) {
            (0, 0) => writeln!(out, "{path} is empty")?,
            (0, _) => writeln!(out, "{path} holds no files of a store")?,
            _ => writeln!(out, "{path}: {}", amount(self.blocks, self.files, self.bytes))?,
        }
        for model in &self.models {
            let tokens = Vec::from_iter(model.tokens_per_block.iter().map(u32::to_string));
            let pieces = count(model.pieces as u64, "piece");
            let rows = [
                ("fingerprint", escaped(&model.fingerprint)),
                ("holds", amount(model.blocks, model.files, model.bytes)),
                ("a block", format!("{} tokens, in {pieces}", printable(&tokens.join(" or ")))),
            ];
            writeln!(out, "\n{}", escaped(&model.model))?;
            table(out, rows.map(|(name, value)| [name.to_owned(), value]))?;
        }
        if !self.damage.is_empty() {
            writeln!(out, "\nDamage")?;
            let row = |Flaw { file, record, cause }: &Flaw| {
                let part = record.map_or("the whole file".into(), |it| format!("record {it}"));
                [file.clone(), part, escaped(cause)]
            };
            table(out, self.damage.iter().map(row))?;
        }
        let numbers = [
            ("Files in a later release's format, which were not read", self.newer_files),
            ("Other files and folders, which are left alone", self.other_entries),
        ];
        for (what, number) in numbers.into_iter().filter(|(_, number)| *number > 0) {
            writeln!(out, "\n{what}: {}", HumanCount(number))?;
        }
        if self.verified == Some(true) && self.blocks > 0 {
            writeln!(out, "\nVerified {}.", count(self.blocks, "block"))?;
        }
        Ok(())
    }
}

fn amount(blocks: u64, files: u64, bytes: u64) -> String {
    format!("{} in {}, {}", count(blocks, "block"), count(files, "file"), size(bytes))
}

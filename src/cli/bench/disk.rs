//! Times an offload store's saves to its disk, and its loads from there.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::fs::{Advice, fadvise};
use serde::Serialize;
use serde_json::json;

use super::Tier;
use super::measure::{WARM_UPS, note_debug_build};
use super::workload::{Heading, Scenario};
use crate::cli::handoff::check_room;
use crate::cli::host::{Blocks, Geometry, Host, Prompt, Served};
use crate::cli::output::{Report, count, progress, size, table};
use crate::cli::process::Launcher;
use crate::cli::scratch::Scratch;
use crate::cli::spread::Spread;
use crate::connectors::{ConnectorConfig, Params, StoreFolder, metric};
use crate::model::Deployment;
use crate::{Config, Error, telemetry};

/// With these budgets the store's batches and files are as large as a server's. It uses little of them.
const LEAST_MEMORY_BYTES: u64 = 1 << 30;
const DISK_BYTES: u64 = 1 << 40;
/// What stays between rounds: the file that is being filled.
const KEPT_BYTES: u64 = 300 << 20;

#[derive(Serialize)]
pub struct Measurement {
    #[serde(flatten)]
    heading: Heading,
    tier: Tier,
    direct_io: bool,
    bytes: u64,
    rounds: u32,
    #[serde(flatten)]
    load: Spread,
    gb_per_s: f64,
    into_cache: Spread,
    into_cache_gb_per_s: f64,
    save: Spread,
    save_gb_per_s: f64,
    verified: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mismatch: Option<String>,
}

pub fn measure(
    scenario: &Scenario,
    folder: &Path,
    rounds: u32,
    launcher: &Launcher,
) -> anyhow::Result<Measurement> {
    let Scenario { tokens, prefill, decode, .. } = scenario;
    let (saving, loading) = (&prefill.deployment, &decode.deployment);
    let chunk_tokens = saving.tokens_per_block();
    if loading.tokens_per_block() != chunk_tokens || *tokens <= chunk_tokens {
        let message = format!(
            "the disk holds whole blocks, so both sides need one block size, and --tokens must be \
             more than {chunk_tokens}"
        );
        return Err(Error::config(message).into());
    }
    let is_alike = saving.arrangement() == loading.arrangement();
    let sides = [saving, loading].into_iter().take(if is_alike { 1 } else { 2 });
    // Each has the request in its cache and in its store.
    let bytes = sides.map(|side| request_bytes(side, *tokens).saturating_mul(2));
    check_room(bytes.fold(0, u64::saturating_add), "lower --tokens")?;

    let scratch = Scratch::inside(folder, launcher)?;
    let start = |deployment| start(deployment, *tokens, &scratch.path);
    let mut writer = start(saving)?;
    let mut reader = (!is_alike).then(|| start(loading)).transpose()?;
    let (bar, mut saves, mut loads) =
        (progress((WARM_UPS + rounds).into(), "saving and loading"), Vec::new(), Vec::new());
    for round in 0..WARM_UPS + rounds {
        let prompt = Prompt {
            id: format!("round {round}"),
            arrival: Duration::ZERO,
            tokens: *tokens,
            chunk_tokens,
            hashes: (0..tokens.div_ceil(chunk_tokens)).map(|_| fastrand::u64(..)).collect(),
        };
        saves.push(save(&mut writer, &prompt, &scratch.path)?);
        loads.push(load(reader.as_mut().unwrap_or(&mut writer), &prompt)?);
        StoreFolder::new(&scratch.path).trim(KEPT_BYTES)?;
        bar.inc(1);
    }

    let mismatch = loads.iter().find_map(|served| served.failure.clone());
    let bytes = loads.iter().map(|served| served.checked_bytes).max().unwrap_or(0);
    let timed = &loads[WARM_UPS as usize..];
    let (load, into_cache, save) = (
        Spread::of(timed.iter().map(|served| served.lookup)),
        Spread::of(timed.iter().map(|served| served.latency)),
        Spread::of(saves.into_iter().skip(WARM_UPS as usize)),
    );
    let rate = |spread: Spread| bytes as f64 / spread.median_ms / 1e6;
    Ok(Measurement {
        heading: scenario.heading(),
        tier: Tier::Disk,
        direct_io: writer.total(telemetry::FALLBACKS) == 0,
        bytes,
        rounds,
        load,
        gb_per_s: rate(load),
        into_cache,
        into_cache_gb_per_s: rate(into_cache),
        save,
        save_gb_per_s: rate(save),
        verified: mismatch.is_none(),
        mismatch,
    })
}

fn request_bytes(deployment: &Deployment, tokens: u32) -> u64 {
    let block_bytes = (0..deployment.ranks()).map(|rank| deployment.block_bytes(rank));
    block_bytes.sum::<u64>().saturating_mul(deployment.blocks_for(tokens).into())
}

fn start(deployment: &Deployment, tokens: u32, folder: &Path) -> Result<Host, Error> {
    let path = folder.to_str().ok_or_else(|| Error::config("--dir must be a path in UTF-8"))?;
    let store = ConnectorConfig::new("offload")
        .option("size", LEAST_MEMORY_BYTES.max(2 * request_bytes(deployment, tokens)))
        .option("disk", json!({ "path": path, "size": DISK_BYTES }))
        .option("load_timeout", "1m");
    let config = Config { connectors: vec![store], ..Config::default() };
    let geometry = Geometry {
        pool_blocks: Blocks::pool_for(deployment, [tokens].into_iter()),
        chunk_tokens: deployment.tokens_per_block(),
        deployment: deployment.clone(),
    };
    Host::start(&config, geometry)
}

/// Returns the time from the blocks being in host memory until the drive has them all.
fn save(host: &mut Host, prompt: &Prompt, folder: &Path) -> anyhow::Result<Duration> {
    host.serve(prompt.clone(), &Params::new())?;
    host.await_saves()?;
    if host.total(telemetry::FALLBACKS) > 0 {
        leave_page_cache(folder).context("cannot empty the page cache of the store's files")?;
    }
    let elapsed = host.last_report.elapsed();
    let unsaved = host.total(metric::DISK_SKIPPED_BLOCKS) + host.total(metric::DISK_UNSAVED_BLOCKS);
    ensure!(unsaved == 0, "the drive did not take {}", count(unsaved, "block"));
    host.drain()?;
    host.reset();
    Ok(elapsed)
}

fn load(host: &mut Host, prompt: &Prompt) -> anyhow::Result<Served> {
    let (served, _) = host.serve(prompt.clone(), &Params::new())?;
    host.drain()?;
    host.reset();
    // A model with a state computes its last block in any case.
    let is_whole = served.computed_tokens <= prompt.chunk_tokens
        && served.sources.iter().map(|(source, _)| source).eq(["disk"]);
    ensure!(
        is_whole || served.failure.is_some(),
        "the disk did not give back {} of {} tokens; the drive may have too little room",
        served.computed_tokens,
        prompt.tokens
    );
    Ok(served)
}

/// For a file system that has no direct I/O.
fn leave_page_cache(folder: &Path) -> io::Result<()> {
    folder.read_dir()?.try_for_each(|entry| {
        let file = File::open(entry?.path())?;
        file.sync_data()?;
        Ok(fadvise(&file, 0, None, Advice::DontNeed)?)
    })
}

impl Report for Measurement {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        let time = |Spread { p25_ms, median_ms, p75_ms, .. }, rate: f64| {
            format!("{median_ms:.3} ms, {rate:.2} GB/s; middle half {p25_ms:.3} to {p75_ms:.3} ms")
        };
        let rounds = count(self.rounds.into(), "round");
        writeln!(
            out,
            "{}, {} a request; medians of {rounds}",
            self.heading.title,
            size(self.bytes)
        )?;
        let rows = [
            ("disk", if self.direct_io { "direct I/O" } else { "no direct I/O" }.into()),
            ("save", time(self.save, self.save_gb_per_s)),
            ("load", time(self.load, self.gb_per_s)),
            ("load into the cache", time(self.into_cache, self.into_cache_gb_per_s)),
            ("bytes", if self.verified { "verified in every load" } else { "WRONG" }.into()),
        ];
        table(out, rows.map(|(label, value)| [label.to_owned(), value]))?;
        note_debug_build(out)
    }
}

//! The timed loop, and its result.

use std::io::{self, Write};
use std::time::Duration;

use serde::Serialize;

use super::source::Source;
use super::stream::Streamed;
use super::workload::{Heading, Scenario};
use crate::cli::handoff::{Handoff, Instance, Memory, distinct};
use crate::cli::output::{Report, count, progress, size, table};
use crate::cli::spread::{Spread, millis};

/// Untimed pulls. The first makes the handshakes, the second finds everything as it will stay.
pub const WARM_UPS: u32 = 2;

#[derive(Debug, clap::Args)]
pub struct Rounds {
    /// How many pulls to time, after two that warm up
    #[arg(long, value_name = "N", default_value_t = 20, conflicts_with = "listen")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub rounds: u32,
    /// Check every pull, not just the first and the last; this leaves the CPU's caches warm
    #[arg(long, conflicts_with = "listen")]
    pub check_all: bool,
}

#[derive(Serialize)]
pub struct Measurement {
    #[serde(flatten)]
    heading: Heading,
    memory: Memory,
    transport: String,
    path: Option<String>,
    bytes: u64,
    rounds: u32,
    #[serde(flatten)]
    pub spread: Spread,
    #[serde(flatten)]
    pub streamed: Option<Streamed>,
    gb_per_s: f64,
    first_ms: f64,
    offer_call_us: Option<f64>,
    pull_call_us: f64,
    checked_pulls: u32,
    verified: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mismatch: Option<String>,
}

pub fn measure(
    scenario: &Scenario,
    source: &mut dyn Source,
    decode: &mut Instance,
    &Rounds { rounds, check_all }: &Rounds,
) -> anyhow::Result<Measurement> {
    let pulls = WARM_UPS + rounds;
    let bar = progress(pulls.into(), "pulling");
    let (mut handoffs, mut offer_calls) = (Vec::new(), Vec::new());
    let (mut checked_pulls, mut mismatch) = (0, None);
    for pull in 1..=pulls {
        let to_be_checked = check_all || pull == 1 || pull == pulls;
        let ready = source.next(to_be_checked)?;
        let request = decode.place(ready.prompt)?;
        let handoff = decode.pull(&ready.ticket, &request)?;
        source.settle(ready.ticket)?;
        if to_be_checked {
            mismatch = mismatch.or(decode.check(&request, &handoff)?);
            checked_pulls += 1;
        }
        handoffs.push(handoff);
        offer_calls.extend(ready.offer_call);
        bar.inc(1);
    }

    let (first, timed) = (&handoffs[0], &handoffs[WARM_UPS as usize..]);
    let ranks = || timed.iter().flat_map(|handoff| &handoff.ranks);
    let spread = Spread::of(timed.iter().map(Handoff::elapsed));
    let median_us = |calls: Vec<Duration>| (Spread::of(calls).median_ms * 1e6).round() / 1e3;
    Ok(Measurement {
        heading: scenario.heading(),
        memory: scenario.decode.memory,
        transport: distinct(ranks().map(|rank| &rank.transport)),
        path: Some(distinct(ranks().flat_map(|rank| &rank.path))).filter(|path| !path.is_empty()),
        bytes: first.bytes(),
        rounds,
        spread,
        streamed: None,
        gb_per_s: first.bytes() as f64 / spread.median_ms / 1e6,
        first_ms: millis(first.claim + first.elapsed()),
        offer_call_us: (!offer_calls.is_empty()).then(|| median_us(offer_calls)),
        pull_call_us: median_us(ranks().map(|rank| rank.call).collect()),
        checked_pulls,
        verified: mismatch.is_none(),
        mismatch,
    })
}

impl Measurement {
    pub fn note_check(&mut self, mismatch: Option<String>) {
        self.mismatch = self.mismatch.take().or(mismatch);
        (self.checked_pulls, self.verified) = (self.checked_pulls + 1, self.mismatch.is_none());
    }

    fn exposure(&self) -> Option<String> {
        let Streamed { chunks, by_layers, prefill_ms, exposed_ms, .. } = self.streamed.as_ref()?;
        let (share, layers) = (
            100.0 * exposed_ms / self.spread.median_ms,
            if *by_layers { ", by layers" } else { "" },
        );
        Some(format!(
            "{exposed_ms:.3} ms, {share:.0}% of the median, after {chunks} chunks in {prefill_ms:.1} ms{layers}"
        ))
    }
}

impl Report for Measurement {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        let Spread { min_ms, p25_ms, median_ms, p75_ms, max_ms, .. } = self.spread;
        let path = self.path.as_ref().map(|path| format!(" ({path})")).unwrap_or_default();
        let offer = self.offer_call_us.map(|us| format!("offer {us:.1} µs, ")).unwrap_or_default();
        let checked = count(self.checked_pulls.into(), "pull");
        let bytes = match self.mismatch {
            Some(_) => "WRONG".to_owned(),
            None => format!("verified in {checked}"),
        };
        writeln!(out, "{}, {} a pull", self.heading.title, size(self.bytes))?;
        let rounds = count(self.rounds.into(), "pull");
        let rows = [
            ("transport", format!("{}{path}", self.transport)),
            ("median", format!("{median_ms:.3} ms, {:.2} GB/s, of {rounds}", self.gb_per_s)),
            ("middle half", format!("{p25_ms:.3} to {p75_ms:.3} ms")),
            ("all", format!("{min_ms:.3} to {max_ms:.3} ms")),
            ("first contact", format!("{:.3} ms", self.first_ms)),
            ("calls", format!("{offer}pull {:.1} µs", self.pull_call_us)),
            ("bytes", bytes),
        ];
        let rows = rows.into_iter().chain(self.exposure().map(|it| ("left when streamed", it)));
        table(out, rows.map(|(label, value)| [label.to_owned(), value]))?;
        note_debug_build(out)
    }
}

pub fn note_debug_build(out: &mut dyn Write) -> io::Result<()> {
    if cfg!(debug_assertions) {
        writeln!(out, "This is a debug build. For true figures, build with --release.")?;
    }
    Ok(())
}

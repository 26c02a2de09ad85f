//! What a replay adds up.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use indicatif::HumanCount;
use serde::Serialize;

use super::stacks::Stacks;
use super::trace;
use crate::cli::handoff::distinct;
use crate::cli::host::{Leftovers, Prompt, Served};
use crate::cli::output::{Report, count, size, table};
use crate::cli::spread::Spread;
use crate::connectors::{Stat, Tier, metric};
use crate::{ReleaseCause, telemetry};

#[derive(Serialize)]
pub struct Summary {
    model: String,
    requests: u64,
    failed: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    first_failure: Option<String>,
    input_tokens: u64,
    /// By connector or tier, and `computed`, on the side that has the stores.
    tokens: BTreeMap<String, u64>,
    /// The same for decode, if that side is prefill.
    #[serde(skip_serializing_if = "Option::is_none")]
    decode_tokens: Option<BTreeMap<String, u64>>,
    reused_tokens: u64,
    /// What one unlimited cache would have supplied.
    reusable_tokens: u64,
    skipped_disk_blocks: u64,
    peer_failures: u64,
    transport: String,
    checked_bytes: u64,
    latency: Spread,
    blocks_held_at_end: u64,
    expired_holds: u64,
    seconds: f64,
}

impl Summary {
    pub fn new(
        model: String,
        stacks: &Stacks,
        prompts: &[Prompt],
        [prefilled, served]: [&[Served]; 2],
        hosts: &[Leftovers],
        elapsed: Duration,
    ) -> Self {
        let mut tokens = by_source(if stacks.prefill_has_stores { prefilled } else { served });
        let lower = [Tier::Disk, Tier::Peer].map(Tier::name);
        for name in lower.into_iter().filter(|_| stacks.has_tiers).chain(["offload", "transfer"]) {
            tokens.entry(name.into()).or_default();
        }
        let is_stored =
            |name: &str| lower.contains(&name) || stacks.stores.iter().any(|it| it == name);
        let reused_tokens = tokens.iter().filter(|(name, _)| is_stored(name)).map(|it| it.1).sum();

        let stats = |name| {
            let all = hosts.iter().flat_map(|host| &host.stats);
            all.filter(move |stat| stat.name == name && stat.value > 0)
        };
        let pulled = stats(telemetry::PULLED_BYTES);
        let expired = stats(telemetry::RELEASES).filter(|stat| {
            label(stat, "cause").is_some_and(|cause| cause == ReleaseCause::Expired.name())
        });
        // A ticket that cannot be used fails no load: its request is quietly computed.
        let unusable: Vec<_> = stats(metric::UNUSABLE_TICKETS).collect();
        let unusable_cause = unusable.iter().find_map(|stat| label(stat, "reason"));
        let both = prefilled.iter().chain(served);
        let mut failures = both.clone().filter_map(|request| request.failure.clone());
        Self {
            model,
            requests: served.len() as u64,
            failed: failures.clone().count() as u64
                + unusable.iter().map(|stat| stat.value).sum::<u64>(),
            first_failure: failures
                .next()
                .or(unusable_cause.map(|cause| format!("a ticket could not be used: {cause}"))),
            input_tokens: prompts.iter().map(|prompt| u64::from(prompt.tokens)).sum(),
            tokens,
            decode_tokens: stacks.prefill_has_stores.then(|| by_source(served)),
            reused_tokens,
            reusable_tokens: trace::reusable_tokens(prompts),
            skipped_disk_blocks: stats(metric::DISK_SKIPPED_BLOCKS).map(|stat| stat.value).sum(),
            peer_failures: stats(metric::PEER_FAILURES).map(|stat| stat.value).sum(),
            transport: distinct(pulled.filter_map(|stat| label(stat, "transport"))),
            checked_bytes: both.map(|request| request.checked_bytes).sum(),
            latency: Spread::of(served.iter().map(|request| request.latency)),
            blocks_held_at_end: hosts.iter().map(|host| host.blocks).sum(),
            expired_holds: expired.map(|stat| stat.value).sum(),
            seconds: elapsed.as_secs_f64(),
        }
    }

    /// Fails unless every load was right and every hold ended by notification.
    pub fn verdict(&self) -> anyhow::Result<()> {
        let Self { failed, blocks_held_at_end, expired_holds, .. } = *self;
        if let Some(first) = &self.first_failure {
            anyhow::bail!("{} failed; the first was {first}", count(failed, "request"));
        }
        anyhow::ensure!(blocks_held_at_end == 0, "{blocks_held_at_end} blocks are still held");
        anyhow::ensure!(expired_holds == 0, "{expired_holds} holds ended only with their lease");
        Ok(())
    }
}

fn by_source(requests: &[Served]) -> BTreeMap<String, u64> {
    let computed = requests.iter().map(|request| u64::from(request.computed_tokens));
    let mut tokens = BTreeMap::from([("computed".to_owned(), computed.sum())]);
    for (source, share) in requests.iter().flat_map(|request| &request.sources) {
        *tokens.entry(source.clone()).or_default() += u64::from(*share);
    }
    tokens
}

fn label<'a>(stat: &'a Stat, name: &str) -> Option<&'a String> {
    stat.labels.iter().find(|(key, _)| key == name).map(|(_, value)| value)
}

impl Report for Summary {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        let (requests, input) = (count(self.requests, "request"), self.input_tokens);
        let (model, seconds) = (&self.model, self.seconds);
        writeln!(out, "{model}: {requests}, {}, in {seconds:.1} s\n", count(input, "token"))?;
        let mut sources = Vec::from_iter(&self.tokens);
        sources.sort_by_key(|(source, _)| *source == "computed");
        let rows = sources.into_iter().map(|(source, &tokens)| {
            let share = 100.0 * tokens as f64 / input as f64;
            let width = HumanCount(input).to_string().len();
            let tokens = HumanCount(tokens).to_string();
            [source.clone(), format!("{tokens:>width$} tokens  {share:5.1}%")]
        });
        let Spread { median_ms, p90_ms, p99_ms, max_ms, .. } = self.latency;
        let latency =
            format!("median {median_ms:.2}, p90 {p90_ms:.2}, p99 {p99_ms:.2}, max {max_ms:.2} ms");
        let reuse = match self.reusable_tokens {
            0 => "no whole chunk comes twice".into(),
            reusable => format!(
                "{:.2}% of the {} that one unlimited cache would supply",
                100.0 * self.reused_tokens as f64 / reusable as f64,
                count(reusable, "token")
            ),
        };
        let mishaps = [
            ("blocks not written to disk", self.skipped_disk_blocks),
            ("failures of peers", self.peer_failures),
        ];
        let mishaps = mishaps.into_iter().filter(|it| it.1 > 0).map(|it| (it.0, it.1.to_string()));
        let facts = [
            ("reused", reuse),
            ("load latency", latency),
            ("transport", if self.transport.is_empty() { "none" } else { &self.transport }.into()),
            ("bytes checked", size(self.checked_bytes)),
            ("failed", self.failed.to_string()),
            ("blocks still held", self.blocks_held_at_end.to_string()),
        ];
        table(
            out,
            rows.chain(
                facts.into_iter().chain(mishaps).map(|(name, value)| [name.to_owned(), value]),
            ),
        )
    }
}

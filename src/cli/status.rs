//! `kvferry status`: a running engine's peers, holds, pulls and rails.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::ensure;
use serde::Serialize;

use super::output::{Report, count, escaped, printable, size, table};
use super::target::Target;
use crate::telemetry::RailStatus;
use crate::{Fingerprint, HoldStatus, Inspection, Role, Status};

/// Rows of one table that people are shown. They are the oldest, which are the ones that matter.
const ROWS: usize = 20;

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  kvferry status 127.0.0.1:5600
  kvferry status 127.0.0.1:5600 --ready
  KVFERRY_SECRET=... kvferry status 10.0.0.5:5600 --json")]
pub(super) struct Args {
    #[command(flatten)]
    target: Target,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// Print nothing, and fail if it is draining or lacks a rank or a cache
    #[arg(long, conflicts_with = "json")]
    ready: bool,
}

#[derive(Serialize)]
struct Instance {
    #[serde(flatten)]
    front: Status,
    /// Empty for an engine that is its own only rank.
    ranks: Vec<Status>,
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    let inspection = args.target.observer()?.inspect(&args.target.address)?;
    if args.ready {
        return check_ready(&args.target.address, &inspection);
    }
    let mut front = inspection.status;
    let ranks = inspection.ranks.into_iter().map(|rank| rank.status);
    let ranks: Vec<_> = ranks.filter(|rank| rank.address != front.address).collect();
    // Consumers talk to ranks, so a scheduler cannot say by itself who keeps its holds.
    for share in ranks.iter().flat_map(|rank| &rank.holds) {
        if let Some(hold) = front.holds.iter_mut().find(|hold| hold.request == share.request) {
            hold.claims = hold.claims.max(share.claims);
            hold.grants = hold.grants.saturating_add(share.grants);
        }
    }
    Ok(Instance { front, ranks }.print(args.json, out)?)
}

fn check_ready(address: &str, Inspection { status, ranks, .. }: &Inspection) -> anyhow::Result<()> {
    ensure!(!status.draining, "{address} is draining");
    ensure!(!ranks.is_empty(), "some ranks of {address} have not joined it");
    ensure!(ranks.iter().all(|rank| rank.layout.is_some()), "a rank of {address} has no cache");
    Ok(())
}

/// One line for people, without the dozens of facets that a model's config has.
pub(super) fn summary(fingerprint: &Fingerprint) -> String {
    let facets = fingerprint.facets().filter(|(name, _)| !name.contains('.'));
    let facets = Vec::from_iter(facets.map(|(name, value)| format!("{name} {value}")));
    format!("Fingerprint {fingerprint}: {}", escaped(&facets.join(", ")))
}

impl Report for Instance {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        describe_engine(&self.front, |_| true, out)?;
        if matches!(self.front.role, Role::Scheduler { .. }) && self.ranks.is_empty() {
            writeln!(out, "  Some of its ranks have not joined it.")?;
        }
        self.ranks.iter().try_for_each(|rank| {
            writeln!(out)?;
            // A rank's holds are its scheduler's, so only those that it has granted are news.
            describe_engine(rank, |hold| hold.grants > 0, out)
        })
    }
}

fn describe_engine(
    status: &Status,
    is_news: fn(&&HoldStatus) -> bool,
    out: &mut dyn Write,
) -> io::Result<()> {
    let role = match status.role {
        Role::Scheduler { ranks } => format!("scheduler of {}", count(ranks.into(), "rank")),
        Role::Rank { rank, ranks } => format!("rank {rank} of {ranks}"),
        _ => "scheduler and only rank".to_owned(),
    };
    let totals = [
        count(status.hold_count as u64, "hold"),
        count(status.pull_count as u64, "pull"),
        count(status.claim_count as u64, "claim"),
        count(status.early_messages as u64, "early message"),
        count(status.peers.len() as u64, "peer"),
    ];
    writeln!(out, "{}, {role}: {}", status.address, totals.join(", "))?;
    status.fingerprint.iter().try_for_each(|it| writeln!(out, "  {}", summary(it)))?;
    if status.draining {
        writeln!(out, "  It is draining, and takes no new holds.")?;
    }

    let holds = status.holds.iter().filter(is_news).map(|hold| {
        let state = match (hold.claims, hold.grants) {
            (0, 0) => "no consumer has claimed it",
            (_, 0) => "claimed",
            _ => "granted to a reader",
        };
        let [tokens, claims, grants] =
            [hold.tokens as usize, hold.claims, hold.grants].map(|number| number.to_string());
        [printable(&hold.request), age(hold.age), tokens, claims, grants, state.to_owned()]
    });
    section(out, ["HOLD", "AGE", "TOKENS", "CLAIMS", "GRANTS", "STATE"], holds)?;
    let pulls = status.pulls.iter().map(|pull| {
        [printable(&pull.request), age(pull.age), printable(&pull.producer), printable(&pull.stage)]
    });
    section(out, ["PULL", "AGE", "PRODUCER", "STAGE"], pulls)?;
    let peers = status.peers.iter().map(|peer| {
        [printable(&peer.address), if peer.inbound { "inbound" } else { "outbound" }.to_owned()]
    });
    section(out, ["PEER", "LINK"], peers)?;
    describe_rails(&status.rails, out)
}

pub(super) fn describe_rails(rails: &[RailStatus], out: &mut dyn Write) -> io::Result<()> {
    let or_dash = |text: Option<String>| printable(text.as_deref().unwrap_or("-"));
    let rows = rails.iter().map(|rail| {
        let state = format!("{:?}", rail.state).to_lowercase();
        [
            printable(&rail.local),
            printable(&rail.transport),
            or_dash(rail.peer.map(|peer| peer.to_string())),
            or_dash(rail.remote.clone()),
            size(rail.bytes),
            or_dash(rail.bytes_per_second.map(|rate| format!("{}/s", size(rate)))),
            rail.failures.to_string(),
            rail.cause
                .as_ref()
                .map_or(state.clone(), |cause| format!("{state}: {}", escaped(cause))),
        ]
    });
    let header =
        ["RAIL", "TRANSPORT", "PRODUCER", "ITS END", "CARRIED", "RATE", "FAILURES", "STATE"];
    section(out, header, rows)
}

fn section<const N: usize>(
    out: &mut dyn Write,
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut rows = rows.peekable();
    if rows.peek().is_some() {
        table(out, [header.map(String::from)].into_iter().chain(rows.by_ref().take(ROWS)))?;
    }
    if rows.peek().is_some() {
        writeln!(out, "  ... --json lists more")?;
    }
    Ok(())
}

fn age(age: Duration) -> String {
    format!("{:.1} s", age.as_secs_f64())
}

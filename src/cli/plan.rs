//! `kvferry plan`: who reads what from whom.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, Write};

use indicatif::HumanCount;
use serde::Serialize;

use super::output::{Report, count, size, table};
use crate::Error;
use crate::layout::{BlockId, Group, GroupKind, Layout, Part, Wanted};
use crate::model::{Arrangement, Deployment, DtypeSource, HandoffArgs, KvDtype, ModelArgs, wanted};
use crate::plan::Plan;

const EXAMPLES: &str = "\
Examples:
  kvferry plan --model llama-3.1-70b --prefill-tp 4 --decode-tp 8 --tokens 4096
  kvferry plan --model path/to/config.json --kv-dtype fp8 --prefill-pp 2 --json
  kvferry plan --model qwen2.5-7b --decode-tp 4 --prefill-layout lbnh --decode-layout lbnh
  kvferry plan --model deepseek-v3 --prefill-tp 8 --decode-tp 8 --decode-dcp 8";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    handoff: HandoffArgs,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: Args, out: &mut dyn Write) -> anyhow::Result<()> {
    let (prefill, decode) = args.handoff.deployments(&args.model.load()?)?;
    Ok(Handoff::plan(&prefill, &decode, args.handoff.tokens())?.print(args.json, out)?)
}

#[derive(Serialize)]
struct Handoff {
    model: String,
    kv_dtype: KvDtype,
    /// `--kv-dtype`, the path of a key in the config, or `default`.
    kv_dtype_source: String,
    tokens: u32,
    prefill: Side,
    decode: Side,
    #[serde(flatten)]
    total: Amount,
    ranks: Vec<Reader>,
    /// Prefill ranks that are told of the handoff, and that nobody reads.
    unread: Vec<u32>,
}

#[derive(Serialize)]
struct Side {
    tp: u32,
    pp: u32,
    dcp: u32,
    interleave: u32,
    /// Over all the ranks that share them.
    tokens_per_block: u32,
    /// What the request holds, over all groups.
    blocks: u32,
}

#[derive(Serialize)]
struct Reader {
    rank: u32,
    #[serde(flatten)]
    total: Amount,
    sources: Vec<Source>,
}

#[derive(Serialize)]
struct Source {
    rank: u32,
    #[serde(flatten)]
    total: Amount,
    reads: Vec<Read>,
}

/// What passes between two ranks for one kind of cache.
#[derive(Serialize)]
struct Read {
    cache: String,
    layers: usize,
    first_layer: usize,
    last_layer: usize,
    first_head: u32,
    last_head: u32,
    #[serde(flatten)]
    total: Amount,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Amount {
    bytes: u64,
    runs: u64,
}

/// One side's layouts, and its block tables for the request.
struct Instance {
    layouts: Vec<Layout>,
    tables: Vec<Vec<BlockId>>,
}

impl Handoff {
    fn plan(prefill: &Deployment, decode: &Deployment, tokens: u32) -> Result<Self, Error> {
        // Ids run down on one side and up on the other, so that, as in a busy pool, no blocks merge.
        let producer = Instance::new(prefill, tokens, (1..=prefill.blocks_for(tokens)).rev())?;
        let consumer = Instance::new(decode, tokens, 1..=decode.blocks_for(tokens))?;
        let requests = consumer.request_by_kind(tokens);

        let mut ranks = Vec::new();
        for (rank, local) in (0..).zip(&consumer.layouts) {
            let plan = Plan::new(local, rank, decode.ranks(), &producer.layouts)?;
            let mut reads = BTreeMap::<u32, Vec<Read>>::new();
            for (kind, request) in &requests {
                for source in plan.sources(request) {
                    let transfer = plan.transfer(source, tokens, &producer.tables, request)?;
                    let total = Amount { bytes: transfer.bytes(), runs: transfer.run_count() };
                    let remote = &producer.layouts[source as usize];
                    reads.entry(source).or_default().extend(Read::new(*kind, local, remote, total));
                }
            }
            ranks.push(Reader::new(rank, reads));
        }
        let read: BTreeSet<_> = ranks.iter().flat_map(|r| &r.sources).map(|s| s.rank).collect();
        Ok(Self {
            model: prefill.model().name().to_owned(),
            kv_dtype: prefill.model().kv_dtype(),
            kv_dtype_source: match prefill.model().kv_dtype_source() {
                DtypeSource::Given => "--kv-dtype".to_owned(),
                DtypeSource::Key(path) => path.clone(),
                DtypeSource::Default => "default".to_owned(),
            },
            tokens,
            prefill: Side::new(prefill, tokens),
            decode: Side::new(decode, tokens),
            total: ranks.iter().map(|reader| reader.total).sum(),
            unread: (0..prefill.ranks()).filter(|rank| !read.contains(rank)).collect(),
            ranks,
        })
    }
}

impl Reader {
    fn new(rank: u32, reads_by_source: BTreeMap<u32, Vec<Read>>) -> Self {
        let source = |(rank, reads): (u32, Vec<Read>)| Source {
            rank,
            total: reads.iter().map(|read| read.total).sum(),
            reads,
        };
        let sources: Vec<_> = reads_by_source.into_iter().map(source).collect();
        Self { rank, total: sources.iter().map(|source| source.total).sum(), sources }
    }
}

impl Instance {
    fn new(
        deployment: &Deployment,
        tokens: u32,
        ids: impl Iterator<Item = BlockId>,
    ) -> Result<Self, Error> {
        let pool = deployment.blocks_for(tokens).saturating_add(1);
        let layouts = (0..deployment.ranks()).map(|rank| Ok(deployment.layout(rank, pool)?.0));
        let layouts = layouts.collect::<Result<_, Error>>()?;
        Ok(Self { layouts, tables: deployment.tables(tokens, ids)? })
    }

    /// The request, cut into one for each kind of group.
    fn request_by_kind(&self, tokens: u32) -> Vec<(GroupKind, Vec<Wanted>)> {
        let mut requests = Vec::new();
        let groups = &self.layouts[0].groups;
        for &Group { kind, .. } in groups {
            if requests.iter().all(|(seen, _)| *seen != kind) {
                let mut request = wanted(&self.tables, 0..tokens);
                let others = request.iter_mut().zip(groups).filter(|(_, group)| group.kind != kind);
                others.for_each(|(wanted, _)| *wanted = Wanted::default());
                requests.push((kind, request));
            }
        }
        requests
    }
}

impl Side {
    fn new(deployment: &Deployment, tokens: u32) -> Self {
        let Arrangement { tp, pp, dcp, interleave, .. } = deployment.arrangement();
        let (tokens_per_block, blocks) =
            (deployment.tokens_per_block(), deployment.blocks_for(tokens));
        Self { tp, pp, dcp, interleave, tokens_per_block, blocks }
    }

    fn row(&self, name: &str) -> [String; 3] {
        let (blocks, tokens) = (count(self.blocks.into(), "block"), self.tokens_per_block);
        let blocks = format!("{blocks} of {}", count(tokens.into(), "token"));
        let mut ranks = format!("TP{} PP{}", self.tp, self.pp);
        if self.dcp > 1 {
            ranks += &format!(" DCP{}, interleave {}", self.dcp, self.interleave);
        }
        [name.to_owned(), ranks, blocks]
    }
}

impl Read {
    /// Labels `total` with the layers and heads of `kind` that both ranks hold.
    fn new(kind: GroupKind, local: &Layout, remote: &Layout, total: Amount) -> Option<Self> {
        let theirs: HashMap<_, _> = parts(remote, kind).map(|p| (&p.name, p.shard)).collect();
        let common = || parts(local, kind).filter(|part| theirs.contains_key(&part.name));
        let layers: BTreeSet<usize> =
            common().filter_map(|part| part.name.split('.').nth(1)?.parse().ok()).collect();
        let overlaps = |part: &&Part| {
            let (ours, theirs) = (part.shard, theirs[&part.name]);
            ours.start < theirs.start + theirs.len && theirs.start < ours.start + ours.len
        };
        let labelled = match kind {
            // A state's heads come after its conv channels.
            GroupKind::State => common().last()?,
            // Layers may differ in their heads, and an indexer beside them has only one.
            _ => common().filter(overlaps).max_by_key(|part| part.shard.total)?,
        };
        let (ours, theirs) = (labelled.shard, theirs[&labelled.name]);
        Some(Self {
            cache: match kind {
                GroupKind::Window { tokens } => format!("window {tokens}"),
                GroupKind::State => "state".to_owned(),
                _ => "full".to_owned(),
            },
            layers: layers.len(),
            first_layer: *layers.first()?,
            last_layer: *layers.last()?,
            first_head: ours.start.max(theirs.start),
            last_head: (ours.start + ours.len).min(theirs.start + theirs.len) - 1,
            total,
        })
    }

    fn row(&self, reader: u32, source: u32) -> [String; 8] {
        let mut layers = span(self.first_layer, self.last_layer);
        if self.layers <= self.last_layer - self.first_layer {
            layers = format!("{} of {layers}", self.layers);
        }
        let Amount { bytes, runs } = self.total;
        [
            reader.to_string(),
            source.to_string(),
            self.cache.clone(),
            layers,
            span(self.first_head, self.last_head),
            HumanCount(bytes).to_string(),
            HumanCount(runs).to_string(),
            HumanCount(bytes / runs.max(1)).to_string(),
        ]
    }
}

fn parts(layout: &Layout, kind: GroupKind) -> impl Iterator<Item = &Part> {
    layout.groups.iter().filter(move |group| group.kind == kind).flat_map(|group| &group.parts)
}

fn span<T: PartialEq + std::fmt::Display>(first: T, last: T) -> String {
    if first == last { first.to_string() } else { format!("{first}-{last}") }
}

impl std::iter::Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), |sum, amount| Self {
            bytes: sum.bytes.saturating_add(amount.bytes),
            runs: sum.runs.saturating_add(amount.runs),
        })
    }
}

impl Report for Handoff {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        let tokens = count(self.tokens.into(), "token");
        writeln!(out, "{} ({}), {tokens}", self.model, self.kv_dtype)?;
        table(out, [self.prefill.row("prefill"), self.decode.row("decode")])?;
        writeln!(out, "  cache type: {} ({})", self.kv_dtype, self.kv_dtype_source)?;
        writeln!(out)?;

        let heading = [
            "decode rank",
            "reads from",
            "cache",
            "layers",
            "heads",
            "bytes",
            "runs",
            "bytes a run",
        ];
        let mut rows = vec![heading.map(String::from)];
        for reader in &self.ranks {
            for source in &reader.sources {
                rows.extend(source.reads.iter().map(|read| read.row(reader.rank, source.rank)));
            }
        }
        table(out, rows)?;

        writeln!(out, "\n{} in {}.", size(self.total.bytes), count(self.total.runs, "run"))?;
        if !self.unread.is_empty() {
            let ranks: Vec<_> = self.unread.iter().map(u32::to_string).collect();
            writeln!(out, "Prefill ranks that are told but not read: {}.", ranks.join(", "))?;
        }
        Ok(())
    }
}

//! A process that serves prompts with an offload store, and dies at a wrong byte.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use kvferry_connectors::testing::{Host, Prompt, Setup};
use kvferry_connectors::{Access, DiskConfig, OffloadConnector, Script, Stat, Tier, metric};
use kvferry_engine::config::ByteSize;
use kvferry_engine::{EngineConfig, Fingerprint};
use serde::{Deserialize, Serialize};

use crate::host::{Reply, begin, transports};

/// What is logged when the write of [`StoreSpec::hangs_in_write`] is half done.
pub const HANGING: &str = "a write hangs";

/// What a store starts with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoreSpec {
    /// Its engines' settings.
    pub config: EngineConfig,
    /// Its ranks, which are threads.
    pub ranks: u32,
    /// The folder of its disk, whose budget is 1 GiB.
    pub folder: Option<PathBuf>,
    /// Its peers.
    pub peers: Vec<String>,
    /// How long it waits for a peer's answer.
    pub ask_timeout: Duration,
    /// Which write to the disk stops for ever after half of its pages, counted from 0.
    pub hangs_in_write: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Serve(Range<u32>),
    Flush,
    Reset,
    /// A metric's name, and a value that one of its labels must have.
    Count(String, Option<String>),
}

/// Carries out the orders on standard input.
pub fn run(spec: StoreSpec) {
    begin(tracing::Level::WARN);
    let mut store = OffloadConnector::new(ByteSize(16 << 20))
        .allow_fallback(spec.config.allow_fallback)
        .engine(spec.config, transports())
        .peers(spec.peers)
        .ask_timeout(spec.ask_timeout)
        .load_timeout(crate::PATIENCE / 2);
    if let Some(folder) = spec.folder {
        let mut disk = DiskConfig::new(folder, ByteSize(1 << 30));
        disk.script = spec.hangs_in_write.map(hang_in);
        store = store.disk(disk);
    }
    let mut setup = Setup::dense(spec.ranks);
    setup.chunk_tokens = 4096;
    let mut host = Host::start(&store, setup).unwrap();
    host.identify(&Fingerprint::new([("weights", "none")]).unwrap());
    for line in std::io::stdin().lines() {
        let (call, order): (u64, Order) = serde_json::from_str(&line.unwrap()).unwrap();
        println!("{}", serde_json::to_string(&(call, obey(&mut host, call, order))).unwrap());
    }
}

fn obey(host: &mut Host, call: u64, order: Order) -> Reply {
    match order {
        Order::Serve(tokens) => {
            let sources = host.serve(Prompt::new(call.to_string(), tokens)).sources;
            Reply::Served([Tier::Memory, Tier::Disk, Tier::Peer].map(|tier| {
                sources.iter().filter(|it| it.tier == Some(tier)).map(|it| it.tokens).sum()
            }))
        }
        Order::Flush => {
            host.settle();
            host.step_until(|host| host.stat("offload", metric::DISK_UNSAVED_BLOCKS) == 0);
            Reply::Done
        }
        Order::Reset => {
            host.reset();
            Reply::Done
        }
        Order::Count(name, label) => {
            let has = |stat: &Stat, label| stat.labels.iter().any(|(_, value)| value == label);
            let counts =
                |it: &Stat| it.name == name && label.as_ref().is_none_or(|label| has(it, label));
            Reply::Count(host.stats().into_iter().filter(counts).map(|stat| stat.value).sum())
        }
    }
}

fn hang_in(write: usize) -> Script {
    let writes = AtomicUsize::new(0);
    Script(Arc::new(move |access, run| match access {
        Access::Write(bytes) if writes.fetch_add(1, Ordering::Relaxed) == write => {
            run(bytes / 8192 * 4096)?;
            eprintln!("{HANGING}");
            loop {
                std::thread::park();
            }
        }
        Access::Read(bytes) | Access::Write(bytes) => run(bytes),
    }))
}

//! What the tests of the disk and of peers share.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kvferry_connectors::testing::{Host, Prompt, Served, Setup};
use kvferry_connectors::{DiskConfig, OffloadConnector, Tier, metric};
use kvferry_engine::Fingerprint;
use kvferry_engine::config::ByteSize;

/// A block of [`Setup::dense`].
pub const BLOCK_BYTES: u64 = 16 * 16;

pub fn weights(name: &str) -> Fingerprint {
    Fingerprint::new([("weights", name)]).unwrap()
}

/// With timeouts that outlast every test, so that a busy machine causes no miss.
pub fn store(bytes: u64) -> OffloadConnector {
    let patience = Duration::from_secs(40);
    OffloadConnector::new(ByteSize(bytes)).ask_timeout(patience).load_timeout(patience)
}

pub fn disk(path: &Path) -> DiskConfig {
    DiskConfig::new(path, ByteSize(64 << 20))
}

pub fn start(store: &OffloadConnector, setup: Setup) -> Host {
    let mut host = Host::start(store, setup).unwrap();
    host.identify(&weights("first"));
    host
}

pub fn on_disk(folder: &Path, setup: Setup) -> Host {
    start(&store(1 << 20).disk(disk(folder)), setup)
}

/// Steps until the disk has all that it will get.
pub fn flush(host: &mut Host) {
    host.settle();
    host.step_until(|host| host.stat("offload", metric::DISK_UNSAVED_BLOCKS) == 0);
}

/// The tokens from memory, the disk and peers.
pub fn by_tier(served: &Served) -> [u32; 3] {
    assert!(served.outcomes.iter().all(|it| !format!("{it:?}").contains("Failed")), "{served:?}");
    [Tier::Memory, Tier::Disk, Tier::Peer].map(|tier| {
        served.sources.iter().filter(|it| it.tier == Some(tier)).map(|it| it.tokens).sum()
    })
}

/// Serves `tokens`, whose bytes the host checks, and says where they came from.
pub fn hit(host: &mut Host, tokens: impl IntoIterator<Item = u32>) -> [u32; 3] {
    let served = host.serve(Prompt::new("request", tokens));
    flush(host);
    by_tier(&served)
}

pub fn adapted(id: &str, adapter: &str) -> Prompt {
    Prompt::new(id, text(0)).with_facets(weights(adapter))
}

/// Reloads the adapter of a request whose fetch of the old one's KV `is_held_up` until `release`.
pub fn reload_adapter_in_a_fetch(
    host: &mut Host,
    is_held_up: impl Fn() -> bool,
    release: impl Fn(),
) {
    host.submit(adapted("waiting", "old"));
    host.step_until(|_| is_held_up());
    host.change_facets("waiting", weights("new"));
    host.step();
    release();
    flush(host);
    assert_eq!(host.served("waiting").loaded_tokens(), 0);
    assert_eq!(by_tier(&host.serve(adapted("new", "new"))), [160, 0, 0]);
    assert_eq!(host.serve(adapted("old", "old")).loaded_tokens(), 160);
}

/// Ten blocks and a token.
pub fn text(number: u32) -> Range<u32> {
    number * 1000..number * 1000 + 161
}

/// Oldest first.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut files = Vec::from_iter(paths.filter(|path| path.extension() == Some("kvf".as_ref())));
    files.sort();
    files
}

pub fn bytes_in(folder: &Path) -> u64 {
    files(folder).iter().map(|path| path.metadata().unwrap().len()).sum()
}

//! Blocks of whole pages, which the drive moves to and from their slots without a copy.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use kvferry_connectors::testing::{Host, Prompt, Setup};
use kvferry_connectors::{Access, OffloadConnector, Script, StoreFolder, metric};
use kvferry_engine::layout::GroupKind;
use tempfile::tempdir;

use crate::disk_faults::{Gate, Run, Spoil, edit, flip, swap};
use crate::support::labelled;
use crate::tiers::{by_tier, disk, files, flush, hit, start, store};

const PAGE: u64 = 4096;
/// A block is two pages on one rank, and one page on each of two.
const BLOCK_TOKENS: u32 = 512;
const BLOCK_BYTES: u64 = 2 * PAGE;
const RECORD_BYTES: u64 = BLOCK_BYTES + PAGE;
/// After the header, and a table of 170 entries.
const RECORDS: u64 = 3 * PAGE;
const TEXT_TOKENS: u32 = 4 * BLOCK_TOKENS;
const TEXT_RECORDS_BYTES: usize = 4 * RECORD_BYTES as usize;

/// Four blocks and a token.
fn text(number: u32) -> Range<u32> {
    number * 10_000..number * 10_000 + TEXT_TOKENS + 1
}

fn paged(ranks: u32, kinds: &[GroupKind]) -> Setup {
    let mut setup = Setup::new(ranks, &Vec::from_iter(kinds.iter().map(|&it| (it, BLOCK_TOKENS))));
    (setup.chunk_tokens, setup.pool_blocks) = (BLOCK_TOKENS, 32);
    setup
}

fn on_disk(folder: &Path) -> Host {
    start(&store(1 << 20).disk(disk(folder)), paged(1, &[GroupKind::Full]))
}

/// `script` gets the accesses to all of a text's records at once.
fn scripted(
    store: OffloadConnector,
    folder: &Path,
    script: impl Fn(Access, Run) -> io::Result<()> + Send + Sync + 'static,
) -> Host {
    let mut config = disk(folder);
    config.script = Some(Script(Arc::new(move |access, run| match access {
        Access::Read(TEXT_RECORDS_BYTES) | Access::Write(TEXT_RECORDS_BYTES) => script(access, run),
        Access::Read(len) | Access::Write(len) => run(len),
    })));
    let mut setup = paged(1, &[GroupKind::Full]);
    setup.chunk_tokens = 2 * TEXT_TOKENS;
    start(&store.disk(config), setup)
}

/// Serves a text without waiting for the drive.
fn serve(host: &mut Host, number: u32) -> [u32; 3] {
    let served = host.serve(Prompt::new("request", text(number)));
    host.step_until(|host| host.live().is_empty());
    by_tier(&served)
}

#[test]
fn any_split_loads_them_also_beside_a_group_that_is_not_whole_pages() {
    for kinds in [&[GroupKind::Full][..], &[GroupKind::Full, GroupKind::State]] {
        for writers in [1, 2] {
            let folder = tempdir().unwrap();
            let store = store(1 << 20).disk(disk(folder.path()));
            assert_eq!(hit(&mut start(&store, paged(writers, kinds)), text(0)), [0; 3]);
            assert!(StoreFolder::new(folder.path()).verify(|_| {}).unwrap().damage.is_empty());
            for readers in [1, 2, 4] {
                let loaded = hit(&mut start(&store, paged(readers, kinds)), text(0));
                assert_eq!(loaded, [0, TEXT_TOKENS, 0], "{kinds:?}, {writers} to {readers}");
            }
        }
    }
}

#[test]
fn the_bytes_that_a_bad_record_leaves_in_its_slot_are_never_a_hit() {
    const THIRD: u64 = RECORDS + 2 * RECORD_BYTES;
    let spoilers: [Spoil; 7] = [
        |path| flip(path, THIRD),
        |path| flip(path, THIRD + BLOCK_BYTES - 1),
        |path| flip(path, THIRD + BLOCK_BYTES),
        |path| flip(path, THIRD + RECORD_BYTES - 1),
        |path| swap(path, [THIRD, THIRD + RECORD_BYTES], RECORD_BYTES),
        |path| swap(path, [THIRD, THIRD + RECORD_BYTES], BLOCK_BYTES),
        |path| edit(path).set_len(THIRD + BLOCK_BYTES + 100).unwrap(),
    ];
    for (index, spoil) in spoilers.into_iter().enumerate() {
        let folder = tempdir().unwrap();
        let mut host = on_disk(folder.path());
        hit(&mut host, text(0));
        host.reset();
        spoil(&files(folder.path())[0]);
        assert_eq!(hit(&mut host, text(0)), [0, 2 * BLOCK_TOKENS, 0], "{index}");
        assert!(labelled(&host, metric::DISK_LOST_BLOCKS, "damaged") > 0, "{index}");
        assert_eq!(hit(&mut host, text(0)), [TEXT_TOKENS, 0, 0], "{index}");
    }
}

#[test]
fn a_read_that_fills_only_some_of_its_slots_is_no_hit_for_the_others() {
    for (error, sound_tokens) in [(None, BLOCK_TOKENS), (Some(io::ErrorKind::Other), 0)] {
        let folder = tempdir().unwrap();
        hit(&mut on_disk(folder.path()), text(0));
        let mut host = scripted(store(1 << 20), folder.path(), move |access, run| match access {
            Access::Read(_) => {
                run((RECORD_BYTES + PAGE) as usize).and(error.map_or(Ok(()), |it| Err(it.into())))
            }
            Access::Write(len) => run(len),
        });
        assert_eq!(hit(&mut host, text(0)), [0, sound_tokens, 0]);
        assert_eq!(hit(&mut host, text(0)), [TEXT_TOKENS, 0, 0]);
    }
}

#[test]
fn a_read_that_ends_long_after_its_timeout_writes_no_other_block() {
    let (folder, gate) = (tempdir().unwrap(), Gate::default());
    hit(&mut on_disk(folder.path()), text(0));
    let waiting = gate.clone();
    let store = store(12 * BLOCK_BYTES).load_timeout(Duration::from_secs(1));
    let mut host = scripted(store, folder.path(), move |access, run| {
        if let Access::Read(_) = access {
            waiting.pass();
        }
        run(TEXT_RECORDS_BYTES)
    });
    gate.shut(true);
    assert_eq!(serve(&mut host, 0), [0; 3]);
    // These would take every slot that the read did not keep.
    host.reset();
    for number in 1..=4 {
        serve(&mut host, number);
        host.step_until(|host| host.stat("offload", metric::DISK_UNSAVED_BLOCKS) == 0);
    }
    assert_eq!(gate.stopped(), 1);
    gate.shut(false);
    flush(&mut host);
    assert_eq!([4, 3].map(|number| hit(&mut host, text(number))), [[TEXT_TOKENS, 0, 0]; 2]);
}

#[test]
fn a_write_that_waits_while_host_memory_turns_over_stores_the_bytes_of_its_own_blocks() {
    let (folder, gate) = (tempdir().unwrap(), Gate::default());
    let waiting = gate.clone();
    let mut host = scripted(store(16 * BLOCK_BYTES), folder.path(), move |access, run| {
        if let Access::Write(_) = access {
            waiting.pass();
        }
        run(TEXT_RECORDS_BYTES)
    });
    gate.shut(true);
    serve(&mut host, 0);
    host.step_until(|_| gate.stopped() > 0);
    host.reset();
    (1..=8).for_each(|number| _ = serve(&mut host, number));
    gate.shut(false);
    flush(&mut host);

    assert!(StoreFolder::new(folder.path()).verify(|_| {}).unwrap().damage.is_empty());
    let mut restarted = on_disk(folder.path());
    let loaded =
        Vec::from_iter((0..=8).map(|number| hit(&mut restarted, text(number))[1] / TEXT_TOKENS));
    assert_eq!(loaded, [1, 0, 0, 0, 0, 0, 1, 1, 1], "those that were evicted first are skipped");
}

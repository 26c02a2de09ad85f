//! The disk tier, on a drive that tears, alters, refuses and hangs.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use kvferry_connectors::testing::{Host, Prompt, Setup, Stage};
use kvferry_connectors::{Access, OffloadConnector, Script, StoreFolder, metric};
use tempfile::tempdir;

use crate::support::labelled;
use crate::tiers::{self, BLOCK_BYTES, by_tier, disk, files, flush, hit, start, store, text};

/// The header, and then the table of 512 entries.
const TABLE: u64 = 4096;
const RECORDS: u64 = TABLE + 512 * 40;
const RECORD_BYTES: u64 = 4096;

pub type Spoil = fn(&Path);
pub type Run<'a> = &'a mut dyn FnMut(usize) -> io::Result<()>;

fn scripted(
    store: OffloadConnector,
    folder: &Path,
    script: impl Fn(Access, Run) -> io::Result<()> + Send + Sync + 'static,
) -> Host {
    let mut config = disk(folder);
    config.script = Some(Script(Arc::new(script)));
    start(&store.disk(config), Setup::dense(1))
}

fn on_disk(folder: &Path) -> Host {
    start(&store(1 << 20).disk(disk(folder)), Setup::dense(1))
}

/// Its reads of ten records at once wait at `gate`.
fn loading_through(gate: Gate, folder: &Path) -> Host {
    scripted(store(1 << 20), folder, move |access, run| {
        if access == Access::Read(10 * RECORD_BYTES as usize) {
            gate.pass();
        }
        let (Access::Read(len) | Access::Write(len)) = access;
        run(len)
    })
}

/// Makes whoever passes wait while it is shut.
#[derive(Clone, Default)]
pub struct Gate(Arc<(AtomicBool, AtomicU32)>);

impl Gate {
    pub fn shut(&self, is_shut: bool) {
        self.0.0.store(is_shut, SeqCst);
    }

    pub fn pass(&self) {
        self.0.1.fetch_add(self.0.0.load(SeqCst).into(), SeqCst);
        while self.0.0.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn stopped(&self) -> u32 {
        self.0.1.load(SeqCst)
    }
}

pub fn edit(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

pub fn flip(path: &Path, offset: u64) {
    let (file, mut byte) = (edit(path), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 4], offset).unwrap();
}

pub fn swap(path: &Path, [a, b]: [u64; 2], bytes: u64) {
    let [a, b, len] = [a, b, bytes].map(|it| it as usize);
    let mut contents = fs::read(path).unwrap();
    let (head, tail) = contents.split_at_mut(b);
    head[a..a + len].swap_with_slice(&mut tail[..len]);
    edit(path).write_all_at(&contents, 0).unwrap();
}

/// vllm-project/vllm#49176 and kvcache-ai/Mooncake#2980.
#[test]
fn a_bad_record_is_a_counted_miss_that_is_tried_once_and_stored_afresh() {
    const FOURTH: u64 = RECORDS + 3 * RECORD_BYTES;
    let spoilers: [(Spoil, u32); 7] = [
        (|path| flip(path, FOURTH + 5), 48),
        (|path| flip(path, FOURTH + 1000), 48),
        (|path| flip(path, FOURTH + RECORD_BYTES - 1), 48),
        (|path| swap(path, [FOURTH, FOURTH + RECORD_BYTES], RECORD_BYTES), 48),
        (|path| edit(path).set_len(FOURTH + 100).unwrap(), 48),
        (|path| edit(path).set_len(0).unwrap(), 0),
        (|path| fs::remove_file(path).unwrap(), 0),
    ];
    for (index, (spoil, sound_tokens)) in spoilers.into_iter().enumerate() {
        let folder = tempdir().unwrap();
        hit(&mut on_disk(folder.path()), text(0));
        // It has listed the records before they go bad.
        let mut host = on_disk(folder.path());
        assert_eq!(hit(&mut host, 0..17), [0, 16, 0]);
        host.reset();
        spoil(&files(folder.path())[0]);
        assert_eq!(hit(&mut host, text(0)), [0, sound_tokens, 0], "{index}");
        let lost = host.stat("offload", metric::DISK_LOST_BLOCKS);
        assert!(lost > 0, "{index}");
        host.reset();
        assert_eq!(hit(&mut host, text(0)), [0, 160, 0], "{index}");
        assert_eq!(host.stat("offload", metric::DISK_LOST_BLOCKS), lost, "{index}");
        assert_eq!(hit(&mut on_disk(folder.path()), text(0)), [0, 160, 0], "{index}");
    }
}

#[test]
fn a_bad_header_description_or_entry_is_a_counted_miss_that_verify_names() {
    let spoilers: [(Spoil, u32, &str); 5] = [
        (|path| flip(path, 16), 0, "header is torn"),
        (|path| flip(path, 100), 0, "description is torn"),
        (|path| edit(path).set_len(TABLE + 4096).unwrap(), 0, "cut short"),
        (|path| flip(path, TABLE + 2 * 40), 32, "entry is altered"),
        (|path| swap(path, [TABLE + 40, TABLE + 80], 40), 16, "another block"),
    ];
    for (spoil, sound_tokens, cause) in spoilers {
        let folder = tempdir().unwrap();
        hit(&mut start(&store(1 << 20).disk(disk(folder.path())), Setup::dense(1)), text(0));
        spoil(&files(folder.path())[0]);
        let damage = StoreFolder::new(folder.path()).verify(|_| {}).unwrap().damage;
        assert!(damage[0].cause.contains(cause), "{damage:?}");
        // Another split does not know the description beforehand.
        let mut host = start(&store(1 << 20).disk(disk(folder.path())), Setup::dense(2));
        assert_eq!(hit(&mut host, text(0)), [0, sound_tokens, 0], "{cause}");
        assert!(labelled(&host, metric::DISK_LOST_BLOCKS, "damaged") > 0, "{cause}");
    }
}

#[test]
fn a_later_releases_files_are_passed_over_and_left_to_eviction() {
    let folder = tempdir().unwrap();
    hit(&mut on_disk(folder.path()), text(0));
    let original = files(folder.path()).remove(0);
    let mut bytes = fs::read(&original).unwrap();
    bytes[8] = 2;
    fs::write(&original, &bytes).unwrap();
    bytes[56] ^= 1;
    let later = folder.path().join("kv-0000000000000001.kvf");
    fs::write(&later, bytes).unwrap();

    let contents = StoreFolder::new(folder.path()).contents().unwrap();
    assert_eq!((contents.newer_files, &contents.damage[0].path), (1, &original));
    assert_eq!(hit(&mut on_disk(folder.path()), text(0)), [0; 3]);
    assert!(later.exists());
}

#[test]
fn a_file_that_was_left_half_made_is_removed_once_nobody_can_be_making_it() {
    let folder = tempdir().unwrap();
    hit(&mut on_disk(folder.path()), text(0));
    let young = files(folder.path()).remove(0);
    fs::write(&young, [0; 8192]).unwrap();
    fs::write(folder.path().join("kv-0000000000000001.kvf"), [0; 8192]).unwrap();
    hit(&mut on_disk(folder.path()), 0..5);
    assert_eq!(files(folder.path()), [young]);
}

/// LMCache/LMCache#4991.
#[test]
fn a_write_that_fails_wholly_or_midway_leaves_a_miss_and_the_others_hits() {
    let (folder, writes) = (tempdir().unwrap(), AtomicU32::new(0));
    let mut host = scripted(store(1 << 20), folder.path(), move |access, run| match access {
        Access::Write(len) => match writes.fetch_add(1, SeqCst) % 22 {
            10 => Err(io::Error::other("refused")),
            21 => run(len / 8192 * 4096).and(Err(io::Error::other("torn"))),
            _ => run(len),
        },
        Access::Read(len) => run(len),
    });
    let block = |number: u32| number * 100..number * 100 + 17;
    let is_saved = Vec::from_iter((0..60).map(|number| {
        let before = host.stat("offload", metric::DISK_SAVED_BLOCKS);
        hit(&mut host, block(number));
        host.stat("offload", metric::DISK_SAVED_BLOCKS) > before
    }));
    let failed = is_saved.iter().filter(|it| !**it).count() as u64;
    assert!(failed > 0 && labelled(&host, metric::DISK_ERRORS, "io") >= failed);
    assert!(host.stat("offload", metric::DISK_SKIPPED_BLOCKS) >= failed);
    let mut restarted = scripted(store(1 << 20), folder.path(), |access, run| match access {
        Access::Write(_) => Err(io::ErrorKind::ReadOnlyFilesystem.into()),
        Access::Read(len) => run(len),
    });
    for host in [&mut restarted, &mut host] {
        host.reset();
        for (number, &is_saved) in (0..).zip(&is_saved) {
            let loaded = hit(host, block(number))[1];
            assert!(loaded == 16 || !is_saved, "{number}");
        }
        assert_eq!(host.stat("offload", metric::DISK_LOST_BLOCKS), 0);
    }
    assert!(labelled(&restarted, metric::DISK_ERRORS, "read_only") > 0);
}

/// LMCache/LMCache#207.
#[test]
fn a_write_that_hangs_is_never_a_hit_holds_nothing_up_and_costs_only_saves() {
    let (folder, gate) = (tempdir().unwrap(), Gate::default());
    let waiting = gate.clone();
    let mut host =
        scripted(store(40 * BLOCK_BYTES), folder.path(), move |access, run| match access {
            Access::Write(len @ 8192..) => run(len / 8192 * 4096).and_then(|()| {
                waiting.pass();
                run(len)
            }),
            Access::Read(len) | Access::Write(len) => run(len),
        });
    gate.shut(true);
    host.serve(Prompt::new("first", text(0)));
    host.step_until(|_| gate.stopped() > 0);
    for number in 1..20 {
        host.serve(Prompt::new(number.to_string(), text(number)));
        host.step_until(|host| host.live().is_empty());
    }
    assert_eq!(by_tier(&host.serve(Prompt::new("again", text(19)))), [160, 0, 0]);
    assert!(hit(&mut on_disk(folder.path()), text(0))[1] < 160);

    gate.shut(false);
    flush(&mut host);
    assert!(host.stat("offload", metric::DISK_SKIPPED_BLOCKS) >= 150);
    assert_eq!(hit(&mut on_disk(folder.path()), text(19)), [0, 160, 0]);
}

#[test]
fn a_read_that_hangs_costs_one_request_its_timeout_and_keeps_its_slots_until_it_ends() {
    let (folder, gate) = (tempdir().unwrap(), Gate::default());
    let mut writer = on_disk(folder.path());
    (0..3).for_each(|number| _ = hit(&mut writer, text(number)));
    let (waiting, store) = (gate.clone(), store(1 << 20).load_timeout(Duration::from_secs(1)));
    let mut host = scripted(store, folder.path(), move |access, run| {
        if access == Access::Read(10 * RECORD_BYTES as usize) {
            waiting.pass();
        }
        let (Access::Read(len) | Access::Write(len)) = access;
        run(len)
    });
    gate.shut(true);
    assert_eq!(by_tier(&host.serve(Prompt::new("first", text(0)))), [0; 3]);
    host.submit(Prompt::new("second", text(1)));
    host.step();
    assert_eq!(host.stage("second"), Stage::Running);
    host.step_until(|host| host.live().is_empty());
    assert_eq!(labelled(&host, metric::DISK_ERRORS, "slow"), 1);
    assert!(host.stat("offload", metric::PINNED_BLOCKS) >= 10);

    gate.shut(false);
    flush(&mut host);
    assert_eq!(hit(&mut host, text(2)), [0, 160, 0]);
}

#[test]
fn a_request_whose_adapter_is_reloaded_while_it_waits_for_the_disk_is_the_new_ones() {
    let (folder, gate) = (tempdir().unwrap(), Gate::default());
    let mut writer = on_disk(folder.path());
    writer.serve(tiers::adapted("first", "old"));
    flush(&mut writer);
    let mut host = loading_through(gate.clone(), folder.path());
    gate.shut(true);
    tiers::reload_adapter_in_a_fetch(&mut host, || gate.stopped() > 0, || gate.shut(false));
}

#[test]
fn a_read_that_ends_after_an_abort_or_under_new_weights_leaves_nothing_behind() {
    let (folder, gate) = (tempdir().unwrap(), Gate::default());
    hit(&mut on_disk(folder.path()), text(0));
    let mut host = loading_through(gate.clone(), folder.path());
    gate.shut(true);
    for id in ["aborted", "waiting"] {
        host.submit(Prompt::new(id, text(0)));
    }
    host.step_until(|_| gate.stopped() > 0);
    host.abort("aborted");
    host.reset();
    host.identify(&crate::tiers::weights("second"));
    gate.shut(false);
    flush(&mut host);
    assert_eq!(host.served("waiting").loaded_tokens(), 0);
    assert_eq!(host.stat("offload", metric::STORED_BYTES), 10 * BLOCK_BYTES);
}

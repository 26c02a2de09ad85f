//! An offload store's disk, on real file systems and across `kill -9`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use kvferry_connectors::{
    Access, DiskConfig, OffloadConnector, Script, StoreFolder, metric, testing,
};
use kvferry_engine::config::ByteSize;
use kvferry_engine::{Fingerprint, telemetry};
use kvferry_processes::store::{HANGING, Store, TEXT_TOKENS};
use kvferry_processes::{Network, Setup, Site, eventually};
use tempfile::{TempDir, tempdir};

use crate::scene::{NEVER, setup};

const COMPUTED: [u32; 3] = [0; 3];
const FROM_DISK: [u32; 3] = [0, TEXT_TOKENS, 0];

fn start(setup: &Setup, folder: &Path) -> Store {
    Store::start(setup, "store", |spec| spec.folder = Some(folder.into()))
}

#[test]
fn a_store_that_is_killed_in_any_of_its_writes_restarts_with_whole_blocks_only() {
    // A file's header, each rank's pieces, and its table, in which entry 102 spans two pages.
    for (write, torn) in [&[None][..], &[], &[], &[Some(102)]].into_iter().enumerate() {
        let (setup, folder) = (setup("tcp", NEVER), tempdir().unwrap());
        assert_eq!(start(&setup, folder.path()).serve_and_save(0), COMPUTED);
        let victim = Store::start(&setup, "victim", |spec| {
            (spec.folder, spec.hangs_in_write) = (Some(folder.path().into()), Some(write));
        });
        victim.serve(1);
        let _unanswered = victim.flush();
        eventually("it is in mid-write", || victim.process.logged(HANGING) == 1);
        victim.process.kill();

        let damage = StoreFolder::new(&folder).verify(drop).unwrap().damage;
        assert_eq!(Vec::from_iter(damage.iter().map(|it| it.record)), torn, "{damage:?}");
        let successor = start(&setup, folder.path());
        assert_eq!(successor.serve_and_save(0), FROM_DISK);
        assert!(successor.serve_and_save(1)[1] < TEXT_TOKENS);
        // For all that it knows, another server is in the middle of that write.
        assert_eq!(successor.count(metric::DISK_LOST_BLOCKS, None), 0);
        successor.reset();
        assert_eq!(successor.serve(1), FROM_DISK);
    }
}

#[test]
fn a_table_that_is_read_in_mid_write_loses_no_block() {
    // Half of the second entry, and all of it.
    for unwritten in [20, 40] {
        let folder = tempdir().unwrap();
        start(&setup("tcp", NEVER), folder.path()).serve_and_save(0);
        let path = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
        let file = File::options().read(true).write(true).open(path).unwrap();
        let (mut entry, offset, is_first) = (vec![0; unwritten], 4096 + 40, AtomicBool::new(true));
        file.read_exact_at(&mut entry, offset).unwrap();
        let mut disk = DiskConfig::new(folder.path(), ByteSize(1 << 30));
        disk.script = Some(Script(Arc::new(move |access, run| {
            let (Access::Read(bytes) | Access::Write(bytes)) = access;
            if bytes > 4096 && is_first.swap(false, Ordering::Relaxed) {
                file.write_all_at(&vec![0; unwritten], offset)?;
                return run(bytes).and_then(|()| file.write_all_at(&entry, offset));
            }
            run(bytes)
        })));
        let store = OffloadConnector::new(ByteSize(1 << 20)).disk(disk).load_timeout(NEVER);
        let mut host = testing::Host::start(&store, testing::Setup::dense(2)).unwrap();
        host.identify(&Fingerprint::new([("weights", "none")]).unwrap());
        assert_eq!(host.serve(testing::Prompt::new("request", 0..65)).loaded_tokens(), 64);
        assert_eq!(host.stat("offload", metric::DISK_LOST_BLOCKS), 0);
    }
}

/// A file system that only the processes of one namespace see.
struct Mount {
    setup: Setup,
    site: Arc<Site>,
    folder: TempDir,
}

impl Mount {
    fn new(options: &str) -> Self {
        let (site, folder) = (Network::default().site(), tempdir().unwrap());
        let mut setup = setup("tcp", NEVER);
        setup.site = Some(site.clone());
        let mount = Self { setup, site, folder };
        mount.mount(&format!("{options} store"));
        mount
    }

    fn mount(&self, options: &str) {
        self.site.run(&format!("mount {options} {:?}", self.folder.path()));
    }

    fn start(&self) -> Store {
        start(&self.setup, self.folder.path())
    }
}

#[track_caller]
fn assert_logged_once(store: &Store, text: &str) {
    store.process.kill();
    assert_eq!(store.process.logged(text), 1);
}

#[test]
#[ignore = "needs root"]
fn a_drive_that_is_smaller_than_the_budget_keeps_the_newest_prefixes() {
    let mount = Mount::new("-t tmpfs -o size=32m");
    let store = mount.start();
    // Each takes 1.6 MB.
    (0..40).for_each(|text| assert_eq!(store.serve_and_save(text), COMPUTED));
    store.reset();
    assert_eq!([39, 38, 0].map(|text| store.serve(text)), [FROM_DISK, FROM_DISK, COMPUTED]);
    assert!(store.count(metric::DISK_ERRORS, "full") > 1);
    assert_logged_once(&store, "reason=\"full\"");
}

#[test]
#[ignore = "needs root"]
fn a_drive_that_others_have_filled_is_used_once_it_has_room() {
    let mount = Mount::new("-t tmpfs -o size=32m");
    let ballast = mount.folder.path().join("ballast");
    mount.site.run(&format!("fallocate -l 32MiB {ballast:?}"));
    let store = mount.start();
    (0..3).for_each(|text| assert_eq!(store.serve_and_save(text), COMPUTED));
    assert_eq!(store.count(metric::DISK_SKIPPED_BLOCKS, None), 600);
    mount.site.run(&format!("rm {ballast:?}"));
    store.serve_and_save(3);
    store.reset();
    assert_eq!([3, 2].map(|text| store.serve(text)), [FROM_DISK, COMPUTED]);
    assert_logged_once(&store, "reason=\"full\"");
}

#[test]
#[ignore = "needs root"]
fn a_read_only_drive_is_still_read() {
    let mount = Mount::new("-t tmpfs -o size=32m");
    mount.start().serve_and_save(0);
    mount.mount("-o remount,ro");
    let store = mount.start();
    assert_eq!([1, 0, 2].map(|text| store.serve_and_save(text)), [COMPUTED, FROM_DISK, COMPUTED]);
    assert!(store.count(metric::DISK_ERRORS, "read_only") > 1);
    assert_logged_once(&store, "reason=\"read_only\"");
}

#[test]
#[ignore = "needs root"]
fn a_file_system_without_direct_io_is_a_fallback_that_can_be_forbidden() {
    let mut mount = Mount::new("-t ramfs");
    let store = mount.start();
    store.serve_and_save(0);
    store.reset();
    assert_eq!(store.serve(0), FROM_DISK);
    assert_eq!(store.count(telemetry::FALLBACKS, "direct_io"), 1);
    assert_logged_once(&store, "no direct I/O");

    mount.setup.config.allow_fallback = false;
    let store = mount.start();
    assert_eq!([0, 1].map(|text| store.serve_and_save(text)), [COMPUTED; 2]);
    let counts = [telemetry::FALLBACKS, metric::DISK_SAVED_BLOCKS].map(|it| store.count(it, None));
    assert_eq!(counts, [0, 0]);
    assert_logged_once(&store, "`allow_fallback`");
}

#[test]
#[ignore = "needs root"]
fn another_users_files_are_neither_read_nor_deleted_even_by_root() {
    let (setup, folder) = (setup("tcp", NEVER), tempdir().unwrap());
    start(&setup, folder.path()).serve_and_save(0);
    let files = || folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let theirs = Vec::from_iter(files());
    theirs.iter().for_each(|file| std::os::unix::fs::chown(file, Some(4242), None).unwrap());
    assert_eq!(start(&setup, folder.path()).serve_and_save(0), COMPUTED);
    assert!(StoreFolder::new(&folder).trim(0).unwrap() > 0);
    assert!(files().count() == theirs.len() && theirs.iter().all(|file| file.exists()));
}

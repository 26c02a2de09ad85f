//! The disk tier, on a drive that works.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use kvferry_connectors::testing::{Host, Prompt, Setup};
use kvferry_connectors::{DiskConfig, StoreFolder, metric};
use kvferry_engine::Fingerprint;
use kvferry_engine::config::ByteSize;
use kvferry_engine::layout::GroupKind;
use tempfile::tempdir;

use crate::support::labelled;
use crate::tiers::{
    BLOCK_BYTES, by_tier, bytes_in, disk, files, flush, hit, on_disk, start, store, text, weights,
};

#[test]
fn what_one_split_has_written_any_other_loads_after_a_restart() {
    for (setup, blocks) in [(Setup::dense as fn(u32) -> Setup, 10), (Setup::hybrid, 14)] {
        for writers in [1, 2, 4] {
            let folder = tempdir().unwrap();
            assert_eq!(hit(&mut on_disk(folder.path(), setup(writers)), text(0)), [0; 3]);
            for readers in [1, 2, 4] {
                let mut host = on_disk(folder.path(), setup(readers));
                assert_eq!(hit(&mut host, text(0)), [0, 160, 0], "{writers} to {readers}");
                assert_eq!(hit(&mut host, text(0)), [160, 0, 0]);
                assert_eq!(labelled(&host, metric::FETCHED_TOKENS, "disk"), 160);
                assert_eq!(host.stat("offload", metric::DISK_SAVED_BLOCKS), 0);
            }
            let contents = StoreFolder::new(folder.path()).verify(|_| {}).unwrap();
            assert!(contents.damage.is_empty() && contents.models[0].blocks >= blocks);
            assert_eq!(contents.models[0].pieces, writers.min(2) as usize, "replicas count once");
        }
    }
}

#[test]
fn a_window_that_was_kept_whole_serves_a_host_that_slides_it() {
    let (folder, window) = (tempdir().unwrap(), GroupKind::Window { tokens: 20 });
    let setup = |kind| Setup::new(2, &[(GroupKind::Full, 16), (kind, 16)]);
    hit(&mut on_disk(folder.path(), setup(GroupKind::Full)), text(0));
    assert_eq!(hit(&mut on_disk(folder.path(), setup(window)), 0..100), [0, 96, 0]);
}

#[test]
fn a_hit_runs_on_from_the_host_through_memory_to_the_disk() {
    let folder = tempdir().unwrap();
    let mut host = start(&store(12 * BLOCK_BYTES).disk(disk(folder.path())), Setup::dense(2));
    hit(&mut host, text(0));
    hit(&mut host, 5000..5000 + 6 * 16);
    let served = host.serve(Prompt::new("again", text(0)).having([32]));
    assert_eq!(by_tier(&served), [4 * 16, 4 * 16, 0]);
    flush(&mut host);
}

#[test]
fn a_prefix_that_is_larger_than_host_memory_loads_as_far_as_that_goes() {
    let folder = tempdir().unwrap();
    hit(&mut on_disk(folder.path(), Setup::dense(1)), text(0));
    let mut host = start(&store(4 * BLOCK_BYTES).disk(disk(folder.path())), Setup::dense(1));
    assert_eq!(hit(&mut host, text(0)), [0, 64, 0]);
}

#[test]
fn a_queue_that_is_larger_than_host_memory_takes_turns_and_twins_read_once() {
    let folder = tempdir().unwrap();
    let mut writer = on_disk(folder.path(), Setup::dense(1));
    (0..6).for_each(|number| _ = hit(&mut writer, text(number)));
    let mut host = start(&store(24 * BLOCK_BYTES).disk(disk(folder.path())), Setup::dense(2));
    let texts = [0, 0, 1, 2, 3, 4, 5];
    for (index, number) in texts.into_iter().enumerate() {
        host.submit(Prompt::new(index.to_string(), text(number)));
    }
    flush(&mut host);
    assert!((0..texts.len()).all(|id| host.served(&id.to_string()).loaded_tokens() == 160));
    assert_eq!(labelled(&host, metric::FETCHED_TOKENS, "disk"), 6 * 160);
}

/// vllm-project/vllm#49261 and #42695, and sgl-project/sglang#33268.
#[test]
fn blocks_are_known_by_what_computed_them_and_by_how_they_are_hashed() {
    let folder = tempdir().unwrap();
    let mut host = on_disk(folder.path(), Setup::dense(1));
    hit(&mut host, text(0));
    let fp8 = Fingerprint::new([("weights", "first"), ("cache_dtype", "fp8")]).unwrap();
    for (fingerprint, expected) in [(weights("second"), 0), (fp8, 0), (weights("first"), 160)] {
        host.change_weights();
        host.identify(&fingerprint);
        assert_eq!(hit(&mut host, text(0)), [0, expected, 0]);
    }
    let mut setup = Setup::dense(1);
    setup.instance.hashing = "another seed".into();
    assert_eq!(hit(&mut on_disk(folder.path(), setup), text(0)), [0; 3]);
    assert_eq!(StoreFolder::new(folder.path()).contents().unwrap().models.len(), 4);
}

/// vllm-project/vllm#42125.
#[test]
fn an_adapter_is_known_by_its_weights_although_the_hosts_hashes_are_equal() {
    let folder = tempdir().unwrap();
    let loaded = ["old", "new", "old"].map(|adapter| {
        let mut host = on_disk(folder.path(), Setup::dense(1));
        let facets = Fingerprint::new([("adapter", adapter)]).unwrap();
        let served = host.serve(Prompt::new("request", text(0)).with_facets(facets));
        flush(&mut host);
        served.loaded_tokens()
    });
    assert_eq!(loaded, [0, 0, 160]);
    assert_eq!(hit(&mut on_disk(folder.path(), Setup::dense(1)), text(0)), [0; 3]);
}

#[test]
fn a_host_with_no_fingerprint_since_its_start_or_its_reset_neither_writes_nor_reads() {
    let folder = tempdir().unwrap();
    let mut changed = on_disk(folder.path(), Setup::dense(1));
    hit(&mut changed, text(0));
    changed.change_weights();
    let unknown = Host::start(&store(1 << 20).disk(disk(folder.path())), Setup::dense(1)).unwrap();
    for mut host in [unknown, changed] {
        assert_eq!([0, 1, 1].map(|it| hit(&mut host, text(it))), [[0; 3], [0; 3], [160, 0, 0]]);
    }
    assert_eq!(StoreFolder::new(folder.path()).contents().unwrap().models[0].blocks, 10);
}

#[test]
fn an_idle_server_finds_what_another_has_just_written() {
    let folder = tempdir().unwrap();
    let mut hosts = [1, 2].map(|ranks| on_disk(folder.path(), Setup::hybrid(ranks)));
    for number in 0..6 {
        assert_eq!(hit(&mut hosts[number as usize % 2], text(number)), [0; 3]);
        assert_eq!(hit(&mut hosts[1 - number as usize % 2], text(number)), [0, 160, 0]);
    }
}

/// LMCache/LMCache#2517.
#[test]
fn servers_store_the_same_prompts_at_once_while_another_reads_and_evicts() {
    let folder = tempdir().unwrap();
    let serve = |ranks, size| {
        let config = DiskConfig::new(folder.path(), ByteSize(size));
        let mut host = start(&store(40 * BLOCK_BYTES).disk(config), Setup::dense(ranks));
        let loaded: u32 = (0..64).map(|index| hit(&mut host, text(index % 32))[1]).sum();
        assert_eq!(labelled(&host, metric::DISK_LOST_BLOCKS, "damaged"), 0);
        assert_eq!(["io", "full"].map(|it| labelled(&host, metric::DISK_ERRORS, it)), [0, 0]);
        loaded
    };
    let loaded: u32 = std::thread::scope(|scope| {
        let servers = [(1, 8 << 20), (2, 8 << 20), (1, 8 << 20), (2, 4 << 20)];
        let threads = servers.map(|(ranks, size)| scope.spawn(move || serve(ranks, size)));
        threads.map(|thread| thread.join().unwrap()).iter().sum()
    });
    assert!(loaded > 0);
    assert!(StoreFolder::new(folder.path()).verify(|_| {}).unwrap().damage.is_empty());
}

/// vllm-project/vllm#54779.
#[test]
fn the_budget_holds_across_restarts_and_only_the_stores_own_files_go() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("made/here");
    let others = ["notes.txt", "kv-1.kvf.bak", "kv-000000000000000G.KVF", "kv-+000000000000001.kv"];
    for (run, size) in [1 << 20, 1 << 20, 1 << 20, 1 << 20, 1 << 18].into_iter().enumerate() {
        let config = DiskConfig::new(&path, ByteSize(size));
        let mut host = start(&store(1 << 20).disk(config), Setup::dense(1));
        others.iter().for_each(|name| fs::write(path.join(name), "mine").unwrap());
        for number in run as u32 * 30..run as u32 * 30 + 30 {
            hit(&mut host, text(number));
            assert!(bytes_in(&path) <= size);
        }
        assert!(bytes_in(&path) > size / 4 * 3);
        assert_eq!(host.stat("offload", metric::DISK_BYTES), bytes_in(&path));
        assert!(labelled(&host, metric::DISK_LOST_BLOCKS, "evicted") > 0);
    }
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert!(mode(&path) == 0o700 && files(&path).iter().all(|file| mode(file) == 0o600));

    let store = StoreFolder::new(&path);
    assert!(store.trim(1 << 16).unwrap() > 0 && (1..=1 << 16).contains(&bytes_in(&path)));
    store.trim(0).unwrap();
    assert_eq!(path.read_dir().unwrap().count(), others.len());
}

#[test]
fn a_quiet_server_does_not_go_on_filling_a_file_that_a_busy_one_is_about_to_evict() {
    let folder = tempdir().unwrap();
    let store = store(1 << 20).disk(DiskConfig::new(folder.path(), ByteSize(2 << 20)));
    let [mut quiet, mut busy] = [(); 2].map(|()| start(&store, Setup::dense(1)));
    hit(&mut quiet, 900_000..900_017);
    let (first, mut texts) = (files(folder.path()).remove(0), 1..);
    while bytes_in(folder.path()) < 7 << 18 {
        hit(&mut busy, text(texts.next().unwrap()));
    }
    hit(&mut quiet, text(0));
    while first.exists() {
        hit(&mut busy, text(texts.next().unwrap()));
    }
    assert_eq!(hit(&mut busy, text(0)), [0, 160, 0]);
}

#[test]
fn a_prefix_that_stays_in_use_outlives_many_that_were_written_after_it() {
    let folder = tempdir().unwrap();
    let store = store(1 << 20).disk(DiskConfig::new(folder.path(), ByteSize(2 << 20)));
    let mut host = start(&store, Setup::dense(1));
    for number in 1..100 {
        hit(&mut host, text(number));
        hit(&mut host, text(0));
    }
    assert!(host.stat("offload", metric::DISK_SAVED_BLOCKS) < 1100);
    let mut host = start(&store, Setup::dense(1));
    assert_eq!([0, 1].map(|number| hit(&mut host, text(number))[1]), [160, 0]);
}

#[test]
fn a_disk_that_can_hold_nothing_is_refused_by_name() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("file");
    fs::write(&file, "").unwrap();
    for (config, expected) in [
        (DiskConfig::new(folder.path(), ByteSize(9000)), "`disk.size` cannot hold one block"),
        (disk(&file), "is not a folder"),
        (disk(&file.join("below")), "is not a folder"),
        (disk(Path::new("")), "`disk.path` is empty"),
    ] {
        let error = Host::start(&store(1 << 20).disk(config), Setup::dense(1)).err().unwrap();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

/// The files were written once, by two ranks, and are never written again.
#[test]
fn the_store_of_format_1_opens_whole() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/store-v1");
    let contents = StoreFolder::new(&stored).verify(|_| {}).unwrap();
    assert_eq!((contents.files, contents.models[0].blocks, contents.damage.len()), (4, 7, 0));
    for ranks in [1, 2] {
        let folder = tempdir().unwrap();
        for file in files(&stored) {
            fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
        }
        assert_eq!(hit(&mut on_disk(folder.path(), Setup::hybrid(ranks)), 0..33), [0, 32, 0]);
    }
}

//! What must hold over every one-sided transport.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use kvferry::model::{Arrangement, AxisOrder};
use kvferry::{Config, ErrorKind, Role};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::command::{Listener, Outcome, kvferry, kvferry_at};
use crate::rig::{Fabric, Instance, Remote, model_config};

/// Makes one `#[test]` of each case.
macro_rules! cases {
    ($fabric:expr) => {
        $crate::handoffs::cases!($fabric;
            unequal_ranks_and_layouts_get_the_right_bytes
            a_consumer_survives_producers_that_die_and_come_back
            nothing_lands_after_a_cancel_even_from_a_frozen_producer
            a_cache_that_is_remapped_between_two_pulls_is_read_anew
            a_hidden_library_is_an_error_or_a_counted_fallback
            the_command_hands_over_between_processes
            a_gpu_that_the_transport_cannot_reach_is_staged
            the_last_release_hands_over_to_this_build_and_back
        );
    };
    ($fabric:expr; $($case:ident)*) => {$(
        #[test]
        fn $case() {
            $crate::handoffs::$case(&$fabric);
        }
    )*};
}
pub(crate) use cases;

pub fn unequal_ranks_and_layouts_get_the_right_bytes(fabric: &Fabric) {
    let by_token = |tp| Arrangement::tp(tp).order(AxisOrder::Lbnh);
    for (prefill, decode) in [
        (by_token(1), by_token(4)),
        (by_token(2), by_token(1)),
        (Arrangement::tp(1), Arrangement::tp(2)),
        (Arrangement::tp(2), by_token(1)),
    ] {
        let [producer, consumer] =
            [prefill, decode].map(|each| Instance::start(&fabric.settings(), each, fabric.tokens));
        consumer.pull(&producer.offer(1), 1, fabric.name);
        producer.await_release();
    }
}

pub fn a_consumer_survives_producers_that_die_and_come_back(fabric: &Fabric) {
    let consumer = Instance::start(&fabric.settings(), Arrangement::tp(4), fabric.tokens);
    for round in 0..fabric.restarts {
        let mut producer = Remote::start(fabric);
        // Every other producer dies during its first handshake, and the others during a read.
        if round % 2 == 1 {
            consumer.pull(&producer.offer(round), round, fabric.name);
        }
        consumer.begin_pull(&producer.offer(1000 + round));
        sleep(Duration::from_micros(round * 60));
        drop(producer);
        for (rank, outcome) in consumer.outcomes().into_iter().enumerate() {
            match outcome.map_err(|error| error.kind()) {
                Ok(_) => consumer.check_rank(rank, 1000 + round),
                Err(ErrorKind::PeerLost | ErrorKind::Transport) => {}
                Err(kind) => panic!("round {round}: {kind:?}"),
            }
        }
    }
    consumer.pull(&Remote::start(fabric).offer(7), 7, fabric.name);
}

pub fn nothing_lands_after_a_cancel_even_from_a_frozen_producer(fabric: &Fabric) {
    const CANARY: u64 = 99;
    let consumer = Instance::start(&fabric.settings(), Arrangement::default(), fabric.tokens);
    let mut producer = Remote::start(fabric);
    consumer.pull(&producer.offer(1), 1, fabric.name);
    for delay_ms in [0, 2, 20] {
        let pulls = consumer.begin_pull(&producer.offer(2));
        sleep(Duration::from_millis(delay_ms));
        producer.signal("STOP");
        consumer.ranks[0].0.cancel(pulls[0]);
        match consumer.outcomes().remove(0) {
            Ok(_) => consumer.check(2),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Cancelled),
        }
        consumer.fill(CANARY);
        producer.signal("CONT");
        sleep(Duration::from_millis(200));
        consumer.check(CANARY);
    }
    consumer.pull(&producer.offer(3), 3, fabric.name);
}

#[allow(unsafe_code)]
pub fn a_cache_that_is_remapped_between_two_pulls_is_read_anew(fabric: &Fabric) {
    let [producer, consumer] = [(); 2]
        .map(|()| Instance::start(&fabric.settings(), Arrangement::default(), fabric.tokens));
    for seed in [1, 2] {
        consumer.pull(&producer.offer(seed), seed, fabric.name);
        producer.await_release();
        for (engine, cache) in producer.ranks.iter().chain(&consumer.ranks) {
            engine.deregister().unwrap();
            for region in cache.regions() {
                let (start, len) = (region.address() as *mut _, region.info().len as usize);
                // SAFETY: the region is a private mapping, which gets new pages at the same place.
                assert_eq!(unsafe { libc::madvise(start, len, libc::MADV_DONTNEED) }, 0);
            }
            engine.register(cache.clone()).unwrap();
        }
    }
}

pub fn a_hidden_library_is_an_error_or_a_counted_fallback(fabric: &Fabric) {
    let hidden = Fabric { options: json!({ "library": "/nowhere/lib.so" }), ..fabric.clone() };
    let refusal = Config::from_value(&hidden.settings()).unwrap().start(Role::Solo).err().unwrap();
    assert!(refusal.to_string().contains("/nowhere/lib.so"), "{refusal}");

    let settings = hidden.settings_with_tcp_behind();
    let [producer, consumer] = [(); 2].map(|()| Instance::start(&settings, Arrangement::tp(1), 16));
    consumer.pull(&producer.offer(1), 1, "tcp");
    assert_eq!(consumer.fallbacks_from(fabric.name), 1);
}

/// `kvferry bench` on the small model. It runs in the folder, which has its files.
pub fn bench(settings: &Value, tokens: u32) -> (std::process::Command, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("kvferry.json"), settings.to_string()).unwrap();
    std::fs::write(folder.path().join("config.json"), model_config().to_string()).unwrap();
    let mut command = kvferry(&["bench", "--config", "kvferry.json", "--model", "config.json"]);
    command.args(["--tokens", &tokens.to_string(), "--json"]).current_dir(&folder);
    (command, folder)
}

pub fn the_command_hands_over_between_processes(fabric: &Fabric) {
    let (mut bench, _folder) = bench(&fabric.settings(), fabric.tokens);
    let report = bench.args(["--rounds=1", "--prefill-tp", "1", "--decode-tp", "2"]).json();
    assert_eq!((&report["transport"], &report["verified"]), (&json!(fabric.name), &json!(true)));
}

fn library_path_with(driver: PathBuf) -> OsString {
    let mut folders = vec![driver];
    folders.extend(std::env::var_os("LD_LIBRARY_PATH").iter().flat_map(std::env::split_paths));
    std::env::join_paths(folders).unwrap()
}

pub fn a_gpu_that_the_transport_cannot_reach_is_staged(fabric: &Fabric) {
    let mut settings = fabric.settings();
    settings["allow_fallback"] = true.into();
    let (mut bench, _folder) = bench(&settings, 32);
    bench.env("LD_LIBRARY_PATH", library_path_with(kvferry_cuda_standin::library_dir()));
    let report = bench.args(["--rounds=1", "--memory", "cuda"]).json();
    assert_eq!((&report["transport"], &report["verified"]), (&json!(fabric.name), &json!(true)));
}

/// A build of the command, and the folder with its stand-in for the CUDA driver.
pub struct Release {
    program: PathBuf,
    driver: PathBuf,
}

impl Release {
    pub fn last() -> Self {
        let folder = std::env::var_os("KVFERRY_TEST_RELEASE").expect("the suite sets it");
        Self { program: Path::new(&folder).join("kvferry"), driver: folder.into() }
    }

    pub fn this() -> Self {
        let driver = kvferry_cuda_standin::library_dir();
        Self { program: kvferry(&[]).get_program().into(), driver }
    }

    pub fn bench(&self, fabric: &Fabric, memory: &str) -> (std::process::Command, TempDir) {
        let mut settings = fabric.settings();
        settings["allow_fallback"] = (memory == "cuda").into();
        let (template, folder) = bench(&settings, 32);
        let mut bench = kvferry_at(&self.program, &[]);
        bench.args(template.get_args()).args(["--memory", memory]).current_dir(&folder);
        bench.env("LD_LIBRARY_PATH", library_path_with(self.driver.clone()));
        (bench, folder)
    }
}

pub fn the_last_release_hands_over_to_this_build_and_back(fabric: &Fabric) {
    let (old, new) = (Release::last(), Release::this());
    for memory in ["host", "cuda"] {
        for (producer, consumer) in [(&old, &new), (&new, &old)] {
            let (mut producer, _folder) = producer.bench(fabric, memory);
            let (mut consumer, _folder) = consumer.bench(fabric, memory);
            let listener = Listener::of(&mut producer);
            let report = consumer.args(["--rounds=1", "--connect", &listener.address]).json();
            assert!(report["transport"] == fabric.name && report["verified"] == true, "{report}");
            assert_eq!(report["path"].to_string().contains("staged"), memory == "cuda", "{report}");
        }
    }
}

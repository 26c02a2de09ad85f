//! `cuda_ipc` on machines that are not as usual, and what it leaves behind.

use std::sync::Arc;

use kvferry_cuda::CudaIpc;
use kvferry_cuda_standin::{Gpu, Setting, install};
use kvferry_engine::memory::DeviceMemory;
use kvferry_engine::testing::conformance::{self, Pair, Subject};
use kvferry_engine::transport::{Caller, Read, TransportError, async_trait};
use kvferry_engine::{EngineConfig, Error};

use crate::any_gpu::endings::Consumer;
use crate::copies::reversed;
use crate::rig::*;
use crate::second_process::{Kind, SecondProcess};
use crate::{eventually, new_gpu, settle};

const BOTH: &[&str] = &["cuda_ipc", "tcp"];

fn strict() -> EngineConfig {
    let mut config = config();
    (config.transports, config.allow_fallback) = (vec!["cuda_ipc".into(), "tcp".into()], false);
    config
}

fn producer(kind: Kind, transports: &[&str], settings: &[Setting]) -> Arc<SecondProcess> {
    let producer = SecondProcess::start(0, settings.iter().map(|setting| setting.variable()));
    producer.start_engine(kind, transports, 1);
    producer
}

fn consumer(config: EngineConfig) -> (Gpu, Consumer) {
    let (gpu, device) = new_gpu();
    (gpu, Consumer::new(engine_with_ipc_and_tcp(config), &device))
}

fn fallbacks(consumer: &Consumer) -> u64 {
    consumer.engine.counter("kvferry_fallbacks_total", &[])
}

#[test]
fn every_kind_of_memory_is_read_without_a_fallback_and_unmapped_when_its_producer_dies() {
    for kind in [Kind::Ordinary, Kind::Descriptor, Kind::Fabric, Kind::NoHandle] {
        let imex = Setting::ImexChannel(true);
        let (producer, (gpu, consumer)) = (producer(kind, BOTH, &[imex]), consumer(strict()));
        gpu.set(imex);
        assert_eq!(consumer.pull_one(&producer, 1), "cuda_ipc", "{kind:?}");
        assert!(gpu.imported_mappings() > 0);
        producer.kill();
        eventually(|| gpu.imported_mappings() == 0);
    }
}

#[test]
fn a_pull_takes_one_launch_and_fewer_than_ten_driver_calls() {
    let (producer, (gpu, consumer)) = (producer(Kind::Ordinary, BOTH, &[]), consumer(strict()));
    consumer.pull_one(&producer, 1);
    settle(gpu);
    let before = (gpu.calls("cu"), gpu.calls("cuLaunchKernel"));
    consumer.start_pulls(&producer, 1..2);
    consumer.pulled().unwrap();
    assert!(gpu.calls("cu") - before.0 < 10);
    assert_eq!(gpu.calls("cuLaunchKernel") - before.1, 1);
}

/// Starts a pull, and returns when its launch is queued on a GPU that runs nothing.
fn launch_and_pause(producer: &SecondProcess, gpu: Gpu, consumer: &Consumer) {
    consumer.pull_one(producer, 1);
    let launches = gpu.calls("cuLaunchKernel");
    gpu.pause(true);
    consumer.start_pulls(producer, 1..2);
    eventually(|| gpu.calls("cuLaunchKernel") > launches);
}

#[test]
fn a_dead_producers_memory_stays_mapped_until_the_last_launch_has_run() {
    for kind in [Kind::Ordinary, Kind::Descriptor] {
        let (producer, (gpu, consumer)) = (producer(kind, BOTH, &[]), consumer(strict()));
        launch_and_pause(&producer, gpu, &consumer);
        let mappings = gpu.imported_mappings();
        producer.kill();
        assert_eq!(pulled_within(&consumer.engine, 5 * A_WHILE), None);
        assert_eq!(gpu.imported_mappings(), mappings);
        gpu.pause(false);
        consumer.pulled().unwrap_err();
        eventually(|| gpu.imported_mappings() == 0);
        assert_eq!(consumer.right_requests(1), 2);
    }
}

#[test]
fn a_launch_keeps_its_mapping_when_its_connection_is_dropped() {
    let (gpu, device) = new_gpu();
    let subject = Subject::new(CudaIpc).allocator(move |bytes| device.allocate(bytes).unwrap());
    let subject = subject.producer(SecondProcess::start(0, []).subject(Kind::Ordinary));
    subject.run(async {
        let (pair, transfer) = (Pair::start(&subject, &[4096]).await, reversed(4, 1024));
        let expected = pair.expected_after(std::slice::from_ref(&transfer));
        let (read, mut fence) = Read::new(pair.link.grant, transfer);
        let launches = gpu.calls("cuLaunchKernel");
        gpu.pause(true);
        tokio::select! {
            _ = pair.link.connection.read(read) => unreachable!("the GPU runs nothing"),
            () = conformance::eventually("it launches", || gpu.calls("cuLaunchKernel") > launches) => {}
        }
        let mappings = gpu.imported_mappings();
        drop(pair.link);
        std::thread::sleep(5 * A_WHILE);
        let left = gpu.imported_mappings();
        gpu.pause(false);
        assert_eq!(left, mappings);
        fence.wait().await;
        pair.consumer.assert_holds(&expected, "after the launch");
    });
    eventually(|| gpu.imported_mappings() == 0);
}

#[test]
fn deregistration_waits_until_the_consumer_has_unmapped() {
    let (producer, (gpu, consumer)) = (producer(Kind::Ordinary, BOTH, &[]), consumer(strict()));
    launch_and_pause(&producer, gpu, &consumer);
    std::thread::scope(|scope| {
        let deregistration = scope.spawn(|| producer.deregister_and_free());
        std::thread::sleep(5 * A_WHILE);
        let has_waited = !deregistration.is_finished();
        gpu.pause(false);
        deregistration.join().unwrap();
        assert!(has_waited && gpu.imported_mappings() == 0);
    });
    consumer.pulled().unwrap_err();
    assert_eq!(consumer.right_requests(1), 2);
}

#[test]
fn a_frozen_consumer_fails_each_deregistration_and_not_the_producers_engine() {
    let mut impatient = strict();
    impatient.fence_timeout = 2 * A_WHILE;
    let producer = Side::new(engine_with_ipc_and_tcp(impatient), Memory::Gpu, Order::HeadMajor);
    let frozen = SecondProcess::start(0, [gpus_up_to(producer.gpu)]);
    frozen.start_engine(Kind::Ordinary, BOTH, 1);
    frozen.pull(&producer.offer(&OFFERED, 1), &WANTED);
    frozen.freeze();
    for _ in 0..2 {
        assert_says(producer.engine.deregister().unwrap_err(), "frozen peer");
    }

    producer.engine.register(producer.cache.clone()).unwrap();
    let healthy = Side::new(engine_with_ipc_and_tcp(strict()), Memory::Gpu, Order::HeadMajor);
    assert_eq!(healthy.pull(&producer.offer(&OFFERED, 2), &WANTED).unwrap(), "cuda_ipc");
    assert!(holds(&healthy.cache, &WANTED, 2));
    assert_says(producer.engine.deregister().unwrap_err(), "frozen peer");
    frozen.kill();
    crate::eventually(|| producer.engine.deregister().is_ok());
}

fn gpus_up_to(gpu: Gpu) -> (String, String) {
    let [gpus, _] = gpu.variables();
    gpus
}

#[test]
fn an_export_that_the_driver_refuses_is_staged_as_a_fallback_that_can_be_forbidden() {
    const NOT_SUPPORTED: u32 = 801;
    let (gpu, device) = new_gpu();
    let cache =
        cache(layout(Order::HeadMajor, POOL_BLOCKS), || device.allocate(REGION_BYTES).unwrap());
    gpu.fail("cuIpcGetMemHandle", 0, NOT_SUPPORTED);
    assert_says(
        engine_with_ipc_and_tcp(strict()).register(cache.clone()).unwrap_err(),
        "cuIpcGetMemHandle",
    );
    gpu.fail("cuIpcGetMemHandle", 0, NOT_SUPPORTED);
    let lenient = engine_with_ipc_and_tcp(config());
    lenient.register(cache).unwrap();
    assert_eq!(lenient.counter("kvferry_fallbacks_total", &[("transport", "cuda_ipc")]), 1);
}

/// Mooncake#3678.
#[test]
fn a_producer_on_its_device_3_is_read_by_a_process_that_sees_one_device() {
    crate::loading::passes_with(&[("CUDA_VISIBLE_DEVICES", "1")], || {
        let standin = install();
        let device = kvferry_cuda::Device::open(0).unwrap();
        assert_eq!(kvferry_cuda::probe().unwrap().devices.len(), 1);
        device.bind_thread().unwrap();
        for (seed, kind) in [(1, Kind::Ordinary), (3, Kind::Descriptor)] {
            let all = ("CUDA_VISIBLE_DEVICES".into(), "0,1,2,3".into());
            let producer = SecondProcess::start(3, [all]);
            producer.start_engine(kind, BOTH, seed);
            let consumer = Consumer::new(engine_with_ipc_and_tcp(strict()), &device);
            assert_eq!(consumer.pull_one(&producer, seed), "cuda_ipc");
        }
        assert_eq!(standin.current_gpu(), Some(0));
    });
}

/// Checks that the pull goes over `tcp` as one counted fallback, and returns why it had to.
fn falls_back(producer: &SecondProcess, spoil: impl Fn(Gpu)) -> Error {
    let (gpu, lenient) = consumer(config());
    spoil(gpu);
    assert_eq!(lenient.pull_one(producer, 1), "tcp");
    assert_eq!(lenient.engine.counter("kvferry_fallbacks_total", &[("transport", "cuda_ipc")]), 1);
    eventually(|| gpu.imported_mappings() == 0);

    let (gpu, strict) = consumer(strict());
    spoil(gpu);
    strict.start_pulls(producer, 0..1);
    let error = strict.pulled().unwrap_err();
    assert_eq!(strict.right_requests(1), 0);
    error
}

#[track_caller]
fn assert_says(error: impl ToString, words: &str) {
    assert!(error.to_string().contains(words), "{}", error.to_string());
}

#[test]
fn a_mapping_that_holds_other_bytes_is_found_by_the_probe() {
    for kind in [Kind::Ordinary, Kind::Descriptor] {
        let error =
            falls_back(&producer(kind, BOTH, &[]), |gpu| gpu.set(Setting::WrongImports(true)));
        assert_says(error, "has wrong bytes");
    }
}

#[test]
fn gpus_without_peer_access_fall_back_by_name() {
    let parted = |gpu: Gpu| gpu.set(Setting::NoPeerAccess(gpu.number(), 0));
    assert_says(falls_back(&producer(Kind::Ordinary, BOTH, &[]), parted), "no peer access");
}

#[test]
fn a_config_that_forbids_fallbacks_and_does_not_name_it_works_where_it_does_not() {
    let mut config = strict();
    config.transports.clear();
    let (producer, (gpu, consumer)) = (producer(Kind::Ordinary, BOTH, &[]), consumer(config));
    gpu.set(Setting::NoPeerAccess(gpu.number(), 0));
    assert_eq!((consumer.pull_one(&producer, 1).as_str(), fallbacks(&consumer)), ("tcp", 1));
}

#[test]
fn another_pid_namespace_stops_legacy_handles_but_not_descriptors() {
    let apart = [Setting::PidNamespace(7)];
    let error = falls_back(&producer(Kind::Ordinary, BOTH, &apart), |_| {});
    assert_says(error, "cuIpcOpenMemHandle");
    assert_eq!(
        consumer(strict()).1.pull_one(&producer(Kind::Descriptor, BOTH, &apart), 1),
        "cuda_ipc"
    );
}

#[test]
fn processes_that_share_no_folder_are_told_which_to_share() {
    let folder = tempfile::tempdir().unwrap();
    let mut config = strict();
    config.transport.insert("cuda_ipc".into(), serde_json::json!({ "socket_dir": folder.path() }));
    let (producer, (_, consumer)) = (producer(Kind::Ordinary, BOTH, &[]), consumer(config));
    consumer.start_pulls(&producer, 0..1);
    assert_says(consumer.pulled().unwrap_err(), "transport.cuda_ipc.socket_dir");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_producer_without_the_transport_is_no_fallback() {
    let producer = producer(Kind::Ordinary, &["tcp"], &[]);
    for config in [config(), strict()] {
        let (_, consumer) = consumer(config);
        assert_eq!((consumer.pull_one(&producer, 1).as_str(), fallbacks(&consumer)), ("tcp", 0));
    }
}

#[test]
fn a_host_cache_at_either_end_is_no_fallback() {
    for memories in [[Memory::Host, Memory::Gpu], [Memory::Gpu, Memory::Host], [Memory::Host; 2]] {
        let [producer, consumer] =
            memories.map(|it| Side::new(engine_with_ipc_and_tcp(strict()), it, Order::HeadMajor));
        assert_eq!(consumer.pull(&producer.offer(&OFFERED, 1), &WANTED).unwrap(), "tcp");
        assert_eq!((producer.fallbacks(), consumer.fallbacks()), (0, 0));
    }
}

/// Why a consumer does not connect to a second process, when `tamper` has changed what it hears.
fn refusal(
    kind: Kind,
    tamper: impl Fn(&mut kvferry_engine::transport::Producer),
) -> TransportError {
    let (gpu, device) = new_gpu();
    let subject = Subject::new(CudaIpc).allocator(move |bytes| device.allocate(bytes).unwrap());
    let producer = conformance::Side::start(&SecondProcess::start(0, []).subject(kind), &[4096], 1);
    let consumer = conformance::Side::start(&subject, &[4096], 2);
    let (_service, mut described) = producer.serve();
    tamper(&mut described);
    let refusal = subject.run(consumer.endpoint.connect(described)).err().unwrap();
    eventually(|| gpu.imported_mappings() == 0);
    refusal
}

#[test]
fn a_region_that_is_claimed_to_be_longer_than_its_mapping_is_refused() {
    for kind in [Kind::Ordinary, Kind::Descriptor] {
        for len in [(2 << 20) + 1, u64::MAX] {
            assert_says(refusal(kind, |it| it.regions[0].len = len), "but the driver has mapped");
        }
    }
}

/// Changes the boot id in the producer's answers.
struct Elsewhere(Arc<dyn Caller>);

#[async_trait]
impl Caller for Elsewhere {
    async fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, TransportError> {
        let boot_id = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap();
        let mut answer = self.0.call(request).await?;
        let at = answer.windows(boot_id.len()).position(|bytes| bytes == boot_id).unwrap();
        answer[at] = b'z';
        Ok(answer)
    }
}

#[test]
fn it_does_not_apply_towards_another_node() {
    let refusal =
        refusal(Kind::Ordinary, |it| it.service = Arc::new(Elsewhere(it.service.clone())));
    assert_eq!(refusal, TransportError::not_applicable("the producer is on another node"));
}

#[test]
fn a_graph_that_the_host_is_capturing_survives_registration_a_pull_and_deregistration() {
    let (producer, (gpu, device)) = (producer(Kind::Ordinary, BOTH, &[]), new_gpu());
    let capture = gpu.begin_capture();
    let consumer = Consumer::new(engine_with_ipc_and_tcp(strict()), &device);
    consumer.pull_one(&producer, 1);
    // SAFETY: 0 is the default stream.
    unsafe { device.record_event(0) }.unwrap().is_complete().unwrap();
    consumer.engine.deregister().unwrap();
    eventually(|| gpu.imported_mappings() == 0);
    assert!(!capture.is_broken());
}

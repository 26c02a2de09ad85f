//! The transport on stand-ins for libucp and for the CUDA driver. These need nothing installed.

mod standin;

use std::path::Path;
use std::time::Duration;

use kvferry_cuda_standin::Setting;
use kvferry_engine::memory::Region;
use kvferry_engine::testing::conformance::{Pair, Side, Subject, contiguous, eventually};
use kvferry_engine::transfer::{Axis, Ends, Shape};
use kvferry_engine::transport::{Context, Fence, Read, TransportError, TransportFactory};
use kvferry_ucx::Ucx;
use serde_json::json;
use standin::{StandIn, new_gpu};
use tokio::time::{sleep, timeout};

const CUDA_IPC: &str = "zero-copy cuda_ipc/cuda";
const EMULATION: &str = "software emulation tcp/lo";
const BYTES: u64 = 64 << 10;

mod on_a_gpu {
    kvferry_engine::conformance!(super::StandIn::new(super::CUDA_IPC).on_a_gpu(false));
}

mod packed {
    kvferry_engine::conformance!(super::StandIn::new(super::CUDA_IPC).packing(super::new_gpu()));
}

#[test]
fn small_pieces_of_a_gpus_cache_are_packed_and_cost_one_get_for_each_slot() {
    let (ucx, gpu) = (StandIn::new(CUDA_IPC), new_gpu());
    let subject = ucx.packing(gpu);
    subject.run(async {
        let pair = Pair::start(&subject, &[2 << 20]).await;
        let path = pair.link.connection.path();
        assert_eq!(path.as_deref(), Some("cuda_ipc/cuda, small pieces packed"));
        let mut pieces = contiguous(0, 0, 0);
        let inner = Axis { count: 64, stride: Ends { source: 32 << 10, target: 16 << 10 } };
        pieces.batches[0].shape = Shape { outer: Axis::ONCE, inner, run_bytes: 8 << 10 };
        let gets_before = ucx.gets();
        pair.read_and_check(&pieces, "packed").await;
        assert_eq!(ucx.gets() - gets_before, 4);
        pair.close().await;
    });
}

#[test]
fn a_read_into_a_gpu_that_does_not_order_a_cards_writes_succeeds_only_after_a_flush() {
    const FLUSH: &str = "cuFlushGPUDirectRDMAWrites";
    let (ucx, gpu) = (StandIn::new("zero-copy rc_mlx5/mlx5_0:1"), new_gpu());
    gpu.set(Setting::RdmaOrdering(0));
    let subject = ucx.packing(gpu);
    subject.run(async {
        let (pair, all) = (Pair::start(&subject, &[2 << 20]).await, contiguous(0, 0, 2 << 20));
        pair.read_and_check(&all, "in two steps").await;
        assert_eq!(gpu.calls(FLUSH), 1);
        gpu.fail(FLUSH, 0, 1);
        let error = pair.link.read(&all).await.unwrap_err();
        assert!(error.to_string().contains(FLUSH), "{error}");
        pair.close().await;
    });
}

#[test]
fn device_regions_are_mapped_and_read_as_cuda_memory_with_a_context_current() {
    let ucx = StandIn::new(CUDA_IPC);
    let subject = ucx.on_a_gpu(false);
    subject.run(async {
        let pair = Pair::start(&subject, &[BYTES]).await;
        assert_eq!(pair.link.connection.path().as_deref(), Some("cuda_ipc/cuda"));
        pair.read_and_check(&contiguous(0, 0, BYTES), "between GPUs").await;
        pair.close().await;
    });
    let record = ucx.take_record();
    let calls = |suffix| record.lines().filter_map(move |line| line.strip_suffix(suffix));
    let expected = [
        "allocate cuda",
        "cleanup",
        "close an endpoint",
        "create a worker",
        "create an endpoint",
        "destroy a worker",
        "end a get",
        "get into cuda from cuda",
        "init",
        "map cuda",
        "pack a key",
        "unmap cuda",
        "unpack a key",
    ];
    assert_eq!(calls(" with a context").collect::<Vec<_>>(), expected);
    // Starting the transport only lists UCX's lanes, before any GPU is known.
    assert!(
        calls(" without a context").all(|call| ["init", "cleanup"].contains(&call)),
        "{record}"
    );
    assert!(record.contains("set RCACHE_ENABLE=n"), "{record}");
}

#[test]
fn cuda_ipc_does_not_put_ucx_before_verbs() {
    let can = StandIn::new(CUDA_IPC).on_a_gpu(false).start().unwrap().capabilities();
    assert!(can.device_memory && !can.device_links);
}

#[test]
fn a_cache_with_no_peer_costs_no_worker_and_an_elastic_one_is_never_mapped() {
    let ucx = StandIn::new(CUDA_IPC);
    let subject = ucx.on_the_host(false);
    subject.run(async {
        let side = Side::start(&subject, &[BYTES], 1);
        let elastic = [Region::allocate(BYTES).unwrap().elastic()];
        let refusal = side.transport.register(&elastic).err().unwrap();
        assert!(refusal.to_string().contains("elastic"), "{refusal}");
        side.close().await;
    });
    let record = ucx.take_record();
    assert!(record.contains("map host") && !record.contains("worker"), "{record}");
}

#[test]
fn a_drop_to_emulation_refuses_the_connection_and_names_the_path() {
    let ucx = StandIn::new(EMULATION);
    for subject in [ucx.on_the_host(false), ucx.on_a_gpu(false), ucx.on_a_gpu(true)] {
        subject.run(async {
            let [producer, consumer] = [1, 2].map(|seed| Side::start(&subject, &[BYTES], seed));
            let (service, described) = producer.serve();
            let Err(TransportError::Unusable(reason)) = consumer.endpoint.connect(described).await
            else {
                panic!("the engine must fall back");
            };
            assert!(reason.contains("emulated over tcp/lo"), "{reason}");
            drop(service);
            consumer.close().await;
            producer.close().await;
        });
    }
}

/// Starts a read, and cancels it once its get is under way and will stay so.
async fn cancel_a_stuck_read(ucx: &StandIn, pair: &Pair) -> Fence {
    ucx.hold_gets(true);
    ucx.take_record();
    let (read, fence) = Read::new(pair.link.grant, contiguous(0, 0, BYTES));
    tokio::select! {
        ended = pair.link.connection.read(read) => panic!("the read ended: {ended:?}"),
        () = eventually("a get starts", || ucx.take_record().contains("get into")) => fence,
    }
}

#[test]
fn a_get_that_may_never_end_is_staged_so_that_it_can_be_abandoned() {
    for (protocol, allow_emulation) in [(EMULATION, true), ("zero-copy unheard_of/card0", false)] {
        let ucx = StandIn::new(protocol);
        let subject = ucx.on_the_host(allow_emulation);
        subject.run(async {
            let pair = Pair::start(&subject, &[BYTES]).await;
            let canaries = pair.consumer.snapshot();
            cancel_a_stuck_read(&ucx, &pair).await.wait().await;
            ucx.hold_gets(false);
            eventually("the get ends", || ucx.take_record().contains("end a get")).await;
            sleep(Duration::from_millis(50)).await;
            pair.consumer.assert_holds(&canaries, protocol);
            pair.read_and_check(&contiguous(1, 0, BYTES - 1), "after the late get").await;

            cancel_a_stuck_read(&ucx, &pair).await.wait().await;
            pair.close().await;
        });
    }
}

#[test]
fn a_get_into_the_callers_blocks_keeps_the_fence_until_it_has_ended() {
    let ucx = StandIn::new(CUDA_IPC);
    let subject = ucx.on_a_gpu(false);
    subject.run(async {
        let pair = Pair::start(&subject, &[BYTES]).await;
        let mut fence = cancel_a_stuck_read(&ucx, &pair).await;
        let Pair { link, producer, consumer } = pair;
        drop(link);
        assert!(timeout(Duration::from_millis(200), fence.wait()).await.is_err());
        ucx.hold_gets(false);
        fence.wait().await;
        consumer.close().await;
        producer.close().await;
    });
}

#[test]
fn no_endpoint_is_closed_under_the_cuda_ipc_get_of_another() {
    let ucx = StandIn::new(CUDA_IPC);
    let subject = ucx.on_a_gpu(false);
    subject.run(async {
        let pair = Pair::start(&subject, &[BYTES]).await;
        let sibling = pair.consumer.connect(&pair.producer).await;
        let neighbour = Pair::start(&subject, &[BYTES]).await;
        let mut fence = cancel_a_stuck_read(&ucx, &pair).await;
        drop(sibling);
        let release = async {
            sleep(Duration::from_millis(200)).await;
            let record = ucx.take_record();
            ucx.hold_gets(false);
            assert!(!record.contains("close") && !record.contains("destroy"), "{record}");
        };
        tokio::join!(neighbour.close(), release);
        fence.wait().await;
        pair.read_and_check(&contiguous(0, 0, BYTES), "after the others have closed").await;
        pair.close().await;
    });
}

#[test]
fn a_probe_that_never_ends_holds_up_no_other_peer_for_good() {
    let ucx = StandIn::new(CUDA_IPC);
    let subject = ucx.on_a_gpu(false);
    subject.run(async {
        let pair = Pair::start(&subject, &[BYTES]).await;
        let neighbour = Pair::start(&subject, &[BYTES]).await;
        ucx.hold_gets(true);
        ucx.take_record();
        tokio::select! {
            _ = pair.consumer.connect(&pair.producer) => panic!("the probe ended"),
            () = async {
                eventually("the probe starts", || ucx.take_record().contains("get into")).await;
                neighbour.close().await;
            } => ucx.hold_gets(false),
        }
        pair.read_and_check(&contiguous(0, 0, BYTES), "after the probe").await;
        pair.close().await;
    });
}

#[test]
fn the_default_list_loads_ucx_only_beside_a_gpu_or_an_rdma_card() {
    let mut context = Context::default();
    (context.named, context.options) = (false, json!({ "library": "/nowhere/libucp.so.0" }));
    let reason = Ucx.start(context).err().unwrap().to_string();
    let is_bare = ["/dev/nvidiactl", "/dev/dxg", "/dev/infiniband"]
        .map(Path::new)
        .iter()
        .all(|path| !path.exists());
    assert!(reason.contains(if is_bare { "names it" } else { "cannot load" }), "{reason}");
}

#[test]
fn under_encrypt_it_starts_only_with_its_tcp_lane_off() {
    let ucx = StandIn::new(CUDA_IPC);
    assert!(ucx.on_the_host(false).encrypted().start().is_ok());
    let reason = ucx.on_the_host(true).encrypted().start().err().unwrap().to_string();
    assert!(reason.contains("`tcp` lane would carry payload in the clear"), "{reason}");
}

#[test]
fn a_missing_or_wrong_library_is_a_named_reason() {
    for (library, advice) in [("/nowhere/libucp.so.0", "install"), ("libc.so.6", "or later")] {
        let started = Subject::new(Ucx).options(json!({ "library": library })).start();
        let Err(TransportError::Unusable(reason)) = started else {
            panic!("{library} must leave the engine its other transports");
        };
        assert!(reason.contains(library) && reason.contains(advice), "{reason}");
    }
}

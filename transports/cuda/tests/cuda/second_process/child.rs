//! What runs in the child.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use kvferry_cuda::{CudaIpc, Device, HandleKind};
use kvferry_engine::Engine;
use kvferry_engine::memory::{Cache, Region};
use kvferry_engine::testing::conformance::TestGrants;
use kvferry_engine::transport::{Context, Endpoint, TransportFactory};

use super::{Kind, Order, receive, send};
use crate::any_gpu::endings::Consumer;
use crate::rig::{self, BLOCK_BYTES};
use crate::{PATIENCE, choose_driver, noise};

pub(super) fn serve(device: u32) -> ! {
    choose_driver();
    let device = Device::open(device).unwrap();
    let socket = &mut UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let transport = CudaIpc.start(Context::default()).unwrap();
    let mut allocations = HashMap::new();
    let mut endpoints = Vec::<(Option<Arc<dyn Endpoint>>, Weak<()>)>::new();
    let mut running: Option<(Engine, Option<Cache>)> = None;

    while let Ok(order) = receive(socket) {
        match order {
            Order::Allocate { kind, bytes } => {
                let region = allocate(&device, kind, bytes);
                let address = region.address();
                allocations.insert(address, region);
                send(socket, &address)
            }
            Order::Write { address, bytes } => {
                // SAFETY: the parent names only memory that it has not freed.
                let region = unsafe { device.borrow(address, bytes.len() as u64, ()) };
                region.write(0, &bytes).unwrap();
                send(socket, &())
            }
            Order::Free { address } => send(socket, &allocations.remove(&address).is_some()),
            Order::Register(ranges) => {
                let owner = Arc::new(());
                // SAFETY: the parent frees the memory only once `owner` has been dropped.
                let borrow = |(address, len)| unsafe { device.borrow(address, len, owner.clone()) };
                let endpoint = transport.register(&Vec::from_iter(ranges.into_iter().map(borrow)));
                endpoints.push((Some(endpoint.unwrap()), Arc::downgrade(&owner)));
                send(socket, &(endpoints.len() - 1))
            }
            Order::Answer { endpoint, request } => {
                let endpoint = endpoints[endpoint].0.as_ref().unwrap();
                let service = endpoint.serve(Arc::new(TestGrants::default())).unwrap();
                send(socket, &runtime.block_on(service.answer(request)))
            }
            Order::Deregister { endpoint } => {
                let (endpoint, owner) = &mut endpoints[endpoint];
                *endpoint = None;
                send(socket, &(owner.strong_count() == 0))
            }
            Order::StartEngine { kind, transports, seed } => {
                running = Some(start_engine(&device, kind, transports, seed));
                send(socket, &())
            }
            Order::Offer(blocks) => {
                let (engine, _) = running.as_ref().unwrap();
                send(socket, &engine.offer(rig::offer(&blocks)).unwrap().to_string())
            }
            Order::Pull(ticket, blocks) => {
                let (engine, _) = running.as_ref().unwrap();
                engine.pull(rig::pull(engine, &ticket.parse().unwrap(), &blocks)).unwrap();
                assert_eq!(rig::pulled_within(engine, PATIENCE), Some(Ok("cuda_ipc".into())));
                send(socket, &())
            }
            Order::DeregisterAndFree => {
                let (engine, cache) = running.as_mut().unwrap();
                engine.deregister().unwrap();
                for region in cache.take().unwrap().regions() {
                    region.write(0, &vec![0; region.info().len as usize]).unwrap();
                }
                send(socket, &())
            }
        }
        .unwrap();
    }
    std::process::exit(0)
}

fn allocate(device: &Arc<Device>, kind: Kind, bytes: u64) -> Region {
    let in_pieces = |handle| device.allocate_virtual(bytes, 2 << 20, handle);
    let region = match kind {
        Kind::Ordinary => device.allocate(bytes),
        Kind::Descriptor => in_pieces(Some(HandleKind::Descriptor)),
        Kind::Fabric => in_pieces(Some(HandleKind::Fabric)),
        Kind::NoHandle => in_pieces(None),
    };
    region.unwrap()
}

fn start_engine(
    device: &Arc<Device>,
    kind: Kind,
    transports: Vec<String>,
    seed: u64,
) -> (Engine, Option<Cache>) {
    let bytes = u64::from(Consumer::BLOCKS) * BLOCK_BYTES;
    let layout = rig::layout(rig::Order::HeadMajor, Consumer::BLOCKS);
    let cache = rig::cache(layout, || allocate(device, kind, bytes));
    for (seed, region) in (seed..).zip(cache.regions()) {
        region.write(0, &noise(seed, bytes)).unwrap();
    }
    let mut config = rig::config();
    config.transports = transports;
    let engine = rig::engine_with_ipc_and_tcp(config);
    engine.register(cache.clone()).unwrap();
    (engine, Some(cache))
}

//! Starts a connector stack without the `kvferry` crate, and so without its command line, its
//! metrics endpoint, its model presets, or any transport but the two named here.
//!
//! Run it with `cargo run -p kvferry-embedded`. `examples/host.rs` goes on to serve requests.

use kvferry_connectors::{ConnectorRegistry, Instance, StackConfig};
use kvferry_engine::layout::{Group, GroupKind, Layout, Part, Span, Strides};
use kvferry_engine::memory::{Cache, Region};
use kvferry_engine::transport::{AllocatorGuard, TransportRegistry};

const POOL_BLOCKS: u32 = 64;
const BLOCK_TOKENS: u32 = 16;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let transports = TransportRegistry::default().with(kvferry_verbs::Verbs).with(kvferry_tcp::Tcp);
    let config = StackConfig::from_value(&serde_json::json!({
        "connectors": [{ "kind": "offload", "size": "1MiB" }, { "kind": "transfer" }],
    }))?;
    let stack = ConnectorRegistry::new(transports).build(&config)?;

    // RDMA pins the cache, so PyTorch must not be set to remap it.
    let name = format!("connector `{}`", stack.name());
    AllocatorGuard::from_env().part(&name, stack.pins_memory()).check()?;

    let strides = Strides { block: BLOCK_TOKENS.into(), token: 1, ..Strides::default() };
    let part = Part::new("layer0", "u8", Span::whole(1), Span::whole(1), strides);
    let group = Group::new(GroupKind::Full, BLOCK_TOKENS, POOL_BLOCKS, vec![part]);
    let memory = Region::allocate((POOL_BLOCKS * BLOCK_TOKENS).into())?;
    let cache = Cache::new(Layout::new("toy", vec![group]), vec![memory])?;

    let instance = Instance::of(cache.layout(), 1);
    let (mut scheduler, mut worker) = (stack.scheduler(&instance)?, stack.worker(&instance, 0)?);
    scheduler.absorb(&worker.register(cache)?)?;
    println!("{name} is ready");
    Ok(())
}

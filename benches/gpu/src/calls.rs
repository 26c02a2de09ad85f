//! What a pull, a save and a load cost the host, counted on the stand-in driver.

use std::time::Duration;

use anyhow::{Context, bail};
use kvferry::cli::Workload;
use kvferry::cuda::Device;
use kvferry::{Digest, Engine, EngineConfig, Event, Offer, Pull};
use kvferry_cuda_standin::install;
use rustix::time::{ClockId, clock_gettime};

use crate::median;
use crate::offload::Host;
use crate::pool::Pool;

pub fn report(workloads: impl Iterator<Item = Workload>, rounds: u32) -> anyhow::Result<()> {
    install();
    println!("| Workload | Way | Driver calls | Launches | Host µs |\n|---|---|--:|--:|--:|");
    for workload in workloads {
        let name = serde_json::to_value(workload)?;
        let print = |way: &str, cost: &[u64], has_time: bool| {
            let time = if has_time { cost[2].to_string() } else { String::new() };
            println!(
                "| `{}` | {way} | {} | {} | {time} |",
                name.as_str().unwrap_or("?"),
                cost[0],
                cost[1]
            );
        };
        print("`cuda_ipc`", &pull_cost(workload, rounds)?, true);
        // Their wait polls, so their time says nothing.
        let [save, load] = offload_costs(workload, rounds)?;
        print("Save", &save, false);
        print("Load", &load, false);
    }
    Ok(())
}

/// The driver calls and launches of the whole process during `work`, and the microseconds of
/// processor time that it has spent outside the driver.
fn cost(work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<[u64; 3]> {
    let totals = || {
        let driver = install().cpu_time();
        let all = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
        let micros = all.saturating_sub(driver).as_micros() as u64;
        [install().calls("cu"), install().calls("cuLaunchKernel"), micros]
    };
    let before = totals();
    work()?;
    let after = totals();
    Ok(std::array::from_fn(|n| after[n].saturating_sub(before[n])))
}

/// Both engines are in this process, so the time is that of both ends.
fn pull_cost(workload: Workload, rounds: u32) -> anyhow::Result<[u64; 3]> {
    let (tokens, blocks, [prefill, decode]) = workload.shape()?;
    let start = |ordinal, deployment| {
        let pool = Pool::new(&Device::open(ordinal)?, deployment, tokens, blocks)?;
        let mut config = EngineConfig::default();
        (config.transports, config.allow_fallback) = (vec!["cuda_ipc".into()], false);
        let engine = Engine::builder(config).transports(kvferry::transports()).start()?;
        engine.register(pool.cache.clone())?;
        anyhow::Ok((engine, pool))
    };
    // On one GPU, where the kernel reaches the producer's cache as it would a mapped one.
    let ((producer, mut source), (consumer, mut target)) = (start(0, prefill)?, start(0, decode)?);
    median(rounds, || {
        source.shuffle().and_then(|()| target.shuffle())?;
        let digest = Digest::of(b"prompt");
        let ticket =
            producer.offer(Offer::new("prefill", tokens, digest, source.tables.clone()))?;
        let pull = Pull::new(&consumer.claim("decode", &ticket, digest)?, target.wanted());
        wait_for(&consumer, |event| matches!(event, Event::Claimed { .. }))?;
        let cost = cost(|| {
            consumer.pull(pull)?;
            wait_for(&consumer, |event| matches!(event, Event::Pulled { .. }))
        })?;
        wait_for(&producer, |event| matches!(event, Event::Released { .. })).map(|()| cost)
    })
}

fn wait_for(engine: &Engine, is_expected: fn(&Event) -> bool) -> anyhow::Result<()> {
    match engine.wait(Duration::from_secs(120)).context("no event came")? {
        event if is_expected(&event) => Ok(()),
        event => bail!("{event:?}"),
    }
}

fn offload_costs(workload: Workload, rounds: u32) -> anyhow::Result<[[u64; 2]; 2]> {
    let (tokens, blocks, [_, decode]) = workload.shape()?;
    let mut host = Host::start(Pool::new(&Device::open(0)?, decode, tokens, blocks)?)?;
    let [save_calls, save_launches, load_calls, load_launches] = median(rounds, || {
        let save = host.prepare_save().and_then(|()| cost(|| host.save()))?;
        let load = host.prepare_load().and_then(|()| cost(|| host.load()))?;
        Ok([save[0], save[1], load[0], load[1]])
    })?;
    Ok([[save_calls, save_launches], [load_calls, load_launches]])
}

//! The secret is rotated under load, through volumes that change as Kubernetes changes them.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Arc;
use std::time::Duration;

use kvferry_engine::config::Secret;
use kvferry_engine::transport::TransportRegistry;
use kvferry_engine::{Engine, EngineConfig};
use kvferry_processes::host::Order;
use kvferry_processes::{Flow, Instance, eventually};
use tempfile::TempDir;

use crate::scene::{NEVER, SOME, setup};

const OLD: &str = "the secret that has to go";
const NEW: &str = "the secret that replaces it";
const KEYS: [&str; 2] = ["secret", "secret.also"];
const STEPS: [&[&str]; 3] = [&[OLD, NEW], &[NEW, OLD], &[NEW]];

struct Pod {
    instance: Arc<Instance>,
    volume: TempDir,
}

impl Pod {
    fn start(name: &str, ranks: u32, secrets: &[&str]) -> Self {
        let (volume, mut setup) = (TempDir::new().unwrap(), setup("tcp", NEVER));
        project(&volume, secrets);
        setup.geometry.blocks = 1024;
        setup.config.secret_file = Some(volume.path().join(KEYS[0]));
        // Nothing shows when a rank has seen the second step. One that misses it takes this long.
        let longest = Duration::from_secs(30);
        (setup.config.lease, setup.config.max_lease) = (longest, longest);
        setup.config.secret_overlap = Duration::from_secs(1);
        Self { instance: setup.start(name, ranks), volume }
    }

    fn accepts(&self, secret: &str) -> Vec<bool> {
        let (probe, processes) = (engine_with(secret), self.instance.processes());
        processes.iter().map(|it| probe.inspect(&it.address().to_string()).is_ok()).collect()
    }

    fn seals_with(&self, secret: &str, block: u32) -> bool {
        let held = self.instance.hold(&[block], NEVER).unwrap();
        let is_sealed = engine_with(secret).give_up(&held.ticket).is_ok();
        self.instance.tell(&Order::Withdraw(held.ticket.clone()));
        held.released().unwrap();
        is_sealed
    }

    fn take_step(&self, step: usize) {
        project(&self.volume, STEPS[step]);
        let block = self.instance.take_blocks(1).start;
        eventually("the pod has seen the step", || match step {
            0 => !self.accepts(NEW).contains(&false),
            1 => self.seals_with(NEW, block),
            _ => !self.accepts(OLD).contains(&true),
        });
    }
}

/// Each key is a link through `..data`, which is swapped for a link to a new folder.
fn project(volume: &TempDir, secrets: &[&str]) {
    let (path, version) =
        (|name| volume.path().join(name), TempDir::new_in(volume).unwrap().keep());
    KEYS.iter().zip(secrets).for_each(|(key, it)| fs::write(version.join(key), it).unwrap());
    symlink(version, path("..next")).unwrap();
    fs::rename(path("..next"), path("..data")).unwrap();
    for key in KEYS.into_iter().take(secrets.len()).filter(|key| !path(key).is_symlink()) {
        symlink(format!("..data/{key}"), path(key)).unwrap();
    }
}

fn engine_with(secret: &str) -> Engine {
    let mut config = EngineConfig::default();
    config.secret = Some(Secret::new(secret));
    let transports = TransportRegistry::default().with(kvferry_tcp::Tcp);
    Engine::builder(config).transports(transports).start().unwrap()
}

/// Pods that start in the middle of a step hand over to one that has yet to see it, and back.
fn join_between(secrets: &[&str], behind: &Pod) {
    let newcomer = Pod::start("newcomer", 2, secrets);
    for (from, to) in [(&newcomer, behind), (behind, &newcomer)] {
        let mut flow = Flow::endless(&from.instance, &to.instance);
        assert_eq!(flow.finish().last_fault, None);
    }
    newcomer.instance.finish();
}

#[test]
fn three_steps_in_any_order_of_pods_fail_no_request() {
    let (producer, consumer) =
        (Pod::start("producer", 2, &[OLD]), Pod::start("consumer", 2, &[OLD]));
    let mut flow = Flow::endless(&producer.instance, &consumer.instance);

    let [mut early, mut late] = [&producer, &consumer];
    for (step, secrets) in STEPS.into_iter().enumerate() {
        early.take_step(step);
        flow.await_loads(SOME);
        join_between(secrets, late);
        late.take_step(step);
        flow.await_loads(SOME);
        (early, late) = (late, early);
    }
    assert_eq!(flow.finish().last_fault, None);
    consumer.instance.finish();
    producer.instance.finish();
}

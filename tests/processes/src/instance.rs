//! The processes of one prefill or decode instance.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use kvferry_engine::layout::BlockId;
use kvferry_engine::{EngineConfig, Role};
use parking_lot::RwLock;

use crate::host::{Geometry, Memory, Spec};
use crate::{Process, Site, eventually};

static SECRET: LazyLock<String> = LazyLock::new(|| format!("{:032x}", fastrand::u128(..)));

/// How to start instances.
#[derive(Clone)]
pub struct Setup {
    program: PathBuf,
    /// The engines' settings, but for their addresses and their secret.
    pub config: EngineConfig,
    /// Their cache.
    pub geometry: Geometry,
    /// Where it lies.
    pub memory: Memory,
    /// The network namespace to run in, if not this process's.
    pub site: Option<Arc<Site>>,
    /// The port to listen on, or 0 for a free one.
    pub port: u16,
}

impl Setup {
    /// Hosts that are run from `program`, with default timeouts and blocks of 64 KiB.
    pub fn new(program: impl AsRef<Path>, transports: &[&str]) -> Self {
        let mut config = EngineConfig::default();
        config.transports = transports.iter().map(|name| name.to_string()).collect();
        config.transport.insert("shm".into(), serde_json::json!({ "allow_ptrace": true }));
        let geometry =
            Geometry { layers: 2, heads: 2, cell_bytes: 1024, block_tokens: 16, blocks: 256 };
        Self {
            program: program.as_ref().into(),
            config,
            geometry,
            memory: Memory::Fixed,
            site: None,
            port: 0,
        }
    }

    /// Gives up on a peer, a transport or a ticket after `timeout`, and renews no lease beyond twice
    /// that.
    #[must_use]
    pub fn timeouts(mut self, timeout: Duration) -> Self {
        let config = &mut self.config;
        (config.peer_timeout, config.stall_timeout) = (timeout, timeout);
        (config.lease, config.max_lease) = (timeout, 2 * timeout);
        self
    }

    /// Starts an instance: one process for one rank, or else a scheduler and one for each.
    pub fn start(&self, name: &str, ranks: u32) -> Arc<Instance> {
        let mut setup = self.clone();
        let host = self.site.as_ref().map_or_else(own_loopback_address, |site| site.address());
        setup.config.listen = SocketAddr::new(host, self.port).to_string();
        let role = if ranks == 1 { Role::Solo } else { Role::Scheduler { ranks } };
        let scheduler = setup.spawn(name, role);
        let address = scheduler.address();
        if self.port == 0 {
            setup.config.listen = address.to_string();
        }

        let rank = |rank| match role {
            Role::Solo => scheduler.clone(),
            _ => setup.spawn(name, Role::Rank { rank, ranks }),
        };
        let crew = RwLock::new(Crew { ranks: (0..ranks).map(rank).collect(), scheduler });
        let instance = Instance { name: name.into(), address, setup, crew, taken: 0.into() };
        instance.assemble();
        Arc::new(instance)
    }

    pub(crate) fn spec(&self, role: Role) -> Spec {
        Spec { config: self.config.clone(), role, geometry: self.geometry, memory: self.memory }
    }

    pub(crate) fn command(&self) -> Command {
        let mut command = match &self.site {
            Some(site) => site.command(&self.program),
            None => Command::new(&self.program),
        };
        command.env("KVFERRY_SECRET", &*SECRET);
        command
    }

    fn spawn(&self, name: &str, role: Role) -> Arc<Process> {
        let name = match role {
            Role::Scheduler { .. } => format!("{name}, scheduler"),
            Role::Rank { rank, .. } => format!("{name}, rank {rank}"),
            _ => name.into(),
        };
        Arc::new(Process::start(name, self.command(), "host", &self.spec(role)))
    }
}

/// A random one, so that no other test takes the port of an instance that is about to restart.
pub fn own_loopback_address() -> IpAddr {
    Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255)).into()
}

/// One process of an instance. Where there is only one, both name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Member {
    /// The scheduler.
    Scheduler,
    /// The last rank.
    Rank,
}

/// A running instance.
pub struct Instance {
    name: String,
    address: SocketAddr,
    setup: Setup,
    /// A handoff keeps this locked from its prefill to its offer, since no real host would offer
    /// blocks that a rank's predecessor computed.
    pub(crate) crew: RwLock<Crew>,
    taken: AtomicU32,
}

#[derive(Clone)]
pub(crate) struct Crew {
    pub scheduler: Arc<Process>,
    pub ranks: Vec<Arc<Process>>,
}

impl Instance {
    /// Where peers reach it.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// How it was started.
    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    /// The process that is now this member.
    pub fn process(&self, member: Member) -> Arc<Process> {
        let crew = self.crew.read();
        match member {
            Member::Scheduler => crew.scheduler.clone(),
            Member::Rank => crew.ranks[crew.ranks.len() - 1].clone(),
        }
    }

    /// Each of its processes, once, ranks first.
    pub fn processes(&self) -> Vec<Arc<Process>> {
        let Crew { scheduler, mut ranks } = self.crew.read().clone();
        ranks.extend((ranks.len() > 1).then_some(scheduler));
        ranks
    }

    /// Kills a member, if it lives, and starts another in its place and at its address.
    pub fn restart(&self, member: Member) {
        self.process(member).kill();
        let mut crew = self.crew.write();
        let ranks = crew.ranks.len() as u32;
        let spawn = |role| self.setup.spawn(&self.name, role);
        match (member, ranks) {
            (_, 1) => {
                crew.scheduler = spawn(Role::Solo);
                crew.ranks = vec![crew.scheduler.clone()];
            }
            (Member::Scheduler, _) => crew.scheduler = spawn(Role::Scheduler { ranks }),
            (Member::Rank, _) => {
                crew.ranks[ranks as usize - 1] = spawn(Role::Rank { rank: ranks - 1, ranks });
            }
        }
        drop(crew);
        self.assemble();
    }

    fn assemble(&self) {
        assert_eq!(self.process(Member::Scheduler).address(), self.address);
        self.processes().iter().for_each(|process| _ = process.address());
    }

    /// Blocks of the pool that nobody else is given.
    pub fn take_blocks(&self, count: u32) -> Range<BlockId> {
        let first = self.taken.fetch_add(count, Ordering::Relaxed);
        assert!(first + count <= self.setup.geometry.blocks, "{} has run out of blocks", self.name);
        first..first + count
    }

    /// Waits until nothing is left of any request.
    pub fn drain(&self) {
        for process in self.processes() {
            eventually(&format!("{} has no work", process.name()), || {
                let status = process.status().unwrap();
                status.hold_count + status.pull_count + status.claim_count + status.early_messages
                    == 0
            });
        }
    }

    /// Drains it and shuts it down. Each process then checks its endings and its blocks.
    pub fn finish(&self) {
        self.drain();
        self.processes().iter().for_each(|process| process.quit());
    }
}

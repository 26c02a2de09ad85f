//! What kind of machine the stand-in pretends to be. `lib.rs` documents each setting.

use std::str::FromStr;

use super::*;

/// The process has one of these, and each GPU starts with a copy.
#[derive(Clone)]
pub struct Settings {
    pub capability: (u32, u32),
    pub has_imex_channel: bool,
    pub kernels_are_wrong: bool,
    pub imports_are_wrong: bool,
    pub pid_namespace: u64,
    pub rdma_flush_options: u32,
    pub rdma_ordering: u32,
    /// Pairs of GPUs, by number. `None` stands for every pair.
    no_peer_access: Vec<Option<(u32, u32)>>,
}

const NAMES: [&str; 8] = [
    "CAPABILITY",
    "IMEX",
    "NO_PEER",
    "PID_NAMESPACE",
    "RDMA_FLUSH",
    "RDMA_ORDERING",
    "WRONG_IMPORTS",
    "WRONG_KERNELS",
];

pub static PROCESS: LazyLock<Mutex<Arc<Settings>>> = LazyLock::new(|| {
    let mut settings = Settings {
        capability: (9, 0),
        has_imex_channel: false,
        kernels_are_wrong: false,
        imports_are_wrong: false,
        pid_namespace: 0,
        rdma_flush_options: 1,
        rdma_ordering: 100,
        no_peer_access: Vec::new(),
    };
    for name in NAMES {
        variable(name).inspect(|value| settings.set(name, value));
    }
    Mutex::new(Arc::new(settings))
});

impl Settings {
    /// Those of the thread's GPU, or of the process if the thread has no context.
    pub fn current() -> Arc<Self> {
        contexts::current().map_or_else(|| PROCESS.lock().unwrap().clone(), |gpu| gpu.settings())
    }

    pub fn set(&mut self, name: &str, value: &str) {
        let is_on = || parse::<u8>(name, value) != 0;
        match name {
            "CAPABILITY" => self.capability = pair(name, value, '.'),
            "IMEX" => self.has_imex_channel = is_on(),
            "NO_PEER" => self.no_peer_access.extend(
                value.split(',').map(|gpus| (gpus != "all").then(|| pair(name, gpus, '-'))),
            ),
            "PID_NAMESPACE" => self.pid_namespace = parse(name, value),
            "RDMA_FLUSH" => self.rdma_flush_options = parse(name, value),
            "RDMA_ORDERING" => self.rdma_ordering = parse(name, value),
            "WRONG_IMPORTS" => self.imports_are_wrong = is_on(),
            "WRONG_KERNELS" => self.kernels_are_wrong = is_on(),
            _ => panic!("the stand-in driver has no setting {name}"),
        }
    }

    /// Whether one GPU can reach the memory of another, or is that GPU.
    pub fn joins(&self, one: u32, other: u32) -> bool {
        let parts = |pair| pair == (one, other) || pair == (other, one);
        one == other || !self.no_peer_access.iter().any(|pair| pair.is_none_or(parts))
    }
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(format!("KVFERRY_STANDIN_{name}")).ok().filter(|value| !value.is_empty())
}

/// A mistyped setting ends the process, or its test would pass without testing anything.
pub fn parse<T: FromStr>(name: &str, value: &str) -> T {
    value.parse().unwrap_or_else(|_| panic!("KVFERRY_STANDIN_{name} has {value:?} for a number"))
}

fn pair(name: &str, value: &str, separator: char) -> (u32, u32) {
    let (first, second) = value.split_once(separator).unwrap_or((value, ""));
    (parse(name, first), parse(name, second))
}

/// As `cuDriverGetVersion` gives it.
pub fn version() -> u32 {
    static VERSION: LazyLock<u32> =
        LazyLock::new(|| variable("VERSION").map_or(13_000, |value| parse("VERSION", &value)));
    *VERSION
}

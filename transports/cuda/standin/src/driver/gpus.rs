//! The machine's GPUs, and which of them this process sees.

use std::collections::HashSet;
use std::sync::{Condvar, MutexGuard};

use super::settings::{Settings, parse, variable};
use super::*;

/// A GPU and its primary context.
pub struct Gpu {
    /// Its index in the machine, which is the same in every process.
    pub number: u32,
    /// Its index among those that this process sees.
    pub ordinal: u32,
    state: Mutex<State>,
    /// Signals a change to a stream, or to `paused`.
    pub changed: Condvar,
}

pub struct State {
    pub settings: Arc<Settings>,
    pub calls: calls::Calls,
    /// The error that killed the context.
    pub fatal: Option<Code>,
    pub paused: bool,
    pub streams: HashMap<usize, streams::Stream>,
    pub events: HashMap<usize, events::Event>,
    /// By stream.
    pub captures: HashMap<usize, capture::Capture>,
    pub modules: HashMap<usize, Vec<modules::Entry>>,
    /// The numbers of the GPUs whose allocations its kernels may touch.
    pub enabled_peers: HashSet<u32>,
    pub pageable_bytes: u64,
}

struct Machine {
    gpus: u32,
    visible: Vec<Arc<Gpu>>,
}

static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(|| {
    let gpus = variable("GPUS").map_or(4, |value| parse("GPUS", &value));
    let numbers = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => list.split(',').map_while(|name| number_of(name.trim(), gpus)).collect(),
        Err(_) => Vec::from_iter(0..gpus),
    };
    let mut machine = Machine { gpus, visible: Vec::new() };
    // A list that names a GPU twice hides them all.
    if HashSet::<&u32>::from_iter(&numbers).len() == numbers.len() {
        numbers.into_iter().for_each(|number| drop(machine.show(number)));
    }
    Mutex::new(machine)
});

/// The GPU that an index means, or the start of exactly one UUID.
fn number_of(name: &str, gpus: u32) -> Option<u32> {
    let Some(start) = name.strip_prefix("GPU-").map(|start| start.replace('-', "")) else {
        return name.parse().ok().filter(|number| *number < gpus);
    };
    let hex = |number| format!("{:032x}", u128::from_be_bytes(uuid(number)));
    let mut matches = (0..gpus).filter(|number| hex(*number).starts_with(&start));
    matches.next().filter(|_| matches.next().is_none())
}

pub fn uuid(number: u32) -> [u8; 16] {
    // An odd factor gives each number a UUID of its own, which differs from the first byte on.
    (u128::from(number) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835).to_be_bytes()
}

impl Machine {
    fn show(&mut self, number: u32) -> Arc<Gpu> {
        let state = Mutex::new(State {
            settings: settings::PROCESS.lock().unwrap().clone(),
            calls: calls::Calls::default(),
            fatal: None,
            paused: false,
            streams: [(streams::DEFAULT_STREAM, streams::Stream::default())].into(),
            events: HashMap::new(),
            captures: HashMap::new(),
            modules: HashMap::new(),
            enabled_peers: HashSet::new(),
            pageable_bytes: 0,
        });
        let ordinal = self.visible.len() as u32;
        let gpu = Arc::new(Gpu { number, ordinal, state, changed: Condvar::new() });
        self.visible.push(gpu.clone());
        gpu
    }
}

impl Gpu {
    pub fn add() -> Arc<Self> {
        let mut machine = MACHINE.lock().unwrap();
        let number = machine.gpus;
        machine.gpus += 1;
        machine.show(number)
    }

    pub fn visible() -> Vec<Arc<Self>> {
        MACHINE.lock().unwrap().visible.clone()
    }

    pub fn get(ordinal: i32) -> Result<Arc<Self>, Code> {
        MACHINE.lock().unwrap().visible.get(ordinal as usize).cloned().ok_or(INVALID_DEVICE)
    }

    /// Fails for a hidden GPU.
    pub fn numbered(number: u32) -> Result<Arc<Self>, Code> {
        Self::visible().into_iter().find(|gpu| gpu.number == number).ok_or(INVALID_DEVICE)
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.lock().settings.clone()
    }

    pub fn can_reach(&self, number: u32) -> bool {
        self.settings().joins(self.number, number)
    }
}

impl State {
    pub fn health(&self) -> Outcome {
        self.fatal.map_or(Ok(()), Err)
    }
}

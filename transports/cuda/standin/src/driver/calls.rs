//! What every driver function goes through: it is counted, timed, and may be made to fail.

use std::sync::atomic::AtomicU32;
use std::time::Instant;

use super::settings::{parse, variable};
use super::*;

/// The process that called `cuInit`. One that was forked from it has no driver.
pub static INITIALISED_BY: AtomicU32 = AtomicU32::new(0);

/// Processor time in calls and on the streams' threads.
pub static CPU_NANOS: AtomicU64 = AtomicU64::new(0);

pub static PROCESS: LazyLock<Mutex<Calls>> = LazyLock::new(|| {
    let mut calls = Calls::default();
    variable("FAIL").inspect(|failures| calls.fail(failures));
    Mutex::new(calls)
});

/// The calls of the process, or of one context. Names have no `_v2`.
#[derive(Default)]
pub struct Calls {
    tallies: BTreeMap<&'static str, Tally>,
    failures: HashMap<String, Failure>,
}

#[derive(Default)]
pub struct Tally {
    pub calls: u64,
    pub nanos: u64,
}

struct Failure {
    /// The count of calls at which it happens, if not at all of them.
    at: Option<u64>,
    error: Code,
}

impl Calls {
    pub fn sum(&self, prefix: &str, figure: impl Fn(&Tally) -> u64) -> u64 {
        let named = self.tallies.iter().filter(|(name, _)| name.starts_with(prefix));
        named.map(|(_, tally)| figure(tally)).sum()
    }

    /// Takes a list of `FUNCTION=CODE` for every call, and `FUNCTION=CODE@SKIPPED` for one.
    pub fn fail(&mut self, failures: &str) {
        for failure in failures.split(',') {
            let (function, how) = failure.split_once('=').unwrap_or((failure, ""));
            let function = function.trim_end_matches("_v2");
            let (error, skipped) = how.split_once('@').map_or((how, None), |(a, b)| (a, Some(b)));
            let made = self.tallies.get(function).map_or(0, |tally| tally.calls);
            let at = skipped.map(|skipped| made + parse::<u64>("FAIL", skipped) + 1);
            self.failures.insert(function.into(), Failure { at, error: parse("FAIL", error) });
        }
    }

    fn count(&mut self, name: &'static str) -> Outcome {
        let tally = self.tallies.entry(name).or_default();
        tally.calls += 1;
        match self.failures.get(name) {
            Some(&Failure { at, error }) if at.is_none_or(|at| at == tally.calls) => {
                require_or(error == 0, error)
            }
            _ => Ok(()),
        }
    }
}

pub fn counting_cpu<T>(body: impl FnOnce() -> T) -> T {
    let start = os::thread_cpu_nanos();
    let result = body();
    CPU_NANOS.fetch_add(os::thread_cpu_nanos() - start, Ordering::Relaxed);
    result
}

/// Runs a function that needs nothing.
pub fn before_init(name: &'static str, body: impl FnOnce() -> Outcome) -> Code {
    let start = Instant::now();
    let outcome = counting_cpu(|| {
        if os::thread_is_named(c"kvf-engine") {
            eprintln!("stand-in driver: {name} was called on kvf-engine, which must never call it");
            std::process::abort();
        }
        let in_context = contexts::current().map_or(Ok(()), |gpu| gpu.lock().calls.count(name));
        let in_process = PROCESS.lock().unwrap().count(name);
        in_context.and(in_process).and_then(|()| body())
    });
    PROCESS.lock().unwrap().tallies.entry(name).or_default().nanos +=
        start.elapsed().as_nanos() as u64;
    outcome.err().unwrap_or(0)
}

/// Runs a function that needs `cuInit`.
pub fn call(name: &'static str, body: impl FnOnce() -> Outcome) -> Code {
    before_init(name, || {
        require_or(INITIALISED_BY.load(Ordering::Acquire) == std::process::id(), NOT_INITIALIZED)?;
        body()
    })
}

/// Runs a function that needs a current context, and a live one.
pub fn in_context(name: &'static str, body: impl FnOnce(&Arc<Gpu>) -> Outcome) -> Code {
    call(name, || {
        let gpu = contexts::current().ok_or(INVALID_CONTEXT)?;
        gpu.lock().health()?;
        body(&gpu)
    })
}

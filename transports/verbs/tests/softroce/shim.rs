//! Cards and kernels that the guest lacks, as `shim.c` imitates them.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, LazyLock};

use kvferry_engine::transport::{Transport, TransportError};
use libloading::Library;
use serde_json::json;

use crate::faults::run;
use crate::subject;

const BUILT: &str = "/run/libshim.so";

fn variable(name: &str) -> &'static AtomicI32 {
    static SHIM: LazyLock<Library> = LazyLock::new(|| {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/softroce/shim.c");
        run(&format!("cc -shared -fPIC -o {BUILT} {source} -Wl,--no-as-needed -l:libibverbs.so.1"));
        // SAFETY: it has no initialisers of its own.
        unsafe { Library::new(BUILT) }.unwrap()
    });
    // SAFETY: each of its variables is an `int`, and it is never unloaded.
    unsafe { AtomicI32::from_ptr(*SHIM.get(name.as_bytes()).unwrap()) }
}

fn start() -> Result<Arc<dyn Transport>, TransportError> {
    subject(json!({ "library": BUILT })).start()
}

/// Has `start` load a library that reports this rxe card as the slower, and so the farther.
pub fn with_slow_card<T>(number: char, start: impl FnOnce(&str) -> T) -> T {
    variable("shim_slow_card").store(number as i32, Ordering::Relaxed);
    let started = start(BUILT);
    variable("shim_slow_card").store(0, Ordering::Relaxed);
    started
}

#[test]
fn a_card_without_reliable_queue_pairs_is_refused_at_the_start() {
    variable("shim_lacks_rc").store(1, Ordering::Relaxed);
    let started = start();
    variable("shim_lacks_rc").store(0, Ordering::Relaxed);
    let Err(TransportError::Unusable(reason)) = started else {
        panic!("it must leave the engine its other transports");
    };
    assert!(reason.contains("rxe0: it has no reliable-connected queue pairs"), "{reason}");
}

#[test]
fn pinned_pages_are_guarded_against_fork_only_where_nothing_else_does_it() {
    for (status, name, calls) in [(0, "disabled", 1), (1, "enabled", 0), (2, "unneeded", 0)] {
        variable("shim_fork_status").store(status, Ordering::Relaxed);
        variable("shim_fork_inits").store(0, Ordering::Relaxed);
        start().unwrap();
        assert_eq!(variable("shim_fork_inits").load(Ordering::Relaxed), calls, "{name}");
    }
}

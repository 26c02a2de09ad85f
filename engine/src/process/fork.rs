//! A child of `fork` has its parent's memory and descriptors, but none of its threads.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::os::fd::AsRawFd;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use crate::error::{Error, ErrorKind};

/// Linux's usual ceiling. Descriptors beyond it are inherited.
const DESCRIPTORS: usize = 1 << 20;

static FORKS: AtomicU64 = AtomicU64::new(0);
/// A bit for each descriptor, since a child may take no lock. Untouched pages cost nothing.
static MARKED: [AtomicU64; DESCRIPTORS / 64] = [const { AtomicU64::new(0) }; DESCRIPTORS / 64];
static USED_WORDS: AtomicUsize = AtomicUsize::new(0);

fn watch_for_forks() {
    static WATCHING: Once = Once::new();
    // SAFETY: the handler uses only atomics and calls that are safe after `fork`.
    WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

/// Puts `/dev/null` in place of each marked descriptor, so that its number stays taken.
extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    for (first, word) in (0..).step_by(64).zip(&MARKED[..USED_WORDS.load(Ordering::SeqCst)]) {
        let bits = word.swap(0, Ordering::SeqCst);
        for descriptor in (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| first + bit) {
            // SAFETY: a marked descriptor is open, and nothing in a child uses it. The path ends in
            // a NUL. Closing comes first, since the process may have no descriptor to spare.
            unsafe {
                libc::close(descriptor);
                let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
                if null != descriptor {
                    libc::dup3(null, descriptor, libc::O_CLOEXEC);
                    libc::close(null);
                }
            }
        }
    }
}

/// Tells the process that made it from that process's children.
#[derive(Clone, Copy)]
pub(crate) struct Lineage(u64);

impl Lineage {
    pub fn here() -> Self {
        watch_for_forks();
        Self(FORKS.load(Ordering::Relaxed))
    }

    pub fn is_forked(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }

    pub fn check(self) -> Result<(), Error> {
        if !self.is_forked() {
            return Ok(());
        }
        let message = "the engine was started before `fork`, and runs only in the parent; \
                       start another in this process";
        Err(Error::new(ErrorKind::EngineStopped, message))
    }
}

/// A socket that a child of `fork` does not keep open. The child would keep its port taken, and
/// hide this process's death from its peers.
#[derive(Debug)]
pub struct NotInherited<S: AsRawFd>(S);

impl<S: AsRawFd> NotInherited<S> {
    /// Marks `socket` until it is dropped.
    pub fn new(socket: S) -> Self {
        watch_for_forks();
        let descriptor = socket.as_raw_fd() as usize;
        if let Some(word) = MARKED.get(descriptor / 64) {
            USED_WORDS.fetch_max(descriptor / 64 + 1, Ordering::SeqCst);
            word.fetch_or(1 << (descriptor % 64), Ordering::SeqCst);
        }
        Self(socket)
    }
}

impl<S: AsRawFd> Drop for NotInherited<S> {
    fn drop(&mut self) {
        let descriptor = self.0.as_raw_fd() as usize;
        if let Some(word) = MARKED.get(descriptor / 64) {
            word.fetch_and(!(1 << (descriptor % 64)), Ordering::SeqCst);
        }
    }
}

impl<S: AsRawFd> Deref for NotInherited<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S: AsRawFd> DerefMut for NotInherited<S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.0
    }
}

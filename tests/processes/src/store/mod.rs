//! Instances that have an offload store, each in a process of its own.

mod host;

use std::ops::Range;

use self::host::Order;
pub use self::host::{HANGING, StoreSpec, run};
use crate::host::Reply;
use crate::process::await_reply;
use crate::{Call, PATIENCE, Process, Setup};

/// The tokens in the whole blocks of each of a [`Store`]'s texts.
pub const TEXT_TOKENS: u32 = 200 * 16;

/// A running store. Dropping it kills it.
pub struct Store {
    /// For signals, and for its log.
    pub process: Process,
}

impl Store {
    /// Starts one of two ranks, with what `change` makes of a spec that has no disk and no peers.
    pub fn start(setup: &Setup, name: &str, change: impl FnOnce(&mut StoreSpec)) -> Self {
        let (folder, peers, hangs_in_write) = Default::default();
        let (config, ask_timeout) = (setup.config.clone(), PATIENCE / 2);
        let mut spec = StoreSpec { config, ranks: 2, folder, peers, ask_timeout, hangs_in_write };
        change(&mut spec);
        let store = Self { process: Process::start(name.into(), setup.command(), "store", &spec) };
        store.flush().next().unwrap();
        store
    }

    /// Serves the text of this number, and returns its tokens from memory, the disk and peers.
    pub fn serve(&self, text: u32) -> [u32; 3] {
        let call = self.process.ask(&Order::Serve(tokens_of(text)));
        await_reply!(call, Reply::Served(tokens) => tokens).unwrap()
    }

    /// The same, once the store has all of it that it will get.
    pub fn serve_and_save(&self, text: u32) -> [u32; 3] {
        let tokens = self.serve(text);
        self.flush().next().unwrap();
        tokens
    }

    /// Is answered when nothing is pinned, and no block waits for the drive.
    pub fn flush(&self) -> Call {
        self.process.ask(&Order::Flush)
    }

    /// Empties its host memory.
    pub fn reset(&self) {
        self.process.ask(&Order::Reset).next().unwrap();
    }

    /// The total of a metric, or of those of its series that have `label` as a label's value.
    pub fn count<'a>(&self, name: &str, label: impl Into<Option<&'a str>>) -> u64 {
        let call = self.process.ask(&Order::Count(name.into(), label.into().map(Into::into)));
        await_reply!(call, Reply::Count(count) => count).unwrap()
    }
}

fn tokens_of(text: u32) -> Range<u32> {
    text * 10_000..text * 10_000 + TEXT_TOKENS + 1
}

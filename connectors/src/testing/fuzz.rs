//! Feeds a running offload store with files and with peers' questions. Any panic is a finding.
//!
//! The files are built here from the format's description, with right checksums around the
//! fuzzer's bytes, since it could never guess one.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use kvferry_engine::config::ByteSize;
use kvferry_engine::transport::TransportRegistry;
use kvferry_engine::{Digest, Engine, EngineConfig, Fingerprint, Line, Role, process};
use serde_json::Value;
use tokio::runtime::Runtime;
use twox_hash::{XxHash3_64, XxHash3_128};

use super::pool::Pool;
use super::{Host, Prompt, Setup};
use crate::{
    Connector, DiskConfig, Finish, OffloadConnector, Params, Request, SchedulerSide, StoreFolder,
    WorkerSide,
};

const PAGE: usize = 4096;
const TOKENS: u32 = 33;
/// A file's pieces are left out from here on.
const MOST_FILE_BYTES: usize = 1 << 17;

/// Those of the stored format's fixture.
fn weights() -> Fingerprint {
    Fingerprint::new([("weights", "first")]).unwrap()
}

fn prompt() -> Prompt {
    let mut prompt = Prompt::new("request", 0..TOKENS);
    prompt.hash_tokens = 8;
    prompt
}

/// A store on a folder whose files are replaced for each input.
pub struct Reader {
    folder: PathBuf,
    scheduler: Box<dyn SchedulerSide>,
    _worker: Box<dyn WorkerSide>,
}

impl Reader {
    /// It empties `folder` of a store's files.
    pub fn new(folder: &Path) -> Self {
        let store = OffloadConnector::new(ByteSize(1 << 20))
            .disk(DiskConfig::new(folder, ByteSize(1 << 30)))
            .load_timeout(Duration::from_secs(60));
        let instance = Setup::hybrid(1).instance;
        let (mut scheduler, mut worker) =
            (store.scheduler(&instance).unwrap(), store.worker(&instance, 0).unwrap());
        let cache = Pool::new(&instance, None, 1).caches.remove(0);
        scheduler.absorb(&worker.register(cache).unwrap()).unwrap();
        Self { folder: folder.into(), scheduler, _worker: worker }
    }

    /// `input` is a description, and perhaps a line feed and [`Scribble`]s. Verifies a file of each
    /// of its groups, and returns how many tokens of a prompt the store loads from them.
    pub fn read(&mut self, input: &[u8]) -> u32 {
        let mut parts = input.splitn(2, |byte| *byte == b'\n');
        let (description, rest) = (parts.next().unwrap(), parts.next().unwrap_or_default());
        for group in 0..4 {
            let scribbles = rest.as_chunks().0.iter().map(Scribble::new);
            let scribbles = Vec::from_iter(scribbles.filter(|it| it.group == group));
            let path = self.folder.join(format!("kv-{group:016x}.kvf"));
            fs::write(path, file(description, group, &scribbles)).unwrap();
        }
        StoreFolder::new(&self.folder).verify(drop).unwrap();

        // With new weights it reads its folder afresh.
        self.scheduler.identify(&weights());
        let prompt = prompt();
        let _ = self.scheduler.arrived(&prompt, &Params::new());
        let supply = loop {
            match self.scheduler.lookup(&prompt, &[]) {
                Some(supply) => break supply,
                None => std::thread::sleep(Duration::from_micros(20)),
            }
        };
        let _ = self.scheduler.finished(&prompt, Finish::aborted());
        self.scheduler.identify(&Fingerprint::new([("weights", "other")]).unwrap());
        let _ = self.scheduler.arrived(&prompt, &Params::new());
        while self.scheduler.lookup(&prompt, &[]).is_none() {
            std::thread::sleep(Duration::from_micros(20));
        }
        let _ = self.scheduler.finished(&prompt, Finish::aborted());
        supply.tokens
    }
}

/// A change to one group's file, near a page's edge, where headers, entries and trailers lie.
struct Scribble {
    group: u32,
    moment: Moment,
    offset: usize,
    value: u8,
}

#[derive(Clone, Copy, PartialEq)]
enum Moment {
    BeforeChecksums,
    AfterChecksums,
    /// The file ends there.
    Cut,
}

impl Scribble {
    fn new(&[kind, page, distance, value]: &[u8; 4]) -> Self {
        let moments = [Moment::BeforeChecksums, Moment::AfterChecksums, Moment::Cut];
        let offset =
            (usize::from(page % 16) * PAGE).saturating_add_signed(distance.cast_signed().into());
        Self {
            group: u32::from(kind % 4),
            moment: moments[usize::from(kind / 4) % 3],
            offset,
            value,
        }
    }
}

fn file(description: &[u8], group: u32, scribbles: &[Scribble]) -> Vec<u8> {
    let parsed: Value = serde_json::from_slice(description).unwrap_or_default();
    let stored = &parsed["groups"][group as usize];
    let block_tokens = stored["tokens_per_block"].as_u64().unwrap_or(16).clamp(8, 32) as u32;
    let name = |position: u32| {
        let hash = prompt().digest((position + 1) * block_tokens).unwrap();
        [&hash.0[..], &position.to_le_bytes()].concat()
    };
    let (names, digest) =
        (Vec::from_iter((0..TOKENS / block_tokens).map(name)), Digest::of(description));

    let numbers = [1, group, names.len() as u32, description.len() as u32].map(u32::to_le_bytes);
    let mut bytes =
        [b"kvferry\n", numbers.as_flattened(), &digest.0, &[0; 16], description].concat();
    let mut summed = Vec::from_iter(Some(0..72));
    let table = bytes.len().next_multiple_of(PAGE);
    bytes.resize(table, 0);
    names.iter().for_each(|name| bytes.extend([&name[..], &[0; 4]].concat()));
    bytes.resize(table + PAGE, 0);
    for (piece, stored) in (0..).zip(stored["pieces"].as_array().into_iter().flatten()) {
        let payload = stored["bytes"].as_u64().unwrap_or(0).min(MOST_FILE_BYTES as u64) as usize;
        for name in &names {
            let (start, end) = (bytes.len(), bytes.len() + (payload + 96).next_multiple_of(PAGE));
            if end <= MOST_FILE_BYTES {
                let numbers = [group, piece, 1].map(u32::to_le_bytes);
                bytes.resize(end - 96, 0);
                bytes.extend([name, numbers.as_flattened(), &digest.0, &[0; 16]].concat());
                summed.push(start..end);
            }
        }
    }

    let scribble = |bytes: &mut Vec<u8>, moment| {
        for it in scribbles.iter().filter(|it| it.moment == moment) {
            match bytes.get_mut(it.offset) {
                Some(byte) if moment != Moment::Cut => *byte ^= it.value,
                _ => bytes.truncate(it.offset),
            }
        }
    };
    scribble(&mut bytes, Moment::BeforeChecksums);
    for entry in bytes[table..].chunks_mut(40).take(names.len()) {
        let (name, sum) = entry.split_at_mut(36);
        sum.copy_from_slice(&XxHash3_64::oneshot(name).to_le_bytes()[..4]);
    }
    for range in summed {
        let (content, sum) = bytes[range].split_last_chunk_mut().unwrap();
        *sum = XxHash3_128::oneshot(content).to_le_bytes();
    }
    scribble(&mut bytes, Moment::AfterChecksums);
    scribble(&mut bytes, Moment::Cut);
    bytes
}

/// A store that has a prompt, and a link to it such as a peer has.
pub struct Answerer {
    line: Line,
    runtime: Runtime,
    _ends: (Engine, Host),
}

impl Answerer {
    /// Its offers go over `transports`, and expire at once.
    pub fn new(transports: TransportRegistry) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, mut config): (SocketAddr, _) =
            (port.local_addr().unwrap(), EngineConfig::default());
        let asker = Engine::builder(config.clone()).role(Role::Scheduler { ranks: 1 });
        let asker = asker.transports(transports.clone()).start().unwrap();
        (config.listen, config.lease) = (address.to_string(), Duration::from_millis(10));
        drop(port);
        let store = OffloadConnector::new(ByteSize(1 << 20)).engine(config, transports);
        let mut host = Host::start(&store, Setup::hybrid(1)).unwrap();
        host.identify(&weights());
        host.serve(prompt());
        host.settle();
        Self {
            line: asker.line(address),
            runtime: process::runtime().unwrap(),
            _ends: (asker, host),
        }
    }

    /// Asks `input`. If its first byte is odd, the rest is put around the prompt's own hashes and
    /// weights: a kind, how many hashes, and then the question's numbers.
    pub fn ask(&self, input: &[u8]) -> Option<Vec<u8>> {
        let question = match *input {
            [first, kind, count, ref numbers @ ..] if first % 2 == 1 => {
                let hashes =
                    Vec::from_iter(prompt().block_hashes(0).into_iter().take(count.into()));
                let start = (u32::from(kind % 2), 1_u128, weights(), 8_u32, "", hashes);
                [&postcard::to_stdvec(&start).unwrap(), numbers].concat()
            }
            _ => input.get(1..)?.into(),
        };
        self.runtime.block_on(self.line.call(question)).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fuzzers_files_load_until_they_are_scribbled_on() {
        let fixture = include_bytes!("../../tests/store-v1/kv-000663d690dfeaf3.kvf");
        let description = fixture[72..].split(|byte| *byte == 0).next().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let mut reader = Reader::new(folder.path());
        let scribbles: [&[u8]; 4] = [b"", b"\n\x00\x02\x00\x01", b"\n\x04\x02\x00\x01", b""];
        assert_eq!(scribbles.map(|it| reader.read(&[description, it].concat())), [32, 32, 0, 32]);
    }

    #[test]
    fn the_fuzzers_questions_get_an_answer_and_an_offer() {
        let store = Answerer::new(TransportRegistry::default().with(kvferry_mock::Mock::new()));
        assert_eq!(store.ask(&[1, 0, 4, 0, 0, 32, 16]), Some(vec![2, 32]));
        assert_eq!(store.ask(&[1, 1, 4, 0, 0, 32, 16]).unwrap()[0], 3);
    }
}

//! A complete small host: a prefill and a decode instance, each embedding a connector stack.
//!
//! Its "model" writes each token's id as that token's KV. Run it with `cargo run --example host`.

use std::time::Duration;

use anyhow::{Result, ensure};
use kvferry::connectors::{
    Allocation, Blocks, Finish, Instance, Outcome, Params, Progress, REMOTE_DECODE_KEY, Request,
    SchedulerSide, Source, WorkerSide,
};
use kvferry::layout::{BlockId, Group, GroupKind, Layout, Part, Span, Strides};
use kvferry::memory::{Cache, Region};
use kvferry::{Config, Digest};

const PREFILL: &str = r#"role = "producer""#;
const DECODE: &str = r#"
    role = "consumer"
    connectors = [{ kind = "offload", size = "1MiB" }, { kind = "transfer" }]
"#;

const POOL_BLOCKS: u32 = 64;
const BLOCK_TOKENS: u32 = 16;

/// Each byte of the text is a token.
struct Prompt<'a> {
    id: &'a str,
    text: &'a [u8],
}

impl Request for Prompt<'_> {
    fn id(&self) -> &str {
        self.id
    }

    fn tokens(&self) -> u32 {
        self.text.len() as u32
    }

    fn digest(&self, tokens: u32) -> Option<Digest> {
        self.text.get(..tokens as usize).map(Digest::of)
    }

    fn block_hashes(&self, first: usize) -> Vec<Digest> {
        (first as u32 + 1..).map_while(|blocks| self.digest(blocks * BLOCK_TOKENS)).collect()
    }

    fn family(&self) -> Option<String> {
        None
    }
}

/// A scheduler and its one rank. A real host runs them in separate processes, and carries the
/// messages between them as bytes.
struct Host {
    scheduler: Box<dyn SchedulerSide>,
    worker: Box<dyn WorkerSide>,
    memory: Region,
    free: Vec<BlockId>,
    /// The blocks of the finished request that waits for its completion.
    held: Vec<BlockId>,
}

impl Host {
    fn start(config: &str) -> Result<Self> {
        let strides = Strides { block: BLOCK_TOKENS.into(), token: 1, ..Strides::default() };
        let part = Part::new("layer0", "u8", Span::whole(1), Span::whole(1), strides);
        let group = Group::new(GroupKind::Full, BLOCK_TOKENS, POOL_BLOCKS, vec![part]);
        let layout = Layout::new("echo", vec![group]);
        let memory = Region::allocate((POOL_BLOCKS * BLOCK_TOKENS).into())?;

        let instance = Instance::of(&layout, 1);
        let connector = config.parse::<Config>()?.connector()?;
        let mut scheduler = connector.scheduler(&instance)?;
        let mut worker = connector.worker(&instance, 0)?;
        scheduler.absorb(&worker.register(Cache::new(layout, vec![memory.clone()])?)?)?;
        Ok(Self { scheduler, worker, memory, free: (0..POOL_BLOCKS).collect(), held: Vec::new() })
    }

    /// Loads what the stack has of a prompt and computes the rest. Gives the sources of the load,
    /// and the params for the client.
    fn serve(&mut self, prompt: &Prompt, params: &Params) -> Result<(Vec<Source>, Params)> {
        // Only a recurrent cache has tokens to withhold.
        ensure!(self.scheduler.arrived(prompt, params).withhold_tokens == 0);
        let blocks = prompt.tokens().div_ceil(BLOCK_TOKENS) as usize;
        let tables = [self.free.split_off(self.free.len() - blocks)];
        let sources = self.load(prompt, &tables)?;

        let loaded = sources.iter().map(|source| source.tokens).sum();
        let fetch_tables = || tables.to_vec();
        self.scheduler.computed(prompt, Progress::new(loaded..prompt.tokens(), &fetch_tables));
        self.step(|memory| {
            for (token, &id) in (0..).zip(prompt.text) {
                let block = tables[0][(token / BLOCK_TOKENS) as usize];
                let offset = u64::from(block * BLOCK_TOKENS + token % BLOCK_TOKENS);
                if token < loaded {
                    let mut kv = [0];
                    memory.read(offset, &mut kv)?;
                    ensure!(kv == [id], "token {token} was loaded wrong");
                } else {
                    memory.write(offset, &[id])?;
                }
            }
            Ok(())
        })?;

        let finished =
            self.scheduler.finished(prompt, Finish::ran_to_end(&tables, prompt.tokens()));
        let pile = if finished.blocks == Blocks::Free { &mut self.free } else { &mut self.held };
        pile.extend(&tables[0]);
        Ok((sources, finished.params?))
    }

    fn load(&mut self, prompt: &Prompt, tables: &[Vec<BlockId>]) -> Result<Vec<Source>> {
        loop {
            // This host has no prefix cache of its own, so its hit is 0.
            let Some(supply) = self.scheduler.lookup(prompt, &[0]) else {
                self.idle_step()?;
                continue;
            };
            let sources = self.scheduler.allocated(prompt, Allocation::new(tables, supply.tokens));
            // After a failure the stack offers what it still can, and in the end nothing.
            if supply.tokens == 0 || self.completion()? == Outcome::Loaded {
                return Ok(sources);
            }
        }
    }

    fn free_held_blocks(&mut self) -> Result<()> {
        if !self.held.is_empty() {
            self.completion()?;
            self.free.append(&mut self.held);
        }
        Ok(())
    }

    fn step(&mut self, forward: impl FnOnce(&Region) -> Result<()>) -> Result<Option<Outcome>> {
        self.worker.begin_step(&self.scheduler.build_step()?)?;
        // On a GPU, these two calls take an event recorded on the model's stream.
        self.worker.start_loads(None);
        forward(&self.memory)?;
        self.worker.start_saves(None);

        // With several ranks, a `Tally` tells when all have given a completion.
        let mut output = self.worker.poll()?;
        self.scheduler.absorb(&output.report)?;
        output.completions.iter().for_each(|completion| self.scheduler.completed(completion));
        Ok(output.completions.pop().map(|completion| completion.outcome))
    }

    fn idle_step(&mut self) -> Result<Option<Outcome>> {
        std::thread::sleep(Duration::from_millis(1));
        self.step(|_| Ok(()))
    }

    fn completion(&mut self) -> Result<Outcome> {
        loop {
            if let Some(outcome) = self.idle_step()? {
                return Ok(outcome);
            }
        }
    }
}

fn main() -> Result<()> {
    let (mut prefill, mut decode) = (Host::start(PREFILL)?, Host::start(DECODE)?);
    let chat = b"You are a ferryman. Where do we cross? At the ford. And what is the fare?";
    for (id, text) in [("first turn", &chat[..38]), ("second turn", &chat[..])] {
        // The router's part: ask prefill for a ticket, and pass what it returns on to decode.
        let (prompt, ask) = (Prompt { id, text }, [(REMOTE_DECODE_KEY.into(), true.into())]);
        let (_, ticket) = prefill.serve(&prompt, &Params::from_iter(ask))?;
        let (sources, _) = decode.serve(&prompt, &ticket)?;

        ensure!(sources.iter().map(|source| source.tokens).sum::<u32>() == prompt.tokens());
        for Source { connector, tokens, .. } in sources {
            println!("{id}: {tokens} tokens by {connector}");
        }
        prefill.free_held_blocks()?;
        decode.free_held_blocks()?;
    }
    Ok(())
}

#[test]
fn both_turns_load_every_token() -> Result<()> {
    main()
}

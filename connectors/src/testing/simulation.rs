//! Random traffic through a prefill host and a decode host.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use kvferry_engine::Fingerprint;
use kvferry_engine::layout::GroupKind;

use super::pool::NULL_BLOCK;
use super::{Host, Prompt, Setup};
use crate::{Connector, GroupShape, Instance, Outcome, Params, Tier};

const REQUESTS: u32 = 40;
/// In tokens, so that a next turn fits the smallest cache.
const LONGEST_HISTORY: usize = 100;

/// What a simulation exercised, so that a test can tell that it was not idle.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// The tokens that decode loaded, by connector.
    pub loaded_tokens: BTreeMap<String, u32>,
    /// Those that its offload stores supplied, by tier.
    pub stored_tokens: BTreeMap<Tier, u32>,
    /// Decode's loads that failed or were cancelled.
    pub failed_loads: u32,
    /// The tokens that decode loaded for requests that it got without waiting for prefill.
    pub concurrent_tokens: u32,
    /// The tokens that prefill loaded for the later turns of conversations.
    pub returned_tokens: u32,
}

/// Sends requests with shared prefixes through both connectors, with aborts, preemptions, local
/// hits, rejections, resets and sleeps, on caches of a random shape. Once prefill has answered that
/// it pushes, most requests go to both at once, in either order. What decode keeps goes to prefill
/// with a next turn, whose history may be rewritten.
///
/// The seed fixes the hosts and the requests. The connectors' threads run freely, so the step at
/// which a completion arrives can differ between runs.
///
/// # Panics
/// A byte was wrong, a completion was not due, or something stayed held.
pub fn simulate(seed: u64, prefill: &dyn Connector, decode: &dyn Connector) -> Summary {
    run(seed, [prefill, decode], None)
}

/// As [`simulate`], on hosts that hash blocks alike and have this fingerprint, so that their offload
/// stores can use a disk and each other.
///
/// # Panics
/// As for [`simulate`].
pub fn simulate_sharing(
    seed: u64,
    prefill: &dyn Connector,
    decode: &dyn Connector,
    fingerprint: &Fingerprint,
) -> Summary {
    run(seed, [prefill, decode], Some(fingerprint))
}

fn run(seed: u64, connectors: [&dyn Connector; 2], fingerprint: Option<&Fingerprint>) -> Summary {
    let mut random = Rng::with_seed(seed);
    let (kinds, mut hash_tokens) = (kinds(&mut random), None);
    let [prefill, decode] = connectors.map(|connector| {
        let mut setup = setup(&mut random, &kinds);
        if fingerprint.is_some() {
            setup.instance.hash_tokens = *hash_tokens.get_or_insert(setup.instance.hash_tokens);
        }
        println!("seed {seed}: {setup:?}");
        let mut host = Host::start(connector, setup).expect("it starts");
        fingerprint.inspect(|fingerprint| host.identify(fingerprint));
        host
    });
    let (groups, (prefilling, invitation, concurrent)) = (kinds.len(), Default::default());
    let (decoding, later_turns) = Default::default();
    let mut traffic = Traffic {
        random,
        prefill,
        decode,
        groups,
        prefilling,
        invitation,
        concurrent,
        decoding,
        later_turns,
    };
    for index in 0..REQUESTS {
        traffic.arrive(format!("request{index}"));
        (0..traffic.random.u32(..8)).for_each(|_| traffic.step());
    }
    let Traffic { mut prefill, mut decode, mut prefilling, concurrent, later_turns, .. } = traffic;
    prefill.step_until(|prefill| {
        for (id, tokens, params) in take_prefilled(prefill, &mut prefilling) {
            decode.submit(Prompt::new(id, tokens).params(params));
        }
        decode.step();
        prefill.live().is_empty() && prefilling.is_empty()
    });
    // The last turns have no next one.
    decode.set_paused(true);
    decode.settle();
    prefill.settle();

    let concurrent_tokens = concurrent.iter().map(|id| decode.served(id).loaded_tokens()).sum();
    let returned_tokens = later_turns.iter().map(|id| prefill.served(id).loaded_tokens()).sum();
    let mut summary = Summary { concurrent_tokens, returned_tokens, ..Summary::default() };
    for served in (0..REQUESTS).map(|index| decode.served(&format!("request{index}"))) {
        for source in &served.sources {
            *summary.loaded_tokens.entry(source.connector.clone()).or_default() += source.tokens;
            if let Some(tier) = source.tier {
                *summary.stored_tokens.entry(tier).or_default() += source.tokens;
            }
        }
        let failures = served.outcomes.iter().filter(|o| matches!(o, Outcome::LoadFailed(_)));
        summary.failed_loads += failures.count() as u32;
    }
    summary
}

/// Groups whose block size is left to each host, unless it is set.
fn kinds(random: &mut Rng) -> Vec<GroupShape> {
    let of = |kind| GroupShape { null_block: Some(NULL_BLOCK), ..GroupShape::new(kind, 0) };
    let (full, state) = (of(GroupKind::Full), of(GroupKind::State));
    let window = of(GroupKind::Window { tokens: random.u32(1..40) });
    let chunk = of(GroupKind::Window { tokens: 16 * random.u32(1..4) - 1 });
    let chunked = GroupShape { is_chunked: true, ..chunk };
    let replayed = GroupShape { is_rebuilt: true, ..window };
    let ring = GroupShape { is_rebuilt: true, tokens_per_block: 1 << 31, ..state };
    let choices: [&[_]; 11] = [
        &[full],
        &[full, full],
        &[full, window],
        &[state, full],
        &[window, full, state],
        &[window],
        &[state],
        &[chunked, full],
        &[full, replayed],
        &[ring, full, replayed],
        &[state, ring, chunked],
    ];
    choices[random.usize(..choices.len())].into()
}

fn setup(random: &mut Rng, kinds: &[GroupShape]) -> Setup {
    let sized = |&shape: &GroupShape| match shape.tokens_per_block {
        0 => GroupShape { tokens_per_block: 4 << random.u32(..3), ..shape },
        _ => shape,
    };
    let groups = kinds.iter().map(sized).collect();
    let mut setup = Setup::dense(1 << random.u32(..2));
    setup.instance = Instance::new(setup.instance.ranks, groups);
    setup.instance.hash_tokens = 4 << random.u32(..4);
    setup.instance.elastic = random.u8(..6) == 0;
    setup.instance.zeroes_before_step = random.u8(..3) == 0;
    setup.pool_blocks = random.u32(120..300);
    setup.chunk_tokens = 16 << random.u32(..3);
    setup.lookahead_tokens = random.u32(..4);
    setup.device_lag = Duration::from_micros(random.u64(..500));
    setup.keeps_pins = random.u8(..6) > 0;
    setup.tells_of_layers = random.bool();
    setup.takes_snapshots = random.u8(..3) > 0;
    setup
}

struct Traffic {
    random: Rng,
    prefill: Host,
    decode: Host,
    groups: usize,
    prefilling: Vec<(String, Vec<u32>)>,
    invitation: Option<Params>,
    concurrent: Vec<String>,
    /// With the tokens that each will have at its end.
    decoding: Vec<(String, Vec<u32>)>,
    later_turns: Vec<String>,
}

impl Traffic {
    /// A next turn, or a stretch of one of a few texts with an ending of its own.
    fn arrive(&mut self, id: String) {
        if let Some((tokens, params)) = self.next_turn() {
            self.prefill.submit(Prompt::new(&id, tokens.clone()).params(params));
            self.later_turns.push(id.clone());
            return self.prefilling.push((id, tokens));
        }
        let text = self.random.u32(..3) * 1000;
        let mut tokens: Vec<_> = (text..text + self.random.u32(1..90)).collect();
        tokens.extend((0..self.random.u32(..20)).map(|_| self.random.u32(..)));
        if self.random.u8(..5) == 0 {
            self.dispatch(id, tokens, Params::new());
        } else if let Some(params) = self.invitation.clone().filter(|_| self.random.u8(..4) > 0) {
            self.send_to_both(id, tokens, params);
        } else {
            self.prefill.submit(Prompt::new(&id, tokens.clone()).for_remote_decode());
            self.prefilling.push((id, tokens));
        }
    }

    fn next_turn(&mut self) -> Option<(Vec<u32>, Params)> {
        let reply =
            |id: &str| self.decode.served(id).params.clone()?.ok().filter(|it| !it.is_empty());
        let index = self.decoding.iter().position(|(id, _)| reply(id).is_some())?;
        let (id, mut tokens) = self.decoding.remove(index);
        if tokens.len() > LONGEST_HISTORY || self.random.u8(..3) == 0 {
            tokens.truncate(self.random.usize(1..=tokens.len().min(LONGEST_HISTORY)));
        }
        tokens.extend((0..self.random.u32(..10)).map(|_| self.random.u32(..)));
        Some((tokens, reply(&id)?))
    }

    fn send_to_both(&mut self, id: String, tokens: Vec<u32>, params: Params) {
        let first = self.random.usize(..2);
        for side in [first, 1 - first] {
            match side {
                0 => self.prefill.submit(Prompt::new(&id, tokens.clone()).for_remote_decode()),
                _ => self.dispatch(id.clone(), tokens.clone(), params.clone()),
            }
            (0..self.random.u32(..4)).for_each(|_| self.step());
        }
        self.concurrent.push(id);
    }

    fn dispatch(&mut self, id: String, tokens: Vec<u32>, params: Params) {
        let random = &mut self.random;
        if random.u8(..12) == 0 {
            self.decode.submit(Prompt::new(&id, [0]).params(params));
            return self.decode.abort(&id);
        }
        let blocks = (tokens.len() as u32 - 1) / 16;
        let have = match random.u8(..4) {
            0 => vec![random.u32(..=blocks) * 16; self.groups],
            1 => (0..self.groups).map(|_| random.u32(..=blocks) * 16).collect(),
            _ => Vec::new(),
        };
        let limit = if random.u8(..10) == 0 { random.u32(..64) } else { u32::MAX };
        let (length, generated) = (tokens.len() as u32, random.u32(..20));
        let prompt = Prompt::new(&id, tokens.clone()).params(params).having(have);
        self.decode.submit(prompt.loading_at_most(limit).generating(generated));
        self.decoding.push((id, tokens.into_iter().chain(length..length + generated).collect()));
    }

    fn step(&mut self) {
        for host in [&mut self.prefill, &mut self.decode] {
            let victim = self.random.choice(host.live()).unwrap_or_default();
            match self.random.u16(..200) {
                0..10 => host.abort(&victim),
                10..30 => host.preempt(&victim),
                30 => host.reset(),
                31 => host.sleep_and_wake(),
                _ => {}
            }
            host.step();
        }
        for (id, tokens, params) in take_prefilled(&self.prefill, &mut self.prefilling) {
            self.invitation = self.prefill.served(&id).invitation().or(self.invitation.take());
            self.dispatch(id, tokens, params);
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn take_prefilled(
    prefill: &Host,
    prefilling: &mut Vec<(String, Vec<u32>)>,
) -> Vec<(String, Vec<u32>, Params)> {
    let done = prefilling.extract_if(.., |(id, _)| prefill.served(id).params.is_some());
    done.map(|(id, tokens)| (id.clone(), tokens, prefill.served(&id).handoff())).collect()
}

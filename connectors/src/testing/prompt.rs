//! Requests for the test host.

use kvferry_engine::{Digest, Fingerprint};

use crate::{Params, Place, REMOTE_DECODE_KEY, Request};

/// A request. Its KV at each position follows from all the tokens up to there.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(super) id: String,
    /// A hash of each prefix.
    pub(super) chain: Vec<u64>,
    pub(super) params: Params,
    pub(super) have: Vec<u32>,
    pub(super) generate: u32,
    pub(super) load_limit: u32,
    pub(super) hash_tokens: u32,
    family: Option<String>,
    place: Option<Place>,
    facets: Option<Fingerprint>,
}

impl Prompt {
    /// A request for these tokens that generates none.
    pub fn new(id: impl Into<String>, tokens: impl IntoIterator<Item = u32>) -> Self {
        let (chain, params, have, family, place, facets) = Default::default();
        let (id, generate, load_limit, hash_tokens) = (id.into(), 0, u32::MAX, 1);
        let mut prompt = Self {
            id,
            chain,
            params,
            have,
            generate,
            load_limit,
            hash_tokens,
            family,
            place,
            facets,
        };
        tokens.into_iter().for_each(|token| prompt.push(token));
        prompt
    }

    /// The same under another id.
    #[must_use]
    pub fn named(self, id: impl Into<String>) -> Self {
        Self { id: id.into(), ..self }
    }

    /// The same with these transfer params.
    #[must_use]
    pub fn params(self, params: Params) -> Self {
        Self { params, ..self }
    }

    /// The same, as a router sends it to prefill.
    #[must_use]
    pub fn for_remote_decode(mut self) -> Self {
        self.params.insert(REMOTE_DECODE_KEY.into(), true.into());
        self
    }

    /// The same, with a hit of so many tokens per group in the host's own prefix cache.
    #[must_use]
    pub fn having(self, have: impl Into<Vec<u32>>) -> Self {
        Self { have: have.into(), ..self }
    }

    /// The same, going on for so many tokens. Each is the number of its position.
    #[must_use]
    pub fn generating(self, tokens: u32) -> Self {
        Self { generate: tokens, ..self }
    }

    /// The same, for which the host takes no more than so many of the tokens on offer.
    #[must_use]
    pub fn loading_at_most(self, tokens: u32) -> Self {
        Self { load_limit: tokens, ..self }
    }

    /// The same, as one of several samples.
    #[must_use]
    pub fn in_family(self, family: impl Into<String>) -> Self {
        Self { family: Some(family.into()), ..self }
    }

    /// The same, as one sequence of a call.
    #[must_use]
    pub fn at(self, place: Place) -> Self {
        Self { place: Some(place), ..self }
    }

    /// The same with facets of its own, as an adapter gives them.
    #[must_use]
    pub fn with_facets(self, facets: Fingerprint) -> Self {
        Self { facets: Some(facets), ..self }
    }

    pub(super) fn push(&mut self, token: u32) {
        let before = self.chain.last().copied().unwrap_or(1);
        self.chain.push(fastrand::Rng::with_seed(before ^ u64::from(token)).u64(..));
    }
}

impl Request for Prompt {
    fn id(&self) -> &str {
        &self.id
    }

    fn tokens(&self) -> u32 {
        self.chain.len() as u32
    }

    fn digest(&self, tokens: u32) -> Option<Digest> {
        let last = self.chain.get(tokens.checked_sub(1)? as usize)?;
        Some(Digest::of(&last.to_le_bytes()))
    }

    fn block_hashes(&self, first: usize) -> Vec<Digest> {
        (first as u32 + 1..).map_while(|count| self.digest(count * self.hash_tokens)).collect()
    }

    fn family(&self) -> Option<String> {
        self.family.clone()
    }

    fn facets(&self) -> Option<Fingerprint> {
        self.facets.clone()
    }

    fn place(&self) -> Option<Place> {
        self.place.clone()
    }
}

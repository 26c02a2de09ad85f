//! A request that has no tokens: its chunks' hashes stand for them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Digest;
use crate::connectors::Request;
use crate::pattern::Content;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prompt {
    pub id: String,
    pub arrival: Duration,
    pub tokens: u32,
    pub chunk_tokens: u32,
    /// One per chunk, the partial last one included. Each covers all chunks before it.
    pub hashes: Vec<u64>,
}

impl Prompt {
    /// Its KV, which is the same in all prompts as far as they share a prefix.
    pub fn content(&self) -> Content {
        Content::chunked(self.chunk_tokens, self.hashes.clone())
    }

    pub fn whole_chunks(&self) -> &[u64] {
        &self.hashes[..(self.tokens / self.chunk_tokens) as usize]
    }
}

impl Request for Prompt {
    fn id(&self) -> &str {
        &self.id
    }

    fn tokens(&self) -> u32 {
        self.tokens
    }

    fn digest(&self, tokens: u32) -> Option<Digest> {
        let hash = self.hashes.get((tokens.checked_sub(1)? / self.chunk_tokens) as usize)?;
        (tokens <= self.tokens).then(|| Digest::of(format!("{hash} {tokens}").as_bytes()))
    }

    fn block_hashes(&self, first: usize) -> Vec<Digest> {
        self.whole_chunks().iter().skip(first).map(|hash| Digest::of(&hash.to_le_bytes())).collect()
    }

    fn family(&self) -> Option<String> {
        None
    }
}

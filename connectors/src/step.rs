//! What passes between a scheduler and its ranks.

use std::collections::HashMap;

use kvferry_engine::Error;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::RequestId;

/// A step's metadata or a rank's report, as bytes that the host carries. Empty if there is no news.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message(Vec<u8>);

impl Message {
    /// Encodes `value`; its default becomes the empty message.
    ///
    /// # Errors
    /// The type needs a self-describing format, as `serde_json::Value` does.
    pub fn encode<T: Serialize + Default>(value: &T) -> Result<Self, Error> {
        let encode = |value| {
            postcard::to_stdvec(value)
                .map_err(|cause| Error::invalid(format!("cannot encode a message: {cause}")))
        };
        let bytes = encode(value)?;
        Ok(if bytes == encode(&T::default())? { Self::default() } else { Self(bytes) })
    }

    /// Decodes what [`encode`](Self::encode) made of a `T`.
    ///
    /// # Errors
    /// The bytes are something else.
    pub fn decode<T: DeserializeOwned + Default>(&self) -> Result<T, Error> {
        if self.is_empty() {
            return Ok(T::default());
        }
        match postcard::take_from_bytes(&self.0) {
            Ok((value, [])) => Ok(value),
            _ => Err(foreign_message()),
        }
    }

    /// Whether it says nothing. A host need not deliver an empty report.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The bytes to carry.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl From<Vec<u8>> for Message {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

pub(crate) fn foreign_message() -> Error {
    Error::invalid(
        "the message is not from this connector's other side; \
         the scheduler and its ranks must run the same stack and version",
    )
}

/// How a load or a save ended. A host must handle every case, so none will be added.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// The blocks hold the tokens that were asked for.
    Loaded,
    /// The blocks are undefined, and no longer written: recompute the request, or fail it.
    LoadFailed(Error),
    /// The finished request's blocks are no longer read, whether or not they were of use.
    Saved,
}

/// The end of a request's load or save.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Completion {
    /// Whose it is.
    pub request: RequestId,
    /// How it ended.
    pub outcome: Outcome,
}

impl Completion {
    /// The end of one of `request`'s operations.
    pub fn new(request: impl Into<RequestId>, outcome: Outcome) -> Self {
        Self { request: request.into(), outcome }
    }
}

/// What a rank has to tell.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Output {
    /// For the host, which acts on one once every rank has given it.
    pub completions: Vec<Completion>,
    /// For the scheduler side.
    pub report: Message,
}

impl Output {
    /// What a rank has to say.
    pub fn new(completions: Vec<Completion>, report: Message) -> Self {
        Self { completions, report }
    }
}

/// Counts ranks' completions, for a host that does not do so itself.
#[derive(Debug)]
pub struct Tally {
    ranks: u32,
    open: HashMap<RequestId, (u32, Outcome)>,
}

impl Tally {
    /// A tally over `ranks`.
    pub fn new(ranks: u32) -> Self {
        Self { ranks, open: HashMap::new() }
    }

    /// Takes one rank's completion, and gives the instance's with the last. A load has failed if
    /// it failed on any rank.
    pub fn add(&mut self, completion: Completion) -> Option<Completion> {
        let Completion { request, outcome } = completion;
        let (seen, outcome) = match self.open.remove(&request) {
            Some((seen, failure @ Outcome::LoadFailed(_))) => (seen + 1, failure),
            Some((seen, _)) => (seen + 1, outcome),
            None => (1, outcome),
        };
        if seen >= self.ranks {
            return Some(Completion { request, outcome });
        }
        self.open.insert(request, (seen, outcome));
        None
    }

    /// Whether no completion still waits for a rank.
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }
}

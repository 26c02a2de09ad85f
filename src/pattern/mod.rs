//! Fills a cache with bytes that depend only on their logical coordinates, and checks them.
//!
//! Each byte follows from its part's name, its head, its token, its place in the cell and a seed.
//! Any two ranks therefore agree on it, whatever their layouts, and no plan is consulted: a check
//! that passes shows that a transfer was right, not merely that it followed its plan.
//!
//! ```
//! use kvferry::model::{Arrangement, Deployment, Model, wanted};
//! use kvferry::pattern::{self, Content};
//!
//! let deployment = Deployment::new(&Model::load("qwen2.5-7b", None)?, Arrangement::tp(4))?;
//! let cache = deployment.allocate(0, 8)?;
//! let request = wanted(&deployment.tables(20, [5, 2])?, 0..20);
//! pattern::fill(&cache, &Content::uniform(7), &request)?;
//! assert_eq!(pattern::check(&cache, &Content::uniform(7), &request)?, 20 * 28 * 512);
//! assert!(pattern::check(&cache, &Content::uniform(8), &request).is_err());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod content;
#[cfg(test)]
mod tests;
mod walk;

pub use self::content::Content;
use self::walk::{Reach, Stretch, walk};
use crate::Fingerprint;
use crate::layout::{BlockId, Wanted};
use crate::memory::{Cache, MemoryError};

const POISON: u8 = 0xa5;

/// That of an instance whose cache holds this pattern. It has no weights, so its name counts.
pub(crate) fn fingerprint() -> Fingerprint {
    let facets = [("weights", "a test pattern"), (Fingerprint::MODEL_NAME, "the layout's")];
    Fingerprint::new(facets).expect("two facets are few")
}

/// A cache does not hold what it should, or could not be reached.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PatternError {
    /// The first wrong byte.
    #[error(transparent)]
    Mismatch(Box<Mismatch>),
    /// The block tables do not suit the cache, or its device failed.
    #[error(transparent)]
    Failed(#[from] crate::Error),
}

/// A wrong byte, in logical coordinates.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{part}, head {head}, token {token}, byte {byte} (in block {block}) \
     is {found:#04x} and should be {expected:#04x}"
)]
#[non_exhaustive]
pub struct Mismatch {
    /// The part's name.
    pub part: String,
    /// The head or channel, counted over all ranks.
    pub head: u32,
    /// The first token of the cell; for a state, the last token that it has absorbed.
    pub token: u32,
    /// The byte within the cell.
    pub byte: u32,
    /// The block that holds it.
    pub block: BlockId,
    /// What is there.
    pub found: u8,
    /// What should be.
    pub expected: u8,
}

impl From<MemoryError> for PatternError {
    fn from(error: MemoryError) -> Self {
        Self::Failed(error.into())
    }
}

/// Writes `content` for every token of `request` whose block is not null, as prefill would, and
/// returns how many bytes that was.
///
/// # Errors
/// The tables do not suit the cache, or its device failed.
pub fn fill(cache: &Cache, content: &Content, request: &[Wanted]) -> Result<u64, PatternError> {
    let mut buffer = Vec::new();
    walk(cache, request, Reach::Held, |stretch| {
        content.render(stretch, &mut buffer);
        Ok(stretch.region.write(stretch.offset, &buffer)?)
    })
}

/// Overwrites all that [`fill`] would write, so that a check cannot pass on older bytes.
///
/// # Errors
/// As for [`fill`].
pub fn poison(cache: &Cache, request: &[Wanted]) -> Result<u64, PatternError> {
    let mut buffer = Vec::new();
    walk(cache, request, Reach::Held, |stretch| {
        buffer.resize(stretch.bytes(), POISON);
        Ok(stretch.region.write(stretch.offset, &buffer)?)
    })
}

/// Checks every byte that a pull of `request` must have written, and returns how many that was.
///
/// # Errors
/// Names the first wrong byte, or as for [`fill`].
pub fn check(cache: &Cache, content: &Content, request: &[Wanted]) -> Result<u64, PatternError> {
    let (mut expected, mut found) = (Vec::new(), Vec::new());
    walk(cache, request, Reach::Pulled, |stretch| {
        content.render(stretch, &mut expected);
        found.resize(expected.len(), 0);
        stretch.region.read(stretch.offset, &mut found)?;
        if found == expected {
            return Ok(());
        }
        let at = found.iter().zip(&expected).take_while(|(a, b)| a == b).count();
        Err(PatternError::Mismatch(Box::new(mismatch(stretch, at, found[at], expected[at]))))
    })
}

fn mismatch(stretch: &Stretch, at: usize, found: u8, expected: u8) -> Mismatch {
    let view = stretch.part.cell;
    let cell = stretch.cells[at / view.len as usize];
    Mismatch {
        part: stretch.part.name.clone(),
        head: cell.head,
        token: cell.token,
        byte: view.start + (at % view.len as usize) as u32,
        block: cell.block,
        found,
        expected,
    }
}

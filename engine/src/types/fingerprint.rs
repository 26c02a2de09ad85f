//! What computed some KV.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::config::limits::{FACET_BYTES, FACETS};
use crate::error::Error;

/// Differences that one error spells out. Two unrelated models differ in dozens.
const DIFFERENCES_LISTED: usize = 4;

/// Everything but the tokens that determines some KV, as named *facets*: the weights' digest, the
/// cache's type, each setting. KV moves only between equal fingerprints.
///
/// ```
/// use kvferry_engine::Fingerprint;
///
/// let ours = Fingerprint::new([("weights", "3fa9"), ("dtype", "bfloat16")])?;
/// let theirs = Fingerprint::new([("dtype", "float16"), ("weights", "3fa9")])?;
/// let difference = ours.differences(&theirs).unwrap();
/// assert_eq!(difference, "`dtype` is bfloat16 here, but float16 there");
/// # Ok::<(), kvferry_engine::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Fingerprint(Arc<BTreeMap<String, String>>);

impl Fingerprint {
    /// The facet by which an instance insists on its model's name. If either side has it, the two
    /// [layouts](crate::layout::Layout::model) must have one name. Otherwise names play no part.
    pub const MODEL_NAME: &str = "model_name";

    /// What the names of a drafter's facets begin with. They count only if both sides have some,
    /// since a consumer without a drafter does not read that part of the cache.
    pub const DRAFTER: &str = "draft.";

    /// A fingerprint with these facets. Of two with one name, the later counts. A name or value of
    /// more than 128 bytes is replaced by its hash.
    ///
    /// # Errors
    /// There are more than 1,024 facets.
    pub fn new(
        facets: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self, Error> {
        let mut kept = BTreeMap::new();
        for (name, value) in facets {
            kept.insert(shortened(name.into()), shortened(value.into()));
            if kept.len() > FACETS {
                return Err(Error::invalid(format!("a fingerprint has at most {FACETS} facets")));
            }
        }
        Ok(Self(Arc::new(kept)))
    }

    /// Its facets' names and values, in order of name.
    pub fn facets(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (&name[..], &value[..]))
    }

    /// Whether it has the facet [`MODEL_NAME`](Self::MODEL_NAME).
    pub fn insists_on_name(&self) -> bool {
        self.0.contains_key(Self::MODEL_NAME)
    }

    /// Says which facets differ, or `None` if KV may move between the two.
    pub fn differences(&self, other: &Self) -> Option<String> {
        if self == other {
            return None;
        }
        let names: BTreeSet<_> = self.0.keys().chain(other.0.keys()).collect();
        let is_drafters = |name: &String| name.starts_with(Self::DRAFTER);
        let both_draft = self.0.keys().any(is_drafters) && other.0.keys().any(is_drafters);
        let counts = |name: &String| name != Self::MODEL_NAME && (both_draft || !is_drafters(name));
        let differs = |name: &&String| counts(name) && self.0.get(*name) != other.0.get(*name);
        let differing = Vec::from_iter(names.into_iter().filter(differs));
        let describe = |name: &&String| {
            let [ours, theirs] = [self, other].map(|it| it.0.get(*name).map_or("absent", |it| it));
            format!("`{name}` is {ours} here, but {theirs} there")
        };
        let mut listed = Vec::from_iter(differing.iter().take(DIFFERENCES_LISTED).map(describe));
        if differing.len() > listed.len() {
            listed.push(format!("and {} more differ", differing.len() - listed.len()));
        }
        (!listed.is_empty()).then(|| listed.join("; "))
    }
}

fn shortened(text: String) -> String {
    match text.len() {
        0..=FACET_BYTES => text,
        _ => format!("#{}", &blake3::hash(text.as_bytes()).to_hex()[..32]),
    }
}

impl TryFrom<BTreeMap<String, String>> for Fingerprint {
    type Error = Error;

    fn try_from(facets: BTreeMap<String, String>) -> Result<Self, Error> {
        Self::new(facets)
    }
}

/// Sixteen hex digits, for people to compare.
impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let facets = Vec::from_iter(self.facets().filter(|(name, _)| *name != Self::MODEL_NAME));
        let hash = blake3::hash(&postcard::to_stdvec(&facets).expect("a Vec has room"));
        f.write_str(&hash.to_hex()[..16])
    }
}

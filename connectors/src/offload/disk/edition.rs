//! The records that share a description, and how this instance's blocks are made of them.

use std::collections::BTreeSet;
use std::sync::Arc;

use kvferry_engine::layout::{GroupKind, Layout, Wanted};
use kvferry_engine::plan::Plan;
use kvferry_engine::transfer::Transfer;
use kvferry_engine::{Digest, Error, Fingerprint};

use super::format::{Description, PAGE_BYTES, Piece, StoredGroup, pages};
use crate::Instance;
use crate::offload::blocks::check_hashing;

/// How this instance keeps blocks, whatever computes them.
pub(super) struct Shape {
    /// With no fingerprint.
    description: Description,
    /// For each group and rank, which piece its slots hold.
    held: Vec<Vec<Option<usize>>>,
}

impl Shape {
    pub fn new(instance: &Instance, slots: &[Layout]) -> Self {
        let (mut groups, mut held) = (Vec::new(), Vec::new());
        for (index, shape) in instance.groups.iter().enumerate() {
            let mut pieces = Vec::new();
            let mut number = |piece| {
                pieces.iter().position(|known| *known == piece).unwrap_or_else(|| {
                    pieces.push(piece);
                    pieces.len() - 1
                })
            };
            let ours = slots.iter().map(|rank| Piece::of(&rank.groups[index]));
            held.push(ours.map(|piece| piece.map(&mut number)).collect());
            let is_state = shape.kind == GroupKind::State;
            groups.push(StoredGroup { is_state, tokens_per_block: shape.tokens_per_block, pieces });
        }
        let description = Description {
            model: slots.first().map(|rank| rank.model.clone()).unwrap_or_default(),
            fingerprint: Default::default(),
            hashing: instance.hashing.clone(),
            hash_tokens: instance.hash_tokens,
            groups,
        };
        Self { description, held }
    }

    pub fn describe(&self, fingerprint: &Fingerprint) -> Description {
        let facets = fingerprint.facets().map(|(name, value)| (name.into(), value.into()));
        Description { fingerprint: facets.collect(), ..self.description.clone() }
    }

    /// The first of the ranks that hold a piece.
    pub fn writer_of(&self, group: usize, piece: u32) -> usize {
        self.held[group].iter().position(|held| *held == Some(piece as usize)).unwrap_or(0)
    }

    pub fn ranks(&self) -> usize {
        self.held.first().map_or(0, Vec::len)
    }

    /// About what a file with one block of each group takes.
    pub fn least_folder_bytes(&self) -> u64 {
        let head = pages(self.description.encode().len() as u64) + 3 * PAGE_BYTES;
        let record = |group: &StoredGroup| {
            group.pieces.iter().map(|it| pages(it.bytes + 1) + PAGE_BYTES).sum::<u64>()
        };
        self.description.groups.iter().map(|group| head + record(group)).sum()
    }

    /// Bytes of KV in one block of each group.
    pub fn block_bytes(&self) -> impl Iterator<Item = u64> {
        self.description.groups.iter().map(|group| group.pieces.iter().map(|it| it.bytes).sum())
    }
}

pub(super) struct Edition {
    pub digest: Digest,
    pub description: Description,
    /// For each of this instance's groups, if its blocks can be made of these records.
    pub recipes: Vec<Option<Recipe>>,
}

#[derive(Default)]
pub(super) struct Recipe {
    /// The stored groups whose record of the block is needed.
    pub groups: BTreeSet<u32>,
    pub copies: Vec<PieceCopy>,
}

/// What one rank takes of one stored piece.
pub(super) struct PieceCopy {
    pub rank: usize,
    pub group: u32,
    pub piece: usize,
    pub transfer: Arc<Transfer>,
}

impl Edition {
    /// Fails with what keeps this instance from using the records.
    pub fn new(
        digest: Digest,
        description: Description,
        shape: &Shape,
        fingerprint: &Fingerprint,
    ) -> Result<Self, String> {
        let (ours, theirs) = (&shape.description, &description);
        let stored = Fingerprint::new(theirs.fingerprint.clone()).map_err(|it| it.to_string())?;
        fingerprint.differences(&stored).map_or(Ok(()), Err)?;
        if (fingerprint.insists_on_name() || stored.insists_on_name()) && ours.model != theirs.model
        {
            return Err(format!(
                "the model is {:?} here, but {:?} there",
                ours.model, theirs.model
            ));
        }
        let hashing = |it: &Description| (it.hash_tokens, it.hashing.clone());
        check_hashing(hashing(ours), hashing(theirs))?;
        let recipes = (0..ours.groups.len()).map(|group| Recipe::new(shape, group, theirs));
        let recipes: Vec<_> = recipes.collect();
        let kept = recipes.iter().zip(&ours.groups).filter(|(_, group)| !group.pieces.is_empty());
        let mut kept = kept.map(|(recipe, _)| recipe);
        if let Some(Err(error)) = kept.next().filter(|_| kept.all(Result::is_err)) {
            return Err(error.to_string());
        }
        Ok(Self { digest, description, recipes: recipes.into_iter().map(Result::ok).collect() })
    }

    /// Tells this edition's records of a stored group apart from all others in the index.
    pub fn seed(&self, group: u32) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|at| self.digest.0[at])).wrapping_add(group.into())
    }
}

impl Recipe {
    /// Each stored piece stands for a producer's rank, so a record is planned as any pull is.
    fn new(shape: &Shape, group: usize, stored: &Description) -> Result<Self, Error> {
        let ours = &shape.description.groups[group];
        let (mut pieces, mut layouts) = (Vec::new(), Vec::new());
        // Only blocks of one size have the same name.
        for (index, theirs) in (0..).zip(&stored.groups) {
            if theirs.tokens_per_block == ours.tokens_per_block {
                pieces.extend((0..theirs.pieces.len()).map(|piece| (index, piece)));
                layouts.extend(theirs.pieces.iter().map(|piece| theirs.layout_of(piece)));
            }
        }
        let (tokens, mut recipe) = (ours.tokens_per_block, Self::default());
        let wanted = [Wanted::new(0..tokens, vec![0])];
        for (rank, held) in shape.held[group].iter().enumerate() {
            let Some(held) = *held else { continue };
            let local = ours.layout_of(&ours.pieces[held]);
            let plan = Plan::new(&local, rank as u32, shape.ranks() as u32, &layouts)?;
            for source in plan.sources(&wanted) {
                let transfer = Arc::new(plan.transfer(source, tokens, &[vec![0]], &wanted)?);
                let (group, piece) = pieces[source as usize];
                recipe.groups.insert(group);
                recipe.copies.push(PieceCopy { rank, group, piece, transfer });
            }
        }
        Ok(recipe)
    }
}

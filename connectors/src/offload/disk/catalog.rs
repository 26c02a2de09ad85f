//! The index of the records that this instance can read. It does no I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::edition::{Edition, Recipe};
use super::format::{Geometry, Name, SegmentId};
use crate::offload::blocks::Key;
use crate::offload::journal::Journal;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub segment: SegmentId,
    pub record: u32,
}

struct Listed {
    geometry: Arc<Geometry>,
    seed: u64,
    keys: Vec<u64>,
}

#[derive(Default)]
pub(in crate::offload) struct Catalog {
    /// This instance's own comes first.
    editions: Vec<Arc<Edition>>,
    segments: BTreeMap<SegmentId, Listed>,
    /// By 64 bits of the name: a record that is another block is found out when it is read. A hash
    /// table would keep the lock for long whenever it grew.
    places: BTreeMap<u64, Place>,
    /// Segments before this one are the next to be evicted.
    pub(super) aging_before: SegmentId,
    journal: Arc<Journal>,
}

/// A block as an edition has it: a record for each group of its recipe.
pub(super) struct Found {
    pub edition: Arc<Edition>,
    pub records: Vec<(u32, Place, Arc<Geometry>)>,
}

impl Key {
    pub(super) fn name(&self) -> Name {
        Name { hash: self.hash, position: self.named_position() }
    }

    /// 64 bits of its hash and position.
    pub(in crate::offload) fn short_name(&self) -> u64 {
        self.name().short()
    }
}

impl Catalog {
    pub(super) fn new(journal: Arc<Journal>) -> Self {
        Self { journal, ..Self::default() }
    }

    pub(super) fn add_edition(&mut self, edition: Arc<Edition>) {
        self.editions.push(edition);
    }

    pub(super) fn add_segment(
        &mut self,
        id: SegmentId,
        edition: &Edition,
        geometry: Arc<Geometry>,
    ) {
        let seed = edition.seed(geometry.header.group);
        self.segments.entry(id).or_insert(Listed { geometry, seed, keys: Vec::new() });
    }

    /// Of two records of one block, the later counts.
    pub(super) fn add(
        &mut self,
        segment: SegmentId,
        records: impl IntoIterator<Item = (u32, Name)>,
    ) {
        let Some(Listed { seed, keys, .. }) = self.segments.get_mut(&segment) else { return };
        for (record, name) in records {
            let (key, place) = (name.short() ^ *seed, Place { segment, record });
            self.places.entry(key).and_modify(|known| *known = place.max(*known)).or_insert(place);
            keys.push(key);
        }
    }

    /// Whether the file was begun for this catalog, and is neither gone nor about to go.
    pub(super) fn may_fill(&self, id: SegmentId, geometry: &Arc<Geometry>) -> bool {
        let is_own = |listed: &Listed| Arc::ptr_eq(&listed.geometry, geometry);
        id >= self.aging_before && self.segments.get(&id).is_some_and(is_own)
    }

    /// Returns how many blocks have gone with it.
    pub(super) fn remove_segment(&mut self, id: SegmentId) -> u64 {
        let Some(Listed { seed, keys, .. }) = self.segments.remove(&id) else { return 0 };
        let before = self.places.len();
        for key in keys {
            if self.places.get(&key).is_some_and(|place| place.segment == id) {
                self.places.remove(&key);
                self.journal.doubt(key ^ seed);
            }
        }
        (before - self.places.len()) as u64
    }

    /// Drops the records that were found, and says whether any was still listed.
    pub(super) fn forget(&mut self, key: &Key, found: &Found) -> bool {
        let before = self.places.len();
        for (group, place, _) in &found.records {
            let key = key.short_name() ^ found.edition.seed(*group);
            if self.places.get(&key) == Some(place) {
                self.places.remove(&key);
            }
        }
        self.journal.doubt(key.short_name());
        self.places.len() < before
    }

    pub fn has(&self, key: &Key) -> bool {
        self.edition_with(key, SegmentId(0)).is_some()
    }

    /// Whether it is stored, and not about to be evicted.
    pub(super) fn will_keep(&self, key: &Key) -> bool {
        self.edition_with(key, self.aging_before).is_some()
    }

    pub(super) fn find(&self, key: &Key) -> Option<Found> {
        let (edition, recipe) = self.edition_with(key, SegmentId(0))?;
        let record = |&group: &u32| {
            let place = self.place(edition, group, key)?;
            Some((group, place, self.segments.get(&place.segment)?.geometry.clone()))
        };
        Some(Found {
            edition: edition.clone(),
            records: recipe.groups.iter().map(record).collect::<Option<_>>()?,
        })
    }

    fn edition_with(&self, key: &Key, oldest: SegmentId) -> Option<(&Arc<Edition>, &Recipe)> {
        self.editions.iter().find_map(|edition| {
            let recipe = edition.recipes[key.group].as_ref()?;
            let is_kept =
                |&group| self.place(edition, group, key).is_some_and(|it| it.segment >= oldest);
            recipe.groups.iter().all(is_kept).then_some((edition, recipe))
        })
    }

    fn place(&self, edition: &Edition, group: u32, key: &Key) -> Option<Place> {
        self.places.get(&(key.short_name() ^ edition.seed(group))).copied()
    }
}

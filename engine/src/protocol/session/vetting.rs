//! Deciding, before a claim counts as kept, whether its KV is of use here.

use std::sync::Arc;

use super::{Effect, Links, Session};
use crate::error::{Error, ErrorKind};
use crate::layout::Layout;
use crate::plan::Fit;
use crate::types::Fingerprint;

/// The layouts of the ranks that will pull a claim.
pub(crate) type Readers = Arc<[Layout]>;

pub(super) struct Fitting {
    readers: Readers,
    outcome: Option<Result<Fit, Error>>,
}

/// What, beyond the fingerprints, must be equal.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Proviso {
    #[default]
    Nothing,
    /// One side insists on its name.
    Names,
    /// One side has no fingerprint.
    NamesAlone,
}

impl Proviso {
    pub fn check(self, fit: &Fit) -> Result<(), Error> {
        if self == Self::Nothing { Ok(()) } else { fit.check_names() }
    }
}

impl Session {
    pub(super) fn compare(
        &self,
        ours: Option<&Fingerprint>,
        theirs: Option<&Fingerprint>,
    ) -> Result<Proviso, Error> {
        let refuse = |cause| Err(Error::new(ErrorKind::Incompatible, cause));
        match ours.zip(theirs) {
            Some((ours, theirs)) => match ours.differences(theirs) {
                Some(what) => refuse(format!("{} computed other KV: {what}", self.producer)),
                None if ours.insists_on_name() || theirs.insists_on_name() => Ok(Proviso::Names),
                None => Ok(Proviso::Nothing),
            },
            None if self.requires_fingerprint => {
                let who = ours.map_or("this engine".into(), |_| self.producer.to_string());
                refuse(format!("{who} has no fingerprint, and `require_fingerprint` is set"))
            }
            None => Ok(Proviso::NamesAlone),
        }
    }

    /// `None` while it is being worked out. It lasts as long as the links, which a producer drops
    /// when its cache changes.
    pub(super) fn ask_for_fit(&mut self) -> Option<&Result<Fit, Error>> {
        let (Links::Up { fitting, .. }, Some(readers)) = (&mut self.links, &self.readers) else {
            return None;
        };
        if fitting.as_ref().is_none_or(|it| !Arc::ptr_eq(&it.readers, readers)) {
            *fitting = Some(Fitting { readers: readers.clone(), outcome: None });
            self.effects.push_back(Effect::Fit(self.epoch, readers.clone()));
        }
        fitting.as_ref()?.outcome.as_ref()
    }

    pub(super) fn fitted(&mut self, readers: &Readers, outcome: Result<Fit, Error>) {
        let Links::Up { fitting: Some(fitting), .. } = &mut self.links else { return };
        if !Arc::ptr_eq(&fitting.readers, readers) {
            return;
        }
        let passing = outcome.as_ref().err().filter(|it| it.kind() != ErrorKind::Incompatible);
        let passing = passing.is_some();
        fitting.outcome = Some(outcome);
        self.claims.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.confirm(id));
        if passing && let Links::Up { fitting, .. } = &mut self.links {
            *fitting = None;
        }
    }
}

//! What two sets of layouts say beforehand about whether a pull between them can work.

use super::cover::Piece;
use super::{Plan, incompatible};
use crate::error::Error;
use crate::layout::{GroupKind, Layout};

/// The objections that hold for some offers only.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fit {
    unlike_names: Option<String>,
    /// The shortest of the producer's windows in which a reader wants more than it keeps.
    short_window: Option<(u32, String)>,
}

impl Fit {
    /// Of every rank of a consumer to one producer.
    pub fn of_all(readers: &[Layout], remote: &[Layout]) -> Result<Self, Error> {
        readers.iter().try_fold(Self::default(), |all, local| {
            let Self { unlike_names, short_window } = Plan::taking_turn(local, 0, remote)?.fit;
            Ok(Self {
                unlike_names: all.unlike_names.or(unlike_names),
                short_window: all.short_window.into_iter().chain(short_window).min(),
            })
        })
    }

    pub(super) fn new(unlike_names: Option<String>, pieces: &[Piece]) -> Self {
        let short = |piece: &Piece| match (piece.source.group.kind, piece.target.group.kind) {
            (GroupKind::Window { tokens: kept }, GroupKind::Window { tokens })
                if tokens <= kept =>
            {
                None
            }
            (GroupKind::Window { tokens: kept }, _) => Some((kept, piece.target.part.name.clone())),
            _ => None,
        };
        Self { unlike_names, short_window: pieces.iter().filter_map(short).min() }
    }

    pub fn check_names(&self) -> Result<(), Error> {
        self.unlike_names.clone().map_or(Ok(()), |cause| Err(incompatible(cause)))
    }

    /// Whether a whole offer of so many tokens could be pulled.
    pub fn check_length(&self, tokens: u32) -> Result<(), Error> {
        match &self.short_window {
            Some((kept, part)) if tokens > *kept => Err(incompatible(format!(
                "part `{part}`: the producer keeps only the last {kept} of {tokens} tokens, and \
                 this instance needs more"
            ))),
            _ => Ok(()),
        }
    }
}

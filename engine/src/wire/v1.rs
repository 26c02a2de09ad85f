//! Version 1, and what later versions append to it. Released engines read exactly this, so no tag or
//! order here may ever change.

use std::sync::Arc;

use super::format::{
    Format, Malformed, Reader, Writer, append_each, fields, put_each, take_appended, take_each,
    variants,
};
use super::{Version, v2};
use crate::config::limits::FACETS;
use crate::error::{Error, ErrorKind};
use crate::ids::{ClaimId, Digest, HoldId, Incarnation, PullId};
use crate::layout::{Group, GroupKind, Layout, Part, Slice, Span, Strides};
use crate::memory::{Place, RegionInfo};
use crate::message::{
    Answer, Ask, Attempt, Beat, BlockTables, Card, Contents, HoldTerms, Listing, Message, Offering,
    Order, Query, Reader as ReadingRank, Reply, Report, Request, Seating, Seek,
};
use crate::transport::{GrantId, TransportError};
use crate::types::{Fingerprint, Party, ReleaseCause, Status};

#[rustfmt::skip]
fields! {
    Incarnation { 0 }
    PullId { 0 }
    GrantId { 0 }
    Digest { 0 }
    HoldId { instance, number }
    ClaimId { instance, number }
    Error { kind, message }

    Request { hold, seal, ask }
    Party { name, members }
    Listing { room, ticket, patience }
    Attempt { claim, readers }
    ReadingRank { attempt, rank, pull }
    Seating { instance_name, rank, ranks, address }
    Beat { link_age, uptime, generation }

    RegionInfo { len, place, elastic }
    Slice { rank, ranks, interleave }
    Span { start, len, total }
    Strides { block, kernel_block, token, shard }
}

#[rustfmt::skip]
variants! {
    Message {
        0: Ping,
        1: Request(request),
        2: Answer(answer),
        3: Order(order),
        4: Report(report),
        5: Query { id, query },
        6: Reply { id, reply },
        7: CloseService(service),
        8: Seek(seek),
        9: List(listing),
    }
    Ask {
        0: Claim(attempt),
        1: Read(rank),
        2: Done { reader, loaded, confirm },
        3: Release(attempt),
        4: Reserve(attempt),
        5: Follow(rank),
        6: Use(rank, pass),
        before V2: Self::Reserve(attempt) => Self::Claim(*attempt),
        before V2: Self::Follow(rank) | Self::Use(rank, _) => Self::Read(*rank),
    }
    Answer {
        0: Kept(claim + fingerprint),
        1: Over(claim),
        2: ClaimRefused(claim, error),
        3: Granted { pull, grant, blocks + fingerprint, attachment },
        4: Lasted(pull),
        5: PullRefused(pull, error),
        6: Reserved { claim, grant, blocks + fingerprint },
        7: Grown { pull, grant, blocks, mark + fingerprint },
        8: Found(claim, ticket),
    }
    Order {
        0: Vouch { instance, beat, valid_for, floor },
        1: Offer(offering),
        2: Withdraw(hold, cause),
        3: Reject(error),
        4: Recall(hold),
        5: GiveUp(hold),
        6: Demanded(hold),
        before V2: Self::Recall(hold) | Self::GiveUp(hold) => Self::Withdraw(*hold, ReleaseCause::Withdrawn),
    }
    Report {
        0: Beat { seat, welcomed, beat },
        1: Ended(hold, cause),
        2: Leave,
        3: Demanded(hold),
    }
    Query {
        0: Ranks,
        1: Card,
        2: Status,
        3: Transport { service, name, request },
        4: SetDraining(draining),
        5: Withdraw { request },
        6: Call(question),
    }
    Reply {
        0: Refused(error),
        1: Ranks { instance, addresses },
        2: Card(card),
        3: Status(status),
        4: Transport(answer),
        5: Withdrawn { holds },
        6: Call(answer),
    }
    TransportError {
        0: Config(cause),
        1: Unusable(cause),
        2: Failed(cause),
        3: GrantEnded,
        4: NotApplicable(cause),
        before V2: Self::NotApplicable(cause) => Self::unusable(cause),
    }
    ErrorKind {
        0: Config, 1: InvalidRequest, 2: Incompatible, 3: Untrusted, 4: MalformedTicket,
        5: ForeignTicket, 6: StaleTicket, 7: DigestMismatch, 8: SpentTicket, 9: Expired,
        10: Withdrawn, 11: PeerLost, 12: Transport, 13: Device, 14: Overloaded, 15: Cancelled,
        16: EngineStopped,
    }
    ReleaseCause {
        0: Read, 1: GivenUp, 2: Sibling, 3: Expired, 4: Withdrawn, 5: PeerLost, 6: Deregistered,
        7: Refused, 8: Shutdown,
    }
    GroupKind { 0: Full, 1: Window { tokens }, 2: State, }
    Place { 0: Host, 1: Device, }
}

/// What the terms have gained is newer than the floor, and so follows it. A rank of version 1 finds
/// no tables in an offer that grows, and refuses it.
#[rustfmt::skip]
impl Format for Offering {
    fn put(&self, writer: &mut Writer<'_>) {
        let HoldTerms {
            hold, seal, request, tokens, contents, is_growing, family, lease, generation, fingerprint,
            lockstep,
        } = &self.terms;
        let (Contents { blocks, attachment }, grows) = (contents, is_growing.then_some(true));
        put_each!(writer: hold, seal, request, tokens, blocks, family, lease, generation, self.floor);
        append_each!(writer: fingerprint, attachment, grows, lockstep);
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        take_each!(reader: hold, seal, request, tokens, blocks, family, lease, generation, floor);
        take_appended!(reader: fingerprint, attachment, grows, lockstep);
        let (contents, is_growing) = (Contents { blocks, attachment }, grows == Some(true));
        let terms = HoldTerms {
            hold, seal, request, tokens, contents, is_growing, family, lease, generation, fingerprint,
            lockstep,
        };
        Ok(Self { terms, floor })
    }
}

impl Format for Seek {
    fn put(&self, writer: &mut Writer<'_>) {
        let Self { claim, key, digest, patience, party } = self;
        put_each!(writer: claim, key, digest, patience);
        append_each!(writer: party);
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        take_each!(reader: claim, key, digest, patience);
        take_appended!(reader: party);
        Ok(Self { claim, key, digest, patience, party })
    }
}

/// The groups' slices are appended. A reader that would overlook them finds `context_parallel` above
/// 1, and refuses the card.
impl Format for Card {
    fn put(&self, writer: &mut Writer<'_>) {
        let Layout { model, groups, context_parallel } = &*self.layout;
        let ranks = groups.iter().map(|group| group.slice.ranks).fold(*context_parallel, u32::max);
        let slices = (ranks > 1).then(|| Vec::from_iter(groups.iter().map(|group| group.slice)));
        put_each!(writer: model, groups, ranks, self.regions);
        append_each!(writer: slices);
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        take_each!(reader: model, groups, context_parallel, regions);
        take_appended!(reader: slices);
        let mut layout = Layout { model, groups, context_parallel };
        if let Some(slices) = slices as Option<Vec<Slice>> {
            if slices.len() != layout.groups.len() {
                return Err(Malformed::because("a card needs one slice for each group"));
            }
            layout.groups.iter_mut().zip(slices).for_each(|(group, slice)| group.slice = slice);
            layout.context_parallel = 1;
        }
        Ok(Self { layout: Arc::new(layout), regions })
    }
}

impl Format for Group {
    fn put(&self, writer: &mut Writer<'_>) {
        let Self { kind, tokens_per_block, blocks, null_block, parts, slice: _ } = self;
        put_each!(writer: kind, tokens_per_block, blocks, null_block, parts);
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        take_each!(reader: kind, tokens_per_block, blocks, null_block, parts);
        Ok(Self { null_block, ..Self::new(kind, tokens_per_block, blocks, parts) })
    }
}

/// Only a consumer's own columns are ever used.
#[rustfmt::skip]
impl Format for Part {
    fn put(&self, writer: &mut Writer<'_>) {
        let Self {
            name, dtype, region, offset, shard, cell, kernel_blocks, tokens_per_cell, opaque, strides,
            columns: _,
        } = self;
        put_each!(writer: name, dtype, region, offset, shard, cell, kernel_blocks, tokens_per_cell);
        put_each!(writer: opaque, strides);
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        take_each!(reader: name, dtype, region, offset, shard, cell, kernel_blocks, tokens_per_cell);
        take_each!(reader: opaque, strides);
        Ok(Self {
            name, dtype, region, offset, shard, cell, kernel_blocks, tokens_per_cell, opaque, strides,
            columns: Vec::new(),
        })
    }
}

impl Format for BlockTables {
    fn put(&self, writer: &mut Writer<'_>) {
        match writer.version {
            Version::V1 => Vec::put(self, writer),
            Version::V2 => v2::put_tables(self, writer),
        }
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        match reader.version {
            Version::V1 => Vec::take(reader),
            Version::V2 => v2::take_tables(reader),
        }
        .map(Arc::new)
    }
}

/// A list of names, each followed by its value.
impl Format for Fingerprint {
    fn put(&self, writer: &mut Writer<'_>) {
        postcard::to_io(self, &mut *writer.bytes).expect("a Vec has room");
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let count = usize::take(reader)?;
        if count > FACETS {
            return Err(Malformed::Other(format!("a fingerprint has at most {FACETS} facets")));
        }
        let facets = (0..count).map(|_| Ok((String::take(reader)?, String::take(reader)?)));
        Self::new(facets.collect::<Result<Vec<_>, _>>()?).map_err(Malformed::because)
    }
}

/// JSON names its fields, so a status can gain some, with defaults, in any version.
impl Format for Status {
    fn put(&self, writer: &mut Writer<'_>) {
        serde_json::to_string(self).expect("a status has only strings as keys").put(writer);
    }

    fn take(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        serde_json::from_str(&String::take(reader)?).map_err(Malformed::because)
    }
}

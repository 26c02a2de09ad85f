//! What the fuzzers feed. Each function takes any bytes, and panics only on a fault of kvferry's.

use std::io::Cursor;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;

use super::simulator::layout;
use crate::config::EngineConfig;
use crate::error::Error;
use crate::ids::{ClaimId, Digest, HoldId, Incarnation, LinkId, PullId};
use crate::layout::{Slice, Wanted};
use crate::link::secure::{Handshake, Side};
use crate::link::trust::Trust;
use crate::link::{Decoder, encode};
use crate::memory::{Place, RegionInfo};
use crate::message::{
    Answer, Ask, Attempt, Beat, Card, Contents, HoldTerms, Listing, Message, Offering, Order,
    Query, Reader, Reply, Report, Request, Seating, Seek,
};
use crate::plan::{Mark, Plan};
use crate::protocol::keys::{self, Keys};
use crate::protocol::ledger::{self, Ledger};
use crate::protocol::roster::{self, Roster};
use crate::protocol::session::{self, Session};
use crate::ticket::{Terms, Ticket, TicketKey};
use crate::transport::{Features, GrantId};
use crate::types::{Claim, Fingerprint, Party, Pull, ReleaseCause, Role};
use crate::wire::Version;

const INSTANCE: Incarnation = Incarnation(1);
const LINK: LinkId = LinkId(0);

/// Parses a ticket. One that parses must print as a string that parses to the same.
pub fn ticket(bytes: &[u8]) {
    if let Ok(ticket) = String::from_utf8_lossy(bytes).parse::<Ticket>() {
        assert_eq!(ticket.to_string().parse(), Ok(ticket));
    }
}

/// Decodes a control link's stream in each version, and hands each message to whatever would act
/// on it.
pub fn wire(bytes: &[u8]) {
    Version::ALL.into_iter().for_each(|version| hear_stream(version, bytes));
}

fn hear_stream(version: Version, bytes: &[u8]) {
    let (mut decoder, mut listeners) = (Decoder::new(version), Listeners::new());
    for piece in bytes.chunks(61) {
        decoder.feed(piece);
        loop {
            match decoder.next() {
                Ok(Some(message)) => listeners.hear(message),
                Ok(None) => break,
                Err(_) => return,
            }
        }
    }
}

/// Shakes hands, as either side and in each version, with a peer that says `bytes`. The keys are
/// those of the recordings, which therefore reach the end.
pub fn handshake(bytes: &[u8]) {
    let trust = Trust::with_secret(Some(b"sixteen bytes or more"), false);
    for (side, key) in [(Side::Listener { full: false }, [1; 32]), (Side::Dialler, [2; 32])] {
        for newest in Version::ALL {
            let handshake = Handshake {
                versions: Version::V1..=newest,
                features: Features::PACKING,
                ephemeral: Some(&key),
                ..Handshake::new(side, &trust, Duration::from_secs(600))
            };
            let peer = tokio::io::join(Cursor::new(bytes.to_vec()), tokio::io::sink());
            assert!(handshake.run(Box::new(peer)).now_or_never().is_some(), "it waits for nothing");
        }
    }
}

/// A valid input for [`ticket`], to start from.
pub fn sample_ticket() -> Ticket {
    TicketKey([7; 32]).mint(Terms {
        address: ([127, 0, 0, 1], 5600).into(),
        hold: HoldId { instance: INSTANCE, number: 0 },
        tokens: 2,
        digest: Digest([3; 32]),
        lease: Duration::from_secs(30),
    })
}

/// A ticket for the same hold with another `digest`, as anyone can seal it where there is no secret.
pub fn resealed(ticket: &Ticket, digest: Digest) -> Ticket {
    let (address, hold, tokens) = (ticket.address(), ticket.hold(), ticket.tokens());
    Trust::with_secret(None, false).mint(Terms {
        address,
        hold,
        tokens,
        digest,
        lease: ticket.lease(),
    })
}

/// A valid input for [`wire`], to start from: one message of each kind.
pub fn sample_stream() -> Vec<u8> {
    let mut stream = Vec::new();
    for message in [
        streaming_messages(),
        appended_messages(),
        call_messages(),
        lockstep_messages(),
        vec![sliced_card()],
    ]
    .concat()
    {
        encode(Version::V2, &message, &mut stream);
    }
    [sample_stream_in(Version::V2), stream].concat()
}

pub(crate) fn sample_stream_in(version: Version) -> Vec<u8> {
    let mut stream = Vec::new();
    sample_messages().iter().for_each(|message| encode(version, message, &mut stream));
    stream
}

pub(crate) fn sample_terms() -> HoldTerms {
    let ticket = sample_ticket();
    HoldTerms {
        hold: ticket.hold(),
        seal: ticket.seal(),
        request: "request".into(),
        tokens: ticket.tokens(),
        contents: Contents { blocks: Arc::new(vec![vec![5, 1]]), attachment: None },
        is_growing: false,
        family: Some(Digest([4; 32])),
        lease: ticket.lease(),
        generation: 0,
        fingerprint: None,
        lockstep: None,
    }
}

pub(crate) fn sample_claim() -> Claim {
    let id = ClaimId { instance: Incarnation(2), number: 3 };
    Claim::new(id, "request".into(), sample_ticket(), 1, None)
}

pub(crate) fn sample_messages() -> Vec<Message> {
    let (terms, Claim { id: claim, ticket, .. }) = (sample_terms(), sample_claim());
    let (pull, grant, hold, error) = (PullId(4), GrantId(0), terms.hold, Error::invalid("why"));
    let attempt = Attempt { claim, readers: 1 };
    let reader = Reader { attempt, rank: 0, pull };
    let second = Duration::from_secs(1);
    let beat = Beat { link_age: Duration::ZERO, uptime: second, generation: 0 };
    let seat =
        Seating { instance_name: String::new(), rank: 0, ranks: 1, address: ticket.address() };
    let region =
        crate::memory::RegionInfo { len: 48, place: crate::memory::Place::Host, elastic: false };
    let status = crate::types::Status {
        address: ticket.address(),
        role: Role::Rank { rank: 0, ranks: 1 },
        hold_count: 1,
        holds: vec![crate::types::HoldStatus {
            request: "a".into(),
            tokens: 2,
            age: second,
            claims: 3,
            grants: 4,
        }],
        pull_count: 5,
        pulls: vec![crate::types::PullStatus {
            request: "b".into(),
            producer: ticket.address(),
            stage: "reading".into(),
            age: second,
        }],
        claim_count: 6,
        early_messages: 7,
        peers: vec![crate::types::PeerStatus { address: ticket.address(), inbound: true }],
        rails: Vec::new(),
        fingerprint: None,
        draining: false,
    };

    let orders = [
        Order::Vouch { instance: INSTANCE, beat, valid_for: second, floor: 0 },
        Order::Offer(Offering { terms: terms.clone(), floor: 0 }),
        Order::Reject(error.clone()),
    ];
    let asks = [
        Ask::Claim(attempt),
        Ask::Read(reader),
        Ask::Done { reader, loaded: true, confirm: Some(grant) },
        Ask::Release(Some(attempt)),
    ];
    let answers = [
        Answer::Kept(claim, None),
        Answer::Granted {
            pull,
            grant,
            blocks: terms.contents.blocks,
            fingerprint: None,
            attachment: None,
        },
        Answer::Lasted(pull),
        Answer::Over(claim),
        Answer::ClaimRefused(claim, error.clone()),
        Answer::PullRefused(pull, error.clone()),
    ];
    let reports = [
        Report::Beat { seat, welcomed: false, beat },
        Report::Ended(hold, ReleaseCause::Read),
        Report::Leave,
    ];
    let queries = [
        Query::Ranks,
        Query::Card,
        Query::Status,
        Query::Transport { service: 1, name: "tcp".into(), request: vec![1, 2] },
    ];
    let replies = [
        Reply::Refused(error),
        Reply::Ranks { instance: INSTANCE, addresses: vec![ticket.address()] },
        Reply::Card(Card { layout: layout(0, 1), regions: vec![region] }),
        Reply::Status(status),
        Reply::Transport(Ok(vec![3])),
    ];
    (orders.map(Message::Order).into_iter())
        .chain(asks.map(|ask| Message::Request(Request::new(&ticket, ask))))
        .chain(answers.map(Message::Answer))
        .chain(reports.map(Message::Report))
        .chain(queries.map(|query| Message::Query { id: 8, query }))
        .chain(replies.map(|reply| Message::Reply { id: 8, reply }))
        .chain([Message::Order(Order::Withdraw(hold, ReleaseCause::Withdrawn))])
        .chain([Message::Ping, Message::CloseService(1)])
        .collect()
}

pub(crate) fn sample_fingerprint() -> Fingerprint {
    Fingerprint::new([("dtype", "u8"), ("weights", "3fa9")]).expect("two facets are few")
}

/// Those that version 2 gained with fingerprints and commands.
pub(crate) fn appended_messages() -> Vec<Message> {
    let fingerprint = Some(sample_fingerprint());
    let terms = HoldTerms { fingerprint: fingerprint.clone(), ..sample_terms() };
    let (pull, grant, blocks) = (PullId(4), GrantId(0), terms.contents.blocks.clone());
    vec![
        Message::Order(Order::Recall(terms.hold)),
        Message::Order(Order::Offer(Offering { terms, floor: 0 })),
        Message::Answer(Answer::Kept(sample_claim().id, fingerprint.clone())),
        Message::Answer(Answer::Granted { pull, grant, blocks, fingerprint, attachment: None }),
        Message::Query { id: 8, query: Query::SetDraining(true) },
        Message::Query { id: 8, query: Query::Withdraw { request: "a".into() } },
        Message::Reply { id: 8, reply: Reply::Withdrawn { holds: 2 } },
    ]
}

pub(crate) fn sample_seek() -> Seek {
    let (digest, patience) = (Some(sample_ticket().digest()), Some(Duration::from_secs(1)));
    Seek { claim: sample_claim().id, key: Digest([5; 32]), digest, patience, party: None }
}

/// Those that version 2 gained with offers that grow, keys, passes and attachments.
pub(crate) fn streaming_messages() -> Vec<Message> {
    let (terms, Claim { id: claim, ticket, .. }) = (sample_terms(), sample_claim());
    let (pull, grant, blocks) = (PullId(4), GrantId(0), terms.contents.blocks.clone());
    let (attachment, fingerprint) = (Some(Arc::from(*b"token")), Some(sample_fingerprint()));
    let attempt = Attempt { claim, readers: 1 };
    let reader = Reader { attempt, rank: 0, pull };
    let contents = Contents { blocks: blocks.clone(), attachment: attachment.clone() };
    let offers = [
        HoldTerms { contents: Contents::default(), is_growing: true, ..terms.clone() },
        HoldTerms { contents, ..terms },
    ];
    let asks = [Ask::Reserve(attempt), Ask::Follow(reader), Ask::Use(reader, grant)];
    let answers = [
        Answer::Found(claim, ticket.clone()),
        Answer::Reserved { claim, grant, blocks: blocks.clone(), fingerprint: fingerprint.clone() },
        Answer::Grown { pull, grant, blocks: blocks.clone(), mark: Mark([1].into()), fingerprint },
        Answer::Granted { pull, grant, blocks, fingerprint: None, attachment },
    ];
    (offers.map(|terms| Message::Order(Order::Offer(Offering { terms, floor: 0 }))).into_iter())
        .chain(asks.map(|ask| Message::Request(Request::new(&ticket, ask))))
        .chain(answers.map(Message::Answer))
        .chain([Message::Seek(sample_seek())])
        .collect()
}

/// Those that version 2 gained with the reuse of prefixes.
pub(crate) fn call_messages() -> Vec<Message> {
    let (query, reply) = (Query::Call((*b"ask").into()), Reply::Call((*b"answer").into()));
    vec![
        Message::Query { id: 1, query },
        Message::Reply { id: 1, reply },
        Message::Order(Order::GiveUp(HoldId { instance: Incarnation(2), number: 3 })),
    ]
}

/// Those that version 2 gained with rooms and offers in lockstep.
pub(crate) fn lockstep_messages() -> Vec<Message> {
    let (ticket, seek) = (sample_ticket(), sample_seek());
    let (hold, lockstep) = (ticket.hold(), Some(ticket.clone().into()));
    let terms =
        HoldTerms { contents: Contents::default(), is_growing: true, lockstep, ..sample_terms() };
    vec![
        Message::List(Listing { room: seek.key, ticket, patience: Duration::from_secs(1) }),
        Message::Seek(Seek { party: Some(Party { name: Digest([6; 32]), members: 2 }), ..seek }),
        Message::Order(Order::Offer(Offering { terms, floor: 0 })),
        Message::Report(Report::Demanded(hold)),
        Message::Order(Order::Demanded(hold)),
    ]
}

/// The card of the second of two ranks that share the tokens.
pub(crate) fn sliced_card() -> Message {
    let mut layout = Arc::unwrap_or_clone(layout(0, 1));
    layout.groups[0].tokens_per_block = 2;
    layout.groups[0].slice = Slice { rank: 1, ranks: 2, interleave: 1 };
    let regions = vec![RegionInfo { len: 48, place: Place::Host, elastic: false }];
    Message::Reply { id: 1, reply: Reply::Card(Card { layout: layout.into(), regions }) }
}

/// A rank, a scheduler and a consumer, each in the middle of a handoff.
struct Listeners {
    now: Instant,
    ledger: Ledger,
    roster: Roster,
    keys: Keys,
    session: Session,
}

fn wanted() -> Vec<Wanted> {
    vec![Wanted { tokens: 0..2, blocks: vec![0, 1] }]
}

impl Listeners {
    fn new() -> Self {
        let (now, config, address) =
            (Instant::now(), EngineConfig::default(), sample_ticket().address());
        let role = Role::Rank { rank: 0, ranks: 1 };
        let mut ledger = Ledger::new(now, &config, role, Incarnation(9), address);
        ledger.handle(now, ledger::Input::Registered(layout(0, 1)));
        ledger.handle(now, ledger::Input::SchedulerLinked(LINK));
        let mut roster = Roster::new(&config, 1, INSTANCE);
        roster.handle(now, roster::Input::Offer(sample_terms()));
        let mut keys = Keys::new(&config, Role::Solo);
        keys.handle(now, keys::Input::Offer(sample_seek().key, sample_ticket()));
        let mut session = Session::new(now, &config, 0, address);
        let plan = Plan::new(&layout(0, 1), 0, 1, &[(*layout(0, 1)).clone()]).map(Arc::new);
        for input in [
            session::Input::Claim(
                Claim { fingerprint: Some(sample_fingerprint()), ..sample_claim() },
                None,
            ),
            session::Input::Pull(PullId(4), Arc::new(Pull::new(&sample_claim(), wanted()))),
            session::Input::Linked(session::Epoch::default(), 1),
            session::Input::Planned(session::Epoch::default(), plan),
        ] {
            session.handle(now, input);
        }
        Self { now, ledger, roster, keys, session }
    }

    fn hear(&mut self, message: Message) {
        let Self { now, ledger, roster, keys, session } = self;
        *now += Duration::from_millis(1);
        match message {
            Message::Request(request) => {
                ledger.handle(*now, ledger::Input::Request(LinkId(1), request))
            }
            Message::Order(order) => ledger.handle(*now, ledger::Input::Order(LINK, order)),
            Message::Report(report) => roster.handle(*now, roster::Input::Report(LINK, report)),
            Message::Seek(seek) => keys.handle(*now, keys::Input::Seek(LINK, seek)),
            Message::List(listing) => keys.handle(*now, keys::Input::List(LINK, listing)),
            Message::Answer(answer) => {
                session.handle(*now, session::Input::Answer(session::Epoch::default(), 0, answer));
                for effect in session.effects.drain(..) {
                    if let session::Effect::Read(order) = effect
                        && let Ok(transfer) = order.transfer()
                    {
                        assert_eq!(transfer.check_source(&[48]), Ok(()));
                    }
                }
            }
            Message::Reply { reply: Reply::Card(card), .. } => plan_against(&card),
            _ => {}
        }
    }
}

fn plan_against(card: &Card) {
    let lens = card.region_lens();
    let transfer = (card.layout.check(&lens))
        .and_then(|()| Plan::new(&layout(0, 1), 0, 1, &[(*card.layout).clone()]))
        .and_then(|plan| plan.transfer(0, 2, &sample_terms().contents.blocks, &wanted()));
    if let Ok(transfer) = transfer {
        assert_eq!(transfer.check_source(&lens).and(transfer.check_target(&[48])), Ok(()));
    }
}

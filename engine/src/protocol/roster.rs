//! A scheduler's ranks, and the holds that some of them still have.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Alarm, Effects};
use crate::config::EngineConfig;
use crate::config::limits::STATUS_ROWS;
use crate::error::Error;
use crate::ids::{HoldId, Incarnation, LinkId};
use crate::message::{Beat, Contents, HoldTerms, Offering, Order, Report, Seating};
use crate::ticket::Seal;
use crate::types::{HoldStatus, ReleaseCause};

#[derive(Clone, Debug)]
pub(crate) enum Input {
    Offer(HoldTerms),
    Complete(HoldId, Contents),
    Withdraw(HoldId),
    Recall(HoldId),
    /// With the seal of the ticket that names it.
    GiveUp(HoldId, Seal),
    Report(LinkId, Report),
    LinkLost(LinkId),
    Timer(Timer),
    Stop,
}

#[derive(Clone, Debug)]
pub(crate) enum Effect {
    Order(LinkId, Order),
    Alarm(Alarm<Timer>),
    /// The ranks' addresses, while all of them are there.
    Publish(Option<Vec<SocketAddr>>),
    Ended {
        hold: HoldId,
        request: Arc<str>,
        cause: ReleaseCause,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Timer {
    /// A lease has passed since the ranks were last told of this hold.
    Remind(u64),
    /// A lost rank can no longer confirm a read.
    GraceOver,
}

enum Seat {
    /// Offers are kept for it, since it may have computed their KV before it could link.
    NeverJoined,
    Taken(Member),
    /// Whatever takes the seat next may be a new process, with none of the old KV.
    Lost,
}

struct Member {
    link: LinkId,
    address: SocketAddr,
    welcomed: bool,
    generation: u64,
    /// Holds below this number are not its concern.
    floor: u64,
}

struct Hold {
    terms: HoldTerms,
    offered_at: Instant,
    /// Ranks that may still serve it, each with its generation at the time of the offer.
    waiting: BTreeMap<u32, u64>,
    withdrawn: Option<ReleaseCause>,
    /// A recall or a give-up.
    wish: Option<Order>,
    cause: Option<ReleaseCause>,
    is_demanded: bool,
}

/// From `due` on, a lost `rank` confirms no read of the holds numbered `below` this.
struct Grace {
    due: Instant,
    rank: u32,
    below: u64,
}

pub(crate) struct Roster {
    pub effects: Effects<Effect>,
    instance: Incarnation,
    instance_name: String,
    vouch_for: Duration,
    seats: Vec<Seat>,
    /// One for each loss of a rank, earliest first.
    graces: VecDeque<Grace>,
    holds: BTreeMap<u64, Hold>,
    next_number: u64,
    stopped: bool,
}

impl Roster {
    pub fn new(config: &EngineConfig, ranks: u32, instance: Incarnation) -> Self {
        Self {
            effects: Effects::new(),
            instance,
            instance_name: config.instance.clone(),
            vouch_for: config.peer_timeout,
            seats: (0..ranks).map(|_| Seat::NeverJoined).collect(),
            graces: VecDeque::new(),
            holds: BTreeMap::new(),
            next_number: 0,
            stopped: false,
        }
    }

    /// How long after its last word a rank may still confirm reads.
    pub fn grace_time(peer_timeout: Duration) -> Duration {
        peer_timeout + Self::margin(peer_timeout)
    }

    /// What two processes' clocks may disagree by, over one timeout or one message.
    pub fn margin(peer_timeout: Duration) -> Duration {
        peer_timeout / 8
    }

    pub fn handle(&mut self, now: Instant, input: Input) {
        match input {
            Input::Offer(terms) => self.offer(now, terms),
            Input::Withdraw(hold) if hold.instance == self.instance => {
                self.withdraw(hold.number, ReleaseCause::Withdrawn);
            }
            Input::Recall(hold) if hold.instance == self.instance => {
                self.wish(hold.number, Order::Recall(hold))
            }
            Input::GiveUp(hold, seal) if hold.instance == self.instance => {
                if self.holds.get(&hold.number).is_some_and(|it| it.terms.has_seal(seal)) {
                    self.wish(hold.number, Order::GiveUp(hold));
                }
            }
            Input::Complete(hold, contents) if hold.instance == self.instance => {
                self.complete(hold.number, contents);
            }
            Input::Withdraw(_) | Input::Recall(_) | Input::GiveUp(..) | Input::Complete(..) => {}
            Input::Report(link, report) => self.report(now, link, report),
            Input::LinkLost(link) => {
                if let Some(rank) = self.rank_on(link) {
                    self.lose(now, rank);
                }
            }
            Input::Timer(Timer::Remind(number)) => self.remind(now, number),
            Input::Timer(Timer::GraceOver) => self.end_graces(now),
            Input::Stop => {
                self.stopped = true;
                self.withdraw_all(ReleaseCause::Shutdown);
            }
        }
        debug_assert!(self.graces.iter().is_sorted_by_key(|grace| grace.due));
        debug_assert!(self.holds.last_key_value().is_none_or(|(number, hold)| {
            *number < self.next_number && !hold.waiting.is_empty()
        }));
    }

    pub fn hold_count(&self) -> usize {
        self.holds.len()
    }

    pub fn oldest_holds(&self, now: Instant) -> Vec<HoldStatus> {
        let status = |hold: &Hold| HoldStatus {
            request: hold.terms.request.clone(),
            tokens: hold.terms.tokens,
            age: now - hold.offered_at,
            claims: 0,
            grants: 0,
        };
        self.holds.values().take(STATUS_ROWS).map(status).collect()
    }

    pub fn holds_for(&self, request: &str) -> Vec<HoldId> {
        let terms = self.holds.values().map(|hold| &hold.terms);
        terms.filter(|terms| *terms.request == *request).map(|terms| terms.hold).collect()
    }

    fn member(&self, rank: u32) -> Option<&Member> {
        match self.seats.get(rank as usize)? {
            Seat::Taken(member) => Some(member),
            Seat::NeverJoined | Seat::Lost => None,
        }
    }

    fn ranks(&self) -> std::ops::Range<u32> {
        0..self.seats.len() as u32
    }

    fn rank_on(&self, link: LinkId) -> Option<u32> {
        self.ranks().find(|&rank| self.member(rank).is_some_and(|member| member.link == link))
    }

    fn offer(&mut self, now: Instant, terms: HoldTerms) {
        let number = terms.hold.number;
        if number < self.next_number {
            return;
        }
        let stamp = |(rank, seat): (u32, &Seat)| match seat {
            Seat::NeverJoined => Some((rank, 0)),
            Seat::Taken(member) => Some((rank, member.generation)),
            Seat::Lost => None,
        };
        let waiting: BTreeMap<_, _> = self.ranks().zip(&self.seats).filter_map(stamp).collect();
        let whole = waiting.len() == self.seats.len();
        self.effects
            .push_back(Effect::Alarm(Alarm(Timer::Remind(number), Some(now + terms.lease))));
        let (withdrawn, wish, cause, is_demanded) = Default::default();
        let hold = Hold { terms, offered_at: now, waiting, withdrawn, wish, cause, is_demanded };
        self.holds.insert(number, hold);
        self.next_number = number + 1;
        self.ranks().for_each(|rank| self.tell(rank, number));
        if self.stopped {
            self.withdraw(number, ReleaseCause::Shutdown);
        } else if !whole {
            self.withdraw(number, ReleaseCause::PeerLost);
        }
    }

    fn complete(&mut self, number: u64, contents: Contents) {
        if let Some(Hold { terms, .. }) = self.holds.get_mut(&number)
            && std::mem::take(&mut terms.is_growing)
        {
            terms.contents = contents;
            self.ranks().for_each(|rank| self.tell(rank, number));
        }
    }

    fn demand(&mut self, number: u64) {
        if let Some(hold) = self.holds.get_mut(&number)
            && !std::mem::replace(&mut hold.is_demanded, true)
        {
            self.ranks().for_each(|rank| self.tell(rank, number));
        }
    }

    /// Tells a rank all there is to know of a hold that it has not ended.
    fn tell(&mut self, rank: u32, number: u64) {
        let (Some(member), Some(hold)) = (self.member(rank), self.holds.get(&number)) else {
            return;
        };
        let Some(&generation) = hold.waiting.get(&rank).filter(|_| number >= member.floor) else {
            return;
        };
        let floor = self.holds.keys().next().copied().unwrap_or(number);
        let offer =
            Order::Offer(Offering { terms: HoldTerms { generation, ..hold.terms.clone() }, floor });
        let withdrawal = hold.withdrawn.map(|cause| Order::Withdraw(hold.terms.hold, cause));
        let ending = withdrawal.or(hold.wish.clone());
        let (link, demand) =
            (member.link, hold.is_demanded.then_some(Order::Demanded(hold.terms.hold)));
        let orders = [offer].into_iter().chain(demand).chain(ending);
        self.effects.extend(orders.map(|order| Effect::Order(link, order)));
    }

    fn remind(&mut self, now: Instant, number: u64) {
        let Some(hold) = self.holds.get(&number) else { return };
        let due = Some(now + hold.terms.lease);
        self.effects.push_back(Effect::Alarm(Alarm(Timer::Remind(number), due)));
        if self.has_vacancy() {
            self.withdraw(number, ReleaseCause::Expired);
        }
        self.ranks().for_each(|rank| self.tell(rank, number));
    }

    fn withdraw(&mut self, number: u64, cause: ReleaseCause) {
        let Some(hold) = self.holds.get_mut(&number) else { return };
        let cause = *hold.withdrawn.get_or_insert(cause);
        hold.waiting.retain(|&rank, _| !matches!(self.seats[rank as usize], Seat::NeverJoined));
        for &rank in hold.waiting.keys() {
            if let Seat::Taken(member) = &self.seats[rank as usize] {
                let order = Order::Withdraw(hold.terms.hold, cause);
                self.effects.push_back(Effect::Order(member.link, order));
            }
        }
        self.settle(number);
    }

    fn wish(&mut self, number: u64, order: Order) {
        let Some(hold) = self.holds.get_mut(&number) else { return };
        if !matches!(hold.wish, Some(Order::Recall(_))) {
            hold.wish = Some(order);
        }
        // No consumer gets the ranks' addresses while one is missing.
        if self.has_vacancy() {
            return self.withdraw(number, ReleaseCause::Withdrawn);
        }
        self.ranks().for_each(|rank| self.tell(rank, number));
    }

    fn has_vacancy(&self) -> bool {
        self.seats.iter().any(|seat| matches!(seat, Seat::NeverJoined))
    }

    fn withdraw_all(&mut self, cause: ReleaseCause) {
        let numbers: Vec<_> = self.holds.keys().copied().collect();
        numbers.into_iter().for_each(|number| self.withdraw(number, cause));
    }

    fn report(&mut self, now: Instant, link: LinkId, report: Report) {
        match (report, self.rank_on(link)) {
            (Report::Beat { seat, welcomed, beat }, _) => match self.check(link, &seat) {
                Ok(()) => {
                    self.withdraw_older_than(now, seat.rank, beat.uptime);
                    self.beat(link, &seat, welcomed, beat);
                }
                Err(why) => {
                    let error = Error::config(format!("the scheduler refused this rank: {why}"));
                    self.effects.push_back(Effect::Order(link, Order::Reject(error)));
                }
            },
            (Report::Ended(id, cause), Some(rank)) if id.instance == self.instance => {
                self.ended(rank, id.number, cause);
            }
            (Report::Demanded(id), Some(_)) if id.instance == self.instance => {
                self.demand(id.number);
            }
            (Report::Leave, Some(rank)) => {
                let floor = self.member(rank).map_or(0, |member| member.floor);
                self.vacate(rank);
                self.excuse(rank, floor..u64::MAX);
            }
            (Report::Ended(..) | Report::Demanded(_) | Report::Leave, _) => {}
        }
    }

    fn check(&self, link: LinkId, seating: &Seating) -> Result<(), String> {
        let Seating { instance_name, rank, ranks, .. } = seating;
        if *instance_name != self.instance_name {
            return Err(format!(
                "it is of instance {:?}, not {instance_name:?}",
                self.instance_name
            ));
        }
        if *ranks != self.ranks().end || rank >= ranks {
            return Err(format!("it has {} ranks, not a rank {rank} of {ranks}", self.seats.len()));
        }
        match (self.member(*rank), self.rank_on(link)) {
            (Some(member), _) if member.link != link => {
                Err(format!("rank {rank} has joined already, from {}", member.address))
            }
            (None, Some(other)) => Err(format!("it has joined already, as rank {other}")),
            _ => Ok(()),
        }
    }

    /// A rank that joins for the first time may have replaced one that died before it could, and
    /// then has none of the KV that was offered before it started.
    fn withdraw_older_than(&mut self, now: Instant, rank: u32, uptime: Duration) {
        if !matches!(self.seats[rank as usize], Seat::NeverJoined) {
            return;
        }
        let limit = uptime.saturating_add(Self::margin(self.vouch_for));
        let older = self.holds.iter().take_while(|(_, hold)| now - hold.offered_at > limit);
        for number in older.map(|(number, _)| *number).collect::<Vec<_>>() {
            self.withdraw(number, ReleaseCause::PeerLost);
        }
    }

    fn beat(&mut self, link: LinkId, seating: &Seating, welcomed: bool, beat: Beat) {
        let &Seating { rank, address, .. } = seating;
        let seat = &mut self.seats[rank as usize];
        let joining = match seat {
            Seat::NeverJoined => {
                Some(self.holds.keys().next().copied().unwrap_or(self.next_number))
            }
            Seat::Lost => Some(self.next_number),
            Seat::Taken(_) => None,
        };
        if self.stopped || (joining.is_some() && welcomed) {
            return;
        }
        if let Some(floor) = joining {
            *seat = Seat::Taken(Member { link, address, welcomed, generation: 0, floor });
        }
        let Seat::Taken(member) = seat else { return };
        member.generation = member.generation.max(beat.generation);
        // By then it has been told of every hold that it ever will. Others ended before it joined.
        let floor = if welcomed { self.next_number } else { member.floor };
        let (instance, valid_for) = (self.instance, self.vouch_for);
        self.effects
            .push_back(Effect::Order(link, Order::Vouch { instance, beat, valid_for, floor }));
        if welcomed && !std::mem::replace(&mut member.welcomed, true) {
            self.publish();
        }
        if joining.is_some() {
            let backlog: Vec<_> = self.holds.range(floor..).map(|(number, _)| *number).collect();
            backlog.into_iter().for_each(|number| self.tell(rank, number));
        }
    }

    fn publish(&mut self) {
        let address = |rank| self.member(rank).filter(|it| it.welcomed).map(|it| it.address);
        self.effects.push_back(Effect::Publish(self.ranks().map(address).collect()));
    }

    fn ended(&mut self, rank: u32, number: u64, cause: ReleaseCause) {
        let floor = self.member(rank).map_or(0, |member| member.floor);
        let Some(hold) = self.holds.get_mut(&number).filter(|_| number >= floor) else { return };
        hold.waiting.remove(&rank);
        // A rank says `Read` only once every reader has loaded. A claim's release can overtake
        // those same reports at another rank, which then says `GivenUp`.
        let weight = |cause| match cause {
            ReleaseCause::GivenUp => 0,
            ReleaseCause::Read => 1,
            _ => 2,
        };
        if hold.cause.is_none_or(|first| weight(first) < weight(cause)) {
            hold.cause = Some(cause);
        }
        match cause {
            // This rank may be the one whose host was to complete it.
            _ if hold.terms.is_growing && hold.terms.lockstep.is_some() => {
                self.withdraw(number, cause);
            }
            // The other ranks' shares are of no use without this one.
            ReleaseCause::Deregistered | ReleaseCause::Refused => self.withdraw(number, cause),
            _ => self.settle(number),
        }
    }

    fn vacate(&mut self, rank: u32) {
        self.seats[rank as usize] = Seat::Lost;
        self.publish();
        self.withdraw_all(ReleaseCause::PeerLost);
    }

    fn lose(&mut self, now: Instant, rank: u32) {
        self.vacate(rank);
        let due = now + Self::grace_time(self.vouch_for);
        self.graces.push_back(Grace { due, rank, below: self.next_number });
        self.end_graces(now);
    }

    fn end_graces(&mut self, now: Instant) {
        while let Some(Grace { rank, below, .. }) = self.graces.pop_front_if(|it| it.due <= now) {
            self.excuse(rank, 0..below);
        }
        let next = self.graces.front().map(|grace| grace.due);
        self.effects.push_back(Effect::Alarm(Alarm(Timer::GraceOver, next)));
    }

    /// Stops waiting for a rank that can no longer serve these holds.
    fn excuse(&mut self, rank: u32, numbers: std::ops::Range<u64>) {
        for number in self.holds.range(numbers).map(|(number, _)| *number).collect::<Vec<_>>() {
            self.holds.get_mut(&number).map(|hold| hold.waiting.remove(&rank));
            self.settle(number);
        }
    }

    fn settle(&mut self, number: u64) {
        if self.holds.get(&number).is_some_and(|hold| hold.waiting.is_empty())
            && let Some(Hold { terms, withdrawn, cause, .. }) = self.holds.remove(&number)
        {
            let cause = withdrawn.or(cause).unwrap_or(ReleaseCause::PeerLost);
            self.effects.push_back(Effect::Alarm(Alarm(Timer::Remind(number), None)));
            self.effects.push_back(Effect::Ended {
                hold: terms.hold,
                request: terms.request,
                cause,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fuzz::{sample_terms, sample_ticket};

    #[test]
    fn a_hold_that_one_rank_saw_read_counts_as_read_unless_another_was_cut_short() {
        use ReleaseCause::{Expired, GivenUp, Read};
        for (causes, expected) in [
            ([Read, GivenUp], Read),
            ([GivenUp, Read], Read),
            ([GivenUp, GivenUp], GivenUp),
            ([Read, Expired], Expired),
            ([Expired, Read], Expired),
        ] {
            let terms = sample_terms();
            let mut roster = Roster::new(&EngineConfig::default(), 2, terms.hold.instance);
            roster.handle(Instant::now(), Input::Offer(terms));
            (0..).zip(causes).for_each(|(rank, cause)| roster.ended(rank, 0, cause));
            let ending = roster.effects.pop_back();
            assert!(matches!(ending, Some(Effect::Ended { cause, .. }) if cause == expected));
        }
    }

    #[test]
    fn a_rank_learns_that_a_hold_which_ended_before_it_joined_will_never_come() {
        let (now, first) = (Instant::now(), sample_terms());
        let mut roster = Roster::new(&EngineConfig::default(), 1, first.hold.instance);
        let second = HoldId { number: 1, ..first.hold };
        roster.handle(now, Input::Offer(first.clone()));
        roster.handle(now, Input::Offer(HoldTerms { hold: second, ..first }));
        roster.handle(now, Input::Withdraw(second));
        let address = sample_ticket().address();
        let seat = Seating { instance_name: String::new(), rank: 0, ranks: 1, address };
        let beat = Beat { link_age: Duration::ZERO, uptime: Duration::ZERO, generation: 0 };
        for welcomed in [false, true] {
            let report = Report::Beat { seat: seat.clone(), welcomed, beat };
            roster.handle(now, Input::Report(LinkId(0), report));
        }
        let floors = roster.effects.iter().filter_map(|effect| match effect {
            Effect::Order(_, Order::Vouch { floor, .. }) => Some(*floor),
            _ => None,
        });
        assert_eq!(Vec::from_iter(floors), [0, 2]);
    }

    #[test]
    fn a_rank_that_keeps_crashing_does_not_postpone_a_release() {
        let (config, terms, start) = (EngineConfig::default(), sample_terms(), Instant::now());
        let mut roster = Roster::new(&config, 1, terms.hold.instance);
        let address = sample_ticket().address();
        let seat = Seating { instance_name: String::new(), rank: 0, ranks: 1, address };
        let beat = Beat { link_age: Duration::ZERO, uptime: Duration::ZERO, generation: 0 };
        roster.handle(start, Input::Offer(terms));
        for second in 0..=12 {
            assert_eq!(roster.hold_count(), 1, "released while the rank could still confirm");
            let (now, link) = (start + Duration::from_secs(second), LinkId(second));
            let report = Report::Beat { seat: seat.clone(), welcomed: false, beat };
            roster.handle(now, Input::Report(link, report));
            roster.handle(now, Input::LinkLost(link));
        }
        assert_eq!(roster.hold_count(), 0);
    }
}

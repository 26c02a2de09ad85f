//! Hosts whose ranks run in lockstep: their prompts are listed in rooms, claimed by parties, and
//! computed on demand, by each rank at its own pace and in blocks of its own.

use std::sync::Arc;

use super::Sabotage;
use super::decode::Quest;
use super::host::{Errand, RUBBISH, byte_of};
use super::prefill::{DISPATCH_MS, Prompt, STEP_MS, digest_of};
use super::world::{Machines, Pid, Step, World};
use crate::ids::{Digest, HoldId};
use crate::layout::BlockId;
use crate::message::{Contents, Listing, Message};
use crate::plan::Mark;
use crate::protocol::ledger::{Extent, Growth};
use crate::protocol::{ledger, roster};
use crate::ticket::Ticket;
use crate::types::{Claim, Party};

impl World<'_> {
    /// The samples of one prompt share a room, and any instance may compute each.
    pub fn dispatch_to_room(&mut self, prompt: Prompt) {
        let (key, directory) = (digest_of(prompt.id), self.instances[0].scheduler);
        for _ in 0..self.rng.u32(1..=2) {
            let (instance, room) = (self.rng.usize(..self.host.producers), Some((directory, key)));
            let sample = Prompt { instance, room, grows: true, family: None, ..prompt };
            self.plan_errand(DISPATCH_MS, Errand::Offer(sample));

            let (name, members) = (digest_of(self.host.next_id()), self.rng.u32(1..=2));
            let prompt_id = if self.chance(10) { self.host.next_id() } else { prompt.id };
            let party = Some(Party { name, members });
            for _ in (0..members).filter(|_| prompt.expected) {
                let quest = Quest { scheduler: directory, key, prompt_id, party };
                self.plan_errand(DISPATCH_MS, Errand::Search(quest));
            }
        }
    }

    pub fn list(&mut self, scheduler: Pid, (directory, room): (Pid, Digest), ticket: Ticket) {
        if !self.processes[directory].alive {
            return self.give_up(ticket.hold());
        }
        let link = self.links.open(scheduler, directory);
        self.host.directory_links.insert(link);
        let listing = Listing { room, ticket, patience: self.config.key_timeout };
        self.send(scheduler, link, Message::List(listing));
    }

    pub fn found_in_room(&mut self, claim: &Claim) {
        let Some(&party) = self.host.parties.get(&claim.id) else { return };
        let hold = claim.ticket.hold();
        self.count("claim", "found in a room");
        let rival = |(other, its): &(Digest, HoldId)| (*other == party) != (*its == hold);
        // A member that comes after its offer was given up may find another, and nobody pulls that.
        if self.weather.calm && self.host.findings.iter().any(rival) {
            self.violate(1, format_args!("a party and hold {hold} are not one to one"));
        }
        self.host.findings.push((party, hold));
    }

    pub fn demanded(&mut self, pid: Pid, hold: HoldId) {
        self.count("offer", "demanded");
        self.plan_errand(STEP_MS, Errand::ComputeShare(pid, hold, 0));
    }

    pub fn compute_share(&mut self, pid: Pid, hold: HoldId, token: u32) {
        let offered = &self.host.offers[&hold];
        let (prompt, scheduler, tokens) = (offered.prompt, offered.scheduler, token + 1);
        let Some(seat) = offered.caches.iter().position(|(own, _)| *own == pid) else { return };
        let (generation, mut table) = (offered.caches[seat].1, offered.contents.blocks[0].clone());
        let attachment = offered.contents.attachment.clone();
        let is_last_seat = seat + 1 == offered.caches.len();
        if offered.ended || self.instances[prompt.instance].scheduler != scheduler {
            return;
        }
        table.rotate_left(seat % prompt.tokens as usize);
        if self.rank(pid).generation == generation && !self.host.ended_shares.contains(&(pid, hold))
        {
            self.fill(pid, &table[token as usize..][..1], |_, head| {
                byte_of(prompt.id, token, head)
            });
        }
        if tokens < prompt.tokens {
            let blocks = Arc::new(vec![table[..tokens as usize].to_vec()]);
            let extent = Extent { tokens, blocks, mark: Mark([tokens].into()) };
            let growth = Growth { generation, extent, after: None };
            if self.chance(60) {
                self.step(pid, Step::Ledger(ledger::Input::Advance(hold, growth)));
            }
            if !self.weather.calm && self.chance(5) {
                return self.step(pid, Step::Ledger(ledger::Input::WithdrawShare(hold)));
            }
            return self.plan_errand(STEP_MS, Errand::ComputeShare(pid, hold, tokens));
        }
        self.complete_share(pid, hold, table, attachment.clone());
        if is_last_seat && matches!(self.processes[scheduler].role, Machines::Scheduler(_)) {
            let contents = Contents { attachment, ..Contents::default() };
            self.step(scheduler, Step::Roster(roster::Input::Complete(hold, contents)));
        }
    }

    fn complete_share(
        &mut self,
        pid: Pid,
        hold: HoldId,
        mut table: Vec<BlockId>,
        attachment: Option<Arc<[u8]>>,
    ) {
        if self.sabotage == Some(Sabotage::NoOwnTables) {
            table.clone_from(&self.host.offers[&hold].contents.blocks[0]);
        }
        let contents = Contents { blocks: Arc::new(vec![table]), attachment };
        self.step(pid, Step::Ledger(ledger::Input::Complete(hold, contents, None)));
    }

    /// Such a rank reuses its blocks as soon as its own share has ended.
    pub fn share_ended(&mut self, pid: Pid, hold: HoldId) {
        let offered = &self.host.offers[&hold];
        let is_current = self.instances[offered.prompt.instance].scheduler == offered.scheduler;
        if offered.prompt.room.is_some() && is_current && !offered.ended {
            let blocks = offered.contents.blocks[0].clone();
            self.host.ended_shares.insert((pid, hold));
            self.fill(pid, &blocks, |_, _| RUBBISH);
        }
    }
}

//! Crashes, pauses, cuts and remapped caches.

use std::time::Duration;

use super::host::{Errand, RUBBISH};
use super::world::{BLOCKS, Happening, Machines, PEER_TIMEOUT_MS, Pid, Step, World, layout};
use crate::protocol::ledger;
use crate::protocol::roster::Roster;
use crate::types::Role;

impl World<'_> {
    pub fn fault(&mut self) {
        // Half of them strike where they can do most harm: at a rank that is being read.
        let is_read =
            |pid: &Pid| matches!(&self.processes[*pid].role, Machines::Rank(it) if it.has_grants());
        let busy = Vec::from_iter((0..self.processes.len()).filter(is_read));
        let target = self.rng.choice(busy).filter(|_| self.rng.bool());
        let pid = target.unwrap_or_else(|| self.rng.usize(..self.processes.len()));
        if !self.is_running(pid) {
            return;
        }
        match self.rng.u32(..4) {
            0 => self.crash(pid),
            1 => self.pause(pid),
            2 if matches!(self.processes[pid].role, Machines::Rank(_)) => self.deregister(pid),
            _ => {
                self.count("fault", "cut");
                if let Some(link) = self.rng.choice(self.links.of(pid)) {
                    self.cut(link);
                }
            }
        }
    }

    fn cut_off(&mut self, pid: Pid) {
        self.links.of(pid).into_iter().for_each(|link| self.cut(link));
    }

    fn pause(&mut self, pid: Pid) {
        self.count("fault", "pause");
        let until = self.within(4 * PEER_TIMEOUT_MS);
        self.processes[pid].paused_until = until;
        if until - self.time > self.config.peer_timeout {
            self.cut_off(pid);
        }
    }

    pub fn crash(&mut self, pid: Pid) {
        self.count("fault", "crash");
        self.processes[pid].alive = false;
        self.cut_off(pid);
        // The two things that the protocol assumes of a restart: see `docs/protocol.md`.
        let at_least = match self.processes[pid].role {
            Machines::Scheduler(_) => Roster::grace_time(self.config.peer_timeout),
            _ => Roster::margin(self.config.peer_timeout) + Duration::from_millis(1),
        };
        let time = self.within(500) + at_least;
        self.at(time, Happening::Errand(Errand::Restart(pid)));
    }

    pub fn restart(&mut self, dead: Pid) {
        let index = self.processes[dead].instance;
        let instance = &self.instances[index];
        let (ranks, schedules) = (instance.ranks.len() as u32, instance.scheduler == dead);
        let seat = instance.ranks.iter().position(|&pid| pid == dead);
        let rank = seat.unwrap_or(0) as u32;
        let pid = match self.processes[dead].role {
            Machines::Scheduler(_) => self.start_scheduler(index, ranks),
            Machines::Rank(_) if schedules => self.start_rank(index, Role::Solo),
            Machines::Rank(_) => self.start_rank(index, Role::Rank { rank, ranks }),
            Machines::Consumer(_) => self.start_consumer(index, rank, ranks),
        };
        let instance = &mut self.instances[index];
        instance.remapping.take_if(|(remapping, _)| *remapping == dead);
        if let Some(seat) = seat {
            instance.ranks[seat] = pid;
        }
        if schedules {
            instance.scheduler = pid;
            instance.published = seat.map(|_| vec![pid]);
            (instance.free, instance.next_hold) = ((0..BLOCKS).collect(), 0);
        }
    }

    /// As an engine does when its host goes to sleep: the memory is remapped, and registered again.
    fn deregister(&mut self, pid: Pid) {
        let index = self.processes[pid].instance;
        if self.instances[index].remapping.is_some() {
            return;
        }
        self.count("fault", "remap");
        self.rank(pid).generation += 1;
        let generation = self.rank(pid).generation;
        self.instances[index].remapping = Some((pid, generation));
        self.drive_ledger(pid, ledger::Input::Deregistered(generation));
        self.rank(pid).memory.fill(RUBBISH);
    }

    pub fn synced(&mut self, pid: Pid, generation: u64) {
        let instance = &mut self.instances[self.processes[pid].instance];
        if instance.remapping.take_if(|it| *it == (pid, generation)).is_some()
            && let Some(rank) = instance.ranks.iter().position(|&it| it == pid)
        {
            let layout = layout(rank as u32, instance.ranks.len() as u32);
            self.later(0, pid, Step::Ledger(ledger::Input::Registered(layout)));
        }
    }
}

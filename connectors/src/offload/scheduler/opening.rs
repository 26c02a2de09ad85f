//! Opens the store and its tiers, once every rank has registered.

use kvferry_engine::Error;

use super::OffloadScheduler;
use crate::SchedulerSide;
use crate::offload::slabs::Slabs;
use crate::offload::step::Registration;
use crate::offload::tiers::Tiers;
use crate::step::foreign_message;

impl OffloadScheduler {
    pub(super) fn rank_registered(&mut self, registration: Registration) -> Result<(), Error> {
        let (groups, rank, password) =
            (self.instance.groups.len(), registration.rank, registration.password);
        let fits =
            registration.block_bytes.len() == groups && registration.slots.groups.len() == groups;
        let known = self.registrations.get_mut(rank as usize).filter(|_| fits);
        let former = known.ok_or_else(foreign_message)?.replace(registration);
        if self.has_budget && former.is_some_and(|former| former.password != password) {
            tracing::warn!("a rank has started anew: offload is empty, and uses no disk or peer");
            self.reset();
            if let Some(tiers) = &mut self.tiers {
                tiers.retire(rank);
            }
        }
        let all: Option<Vec<_>> = self.registrations.iter().cloned().collect();
        let Some(ranks) = all.filter(|_| !self.has_budget) else { return Ok(()) };
        let largest =
            |group: usize| ranks.iter().map(|rank| rank.block_bytes[group]).max().unwrap_or(0);
        self.memory
            .lock()
            .open(Slabs::new(self.budget_bytes, &Vec::from_iter((0..groups).map(largest))));
        self.has_budget = true;
        if let Some(front) = self.front.take() {
            let Self { settings, instance, memory, meter, .. } = &*self;
            self.tiers = settings
                .start(|| Tiers::start(front, (settings, instance), ranks, memory, meter))?;
            self.identify_tiers();
        }
        Ok(())
    }

    pub(super) fn identify_tiers(&mut self) {
        if let (Some(tiers), Some(fingerprint)) = (&mut self.tiers, &self.fingerprint) {
            tiers.identify(fingerprint);
            self.take_back_promises();
        }
    }
}

//! Which scheduler may use a rank's slots.
//!
//! A new scheduler hands the slots out afresh, while an earlier one's reads, writes and offers may go
//! on for any time. So once a rank has taken an order, it is that scheduler's for good.

use parking_lot::Mutex;

#[derive(Default)]
pub(in crate::offload) struct Tenure(Mutex<Tenants>);

#[derive(Default)]
struct Tenants {
    first_to_order: Option<u128>,
    last_to_save: Option<u128>,
}

impl Tenure {
    pub fn lets_order(&self, scheduler: u128) -> bool {
        let mut tenants = self.0.lock();
        tenants.last_to_save.is_none_or(|saver| saver == scheduler)
            && *tenants.first_to_order.get_or_insert(scheduler) == scheduler
    }

    pub fn lets_save(&self, scheduler: u128) -> bool {
        let mut tenants = self.0.lock();
        let is_let = tenants.first_to_order.is_none_or(|first| first == scheduler);
        if is_let {
            tenants.last_to_save = Some(scheduler);
        }
        is_let
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_scheduler_orders_slots_that_another_has_saved_to_or_saves_to_those_it_has_ordered() {
        let tenure = Tenure::default();
        assert!(tenure.lets_save(1) && tenure.lets_save(2));
        assert!(!tenure.lets_order(1) && tenure.lets_order(2));
        assert!(!tenure.lets_save(3) && !tenure.lets_order(3));
        assert!(tenure.lets_save(2) && tenure.lets_order(2));
    }
}

//! The keys of a simulated instance, which its scheduler keeps.

use super::supervision::In;
use super::world::{Pid, Timer, World};
use crate::message::Message;
use crate::protocol::Effects;
use crate::protocol::keys::{Effect, Input, Keys};
use crate::protocol::supervised::Supervised;
use crate::types::Role;

impl World<'_> {
    pub fn drive_keys(&mut self, pid: Pid, input: Input) {
        self.supervise(pid, input, KeysActor);
    }

    fn keys_of(&mut self, pid: Pid) -> &mut Keys {
        self.processes[pid].keys.get_or_insert_with(|| Keys::new(&self.config, Role::Solo))
    }
}

struct KeysActor;

impl Supervised for In<'_, '_, KeysActor> {
    type Input = Input;
    type Effect = Effect;

    fn decide(&mut self, input: Input) {
        let now = self.world.clock(self.pid);
        self.world.keys_of(self.pid).handle(now, input);
    }

    fn effects(&mut self) -> &mut Effects<Effect> {
        &mut self.world.keys_of(self.pid).effects
    }

    fn carry_out(&mut self, effect: Effect) -> Option<Input> {
        match effect {
            Effect::Answer(link, answer) => {
                self.world.send(self.pid, link, Message::Answer(answer))
            }
            Effect::GiveUp(link, request) => {
                self.world.send(self.pid, link, Message::Request(request));
            }
            Effect::Alarm(alarm) => self.world.set(self.pid, alarm, Timer::Keys),
        }
        None
    }

    fn recover(&mut self) {
        self.effects().clear();
        self.world.crash(self.pid);
    }
}

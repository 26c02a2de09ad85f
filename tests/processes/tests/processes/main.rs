//! Real processes under load are killed, stopped and cut off.
//!
//! Every host checks every byte and every ending by itself, and dies at a wrong one. What the tests
//! add is that work ends, that holds are freed, and that service resumes. On a busy machine a short
//! timeout may fail any request by name, so tests that forbid failures use long ones.

mod disks;
mod firewall;
mod hosts;
mod links;
mod peers;
mod rails;
mod replays;
mod rotation;
mod scene;
mod signals;

/// Makes a test of each transport from a function that takes its name.
macro_rules! on_each_transport {
    ($($name:ident: $test:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn tcp() {
                $test("tcp");
            }

            #[test]
            fn shm() {
                $test("shm");
            }
        }
    )*};
}
use on_each_transport;

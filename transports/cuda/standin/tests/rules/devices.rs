//! Which GPUs a process sees, and what they say of themselves.

use kvferry_cuda_standin::{Setting, install};

use crate::child::{Child, passes_with, settings, variable};
use crate::raw::*;

fn uuid(ordinal: u32) -> [u8; 16] {
    let mut uuid = [0; 16];
    ok!(cuInit(0));
    ok!(cuDeviceGetUuid_v2(&raw mut uuid, ordinal));
    uuid
}

/// The UUIDs of the GPUs that a child sees.
fn seen_with(variables: &[(String, String)]) -> Vec<[u8; 16]> {
    let mut child = Child::start(variables, |link| {
        let count = if cu!(cuInit(0)) == 0 { get!(cuDeviceGetCount()).unwrap() } else { 0 };
        link.send(&[count as u8]);
        (0..count).for_each(|ordinal| link.send(&uuid(ordinal as u32)));
    });
    let [count] = child.link.receive();
    (0..count).map(|_| child.link.receive()).collect()
}

#[test]
fn every_process_sees_the_same_gpus_unless_they_are_hidden_or_renumbered() {
    let all = seen_with(&[]);
    assert_eq!(all, [0, 1, 2, 3].map(uuid));
    assert_eq!(std::collections::HashSet::<_>::from_iter(&all).len(), 4);
    let by_uuid = format!("GPU-{:02x}{:02x},0", all[2][0], all[2][1]);
    for (list, numbers) in
        [("3,1", &[3, 1][..]), ("2,4,0", &[2]), (&by_uuid, &[2, 0]), ("1,1", &[]), ("-1", &[])]
    {
        let expected = Vec::from_iter(numbers.iter().map(|number: &usize| all[*number]));
        assert_eq!(seen_with(&[variable("CUDA_VISIBLE_DEVICES", list)]), expected, "{list}");
    }
}

#[test]
fn a_child_can_be_given_a_gpu_that_was_added() {
    // The child gets this far too, and must not add one.
    let is_parent = std::env::var_os("KVFERRY_STANDIN_GPUS").is_none();
    let gpu = if is_parent { install().add_gpu() } else { install().gpu(0) };
    assert_eq!(seen_with(&gpu.variables()), [uuid(gpu.ordinal)]);
}

#[test]
fn peer_access_is_denied_both_ways_by_the_gpus_numbers_in_the_machine() {
    let variables =
        [Setting::NoPeerAccess(1, 3).variable(), variable("CUDA_VISIBLE_DEVICES", "3,2,1")];
    passes_with(&variables, || {
        ok!(cuInit(0));
        let can = |(one, other): (u32, u32)| get!(cuDeviceCanAccessPeer(one, other)).unwrap();
        assert_eq!([(0, 1), (1, 2), (0, 2), (2, 0), (1, 1)].map(can), [1, 1, 0, 0, 0]);
        install().set(Setting::NoPeerAccessAtAll);
        assert_eq!(can((0, 1)), 0);
    });
}

#[test]
fn the_environment_sets_attributes_and_a_flush_needs_the_option_for_it() {
    const TO_OWNER: u32 = 100;
    let pretended = [Setting::Capability(12, 1), Setting::RdmaOrdering(0)];
    passes_with(&settings(&pretended), || {
        let gpu = new_gpu();
        let attribute = |number: u32| get!(cuDeviceGetAttribute(number, gpu.ordinal)).unwrap();
        assert_eq!([75, 76, 117, 118].map(attribute), [12, 1, 1, 0]);
        ok!(cuFlushGPUDirectRDMAWrites(0, TO_OWNER));
        assert_eq!(cu!(cuFlushGPUDirectRDMAWrites(0, 0)), INVALID_VALUE);
        gpu.set(Setting::RdmaFlushOptions(0));
        assert_eq!(cu!(cuFlushGPUDirectRDMAWrites(0, TO_OWNER)), NOT_SUPPORTED);
    });
}

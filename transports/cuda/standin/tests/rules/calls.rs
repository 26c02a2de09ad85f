//! Counting and failing calls, and who may make them.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use kvferry_cuda_standin::{Setting, install};

use crate::child::{output_of, passes_with, variable};
use crate::raw::*;

#[test]
fn the_process_counts_its_calls_with_or_without_a_context_and_the_time_in_them() {
    passes_with(&[], || {
        let (standin, gpu) = (install(), new_gpu());
        assert_eq!((standin.calls(""), standin.calls("cuDevice"), gpu.calls("")), (3, 1, 0));
        assert_eq!(standin.time_in_calls("cuMem"), Duration::ZERO);
        let cpu_time = standin.cpu_time();
        upload(&pattern(1 << 20));
        assert_eq!((standin.calls(""), standin.calls("cuMemcpy"), gpu.calls("cuMem")), (5, 1, 2));
        assert!(standin.time_in_calls("cuMem") > Duration::ZERO && standin.cpu_time() > cpu_time);
    });
}

#[test]
fn the_environment_fails_every_call_of_a_function_or_one() {
    let failures = variable("KVFERRY_STANDIN_FAIL", "cuMemAlloc_v2=2,cuDeviceGet=101@1");
    passes_with(&[failures], || {
        new_gpu();
        assert_eq!([(); 2].map(|()| get!(cuMemAlloc_v2(1))), [Err(2); 2]);
        assert_eq!([(); 3].map(|()| get!(cuDeviceGet(0))), [Ok(0), Err(INVALID_DEVICE), Ok(0)]);
        install().set(Setting::Fail { function: "cuMemAlloc", code: 0, after: None });
        assert!(get!(cuMemAlloc_v2(1)).is_ok());
    });
}

#[test]
fn a_mistyped_setting_ends_the_process() {
    let output = output_of(&[variable("KVFERRY_STANDIN_IMEX", "yes")], || _ = new_gpu());
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
    assert!(String::from_utf8_lossy(&output.stderr).contains("KVFERRY_STANDIN_IMEX"));
}

#[test]
fn a_forked_process_has_no_driver_and_cannot_free_its_parents_memory() {
    const NOT_INITIALIZED: i32 = 3;
    passes_with(&[], || {
        let (_, address, mut status) = (new_gpu(), upload(&pattern(64)), 0);
        // SAFETY: no other thread of this process is in the driver or the allocator.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(cu!(cuMemFree_v2(address)) as i32),
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        assert_eq!(libc::WEXITSTATUS(status), NOT_INITIALIZED);
        assert_eq!(read(address, 64), Ok(pattern(64)));
    });
}

#[test]
fn a_call_from_the_engines_control_thread_ends_the_process() {
    let output = output_of(&[], || {
        let thread = std::thread::Builder::new().name("kvf-engine".into());
        thread.spawn(|| cu!(cuInit(0))).unwrap().join().unwrap();
    });
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cuInit was called on kvf-engine"));
}

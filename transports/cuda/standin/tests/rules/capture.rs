//! What breaks a graph capture.

use crate::raw::*;

const GLOBAL: u32 = 0;
const THREAD_LOCAL: u32 = 1;
const RELAXED: u32 = 2;
const UNSUPPORTED: u32 = 900;
const INVALIDATED: u32 = 901;
const CAPTURED_EVENT: u32 = 907;
const WRONG_THREAD: u32 = 908;

fn exchange_mode(mut mode: u32) -> u32 {
    ok!(cuThreadExchangeStreamCaptureMode(&raw mut mode));
    mode
}

fn end_capture(stream: u64) -> u32 {
    let mut graph = 0_u64;
    cu!(cuStreamEndCapture(stream, &raw mut graph))
}

#[test]
fn a_query_or_a_wait_breaks_the_hosts_capture_unless_the_threads_mode_exempts_it() {
    let (gpu, stream, event) = (new_gpu(), new_stream(), get!(cuEventCreate(0)).unwrap());
    for (function, argument) in [
        ("cuEventQuery", event),
        ("cuEventSynchronize", event),
        ("cuStreamQuery", stream),
        ("cuStreamSynchronize", stream),
    ] {
        let capture = gpu.begin_capture();
        ok!(cuEventRecord(event, stream));
        for mode in [RELAXED, THREAD_LOCAL] {
            assert_eq!(exchange_mode(mode), GLOBAL);
            assert_eq!((call(function, &[argument]), capture.is_broken()), (0, false));
            assert_eq!(exchange_mode(GLOBAL), mode);
        }
        assert_eq!((call(function, &[argument]), capture.is_broken()), (UNSUPPORTED, true));
    }
    ok!(cuEventQuery(event));
}

#[test]
fn a_threads_own_capture_binds_it_unless_either_is_relaxed() {
    let (_, stream) = (new_gpu(), new_stream());
    for (capture, thread, ending) in [
        (GLOBAL, GLOBAL, INVALIDATED),
        (THREAD_LOCAL, THREAD_LOCAL, INVALIDATED),
        (RELAXED, GLOBAL, 0),
        (GLOBAL, RELAXED, 0),
    ] {
        exchange_mode(thread);
        ok!(cuStreamBeginCapture_v2(stream, capture));
        assert_eq!(get!(cuMemAlloc_v2(1)).is_ok(), ending == 0);
        assert_eq!(end_capture(stream), ending);
    }
}

#[test]
fn captured_work_does_not_run_and_a_captured_event_cannot_be_queried_in_any_mode() {
    let (_, stream, event) = (new_gpu(), new_stream(), get!(cuEventCreate(0)).unwrap());
    let address = upload(&[1_u8]);
    exchange_mode(RELAXED);
    ok!(cuStreamBeginCapture_v2(stream, RELAXED));
    ok!(cuMemsetD8Async(address, 2, 1, stream));
    ok!(cuEventRecord(event, stream));
    assert_eq!((cu!(cuEventQuery(event)), end_capture(stream)), (CAPTURED_EVENT, INVALIDATED));
    ok!(cuStreamSynchronize(stream));
    assert_eq!(read(address, 1).unwrap(), [1]);
}

#[test]
fn a_capture_is_ended_by_the_thread_that_began_it_and_is_not_on_the_default_stream() {
    let (gpu, stream) = (new_gpu(), new_stream());
    assert_eq!(cu!(cuStreamBeginCapture_v2(0, GLOBAL)), UNSUPPORTED);
    ok!(cuStreamBeginCapture_v2(stream, GLOBAL));
    let other = std::thread::spawn(move || {
        enter(gpu);
        end_capture(stream)
    });
    assert_eq!(other.join().unwrap(), WRONG_THREAD);
}

//! Work that ends, and each way in which work does not.

use std::hint::black_box;
use std::time::Duration;

use hipc_confine::{Limits, Stopped, run};

const LIMITS: Limits = Limits { cpu: Duration::from_millis(300), bytes: 200 << 20 };

fn spin() -> u32 {
    loop {
        black_box(());
    }
}

#[test]
fn work_sees_the_callers_data_and_changes_none_of_it() {
    let mut text = "a".repeat(1 << 20);
    let done = run(LIMITS, &|| true, || {
        text.push('b');
        text.clone()
    });
    assert_eq!(done.unwrap().value, text.clone() + "b");
    assert_eq!(text.len(), 1 << 20);
}

#[test]
fn endless_work_is_ended_by_its_limit_or_by_its_caller() {
    assert!(matches!(run(LIMITS, &|| true, spin), Err(Stopped::Time)));
    let patient = Limits { cpu: Duration::from_secs(3600), ..LIMITS };
    assert!(matches!(run(patient, &|| false, spin), Err(Stopped::Unwanted)));
    // An inner call cannot widen the limits.
    assert!(matches!(run(LIMITS, &|| true, || run(patient, &|| true, spin).is_ok()), Err(Stopped::Time)));
}

#[test]
fn work_that_asks_for_too_much_memory_is_ended() {
    let patient = Limits { cpu: Duration::from_secs(60), ..LIMITS };
    let take = |bytes: usize| run(patient, &|| true, move || black_box(vec![0u8; bytes]).len());
    assert_eq!(take(100 << 20).unwrap().value, 100 << 20);
    assert!(matches!(take(400 << 20), Err(Stopped::Memory)));
}

#[test]
fn a_panic_stays_in_the_copy() {
    let stopped = run::<u32>(LIMITS, &|| true, || std::panic::resume_unwind(Box::new(())));
    assert!(matches!(stopped, Err(Stopped::Failed(_))));
}

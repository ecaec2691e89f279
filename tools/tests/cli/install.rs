//! `hipc doctor` and `hipc completions`.

use crate::support::hipc;

#[test]
fn the_doctor_says_what_is_there_or_how_to_get_it() {
    let found = hipc(&["doctor", "--json"]).json();
    let checks = &found["checks"];
    assert!(checks["cpu"]["text"].as_str().unwrap().contains("portable") && checks["c++"]["ok"] == true, "{found}");
    for part in ["gpu", "nvrtc", "cublas"] {
        assert!(checks[part]["ok"] == true || checks[part]["text"].as_str().unwrap().contains("install"), "{found}");
    }
    assert_eq!(found["device"] == "cuda", checks["gpu"]["ok"] == true && checks["nvrtc"]["ok"] == true);
    hipc(&["doctor"]).prints(&["kernel cache", "by default"]);
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        hipc(&["completions", shell]).prints(&["calibrate", "draft-len"]);
    }
}

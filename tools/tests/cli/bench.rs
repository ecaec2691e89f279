//! What `hipc bench` reports. Speeds are only required to be there.

use crate::support::{fixture, hipc};

#[test]
fn json_has_every_figure() {
    let weights = fixture("llama");
    let found =
        hipc(&["bench", "auto", &weights, "--device=cpu", "--prompt=8", "--generate=4", "--depth=2", "--json"]).json();
    assert_eq!(found["prompt"], 8);
    assert_eq!(found["generate"], 4);
    assert_eq!(found["depth"], 2);
    assert!(found["device"].is_string());
    for key in ["prefill_tok_s", "decode_tok_s", "bandwidth_bytes_s", "bandwidth_share", "load_s", "peak_memory_bytes"]
    {
        assert!(found[key].is_number(), "{key} in {found}");
    }
    // Eight tokens go through all but the last layer's output and MLP. One goes through those and the head.
    let projections = (64 + 32 + 32) * 64;
    let rest = 64 * 64 + 3 * 96 * 64;
    let products = 8 * (3 * projections + 2 * rest) + rest + 256 * 64;
    let once =
        hipc(&["bench", "auto", &weights, "--device=cpu", "--prompt=8", "--prompt-depth=3", "--repeat=1", "--json"])
            .json();
    let [share, peak, speed] =
        ["prefill_ops_share", "peak_ops_s", "prefill_tok_s"].map(|key| once[key].as_f64().unwrap());
    let counted = share * peak * 8.0 / speed / 2.0;
    // The last layer's queries are needed for one token only, and whether the rest are pruned is the scheduler's choice.
    assert!((f64::from(products - 7 * 64 * 64) - 1.0..f64::from(products) + 1.0).contains(&counted), "{counted}");
    // A token reads the head and every layer's matrices in bf16, but only one row of the embedding table.
    let matrices: u64 = 2 * (256 * 64 + 3 * ((64 + 32 + 32 + 64) * 64 + 3 * 96 * 64));
    let bytes = found["bytes_per_token"].as_u64().unwrap();
    assert!((matrices..matrices + 4096).contains(&bytes), "{bytes}");
}

#[test]
fn random_weights_need_only_a_config() {
    let config = fixture("llama/config.json");
    hipc(&["bench", "auto", &config, "--device=cpu", "--random=q4_0", "--prompt=4", "--generate=2", "--repeat=1"])
        .prints(&["prefill", "decode", "arithmetic", "bandwidth"]);
    hipc(&["bench", "auto", &config, "--device=cpu"]).refuses(&["config.json", "no weights"]);
}

#[test]
fn the_instruction_set_can_be_chosen() {
    let weights = fixture("llama");
    hipc(&["bench", "auto", &weights, "--device=cpu", "--isa=portable", "--prompt=0", "--generate=2"])
        .prints(&["the CPU (portable"]);
}

#[test]
fn bench_and_profile_are_greedy_unless_a_sampling_flag_is_given() {
    let weights = fixture("llama");
    for command in ["bench", "profile"] {
        let plain = [command, "auto", &weights, "--device=cpu", "--repeat=1", "--json"];
        let small = if command == "bench" { &["--prompt=4", "--generate=4"][..] } else { &[] };
        let sampling = |flags: &[&str]| hipc(&[&plain, small, flags].concat()).json()["sampling"].take();
        assert_eq!(sampling(&[])["temp"], 0.0);
        assert_eq!(sampling(&["--top-k=5"])["temp"], 0.7);
        let given = sampling(&["--temp=1", "--top-k=64", "--top-p=0.95"]);
        assert!(
            given["temp"] == 1.0 && given["top_k"] == 64 && given["top_p"] == 0.95 && given["seed"] == 0,
            "{given}"
        );
    }
}

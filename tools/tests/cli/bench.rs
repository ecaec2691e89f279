//! What `hipc bench` reports. Speeds are only required to be there.

use serde_json::Value;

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

/// One timed run on a fixture.
fn bench(name: &str, flags: &[&str]) -> Value {
    hipc(&[&["bench", "auto", &fixture(name), "--device=cpu", "--repeat=1", "--json"], flags].concat()).json()
}

#[track_caller]
fn number(found: &Value, key: &str) -> f64 {
    found[key].as_f64().unwrap_or_else(|| panic!("{key} in {found}"))
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found / expected - 1.0).abs() < 1e-9, "{found} is not {expected}");
}

#[test]
fn decode_counts_the_cache_at_its_depth() {
    // The three timed tokens see 102, 103 and 104 keys, and each writes one.
    let flags = ["--prompt=0", "--depth=100", "--generate=3"];
    // 3 layers, with 2 heads of keys and of values, whose 16 elements are stored as 32 of bf16.
    let plain = 3 * (103 + 1) * 2 * (32 + 32) * 2;
    // Four layers read a window of 8, and two read all keys with heads of 64. The last of each kind writes none.
    let windowed = (4 * 8 + 3) * (32 + 32) * 2 + (2 * 103 + 1) * (64 + 64) * 2;
    // Three layers read and write 6 matrices of f32, and move 4 taps of 10 heads. One has attention.
    let recurrent = 3 * (2 * 6 * 32 * 32 + 4 * 10 * 32) * 4 + (103 + 1) * (32 + 32) * 2;
    for (name, expected) in [("llama", plain), ("gemma4-e", windowed), ("qwen35", recurrent)] {
        let found = bench(name, &flags);
        assert_eq!(found["cache_bytes_per_token"], expected, "{name}");
        assert_eq!(number(&found, "total_bytes_per_token"), number(&found, "bytes_per_token") + f64::from(expected));
        assert!(found["prefill_total_ops"].is_null() && found["prefill_total_ops_share"].is_null());
    }
    assert_eq!(bench("llama", &[&flags[..], &["--kv=f32"]].concat())["cache_bytes_per_token"], 2 * plain);

    // Two sequences share the weights, and not their caches.
    let found = bench("llama", &[&flags[..], &["--sequences=2"]].concat());
    let weights = number(&found, "bytes_per_token");
    let ratio = number(&found, "total_bandwidth_share") / number(&found, "bandwidth_share");
    assert_near(ratio, (weights + 2.0 * f64::from(plain)) / weights);
}

#[test]
fn prefill_counts_attention_at_its_depth() {
    // The ten tokens see from 5 to 14 keys, and the last of them alone goes through what feeds only the logits.
    let flags = ["--prompt=10", "--prompt-depth=4", "--generate=0"];
    let all_keys = (5..=14).sum::<u32>();
    let within_the_window = 5 + 6 + 7 + 7 * 8;
    // 4 heads, with a product for each element of a key and of a value.
    let plain = 2 * 4 * (16 + 16) * (2 * all_keys + 14);
    // The fourth layer is the last to write a cache, so it and those after it attend for one token.
    let windowed = 2 * 4 * ((32 + 32) * (2 * within_the_window + 2 * 8) + (64 + 64) * (all_keys + 14));
    for (name, expected) in [("llama", plain), ("gemma4-e", windowed)] {
        let found = bench(name, &flags);
        assert_eq!(found["prefill_attention_ops"], expected, "{name}");
        // All of it is on floats, so one peak serves.
        let seconds = 10.0 / number(&found, "prefill_tok_s");
        let counted = |share| number(&found, share) * number(&found, "peak_ops_s") * seconds;
        assert_near(counted("prefill_total_ops_share"), number(&found, "prefill_total_ops"));
        assert_near(counted("prefill_ops_share") + f64::from(expected), number(&found, "prefill_total_ops"));
        assert!(found["cache_bytes_per_token"].is_null() && found["total_bandwidth_share"].is_null());
    }
    // With integer weights, attention still takes its time on floats.
    let found = bench("llama", &[&flags[..], &["--quantize=q8_0"]].concat());
    assert_eq!(found["prefill_attention_ops"], plain);
    assert!(number(&found, "prefill_total_ops_share") > number(&found, "prefill_ops_share"));
}

#[test]
fn random_weights_need_only_a_config() {
    let config = fixture("llama/config.json");
    hipc(&["bench", "auto", &config, "--device=cpu", "--random=q4_0", "--prompt=4", "--generate=2", "--repeat=1"])
        .prints(&["prefill", "decode", "arithmetic", "with attention", "bandwidth", "with the cache"]);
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

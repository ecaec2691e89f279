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
    // A token reads the head and every layer's matrices in bf16, but only one row of the embedding table.
    let matrices: u64 = 2 * (256 * 64 + 3 * ((64 + 32 + 32 + 64) * 64 + 3 * 96 * 64));
    let bytes = found["bytes_per_token"].as_u64().unwrap();
    assert!((matrices..matrices + 4096).contains(&bytes), "{bytes}");
}

#[test]
fn random_weights_need_only_a_config() {
    let config = fixture("llama/config.json");
    hipc(&["bench", "auto", &config, "--device=cpu", "--random=q4_0", "--prompt=4", "--generate=2", "--repeat=1"])
        .prints(&["prefill", "decode", "bandwidth"]);
    hipc(&["bench", "auto", &config, "--device=cpu"]).refuses(&["config.json", "no weights"]);
}

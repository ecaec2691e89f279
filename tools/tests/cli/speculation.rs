//! `--draft`: the reply is the plain one, and a drafter that does not fit is refused.

use serde_json::{Value, json};

use crate::support::{Scratch, fixture, hipc, workspace};

fn config(name: &str) -> String {
    workspace().join(format!("dispatch/tests/it/configs/{name}.json")).display().to_string()
}

fn with_text() -> Scratch {
    Scratch::with(&["llama", "text"])
}

#[test]
fn text_and_finish_reason_are_those_of_the_plain_run() {
    let folder = with_text();
    let run = |more: &[&str]| {
        let words = [
            "run",
            "auto",
            folder.root(),
            "-p",
            "abab abab",
            "-n",
            "40",
            "--device=cpu",
            "--json",
            "--seed=3",
            "--temp=0.8",
        ];
        hipc(&[&words[..], &["--top-p=0.9", "--presence-penalty=0.5"], more].concat()).json()
    };
    let whole = run(&[]);
    let stop = whole["text"].as_str().unwrap().chars().skip(12).find(char::is_ascii_alphanumeric).unwrap().to_string();
    assert!(whole.get("rounds").is_none());
    for ending in [&[][..], &["--stop", &stop]] {
        let plain = run(ending);
        for draft in [
            &["--draft=ngram"][..],
            &["--draft", folder.root(), "--draft-len=5"],
            &["--draft", folder.root(), "--draft-quantize=q4_0"],
        ] {
            let found = run(&[ending, draft].concat());
            for key in ["tokens", "text", "finish_reason"] {
                assert_eq!(found[key], plain[key], "{draft:?}");
            }
            assert!(found["rounds"].is_array());
        }
    }
    let own = run(&["--draft", folder.root(), "--draft-len=3"]);
    let first = json!({"drafted": whole["tokens"].as_array().unwrap()[1..4], "accepted": 3});
    assert_eq!((&own["rounds"][0], own["tokens_per_round"].as_f64() > Some(3.5)), (&first, true));
}

#[test]
fn a_drafter_that_does_not_fit_is_refused_with_the_mismatch() {
    let folder = Scratch::with(&[]);
    let check = |target: &str, drafter: &str, changes: Value| {
        let mut own: Value = serde_json::from_str(&std::fs::read_to_string(config(drafter)).unwrap()).unwrap();
        own.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        hipc(&["check", "auto", &config(target), "--draft", &folder.write("drafter.json", own.to_string())])
    };
    check("gemma4-e", "gemma4-assistant", json!({})).prints(&["the drafter fits"]);
    check("qwen35", "dflash", json!({})).prints(&["the drafter fits"]);
    check("llama", "qwen35", json!({})).refuses(&["drafter.json", "vocabulary of 128", "251"]);
    check("gemma4-e", "gemma4-assistant", json!({"vocab_size": 256})).refuses(&["cfg.target.vocab", "256", "128"]);
    check("gemma4-e", "gemma4-assistant", json!({"backbone_hidden_size": 96})).refuses(&[
        "cfg.target.width",
        "96",
        "64",
    ]);
    check("gemma4-e", "gemma4-assistant", json!({"global_head_dim": 128}))
        .refuses(&["target.full_attention", "width 64"]);
    check("qwen35", "gemma4-assistant", json!({"backbone_hidden_size": 48})).refuses(&["target.sliding_attention"]);
    check("gemma4-e", "dflash", json!({})).refuses(&["cfg.target.width", "48", "64"]);
    check("qwen35", "dflash", json!({"dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 7]}}))
        .refuses(&["which has 3"]);
    check("qwen35", "dflash", json!({"architectures": ["DFlash2DraftModel"]})).refuses(&["DFlash2DraftModel"]);
    hipc(&["check", "auto", &config("dflash")]).refuses(&["runs only beside a target"]);
}

#[test]
fn mtp_needs_a_head() {
    hipc(&["run", "auto", &fixture("llama"), "--tokens=1", "--draft=mtp"]).refuses(&["no draft head", "llama"]);
    let folder = Scratch::with(&["qwen35"]);
    let mut bytes = std::fs::read(folder.path("model.safetensors")).unwrap();
    let all = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    bytes = safetensors::serialize(all.into_iter().filter(|tensor| !tensor.0.starts_with("mtp.")), None).unwrap();
    folder.write("model.safetensors", bytes);
    hipc(&["run", "auto", folder.root(), "--tokens=1", "--draft=mtp"]).refuses(&["no draft head", "`mtp."]);
}

#[test]
fn another_tokenizer_of_the_same_size_is_refused() {
    let target = with_text();
    let drafter = with_text();
    let mut tokenizer: Value =
        serde_json::from_str(&std::fs::read_to_string(drafter.path("tokenizer.json")).unwrap()).unwrap();
    let vocabulary = &mut tokenizer["model"]["vocab"];
    (vocabulary["e"], vocabulary["o"]) = (vocabulary["o"].clone(), vocabulary["e"].clone());
    drafter.write("tokenizer.json", tokenizer.to_string());
    hipc(&["run", "auto", target.root(), "-p", "a", "--draft", drafter.root()])
        .refuses(&["vocabulary is not the target's"]);
}

#[test]
fn a_users_own_drafter_runs() {
    let folder = Scratch::with(&[]);
    // It guesses from the newest token alone, with its target's own embedding and head.
    let program = folder.write(
        "echo.ron",
        r#"Program(version: 1, drafter: (inside: true, follow: [], drafts: Chain(advance: 1)),
            steps: [Borrow(in: "token", out: "x", part: "embedding"), Borrow(part: "head"), Logits()], safetensors: (model_types: []))"#,
    );
    let run = |more: &[&str]| {
        hipc(
            &[&["run", "auto", &fixture("llama"), "--tokens=4,5", "-n=9", "--temp=0", "--device=cpu", "--json"], more]
                .concat(),
        )
        .json()
    };
    let found = run(&["--draft=mtp", "--draft-len=2", "--draft-program", &program]);
    assert_eq!((&found["tokens"], found["rounds"][0]["drafted"].as_array().unwrap().len()), (&run(&[])["tokens"], 2));
}

#[test]
fn bench_compares_with_plain_decoding() {
    let folder = with_text();
    let found = hipc(&[
        "bench",
        "auto",
        folder.root(),
        "--draft",
        folder.root(),
        "--draft-len=2",
        "--generate=7",
        "--repeat=1",
        "--device=cpu",
        "--json",
    ])
    .json();
    let prompts = found["prompts"].as_array().unwrap();
    assert!(
        prompts.len() == 3 && prompts.iter().all(|prompt| prompt["speedup"].is_number() && prompt["acceptance"] == 1.0),
        "{found}"
    );
    let found = hipc(&[
        "bench",
        "auto",
        folder.root(),
        "--sequences=3",
        "--verify=4",
        "--generate=5",
        "--depth=70",
        "--device=cpu",
        "--json",
    ])
    .json();
    assert!(
        found["decode_tok_s"].is_number() && found["verify_cost"].is_number() && found["sequences"] == 3,
        "{found}"
    );
}

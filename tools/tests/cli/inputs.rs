//! Inputs are what they seem to be, are all read, and are never lost.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::{Outcome, Scratch, fixture, hipc, hipc_reading, ids};

const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n";

/// Its token ids are code points.
fn model() -> Scratch {
    Scratch::with(&["llama", "text"])
}

fn run(model: &Scratch, flags: &[&str], piped: &str) -> Outcome {
    hipc_reading(&[&["run", "auto", model.root(), "--device=cpu", "-n=1", "--json"], flags].concat(), piped.as_bytes())
}

fn prompt(outcome: &Outcome) -> String {
    ids(&outcome.json()["prompt_tokens"]).into_iter().filter_map(char::from_u32).collect()
}

#[test]
fn a_dangling_link_or_a_pointer_is_an_error_in_every_file() {
    let files = [
        "config.json",
        "generation_config.json",
        "hf_quant_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "model.safetensors.index.json",
        "model-00002-of-00003.safetensors",
        "prompt.txt",
    ];
    for name in files {
        let model = model();
        let flags = ["-f", &model.write("prompt.txt", "hi")];
        model.write(name, POINTER);
        run(&model, &flags, "").refuses(&[name, "Git LFS pointer"]);
        fs::remove_file(model.path(name)).unwrap();
        symlink("blobs/gone", model.path(name)).unwrap();
        run(&model, &flags, "").refuses(&[name, "its link leads nowhere"]);
    }
    let folder = Scratch::with(&[]);
    hipc(&["check", "auto", &folder.write("model.gguf", POINTER)]).refuses(&["model.gguf", "Git LFS pointer"]);
    hipc(&["check", &folder.write("mine.ron", POINTER)]).refuses(&["mine.ron", "Git LFS pointer"]);
}

#[test]
fn no_output_replaces_an_input_under_any_name() {
    let model = model();
    let program = model.write("mine.ron", hipc(&["programs", "llama"]).text());
    let text = model.write("text.txt", "The fog lay on the water.");
    symlink("text.txt", model.path("link")).unwrap();
    let stored = model.path("stored.safetensors");
    hipc(&["eval", &program, model.root(), "-f", &text, "--save-logits", &stored, "--device=cpu"]).text();
    let cases: [(&[&str], &str); 7] = [
        (&["logits", "--tokens=1,2", "--out"], "model-00001-of-00003.safetensors"),
        (&["logits", "--tokens=1,2", "--out"], "tokenizer.json"),
        (&["profile", "--trace"], "mine.ron"),
        (&["eval", "-f", &text, "--save-logits"], "link"),
        (&["eval", "-f", &text, "--against", &stored, "--save-logits"], "stored.safetensors"),
        (&["calibrate", "-f", &text, "--out"], "config.json"),
        (&["calibrate", "-f", &text, "--imatrix"], "text.txt"),
    ];
    for (words, victim) in cases {
        let path = model.path(victim);
        let before = fs::read(&path).unwrap();
        hipc(&[&[words[0], &program, model.root(), "--device=cpu"], &words[1..], &[&path]].concat())
            .refuses(&[victim, "is an input"]);
        assert!(fs::read(&path).unwrap() == before, "{victim} has changed");
    }
    let twice = ["--out", &model.path("both"), "--imatrix", &model.path("./both")];
    hipc(&[&["calibrate", "auto", model.root(), "-f", &text], &twice[..]].concat()).refuses(&["different files"]);
}

#[test]
fn a_signal_leaves_no_temporary_file() {
    let model = model();
    let text = model.write("text.txt", "fog ".repeat(100_000));
    for signal in [libc::SIGINT, libc::SIGTERM] {
        let folder = Scratch::with(&[]);
        let mut command = Command::new(env!("CARGO_BIN_EXE_hipc"));
        command.args([
            "eval",
            "auto",
            model.root(),
            "-f",
            &text,
            "--device=reference",
            "--save-logits",
            &folder.path("out"),
        ]);
        // A test that runs in the background is told to ignore Ctrl-C, and would hand that on.
        let heed = || {
            // SAFETY: the call takes no pointer.
            unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
            Ok(())
        };
        // SAFETY: `signal` may be called between a fork and an exec.
        unsafe { std::os::unix::process::CommandExt::pre_exec(&mut command, heed) };
        let mut child = command.stdout(Stdio::null()).spawn().unwrap();
        while folder.names().is_empty() {
            assert!(child.try_wait().unwrap().is_none(), "it has ended before it wrote");
            std::thread::yield_now();
        }
        // SAFETY: `kill` takes no pointer, and the id is that of a child that has not been waited for.
        unsafe { libc::kill(child.id() as i32, signal) };
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        assert_eq!(folder.names(), Vec::<String>::new());
    }
}

#[test]
fn piped_text_is_joined_or_warned_of() {
    let model = model();
    let joined = run(&model, &["--raw", "-p", "Sum up:", "-f", "-"], "The fog.\n");
    assert!(prompt(&joined).ends_with("Sum up:\n\nThe fog.") && joined.stderr.is_empty(), "{}", joined.stderr);
    assert!(prompt(&run(&model, &["--raw", "-f", "-"], "The fog.")).ends_with("The fog."));
    let file = model.write("prompt.txt", "hi");
    for flags in [["-p", "hi"], ["-f", &file], ["--tokens", "5"]] {
        run(&model, &flags, "The fog.").warns(&["stdin is not read", "-f -"]);
        assert_eq!(run(&model, &flags, "").stderr, "");
    }
}

#[test]
fn a_prompt_flag_does_not_wait_for_an_open_pipe() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hipc"));
    command.args(["run", "auto", &fixture("llama"), "--tokens=5", "-n=1", "--device=cpu"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let _open = child.stdin.take();
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_huge_prompt_and_an_endless_template_are_refused() {
    let model = model();
    run(&model, &["-f", &model.write("huge.txt", "a".repeat(30 << 20))], "").refuses(&["more than 1024 tokens"]);
    let templates = [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "2 s of CPU time"),
        (
            "{% set n = namespace(s='ab') %}{% for i in range(50) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "cannot render",
        ),
    ];
    for (template, cause) in templates {
        model.write("tokenizer_config.json", json!({ "chat_template": template }).to_string());
        run(&model, &["-p", "hi"], "").refuses(&["chat_template", cause]);
    }
}

#[test]
fn weights_alone_mean_auto_and_a_question_after_them_gets_a_hint() {
    let weights = fixture("llama");
    for command in
        [&["tape", "--hash"][..], &["check"], &["run", "--tokens", "1,2", "-n", "3", "--temp", "0", "--device", "cpu"]]
    {
        let with = |name: &[&str]| hipc(&[command, name].concat()).text();
        assert_eq!(with(&[&weights]), with(&["auto", &weights]));
    }
    let asked = hipc(&["run", &weights, "It's a question"]);
    assert!(asked.code == Some(2) && asked.stderr.contains(r"-p 'It'\''s a question'"), "{}", asked.stderr);
}

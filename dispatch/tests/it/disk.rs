//! Prefixes on disk: what outlasts a scheduler, and what is never used.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::ControlFlow;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use hipc_arch::Model;
use hipc_dispatch::{Capacity, DeviceKind, PrefixFolder, Request, Sampling, Scheduler, Settings, Speculation, Token};
use hipc_ir::format::Format;
use hipc_ir::tape::Kv;
use tempfile::tempdir;

use crate::support::*;

const CONTEXT: usize = 1024;
const BLOCK: usize = 256;
const NEW_TOKENS: usize = 6;
const ROOMY: u64 = 1 << 30;

/// A model and how it runs. Each scheduler that it makes stands for a process.
struct Setup {
    model: Model,
    settings: Settings,
}

/// A reply, with every log-probability of every token.
struct Reply {
    cached: usize,
    tokens: Vec<Token>,
    drafts: Vec<Vec<u32>>,
}

impl Setup {
    fn on(device: DeviceKind, model: Model) -> Self {
        let mut settings = Settings { batch_rows: Some(64), ..settings(device, CONTEXT) };
        settings.lowering.exact = true;
        Self { model, settings }
    }

    /// One layer of attention, with these further arguments.
    fn small(arguments: &str) -> Self {
        let steps = format!(
            r#"Lookup(in: "token", out: "x", weight: "table", shape: "[40, 32]"),
            Attention(heads: 1, head_dim: 16, freq: "frequencies(100, 16)", {arguments}),
            Linear(weight: "head", shape: "[40]"), Logits()"#
        );
        Self::on(DeviceKind::Cpu, program(&steps, Format::BF16))
    }

    fn scheduler(&self, capacity: Capacity) -> Scheduler {
        scheduler(&self.model, &self.settings, capacity, Speculation { guess: None, length: Some(3) })
    }

    fn start(&self, folder: &Path, most_bytes: u64) -> Scheduler {
        let mut scheduler = self.scheduler(Capacity::CHAT);
        scheduler.keep_prefixes_in(PrefixFolder::open(folder, most_bytes).unwrap()).unwrap();
        scheduler
    }

    /// The cached tokens of a prompt in a new process, whose reply must be the one that no cache gives.
    #[track_caller]
    fn cached_within(&self, folder: &Path, most_bytes: u64, prompt: &[u32]) -> usize {
        let found = ask(&mut self.start(folder, most_bytes), prompt);
        assert!(found.tokens == ask(&mut self.scheduler(Capacity::ONE), prompt).tokens, "{} cached", found.cached);
        found.cached
    }

    #[track_caller]
    fn cached(&self, folder: &Path, prompt: &[u32]) -> usize {
        self.cached_within(folder, ROOMY, prompt)
    }

    fn prompt(&self, length: usize, seed: u64) -> Vec<u32> {
        tokens(&self.model, length, seed)
    }
}

/// Asks as a server does, and then leaves the scheduler idle until it has written all.
fn ask(scheduler: &mut Scheduler, prompt: &[u32]) -> Reply {
    let sampling = Sampling { temperature: 0.8, repetition_penalty: 1.1, ..Sampling::GREEDY };
    let request = Request::new(prompt.to_vec(), sampling, NEW_TOKENS);
    let request = Request { settled: prompt.len() - 1, logprobs: Some(1000), ..request };
    let mut tokens = Vec::new();
    let generated = scheduler.generate(request, |token| {
        tokens.push(token);
        ControlFlow::Continue(())
    });
    let generated = generated.unwrap();
    while scheduler.write_back() {}
    let stats = scheduler.stats();
    assert_eq!(stats.free_pages + stats.cached_pages, stats.pages);
    let drafts = generated.rounds.into_iter().map(|round| round.drafted).collect();
    Reply { cached: generated.cached, tokens, drafts }
}

/// Each file, with its metadata.
fn files(folder: &Path) -> BTreeMap<PathBuf, fs::Metadata> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.path(), entry.metadata().unwrap())).collect()
}

fn total_bytes(folder: &Path) -> u64 {
    files(folder).values().map(fs::Metadata::len).sum()
}

/// The only file that starts at a position.
#[track_caller]
fn file_from(folder: &Path, start: usize) -> PathBuf {
    let starts_there =
        |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().split('-').nth(2) == Some(&start.to_string());
    let [path] = Vec::from_iter(files(folder).into_keys().filter(starts_there)).try_into().unwrap();
    path
}

/// A prompt again and a conversation's next turn, each in a new process.
fn assert_round_trip(setup: &Setup, length: usize, what: &str) {
    let folder = tempdir().unwrap();
    let prompt = setup.prompt(length, 1);
    let first = ask(&mut setup.start(folder.path(), ROOMY), &prompt);
    assert_eq!(first.cached, 0, "{what}");

    let again = ask(&mut setup.start(folder.path(), ROOMY), &prompt);
    assert_eq!(again.cached, length - 1, "{what}");
    assert!(again.tokens == first.tokens, "{what}");
    // Drafts show the drafter's own caches and states, which the reply does not.
    assert_eq!(again.drafts, first.drafts, "{what}");

    let reply = first.tokens.iter().map(|token| token.id);
    let next_turn = Vec::from_iter(prompt.into_iter().chain(reply).chain([5, 6, 7]));
    assert_eq!(setup.cached(folder.path(), &next_turn), length + NEW_TOKENS - 1, "{what}");
}

#[test]
fn pages_windows_and_states_outlast_a_restart() {
    for config in ["llama", "gemma4-e", "qwen35", "qwen4"] {
        // The saved points lie on the end of a block, and within one.
        for length in [BLOCK + 1, 2 * BLOCK + 37] {
            assert_round_trip(&Setup::on(DeviceKind::Cpu, built_in(config)), length, config);
        }
    }
    let mut quantized = Setup::small("");
    quantized.settings.lowering.kv = Some(Kv::Q8);
    assert_round_trip(&quantized, 300, "q8");
}

#[test]
fn a_strided_latent_cache_outlasts_a_restart() {
    let steps = r#"Lookup(in: "token", out: "x", weight: "table", shape: "[40, 32]"),
        Map(out: "k", is: "reshape(x, [1, 32])"), CacheWrite(cache: "far", keys: "k", value_width: 32, every: 3),
        Attend(in: "k", out: "x", cache: "far", scale: 4), Linear(weight: "head", shape: "[40]"), Logits()"#;
    let setup = Setup::on(DeviceKind::Cpu, program(steps, Format::BF16));
    // A page lasts for 96 positions, so a block has 288.
    for length in [270, 630] {
        assert_round_trip(&setup, length, "strided");
    }
}

#[test]
fn every_drafter_goes_on_as_it_would_have() {
    for (target, drafter) in DRAFTERS.into_iter().chain([("gemma4-e", "qwen35"), ("llama", "llama")]) {
        let mut setup = Setup::on(DeviceKind::Cpu, drafted(target, drafter));
        // With these batches, a drafter with a model of its own is still in the first block when the point is saved.
        setup.settings.batch_rows = Some(40);
        assert_round_trip(&setup, BLOCK + 20, &format!("{target} with {drafter}"));
    }
}

#[test]
fn a_gpu_and_a_split_model_outlast_a_restart() {
    let mut setup = Setup::on(gpu(), built_in("qwen35"));
    setup.settings.batch_rows = Some(16);
    assert_round_trip(&setup, BLOCK + 17, "whole");
    setup.settings.lowering.placement.main_layers = Some(2);
    assert_round_trip(&setup, BLOCK + 17, "split");
    setup.settings.gpus = cards(2);
    assert_round_trip(&setup, BLOCK + 17, "on two cards and the host");
}

#[test]
fn ranks_outlast_a_restart() {
    let mut setup = Setup::on(DeviceKind::Cpu, built_in("qwen35"));
    setup.settings.lowering.ranks = 3;
    assert_round_trip(&setup, BLOCK + 17, "three ranks");
}

#[test]
fn a_prompt_takes_the_part_that_it_shares() {
    // A window that no sequence fills is as good as none.
    for setup in [Setup::small(""), Setup::small("window: 2000")] {
        let folder = tempdir().unwrap();
        let saved = setup.prompt(900, 1);
        setup.cached(folder.path(), &saved);
        for (shared, expected) in [(BLOCK - 1, 0), (BLOCK, BLOCK), (300, 300), (2 * BLOCK, 2 * BLOCK), (801, 801)] {
            let prompt = [&saved[..shared], &[(saved[shared] + 1) % 40; 50]].concat();
            assert_eq!(setup.cached(folder.path(), &prompt), expected);
        }
    }
}

#[test]
fn a_window_or_a_state_goes_on_only_from_a_point_and_leaves_one_where_prompts_part() {
    for setup in [Setup::small("window: 40"), Setup::on(DeviceKind::Cpu, built_in("qwen35"))] {
        let folder = tempdir().unwrap();
        let prompt = |client: u32| [setup.prompt(300, 1), vec![client; 150]].concat();
        assert_eq!([1, 2, 3].map(|client| setup.cached(folder.path(), &prompt(client))), [0, 0, BLOCK]);
    }
}

#[test]
fn a_state_is_saved_before_the_last_token_of_a_prompt_that_is_all_settled() {
    let setup = Setup::on(DeviceKind::Cpu, built_in("qwen35"));
    let folder = tempdir().unwrap();
    let prompt = setup.prompt(300, 1);
    let mut scheduler = setup.start(folder.path(), ROOMY);
    generate(&mut scheduler, Request { settled: prompt.len(), ..Request::new(prompt.clone(), Sampling::GREEDY, 3) });
    while scheduler.write_back() {}
    assert_eq!(setup.cached(folder.path(), &prompt), 299);
}

#[test]
fn a_point_that_memory_serves_does_not_age_on_disk() {
    let setup = Setup::small("window: 40");
    let folder = tempdir().unwrap();
    let prompt = |client: u32| [setup.prompt(300, 1), vec![client; 150]].concat();
    setup.cached(folder.path(), &prompt(0));
    let limit = 4 * total_bytes(folder.path());
    let mut scheduler = setup.scheduler(Capacity { running: 1, prefixes: 8 });
    scheduler.keep_prefixes_in(PrefixFolder::open(folder.path(), limit).unwrap()).unwrap();
    for client in 1..12 {
        ask(&mut scheduler, &prompt(client));
    }
    assert_eq!(setup.cached(folder.path(), &prompt(12)), 300);
}

#[test]
fn the_disk_adds_to_what_memory_has_even_in_a_cache_of_one_context() {
    for mut setup in [Setup::small(""), Setup::on(DeviceKind::Cpu, built_in("qwen35"))] {
        setup.settings.cache_tokens = Some(CONTEXT);
        let folder = tempdir().unwrap();
        let long = setup.prompt(950, 1);
        let first = ask(&mut setup.start(folder.path(), ROOMY), &long);
        let mut second = setup.start(folder.path(), ROOMY);
        ask(&mut second, &setup.prompt(500, 2));
        ask(&mut second, &long[..300]);
        // It is not read, so the damage does not matter.
        for path in files(folder.path()).keys().filter(|path| path.to_str().unwrap().contains("-0-256-")) {
            fs::write(path, "").unwrap();
        }
        let found = ask(&mut second, &long);
        assert_eq!(found.cached, 949);
        assert!(found.tokens == first.tokens);
    }
}

#[test]
fn a_crowd_with_too_little_cache_changes_no_reply_and_loses_no_page() {
    let models = [Setup::small("").model, Setup::small("window: 40").model, drafted("qwen35", "qwen35")];
    for (nth, model) in models.into_iter().enumerate() {
        let mut setup = Setup::on(DeviceKind::Cpu, model);
        let mut plain = setup.scheduler(Capacity::ONE);
        setup.settings.cache_tokens = Some(CONTEXT + BLOCK);
        let folder = tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut cached = [0; 3];
        for cached in &mut cached {
            let mut crowd = setup.scheduler(Capacity { running: 3, prefixes: 4 });
            crowd.keep_prefixes_in(PrefixFolder::open(folder.path(), ROOMY).unwrap()).unwrap();
            let mut expected = BTreeMap::new();
            for text in 0..6 {
                let prompt = setup.prompt(random.usize(BLOCK..750), text / 2);
                let settled = prompt.len() - random.usize(1..40);
                let sampling = Sampling { temperature: 1.0, ..Sampling::GREEDY };
                let request = || Request { settled, ..Request::new(prompt.clone(), sampling.clone(), 40) };
                expected.insert(crowd.submit(request()).unwrap(), generate(&mut plain, request()).tokens);
            }
            while !crowd.is_idle() {
                for (id, found) in crowd.advance(&mut |_, _| ControlFlow::Continue(())) {
                    assert_eq!(found.unwrap().tokens, expected[&id], "model {nth}");
                }
                while crowd.write_back() {}
            }
            let stats = crowd.stats();
            assert_eq!(stats.free_pages + stats.cached_pages, stats.pages);
            *cached = stats.cached_tokens;
        }
        assert!(cached[2] > cached[0] + BLOCK as u64, "model {nth}: {cached:?}");
    }
}

#[test]
fn a_turn_writes_only_what_it_adds_and_a_short_prompt_nothing() {
    let setup = Setup::small("");
    let folder = tempdir().unwrap();
    let mut scheduler = setup.start(folder.path(), ROOMY);
    ask(&mut scheduler, &setup.prompt(BLOCK - NEW_TOKENS, 2));
    assert!(files(folder.path()).is_empty());
    ask(&mut scheduler, &setup.prompt(600, 1));
    let before = files(folder.path());
    ask(&mut scheduler, &setup.prompt(900, 1));
    let after = files(folder.path());
    // Two blocks and a point, and then one more of each.
    assert_eq!([before.len(), after.len()], [3, 5]);
    assert!(before.iter().all(|(path, file)| after[path].ino() == file.ino()));
}

#[test]
fn a_busy_scheduler_writes_between_its_batches() {
    let setup = Setup::small("");
    let folder = tempdir().unwrap();
    let mut scheduler = setup.start(folder.path(), ROOMY);
    generate(&mut scheduler, Request::new(setup.prompt(600, 1), Sampling::GREEDY, 1));
    for _ in 0..60_000 {
        if files(folder.path()).keys().any(|path| path.extension().unwrap() == "point") {
            break;
        }
        generate(&mut scheduler, Request::new(vec![1], Sampling::GREEDY, 1));
        std::thread::sleep(Duration::from_millis(1));
    }
    drop(scheduler);
    assert_eq!(setup.cached(folder.path(), &setup.prompt(600, 1)), 599);
}

#[test]
fn other_weights_and_other_tapes_have_files_of_their_own() {
    let weighted = |last: f32| {
        let setup = Setup::small("");
        let value = move |row, column| if (row, column) == (39, 31) { last } else { ((row * 7 + column) % 11) as f32 };
        Setup { model: plant(setup.model, "table", value), ..setup }
    };
    let base = weighted(1.0);
    let folder = tempdir().unwrap();
    let prompt = base.prompt(300, 1);
    base.cached(folder.path(), &prompt);

    let mut other_cache = weighted(1.0);
    other_cache.settings.lowering.kv = Some(Kv::F32);
    let mut other_pages = weighted(1.0);
    other_pages.settings.lowering.page = 64;
    // The first two have the same weights, and differ in a number in their tapes.
    let others = [Setup::small("scale: 0.5"), Setup::small(""), weighted(1.0f32.next_up()), other_cache, other_pages];
    for (nth, other) in others.iter().enumerate() {
        assert_eq!(other.cached(folder.path(), &prompt), 0, "{nth}");
    }

    let mut same = weighted(1.0);
    same.settings.threads = 2;
    same.settings.context = 700;
    same.settings.batch_rows = Some(20);
    assert_eq!(same.cached(folder.path(), &prompt), 299);
}

#[test]
fn a_damaged_file_is_never_used_and_is_written_again() {
    let setup = Setup::small("");
    let folder = tempdir().unwrap();
    let prompt = setup.prompt(600, 1);
    setup.cached(folder.path(), &prompt);
    let first_block = fs::read(file_from(folder.path(), 0)).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for start in [BLOCK, 2 * BLOCK] {
        let path = file_from(folder.path(), start);
        let sound = fs::read(&path).unwrap();
        let mut damaged = vec![first_block.clone(), [&sound[..], &[0]].concat(), vec![0xff; sound.len()]];
        for length in [0, 7, 31, 40, sound.len() / 2, sound.len() - 1] {
            damaged.push(sound[..length].to_vec());
        }
        // The magic, the version, the positions and two tokens, and then the body and the checksum.
        for at in (0..40).step_by(4).chain([19, 23, sound.len() / 2, sound.len() - 17, sound.len() - 1]) {
            let mut flipped = sound.clone();
            flipped[at] ^= 1 << random.u8(..8);
            damaged.push(flipped);
        }
        for (nth, bytes) in damaged.iter().enumerate() {
            fs::write(&path, bytes).unwrap();
            assert_eq!(setup.cached(folder.path(), &prompt), start, "damage {nth}");
            assert_eq!(setup.cached(folder.path(), &prompt), 599, "damage {nth}");
        }
    }
}

#[test]
fn a_chain_that_is_torn_throughout_costs_its_prompt_only_once() {
    let setup = Setup::small("");
    let folder = tempdir().unwrap();
    let prompt = setup.prompt(900, 1);
    setup.cached(folder.path(), &prompt);
    for path in files(folder.path()).keys() {
        let mut bytes = fs::read(path).unwrap();
        let half = bytes.len() / 2;
        bytes[half..].fill(0);
        fs::write(path, bytes).unwrap();
    }
    assert_eq!([(); 2].map(|()| setup.cached(folder.path(), &prompt)), [0, 899]);
}

#[test]
fn a_file_of_a_newer_version_is_not_used_though_its_checksum_is_right() {
    let setup = Setup::small("");
    let folder = tempdir().unwrap();
    let prompt = setup.prompt(600, 1);
    setup.cached(folder.path(), &prompt);
    let path = file_from(folder.path(), BLOCK);
    let mut contents = fs::read(&path).unwrap();
    contents.truncate(contents.len() - 16);
    assert!(contents.starts_with(b"hipc-kv\n\x01\0\0\0"));
    for (version, expected) in [(1, 599), (2, BLOCK)] {
        contents[8] = version;
        let sealed = [path.file_name().unwrap().as_encoded_bytes(), &contents].concat();
        let checksum = twox_hash::XxHash3_128::oneshot(&sealed).to_le_bytes();
        fs::write(&path, [&contents[..], &checksum].concat()).unwrap();
        assert_eq!(setup.cached(folder.path(), &prompt), expected);
    }
}

#[test]
fn the_prefix_that_was_used_longest_ago_makes_way_whichever_model_has_it() {
    let models = [Setup::small(""), Setup::small("scale: 0.5")];
    let folder = tempdir().unwrap();
    let prompt = |seed| models[0].prompt(600, seed);
    models[0].cached(folder.path(), &prompt(1));
    let limit = 2 * total_bytes(folder.path());
    let cached = |model: usize, seed| {
        let cached = models[model].cached_within(folder.path(), limit, &prompt(seed));
        assert!(total_bytes(folder.path()) <= limit);
        cached
    };
    assert_eq!(cached(1, 2), 0);
    assert_eq!(cached(0, 1), 599);
    assert_eq!(cached(0, 3), 0);
    assert_eq!(cached(0, 1), 599);
    assert_eq!(cached(1, 2), 0);
}

#[test]
fn a_prefix_that_is_too_large_keeps_its_start() {
    let setup = Setup::small("");
    let folder = tempdir().unwrap();
    let prompt = setup.prompt(900, 1);
    setup.cached(folder.path(), &prompt);
    let limit = 2 * fs::metadata(file_from(folder.path(), 0)).unwrap().len();
    let mut smaller = setup.start(folder.path(), limit);
    while smaller.write_back() {}
    for _ in 0..2 {
        assert_eq!(total_bytes(folder.path()), limit);
        assert_eq!(setup.cached_within(folder.path(), limit, &prompt), 2 * BLOCK);
    }
}

#[test]
fn a_file_from_a_wrong_clock_does_not_stay_for_ever() {
    let setup = Setup::small("");
    let folder = tempdir().unwrap();
    setup.cached(folder.path(), &setup.prompt(600, 1));
    let next_year = SystemTime::now() + Duration::from_secs(365 * 86_400);
    for path in files(folder.path()).keys() {
        File::open(path).unwrap().set_modified(next_year).unwrap();
    }
    let limit = total_bytes(folder.path());
    assert_eq!([2, 2].map(|seed| setup.cached_within(folder.path(), limit, &setup.prompt(600, seed))), [0, 599]);
}

#[test]
fn files_are_private_leftovers_go_and_strangers_stay() {
    let setup = Setup::small("");
    let parent = tempdir().unwrap();
    let folder = parent.path().join("new/prefixes");
    setup.cached(&folder, &setup.prompt(300, 1));
    assert_eq!(fs::metadata(&folder).unwrap().mode() & 0o777, 0o700);
    assert!(files(&folder).values().all(|file| file.mode() & 0o777 == 0o600));

    let block = file_from(&folder, 0).display().to_string();
    fs::write(format!("{block}.tmp"), "torn").unwrap();
    let strangers = [folder.join("notes.tmp"), folder.join("hipc-1-0-256-0-1.block"), format!("{block}.bak").into()];
    for path in &strangers {
        fs::write(path, "mine").unwrap();
    }
    let link = PathBuf::from(block.replace("-0-256-", "-0-255-"));
    symlink(&strangers[0], &link).unwrap();

    let mut scheduler = setup.start(&folder, 0);
    while scheduler.write_back() {}
    ask(&mut scheduler, &setup.prompt(300, 2));
    assert_eq!(files(&folder).len(), strangers.len() + 1);
    assert!(strangers.iter().chain([&link]).all(|path| fs::read(path).unwrap() == b"mine"));
}

#[test]
fn a_link_with_the_name_of_a_file_is_not_followed() {
    let setup = Setup::small("");
    let folder = tempdir().unwrap();
    let prompt = setup.prompt(300, 1);
    setup.cached(folder.path(), &prompt);
    let block = file_from(folder.path(), 0);
    let moved = folder.path().join("moved");
    fs::rename(&block, &moved).unwrap();
    symlink(&moved, &block).unwrap();
    File::open(&moved).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(setup.cached(folder.path(), &prompt), 0);
    assert_eq!(fs::metadata(&moved).unwrap().modified().unwrap(), SystemTime::UNIX_EPOCH);
    assert!(block.is_symlink());
}

#[test]
fn two_schedulers_share_a_folder_that_is_too_small_for_them() {
    let setup = Setup::small("");
    let folder = tempdir().unwrap();
    setup.cached(folder.path(), &setup.prompt(600, 0));
    let limit = 3 * total_bytes(folder.path());
    let serve = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut scheduler = setup.start(folder.path(), limit);
        let mut plain = setup.scheduler(Capacity::ONE);
        for _ in 0..25 {
            let prompt = setup.prompt(random.usize(300..700), random.u64(..5));
            assert!(ask(&mut scheduler, &prompt).tokens == ask(&mut plain, &prompt).tokens);
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| serve(1));
        scope.spawn(|| serve(2));
    });
    assert!((limit / 2..=limit).contains(&total_bytes(folder.path())));
}

#[test]
fn a_folder_that_fails_fails_no_request() {
    let setup = Setup::small("");
    let parent = tempdir().unwrap();
    let folder = parent.path().join("prefixes");
    let mut scheduler = setup.start(&folder, ROOMY);
    while scheduler.write_back() {}
    fs::remove_dir(&folder).unwrap();
    fs::write(&folder, "in the way").unwrap();
    assert_eq!(ask(&mut scheduler, &setup.prompt(300, 1)).tokens.len(), NEW_TOKENS);
    let refusal = PrefixFolder::open(&folder, ROOMY).unwrap_err().to_string();
    assert!(refusal.contains("prefixes: cannot keep prefixes there"), "{refusal}");

    fs::remove_file(&folder).unwrap();
    ask(&mut scheduler, &setup.prompt(300, 2));
    assert_eq!(setup.cached(&folder, &setup.prompt(300, 2)), 299);
}

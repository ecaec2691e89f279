//! Pictures among a prompt's tokens: how they are batched, saved and drafted over changes no bit of a reply.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use hipc_arch::{Checkpoint, Model, programs};
use hipc_dispatch::{
    Capacity, DeviceKind, Encoder, Input, LazyTower, Picture, PlacedPicture, PrefixFolder, Request, Sampling,
    Scheduler, Settings, Speculation, Token,
};
use hipc_ir::encoder::{Encodes, Sight, Tower};

use crate::support::*;

const CONTEXT: usize = 512;
const NEW_TOKENS: usize = 8;
/// The rows of each picture. Gemma 3's tower takes no other count.
const ROWS: usize = 16;
/// In one every attention is two-way, in one only the windowed, and in one positions have three axes.
const CASES: [&str; 3] = ["gemma3", "gemma4", "qwen35"];

/// A tiny decoder with its tower.
struct Seer {
    decoder: Model,
    encoder: Model,
    tower: Tower,
}

fn fixture(name: &str) -> Checkpoint {
    Checkpoint::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tools/tests/fixtures").join(name)).unwrap()
}

fn encoder(model: &Model, settings: &Settings) -> hipc_dispatch::Result<Encoder> {
    Encoder::new(model.graph.clone(), model.weights.clone(), settings, &|_, _| {})
}

impl Seer {
    fn of(case: &str) -> Self {
        let checkpoint = fixture(&format!("towers/{case}"));
        let towers = checkpoint.for_tower(None, None).unwrap();
        let encoder = Model::bind(&programs::choose_tower(&towers, &[]).unwrap().1, &towers).unwrap();
        let Some(Encodes::Image(tower)) = encoder.graph.encodes.clone() else { panic!("{case} has no tower") };
        let sight = Sight { tower: tower.clone(), width: encoder.graph.vocabulary() };
        let program = programs::choose(&checkpoint, &[]).unwrap().1;
        Self { decoder: Model::bind_seeing(&sight, None, &program, &checkpoint).unwrap(), encoder, tower }
    }

    fn scheduler(&self, batch_rows: usize, capacity: Capacity, speculation: Speculation) -> Scheduler {
        let batched = Settings { batch_rows: Some(batch_rows), ..settings(DeviceKind::Cpu, CONTEXT) };
        let mut scheduler = scheduler(&self.decoder, &batched, capacity, speculation);
        scheduler.see_with(self.lazy_tower(self.tower.most_patches));
        scheduler
    }

    fn lazy_tower(&self, context: usize) -> LazyTower {
        LazyTower::new(self.encoder.graph.clone(), self.encoder.weights.clone(), settings(DeviceKind::Cpu, context))
    }

    fn plain(&self) -> Scheduler {
        self.scheduler(CONTEXT, Capacity::ONE, Speculation::default())
    }

    fn picture(&self, seed: u64) -> Picture {
        let side = ROWS.isqrt() * self.tower.row_side();
        let mut random = fastrand::Rng::with_seed(seed);
        Picture { height: side, width: side, rgb: (0..3 * side * side).map(|_| random.u8(..)).collect() }
    }

    /// Text, a picture, text, a picture, and text.
    fn request(&self, pictures: [Picture; 2]) -> Request {
        let mut request = Request::new(tokens(&self.decoder, 100, 1), Sampling::GREEDY, NEW_TOKENS);
        let placed = |(start, picture)| PlacedPicture { start, picture: Arc::new(picture) };
        request.pictures = [13, 70].into_iter().zip(pictures).map(placed).collect();
        request.logprobs = Some(5);
        request.settled = 99;
        request
    }

    fn usual_request(&self) -> Request {
        self.request([self.picture(1), self.picture(2)])
    }
}

/// A reply, with the prompt's tokens that did not have to run, and the drafts that were accepted.
struct Reply {
    tokens: Vec<Token>,
    cached: usize,
    accepted: usize,
}

fn ask(scheduler: &mut Scheduler, request: Request) -> Reply {
    let mut tokens = Vec::new();
    let keep = |token: Token| {
        tokens.push(token);
        ControlFlow::Continue(())
    };
    let generated = scheduler.generate(request, keep).unwrap();
    assert_eq!(tokens.len(), NEW_TOKENS);
    Reply { tokens, cached: generated.cached, accepted: generated.rounds.iter().map(|round| round.accepted).sum() }
}

#[test]
fn no_size_of_batch_changes_a_reply() {
    for case in CASES {
        let seer = Seer::of(case);
        let expected = ask(&mut seer.plain(), seer.usual_request());
        for batch_rows in [ROWS, ROWS + 3, 2 * ROWS + 7] {
            let mut scheduler = seer.scheduler(batch_rows, Capacity::ONE, Speculation::default());
            assert!(ask(&mut scheduler, seer.usual_request()).tokens == expected.tokens, "{case}, {batch_rows} rows");
        }
    }
}

#[test]
fn a_saved_prefix_ends_before_a_picture_that_differs_by_one_bit() {
    for case in CASES {
        let seer = Seer::of(case);
        let mut scheduler = seer.scheduler(CONTEXT, Capacity::CHAT, Speculation::default());
        let first = ask(&mut scheduler, seer.usual_request());
        let again = ask(&mut scheduler, seer.usual_request());
        assert!(again.tokens == first.tokens, "{case}");
        assert!(again.cached >= 70 + ROWS, "{case}: {} tokens were cached", again.cached);
        assert_eq!(scheduler.stats().pictures, 2, "{case}");

        let changed = || {
            let mut picture = seer.picture(2);
            *picture.rgb.last_mut().unwrap() ^= 0x80;
            seer.request([seer.picture(1), picture])
        };
        let other = ask(&mut scheduler, changed());
        assert!(other.cached <= 70, "{case}: {} tokens were cached", other.cached);
        assert!(other.tokens == ask(&mut seer.plain(), changed()).tokens, "{case}");
        assert!(other.tokens != first.tokens, "{case}");
    }
}

#[test]
fn drafts_change_no_reply() {
    for case in CASES {
        let seer = Seer::of(case);
        let expected = ask(&mut seer.plain(), seer.usual_request()).tokens;
        // Every third draft is wrong.
        let spoilt = |(nth, token): (usize, &Token)| token.id ^ u32::from(nth % 3 == 2);
        let drafts = Vec::from_iter(expected.iter().enumerate().map(spoilt));
        let guess =
            move |known: &[u32], most: usize| drafts.iter().copied().skip(known.len() - 100).take(most).collect();
        let speculation = Speculation { guess: Some(Box::new(guess)), length: Some(3) };
        let found = ask(&mut seer.scheduler(CONTEXT, Capacity::ONE, speculation), seer.usual_request());
        assert!(found.accepted > 0, "{case}");
        assert!(found.tokens == expected, "{case}");
    }
}

#[test]
fn a_prompt_of_text_loads_no_tower() {
    let seer = Seer::of("qwen35");
    let mut scheduler = seer.plain();
    // No tower can be loaded with a context of 0.
    scheduler.see_with(seer.lazy_tower(0));
    ask(&mut scheduler, Request { pictures: Vec::new(), ..seer.usual_request() });
    assert!(scheduler.generate(seer.usual_request(), |_| ControlFlow::Continue(())).is_err());
    ask(&mut scheduler, Request { pictures: Vec::new(), ..seer.usual_request() });
}

#[test]
fn a_picture_that_fills_a_batch_does_not_wait_for_other_replies_to_end() {
    let seer = Seer::of("gemma3");
    let mut scheduler = seer.scheduler(ROWS, Capacity { running: 2, prefixes: 0 }, Speculation::default());
    scheduler.submit(Request::new(vec![1, 2], Sampling::GREEDY, 200)).unwrap();
    let seeing = scheduler.submit(seer.usual_request()).unwrap();
    let mut tokens = Vec::new();
    let first_to_end = loop {
        let pictures = scheduler.stats().pictures;
        let ended = scheduler.advance(&mut |id, token| {
            tokens.extend((id == seeing).then_some(token));
            ControlFlow::Continue(())
        });
        assert!(scheduler.stats().pictures <= pictures + 1);
        if let Some((id, _)) = ended.first() {
            break *id;
        }
    };
    assert_eq!(first_to_end, seeing);
    assert!(tokens == ask(&mut seer.plain(), seer.usual_request()).tokens);
}

#[test]
fn a_prefix_on_disk_serves_only_the_tower_that_made_it() {
    let folder = tempfile::tempdir().unwrap();
    let cached = |seer: &Seer| {
        let mut scheduler = seer.scheduler(CONTEXT, Capacity::CHAT, Speculation::default());
        scheduler.keep_prefixes_in(PrefixFolder::open(folder.path(), 1 << 30).unwrap()).unwrap();
        let long = Request { prompt: tokens(&seer.decoder, 300, 1), settled: 299, ..seer.usual_request() };
        let cached = ask(&mut scheduler, long).cached;
        while scheduler.write_back() {}
        cached
    };
    let seer = Seer::of("gemma3");
    assert_eq!(cached(&seer), 0);
    assert!(cached(&seer) >= 256);
    let retrained = plant(seer.encoder, "projection_norm", |_, _| 0.5);
    assert_eq!(cached(&Seer { encoder: retrained, ..seer }), 0);
}

#[test]
fn a_tower_passes_the_self_check_and_agrees_with_the_reference() {
    for case in CASES {
        let seer = Seer::of(case);
        let pictures = [seer.picture(1), seer.picture(2)];
        let verdicts = tempfile::tempdir().unwrap();
        let rows_on = |device| {
            let verdict_cache = Some(verdicts.path().to_owned());
            let checked =
                Settings { self_check: true, verdict_cache, ..settings(device, ROWS * seer.tower.merged_patches()) };
            encoder(&seer.encoder, &checked).unwrap().encode(&pictures.each_ref().map(Input::Picture)).unwrap().concat()
        };
        let errors = errors(&rows_on(gpu()), &rows_on(DeviceKind::Reference), 2 * ROWS);
        assert!(errors[errors.len() - 1] < 0.02, "{case}: {errors:?}");
        assert!(verdicts.path().read_dir().unwrap().count() > 0, "{case}");
    }
}

#[test]
fn a_decoder_that_sees_passes_the_self_check() {
    for case in CASES {
        crate::self_check::passes(case, &Seer::of(case).decoder, 42, 0, |_| {});
    }
}

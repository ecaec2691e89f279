//! `hipc bench --draft`: replies to real prompts, with the drafter and without, in turn.

use std::ops::ControlFlow;

use anyhow::{Context, Result, ensure};
use hipc_dispatch::{Capacity, Generated, Request, Sampling, Scheduler};
use hipc_ir::limits::TENTATIVE;

use super::{Args, median};
use crate::draft::{DraftArgs, Tally};
use crate::load::Loaded;
use crate::output::{print, print_json};
use crate::prompt::{self, Conversation};
use crate::sampling;

const NAMES: [&str; 3] = ["explain", "code", "edit"];

pub(super) fn main(args: &Args, loaded: &Loaded, sampling: &Sampling) -> Result<()> {
    ensure!(args.generate > 1, "--draft needs a --generate of 2 or more");
    let no_tokenizer = || format!("{}: acceptance depends on real text, and it has no tokenizer", args.model.weights);
    let tokenizer = prompt::tokenizer(&loaded.checkpoint)?.with_context(no_tokenizer)?;
    let files = args.prompt_file.iter().map(|path| Ok((path.display().to_string(), prompt::read(Some(path))?)));
    let mut texts = files.collect::<Result<Vec<_>>>()?;
    if texts.is_empty() {
        texts.extend(
            NAMES
                .into_iter()
                .zip(include_str!("prompts.txt").split("----"))
                .map(|(name, text)| (name.into(), text.trim().into())),
        );
    }
    let encode = |(_, text): &(String, String)| {
        let mut conversation = Conversation::new(&tokenizer, false, None)?;
        conversation.add("user", text);
        conversation.tokens()
    };
    let prompts = texts.iter().map(encode).collect::<Result<Vec<_>>>()?;
    let longest = prompts.iter().map(Vec::len).max().unwrap_or(0);
    let settings = args.device.settings(loaded.context(args.device.context, longest + args.generate, TENTATIVE)?);
    let mut drafting = loaded.scheduler(&args.draft, &settings, Capacity::ONE)?;
    let mut plain = loaded.scheduler(&DraftArgs::default(), &settings, Capacity::ONE)?;
    ensure!(
        drafting.engine().name() == plain.engine().name(),
        "this loads the model twice, and the GPU has no room for both: give --gpu-layers"
    );
    let stop_tokens = [&prompt::defaults(&loaded.checkpoint)?.stop_tokens[..], tokenizer.stop_tokens()].concat();

    let mut text = format!("device       {}\n", drafting.engine().name());
    let mut results = Vec::new();
    for ((name, _), prompt) in texts.iter().zip(prompts) {
        let reply = |scheduler: &mut Scheduler| {
            let request = Request {
                stop_tokens: stop_tokens.clone(),
                ..Request::new(prompt.clone(), sampling.clone(), args.generate)
            };
            loaded.blame(scheduler.generate(request, |_| ControlFlow::Continue(())))
        };
        // The first pair is a warm-up.
        let pairs =
            (0..=args.repeat).map(|_| Ok([reply(&mut plain)?, reply(&mut drafting)?])).collect::<Result<Vec<_>>>()?;
        ensure!(
            pairs.iter().all(|[plain, drafted]| plain.tokens == drafted.tokens),
            "{name}: speculation changed the reply"
        );
        let rate = |reply: &Generated| (reply.tokens.len() - 1) as f64 / reply.decode.as_secs_f64();
        let of = |value: &dyn Fn(&[Generated; 2]) -> f64| median(pairs[1..].iter().map(value)).unwrap_or(f64::NAN);
        let before = of(&|pair| rate(&pair[0]));
        let after = of(&|pair| rate(&pair[1]));
        let gain = of(&|pair| rate(&pair[1]) / rate(&pair[0]));
        let tally = Tally::of(&Vec::from_iter(pairs[1..].iter().flat_map(|pair| pair[1].rounds.clone())));
        text += &format!("{name:<12} {before:.1} to {after:.1} tokens/s, {gain:.2} times; {tally}\n");
        results.push(serde_json::json!({
            "prompt": name, "tokens": pairs[0][0].tokens.len(), "plain_tok_s": before, "decode_tok_s": after, "speedup": gain,
            "acceptance": tally.acceptance(), "tokens_per_round": tally.tokens_per_round(),
        }));
    }
    if args.json {
        let sampling = sampling::to_json(sampling);
        print_json(&serde_json::json!({"device": drafting.engine().name(), "sampling": sampling, "prompts": results}))
    } else {
        Ok(print(text)?)
    }
}

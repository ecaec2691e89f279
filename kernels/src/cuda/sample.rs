//! Specializes `survey.cuh` and `sample.cuh`.

use hipc_ir::primitive::logits::{Sample, Survey, WideTypes};
use hipc_ir::tape::Kernel;

use super::backend::SAMPLER_GROUP;
use super::code::{KernelCode, THREADS, WARPS, address, entry};
use super::constants::Constants;
use super::shared::{Element, Shared};

const LOGITS: &str = include_str!("logits.cuh");
/// The last block goes through all the candidates alone, so it is as large as it can be without spilling.
const SAMPLER_WARPS: usize = 16;

/// Starts a `Spec` with what [`LOGITS`] needs.
fn logits_spec(kernel: &Kernel, survey: &Survey) -> Constants {
    Constants::new("Spec")
        .numbers(&[("SCORED", kernel.ty(survey.logits).width), ("VOCABULARY", survey.vocabulary)])
        .numbers(&[("HAS_IDS", survey.ids.is_some().into()), ("GROUP", SAMPLER_GROUP)])
        .getter("const float* logits", format!("(const float*){}", address(survey.logits)))
        .getter("const float* ids", format!("(const float*){}", address(survey.ids.unwrap_or(survey.logits))))
        .getter("u64* tops", format!("(u64*){}", address(survey.tops)))
}

pub(super) fn survey_code(kernel: &Kernel, survey: &Survey) -> KernelCode {
    let spec = logits_spec(kernel, survey).end();
    KernelCode {
        text: [LOGITS, include_str!("survey.cuh"), &spec, &entry("survey<Spec>(args);")].concat(),
        shared: Shared::default(),
        grid: [kernel.ty(survey.logits).width.div_ceil(WARPS * SAMPLER_GROUP), kernel.rows, 1],
        threads: THREADS,
    }
}

pub(super) fn code(kernel: &Kernel, sample: &Sample) -> KernelCode {
    let Sample { logits, ids, tokens, vocabulary, wide: Some(wide) } = *sample else {
        unreachable!("a GPU's sampler is always wide")
    };
    let blocks = kernel.ty(logits).width.div_ceil(SAMPLER_WARPS * SAMPLER_GROUP);
    let spec = logits_spec(kernel, &Survey { logits, ids, tops: wide.tops, vocabulary })
        .numbers(&[("GRID", blocks), ("ROOM", kernel.ty(wide.candidates).width / 2), ("COUNTERS", WideTypes::COUNTERS)])
        .getter("u64* candidates", format!("(u64*){}", address(wide.candidates)))
        .getter("u32* counters", format!("(u32*){}", address(wide.counters)))
        .getter("u32* tokens", format!("(u32*){}", address(tokens)))
        .end();
    let shared = Shared::default()
        // A sum in two words, for each value of a byte.
        .field(Element::U32, "bins", &[256, 2])
        .field(Element::U64, "scratch", &[SAMPLER_WARPS])
        .field(Element::U64, "needed", &[])
        .field(Element::U32, "bin", &[])
        .field(Element::U32, "count", &[])
        .field(Element::U32, "arrived", &[]);
    let call = "if (block_y() < row_count(args)) Sampler<Spec>(args).run();";
    KernelCode {
        text: [LOGITS, include_str!("sample.cuh"), &spec, &entry(call)].concat(),
        shared,
        grid: [blocks, kernel.rows, 1],
        threads: 32 * SAMPLER_WARPS,
    }
}

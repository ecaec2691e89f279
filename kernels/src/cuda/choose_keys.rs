//! Specializes `choose_keys.cuh`.

use hipc_ir::primitive::choose_keys::{ChooseKeys, Rules};
use hipc_ir::tape::Kernel;

use super::code::{KernelCode, THREADS, WARPS, address, entry};
use super::constants::Constants;
use super::shared::{Element, Shared};

/// The most candidates that may gather beyond those to be chosen. With more room, they are thinned out less often.
const MOST_SPARE: usize = 2048;

pub(super) fn code(kernel: &Kernel, choose: &ChooseKeys) -> KernelCode {
    let rules @ Rules { group, count, first, last, choices, .. } = choose.rules;
    let queries = kernel.ty(choose.queries);
    let heads = queries.vectors / choices;
    let room = count + count.clamp(THREADS, MOST_SPARE);
    let shared = Shared::default()
        .field(Element::U64, "best", &[room])
        .field(Element::U16, "queries", &[heads * kernel.ty(choose.cache).padded_key_width()])
        .field(Element::F32, "scores", &[THREADS])
        .field(Element::U32, "counts", &[WARPS]);
    // An operand that it lacks is never used, so any address will do.
    let floats = |operand: Option<_>| format!("(const float*){}", address(operand.unwrap_or(choose.queries)));
    let spec = Constants::new("Spec")
        .line(format!("using Cache = Cache{};", choose.cache.param))
        .numbers(&[("HEADS", heads), ("PITCH", queries.pitch()), ("CHOICES", choices), ("LIST", rules.list_len())])
        .numbers(&[("GROUP", group), ("COUNT", count), ("ROOM", room), ("FIRST", first), ("LAST", last)])
        .numbers(&[("RECTIFIES", rules.rectifies.into()), ("BY_BEST", rules.by_best.into())])
        .numbers(&[("COMPETES", rules.competes.into()), ("WEIGHTS", choose.weights.is_some().into())])
        .numbers(&[("AMONG", choose.among.map_or(0, |among| kernel.ty(among).width))])
        .getter("const u8* queries", address(choose.queries))
        .getter("const float* weights", floats(choose.weights))
        .getter("const float* among", floats(choose.among))
        .getter("u8* cache", address(choose.cache))
        .getter("float* output", format!("(float*){}", address(choose.output)))
        .end();
    let call = entry("if (block_x() < row_count(args)) ChooseKeys<Spec>{args}.run();");
    let text = [include_str!("choose_keys.cuh"), &spec, &call].concat();
    KernelCode { text, shared, grid: [kernel.rows, choices, 1], threads: THREADS }
}

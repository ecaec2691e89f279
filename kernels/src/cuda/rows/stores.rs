//! The stores of a row program: to rows, caches and histories.

use std::fmt::Write;

use hipc_ir::primitive::history::RingOperand;
use hipc_ir::primitive::program::Store;
use hipc_ir::tape::{CacheShape, Encoding, Operand, RowType, STRIP};

use super::generator::{Generator, Sharing};
use crate::cuda::code::address;

impl Generator<'_> {
    /// The body of a matmul's `finish`, for products of `width` from `chosen` experts.
    pub fn epilogue(mut self, width: usize, chosen: usize) -> String {
        _ = writeln!(
            self.code,
            "const u32 row = pair / {chosen}, i = pair % {chosen} * {width} + lesser(channel, {}u);",
            width - 1
        );
        for store in &self.program.stores {
            let &Store::Value { value, to } = store else { continue };
            let element = self.element(value, "i");
            let ty = self.kernel.ty(to);
            let to = address(to);
            _ = match ty.encoding {
                Encoding::Bf16 => writeln!(
                    self.code,
                    "((u16*)({to} + u64(pair) * {}))[channel] = channel < {width} ? to_bf16({element}) : 0;",
                    ty.pitch()
                ),
                Encoding::Bf16x2 => writeln!(
                    self.code,
                    "store_two_terms((u16*)({to} + u64(pair) * {}), channel, channel < {width} ? {element} : 0.0f);",
                    ty.pitch()
                ),
                _ => writeln!(
                    self.code,
                    "if (channel < {width}) ((float*){to})[u64(row) * {} + i] = {element};",
                    ty.elements()
                ),
            };
        }
        self.code
    }

    /// Looks up the row's page in each cache that it writes. That takes two loads in turn, which the passes then hide.
    pub(super) fn find_pages(&mut self) {
        for store in &self.program.stores {
            let &Store::Cache { to, .. } = store else { continue };
            let every = self.kernel.ty(to).every;
            let cache = address(to);
            let to = to.param;
            let writes = format!("slot{to} != NO_SLOT && (slot{to} + 1) % {every} == 0");
            let page = format!("cache_page<Cache{to}>(args, {cache}, row_at(args, row).pages, slot{to} / {every}, 0)");
            _ = writeln!(self.code, "const u32 slot{to} = row_at(args, row).slot;");
            _ = writeln!(self.code, "u8* const page{to} = {writes} ? {page} : nullptr;");
        }
    }

    pub(super) fn all_stores(&mut self) {
        for store in &self.program.stores {
            match *store {
                Store::Value { value, to } => {
                    let ty = self.kernel.ty(to);
                    self.store(value, ty, &format!("{} + u64(row) * {}", address(to), ty.row_bytes()));
                }
                Store::Cache { keys, values, to } => self.cache(keys, values, to),
                Store::Carry { value, to } => self.carry(value, to),
            }
        }
    }

    /// A loop that computes `count` items, and gives each to the statement `store` as `item`, with its index `i`.
    pub(super) fn each(&mut self, count: usize, item: impl FnOnce(&mut Self) -> String, store: &str) {
        let Sharing { start, stride } = self.sharing;
        let whole = self.sharing.is_one_block() && self.held.iter().any(|&held| self.program.values[held].len == count);
        let open = format!("store_each<{count}, {stride}, {whole}>({start}, [&](u32 i, u32 step) {{");
        let inside = |this: &mut Self| format!("return {};", item(this));
        let close = format!("}}, [&](u32 i, float item) {{ {store} }});");
        if whole {
            self.stepped_scope(count, &open, inside, &close);
        } else {
            self.scope(&open, inside, &close);
        }
    }

    pub(super) fn store(&mut self, value: usize, ty: RowType, row: &str) {
        if ty.encoding == Encoding::F32 {
            return self.each(ty.elements(), |this| this.element(value, "i"), &format!("((float*)({row}))[i] = item;"));
        }
        let padded = ty.width.next_multiple_of(STRIP);
        let vector = format!("(u16*)({row}) + i / {padded} * {}", ty.pitch() / 2);
        let store = match ty.encoding {
            Encoding::Bf16x2 => format!("store_two_terms({vector}, i % {padded}, item);"),
            _ => format!("({vector})[i % {padded}] = to_bf16(item);"),
        };
        self.each(ty.vectors * padded, |this| this.padded_element(value, ty.width), &store);
    }

    /// The element `i` of a value whose vectors of `width` are each padded to a strip with zeros.
    fn padded_element(&mut self, value: usize, width: usize) -> String {
        let padded = width.next_multiple_of(STRIP);
        if padded == width {
            return self.element(value, "i");
        }
        let index = self.define("u32", format!("i / {padded} * {width} + lesser(i % {padded}, {}u)", width - 1));
        format!("i % {padded} < {width} ? {} : 0.0f", self.element(value, &index))
    }

    /// Where the row's sequence has a position of its history.
    pub(super) fn in_ring(ring: RingOperand, position: &str) -> String {
        let rows = ring.history.ring_rows();
        let row = format!("u64(row_at(args, row).sequence) * {rows} + ({position}) % {rows}");
        format!("(float*){} + ({row}) * {}", address(ring.state), ring.history.width)
    }

    /// A long run would go round the ring, and only its end is read again.
    fn carry(&mut self, value: usize, to: RingOperand) {
        let width = self.program.values[value].len;
        let ring = to.history.ring_rows();
        _ = writeln!(
            self.code,
            "if (const Row& entry = row_at(args, row); entry.run_length - entry.run_index <= {ring}) {{"
        );
        self.store(value, RowType::f32(width), &Self::in_ring(to, "entry.position"));
        self.code += "}\n";
    }

    fn cache(&mut self, keys: usize, values: Option<usize>, to: Operand<CacheShape>) {
        let cache = self.kernel.ty(to);
        let to = to.param;
        let slot = format!("slot{to} / {} % {}", cache.every, cache.page);
        _ = writeln!(self.code, "if (page{to}) {{");
        let values = values.map(|values| (values, cache.value_width, cache.padded_key_width()));
        for (value, width, first) in [(keys, cache.key_width, 0)].into_iter().chain(values) {
            let pitch = width.next_multiple_of(STRIP);
            let head = format!("page{to} + i / {pitch} * {}", cache.head_bytes());
            let store = format!("cache_store<Cache{to}>({head}, {slot}, {first} + i % {pitch}, item);");
            self.each(cache.heads * pitch, |this| this.padded_element(value, width), &store);
        }
        self.code += "}\n";
    }
}

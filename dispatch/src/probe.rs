//! Looking into a batch as it runs. A probe changes no tape.

use std::collections::BTreeMap;

use hipc_ir::NodeId;
use hipc_ir::table::{NO_SLOT, Table};
use hipc_ir::tape::{Access, CacheShape, CacheSlot, Encoding, RowType, Tape, Type};
use hipc_kernels::layout::Order;
use hipc_kernels::{codec, kv};

use crate::device::{Address, Device};
use crate::{Result, noise};

/// What looks into a batch.
pub enum Probe<'a> {
    None,
    /// Is shown each value that a launch stores, and may change it for the launches after. Ranks take no changes.
    Values(&'a mut dyn FnMut(Seen)),
    /// Gains a span for each launch.
    Times(&'a mut Vec<Span>),
}

/// One value that a launch has stored.
pub struct Seen<'a> {
    /// The reference has no launches.
    pub launch: Option<usize>,
    /// For a `CacheWrite`, the values are the keys and then the values that it wrote.
    pub node: NodeId,
    pub encoding: Encoding,
    /// The length of the vectors that are encoded apart.
    pub width: usize,
    /// One array for each of the table's first rows.
    pub values: &'a mut Vec<Vec<f32>>,
}

/// Seconds since the batch began.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start: f64,
    pub end: f64,
}

/// Reads back what a launch has just written, shows it, and writes back what was changed.
///
/// # Safety
/// `addresses` are those of the tape's buffers on the device, and the table is the one that the launch ran on.
pub(crate) unsafe fn visit_launch(
    device: &mut dyn Device,
    tape: &Tape,
    at: usize,
    addresses: &[Address],
    table: Table,
    visit: &mut dyn FnMut(Seen),
) -> Result<()> {
    let launch = &tape.launches[at];
    let kernel = &tape.kernels[tape.launches[at].kernel];
    let rows = kernel.domain.count(table.header());
    if rows == 0 {
        return Ok(());
    }
    let order = device.description().target.order();
    for (_, &arg) in kernel.params.iter().zip(&launch.args).filter(|(param, _)| param.access == Access::Write) {
        let Some(node) = tape.buffers[arg].value else { continue };
        let mut changed = |encoding, width, values: &mut Vec<Vec<f32>>| {
            let before = values.clone();
            visit(Seen { launch: Some(at), node, encoding, width, values });
            *values != before
        };
        // SAFETY: the buffer has at least the launch's rows, and a cache the table's pages.
        unsafe {
            match tape.buffers[arg].ty {
                Type::Rows(ty) => visit_rows(device, addresses[arg.0], ty, rows, &mut changed)?,
                Type::Cache(cache) => visit_cache(device, addresses[arg.0], &cache, order, table, &mut changed)?,
                _ => {}
            }
        }
    }
    Ok(())
}

/// Shows values of an encoding and a width, and says whether they were changed.
type Changed<'a> = &'a mut dyn FnMut(Encoding, usize, &mut Vec<Vec<f32>>) -> bool;

/// # Safety
/// The buffer has `rows` of this type.
unsafe fn visit_rows(
    device: &mut dyn Device,
    address: Address,
    ty: RowType,
    rows: usize,
    changed: Changed,
) -> Result<()> {
    let mut bytes = vec![0; rows * ty.row_bytes()];
    // SAFETY: the caller vouches for the size.
    unsafe { device.download(address, &mut bytes)? };
    let mut values = codec::decode_rows(ty, &bytes);
    if changed(ty.encoding, ty.width, &mut values) {
        // SAFETY: as above.
        unsafe {
            device.upload(address, &Vec::from_iter(values.iter().take(rows).flat_map(|row| codec::encode(ty, row))))?
        };
    }
    Ok(())
}

/// # Safety
/// The cache has the table's pages.
unsafe fn visit_cache(
    device: &mut dyn Device,
    address: Address,
    cache: &CacheShape,
    order: Order,
    table: Table,
    changed: Changed,
) -> Result<()> {
    let entries = (0..table.header().rows as usize).map(|row| table.row(row)).take_while(|entry| entry.slot != NO_SLOT);
    let place = |slot: CacheSlot| (address + slot.page_offset as u64, slot.in_page);
    let slots = Vec::from_iter(entries.map(|entry| cache.slot_of(table, &entry).map(place)));
    let mut pages = BTreeMap::from_iter(slots.iter().flatten().map(|slot| (slot.0, vec![0; cache.page_bytes()])));
    // SAFETY: the caller vouches for the pages.
    pages.iter_mut().try_for_each(|(&page, bytes)| unsafe { device.download(page, bytes) })?;
    let width = cache.heads * (cache.key_width + cache.value_width);
    let read = |(page, slot): (Address, usize)| kv::read(cache, order, &pages[&page], slot);
    let mut values = slots.iter().map(|slot| slot.map_or_else(|| vec![0.0; width], read)).collect();
    if !changed(noise::cache_encoding(cache.kv), width, &mut values) {
        return Ok(());
    }
    for (slot, both) in slots.iter().zip(values) {
        let Some((page, slot)) = slot else { continue };
        let (keys, values) = both.split_at(cache.heads * cache.key_width);
        let bytes = pages.get_mut(page).expect("it was read");
        // SAFETY: this is our own copy of a whole page.
        unsafe { kv::write(cache, order, bytes.as_mut_ptr(), *slot, keys, values) };
    }
    // SAFETY: as above.
    pages.iter().try_for_each(|(&page, bytes)| unsafe { device.upload(page, bytes) })
}

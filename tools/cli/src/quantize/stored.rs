//! The Hessians that `hipc calibrate` has stored, for the matrices of a file that is being written.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hipc_arch::{Conversion, Moments};
use hipc_ir::TensorId;
use hipc_ir::graph::Reordering;
use hipc_runtime::Loaded;

use crate::analysis::hessians::{self, FORMAT, VERSION};
use crate::analysis::tensor_file::Reader;

/// Where one matrix's Hessians are.
struct Entry {
    /// The name of each expert's, or of one tensor that has them all.
    names: Vec<String>,
    width: usize,
    is_whole: bool,
    /// How the columns have moved from the checkpoint's order, which is the Hessian's.
    order: Option<Reordering>,
}

/// An open file of Hessians, which has one of the right shape for every matrix.
pub struct StoredHessians {
    file: Reader,
    entries: HashMap<TensorId, Entry>,
}

impl StoredHessians {
    pub fn open(path: &Path, loaded: &Loaded, conversion: &Conversion) -> Result<Self> {
        let file = Reader::open(path)?;
        let note = |name: &str| file.header.metadata().as_ref().and_then(|notes| notes.get(name)).map(String::as_str);
        ensure!(
            note("format") == Some(FORMAT),
            "{}: it is not a file that `hipc calibrate --out` wrote",
            path.display()
        );
        let version = note("version").unwrap_or("unknown");
        ensure!(
            version == VERSION.to_string(),
            "{}: its version is {version}, and this hipc reads {VERSION}",
            path.display()
        );
        let owners: BTreeMap<String, String> = serde_json::from_str(note("shared").unwrap_or("{}"))
            .with_context(|| format!("{}: its note `shared` is damaged", path.display()))?;

        let names = hessians::names_in_the_file(loaded, &hessians::inputs(&loaded.model.graph));
        let mut entries = HashMap::new();
        for tensor in conversion.matrices() {
            let origin = conversion.origin(tensor);
            // A table that is only looked up has none.
            let Some(names) = names.get(&origin.tensor) else { continue };
            let names = Vec::from_iter(names.iter().map(|name| owners.get(name).unwrap_or(name).clone()));
            let own = &conversion.model.graph.tensors[tensor];
            let width = own.columns();
            let experts = own.experts() / names.len();
            let is_whole = file.elements(&names[0])? != experts * width;
            for name in &names {
                let fits = file.elements(name)? == experts * width * if is_whole { width } else { 1 };
                ensure!(
                    fits && file.elements(&format!("{name}.rows"))? == experts,
                    "{}: `{name}` is of another model, since this one's has {width} columns",
                    path.display()
                );
            }
            entries.insert(tensor, Entry { names, width, is_whole, order: origin.order.columns });
        }
        Ok(Self { file, entries })
    }

    pub fn moments(&self, tensor: TensorId, expert: usize) -> Result<Moments> {
        let Entry { names, width, is_whole, order } = &self.entries[&tensor];
        let (name, nth) = if let [all] = &names[..] { (all, expert) } else { (&names[expert], 0) };
        let elements = if *is_whole { width * width } else { *width };
        let stored = self.file.floats(name, nth * elements..(nth + 1) * elements)?;
        let vectors = self.file.integers(&format!("{name}.rows"), nth..nth + 1)?[0];

        let source = |column: usize| order.map_or(column, |order| order.source(column));
        let mut hessian = vec![0.0; width * width];
        for (row, entries) in hessian.chunks_mut(*width).enumerate() {
            if *is_whole {
                entries
                    .iter_mut()
                    .enumerate()
                    .for_each(|(column, entry)| *entry = stored[source(row) * width + source(column)]);
            } else {
                entries[row] = stored[source(row)];
            }
        }
        let moments = Moments::of_hessian(hessian, *width, usize::try_from(vectors).unwrap_or(0));
        ensure!(moments.is_finite(), "{}: `{name}` has a value that is not finite", self.file.path.display());
        Ok(moments)
    }
}

//! The tunings that `hipc tune` has found, each kept for one kind of card and one model's matrices.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hipc_ir::TensorId;
use hipc_ir::lower::Options;
use hipc_ir::tape::{Matrix, digest};
use hipc_kernels::cuda::{Card, Knob, Tuning};
use serde::{Deserialize, Serialize};

use crate::store::Store;
use crate::{Compiler, Error, Result};

/// The form of an entry.
const VERSION: u32 = 1;
const CONTENTS: &str = "tunings";

/// An entry. A knob that it lacks keeps its default, and one that this release does not know is passed over.
#[derive(Serialize, Deserialize)]
struct Entry {
    version: u32,
    knobs: BTreeMap<String, usize>,
}

/// Where one model's tuning for one card is kept.
pub(crate) struct KeptTuning {
    folder: PathBuf,
    name: String,
    card: Card,
}

impl KeptTuning {
    /// `device` names the card. Models with the same matrices share a tuning, as fine-tunes of one model do, with any
    /// drafter. Flags that change the tapes have tunings of their own.
    pub fn new(folder: &Path, device: &str, card: Card, compiler: &Compiler) -> Self {
        let graph = compiler.tape_graph();
        let matrix = |id: TensorId| Matrix::of(&graph.tensors[id], compiler.format(id));
        let matrices = Vec::from_iter((0..compiler.graph.target_tensors()).map(TensorId).map(matrix));
        let Options { exact, kv, placement, .. } = compiler.options;
        let model = (matrices, exact, kv, placement.main_layers, placement.host_experts);
        Self { folder: folder.to_owned(), name: digest(&(device, card.multiprocessors, model)), card }
    }

    pub fn get(&self) -> Option<Tuning> {
        // Opening would make the folder, which only `hipc tune` has any use for.
        if !self.folder.is_dir() {
            return None;
        }
        let bytes = Store::open(Some(&self.folder), CONTENTS).ok()?.get(&self.name)?;
        let entry: Entry = serde_json::from_slice(&bytes).ok()?;
        if entry.version != VERSION {
            return None;
        }
        let turn = |tuning, knob: Knob| entry.knobs.get(knob.name).and_then(|&value| knob.turn(tuning, value));
        let defaults = Tuning::default_for(self.card);
        Some(Knob::ALL.into_iter().fold(defaults, |tuning, knob| turn(tuning, knob).unwrap_or(tuning)))
    }

    /// Gives the file.
    pub fn put(&self, tuning: Tuning) -> Result<PathBuf> {
        let knobs = BTreeMap::from_iter(Knob::ALL.map(|knob| (knob.name.to_owned(), knob.of(tuning))));
        let bytes = serde_json::to_vec(&Entry { version: VERSION, knobs }).expect("plain data serializes");
        let path = self.folder.join(&self.name);
        let failed = |error| Error::Device(format!("cannot keep the tuning in {}: {error}", path.display()));
        std::fs::create_dir_all(&self.folder).map_err(failed)?;
        Store::write(&self.folder, &self.name, &bytes).map_err(failed)?;
        Ok(path)
    }
}

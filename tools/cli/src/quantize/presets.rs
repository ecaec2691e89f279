//! The type of each matrix under `--type`: one for all, or one of the mixes that GGML's quantizer has names for.

use hipc_arch::{FileTensor, GgmlType, Role};

/// A mix of types.
#[derive(Debug)]
pub struct Preset {
    name: &'static str,
    /// The value of `general.file_type`.
    file_type: u32,
    usual: &'static str,
    /// The first that applies counts.
    raises: &'static [Raise],
}

/// Some matrices that get a larger type than the usual one.
#[derive(Debug)]
struct Raise {
    /// The starts of their names within a layer.
    tensors: &'static [&'static str],
    layers: Layers,
    to: &'static str,
}

/// Which of the layers that have such a matrix.
#[derive(Clone, Copy, Debug)]
enum Layers {
    All,
    First(usize),
    /// The first of so many equal parts.
    FirstPart(usize),
    /// The first and the last eighth, and every third layer between.
    Spread,
}

const VALUES: &[&str] = &["attn_v.", "attn_qkv", "attn_kv_b."];
const DOWN: &[&str] = &["ffn_down"];
const OUTPUT: &[&str] = &["attn_output."];
/// The type of every preset's head.
const HEAD: &str = "Q6_K";

const fn raise(tensors: &'static [&'static str], layers: Layers, to: &'static str) -> Raise {
    Raise { tensors, layers, to }
}

const SPREAD_TO_SIX: &[Raise] = &[raise(VALUES, Layers::Spread, "Q6_K"), raise(DOWN, Layers::Spread, "Q6_K")];

static PRESETS: [Preset; 8] = [
    Preset { name: "Q2_K_S", file_type: 21, usual: "Q2_K", raises: &[raise(DOWN, Layers::FirstPart(8), "Q4_K")] },
    Preset { name: "Q3_K_S", file_type: 11, usual: "Q3_K", raises: &[] },
    Preset {
        name: "Q3_K_M",
        file_type: 12,
        usual: "Q3_K",
        raises: &[
            raise(VALUES, Layers::First(2), "Q5_K"),
            raise(VALUES, Layers::All, "Q4_K"),
            raise(DOWN, Layers::FirstPart(16), "Q5_K"),
            raise(DOWN, Layers::All, "Q4_K"),
            raise(OUTPUT, Layers::All, "Q4_K"),
        ],
    },
    Preset {
        name: "Q3_K_L",
        file_type: 13,
        usual: "Q3_K",
        raises: &[
            raise(VALUES, Layers::All, "Q5_K"),
            raise(DOWN, Layers::All, "Q5_K"),
            raise(OUTPUT, Layers::All, "Q5_K"),
        ],
    },
    Preset {
        name: "Q4_K_S",
        file_type: 14,
        usual: "Q4_K",
        raises: &[raise(VALUES, Layers::First(4), "Q5_K"), raise(DOWN, Layers::FirstPart(8), "Q5_K")],
    },
    Preset { name: "Q4_K_M", file_type: 15, usual: "Q4_K", raises: SPREAD_TO_SIX },
    Preset { name: "Q5_K_S", file_type: 16, usual: "Q5_K", raises: &[] },
    Preset { name: "Q5_K_M", file_type: 17, usual: "Q5_K", raises: SPREAD_TO_SIX },
];

/// The value of `general.file_type` for a file that is mostly of one type.
const FILE_TYPES: [(&str, u32); 15] = [
    ("F32", 0),
    ("F16", 1),
    ("Q4_0", 2),
    ("Q4_1", 3),
    ("Q8_0", 7),
    ("Q5_0", 8),
    ("Q5_1", 9),
    ("Q2_K", 10),
    ("Q3_K", 11),
    ("Q4_K", 14),
    ("Q5_K", 16),
    ("Q6_K", 18),
    ("IQ4_NL", 25),
    ("IQ4_XS", 30),
    ("BF16", 32),
];

/// What stands in for a type whose blocks of 256 do not divide a row.
const NARROWER: [(&str, &str); 6] =
    [("Q2_K", "Q4_0"), ("Q3_K", "Q4_0"), ("IQ4_XS", "IQ4_NL"), ("Q4_K", "Q5_0"), ("Q5_K", "Q5_1"), ("Q6_K", "Q8_0")];

pub fn named(name: &str) -> GgmlType {
    GgmlType::named(name).expect("the tables name only types that can be written")
}

pub fn file_type_of(kind: GgmlType) -> Option<u32> {
    FILE_TYPES.iter().find(|(name, _)| *name == kind.name()).map(|&(_, number)| number)
}

/// The type itself if it fits the tensor's rows, or else the one that stands in for it.
pub fn fitted(kind: GgmlType, tensor: &FileTensor) -> GgmlType {
    let narrower = NARROWER.iter().find(|(wide, _)| *wide == kind.name()).map(|(_, narrow)| named(narrow));
    [kind].into_iter().chain(narrower).find(|kind| kind.fits(tensor.columns())).unwrap_or(named("F16"))
}

impl Layers {
    fn has(self, nth: usize, count: usize) -> bool {
        match self {
            Self::All => true,
            Self::First(first) => nth < first,
            Self::FirstPart(parts) => nth < count / parts,
            Self::Spread => nth < count / 8 || nth >= 7 * count / 8 || (nth - count / 8) % 3 == 2,
        }
    }
}

impl Raise {
    /// The tensor's layer, if it is one of these.
    fn layer_of(&self, tensor: &FileTensor) -> Option<usize> {
        let (layer, rest) = tensor.name.strip_prefix("blk.")?.split_once('.')?;
        self.tensors.iter().any(|start| rest.starts_with(start)).then_some(layer.parse().ok()?)
    }

    fn applies(&self, tensor: &FileTensor, all: &[FileTensor]) -> bool {
        let Some(own) = self.layer_of(tensor) else { return false };
        let layers = std::collections::BTreeSet::from_iter(all.iter().filter_map(|other| self.layer_of(other)));
        self.layers.has(layers.range(..own).count(), layers.len())
    }
}

/// What `--type` names.
#[derive(Clone, Copy, Debug)]
pub enum Recipe {
    Pure(GgmlType),
    Mixed(&'static Preset),
}

impl Recipe {
    pub fn parse(name: &str) -> Result<Self, String> {
        let preset = || PRESETS.iter().find(|preset| preset.name.eq_ignore_ascii_case(name));
        GgmlType::named(name).map(Self::Pure).or_else(|| preset().map(Self::Mixed)).ok_or_else(|| {
            let presets = Vec::from_iter(PRESETS.iter().map(|preset| preset.name));
            format!("{}, and the presets are {}", known_types(), presets.join(", "))
        })
    }

    /// The type that it asks for, which may not fit. `all` has the file's tensors.
    pub fn type_of(self, tensor: &FileTensor, all: &[FileTensor]) -> GgmlType {
        match (self, tensor.role) {
            (Self::Pure(kind), _) => kind,
            (Self::Mixed(_), Role::Head | Role::Embedding { is_head: true }) => named(HEAD),
            (Self::Mixed(preset), _) => named(
                preset.raises.iter().find(|raise| raise.applies(tensor, all)).map_or(preset.usual, |raise| raise.to),
            ),
        }
    }

    pub fn file_type(self) -> Option<u32> {
        match self {
            Self::Pure(kind) => file_type_of(kind),
            Self::Mixed(preset) => Some(preset.file_type),
        }
    }
}

fn known_types() -> String {
    format!("the types are {}", Vec::from_iter(GgmlType::all().map(GgmlType::name)).join(", "))
}

pub fn parse_type(name: &str) -> Result<GgmlType, String> {
    GgmlType::named(name).ok_or_else(known_types)
}

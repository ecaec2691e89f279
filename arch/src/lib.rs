//! Checkpoints: their files and configs, the tensor contract, and binding their tensors to a program.
//!
//! It knows nothing of devices. Weights stay in their mapped files until something reads a row.
//!
//! The modules, from lowest to highest. Each imports only those that are listed before it.
//!
//! | Module | Holds |
//! |---|---|
//! | `error` | The crate's error type |
//! | `file` | Reading and mapping files |
//! | `blocks` | GGML's block types |
//! | `ggml_type` | The types in which tensors are written |
//! | `known` | What is known of some keys and tensors |
//! | `catalog` | The tensors that a checkpoint's headers list |
//! | `scheme` | The quantization that a config declares |
//! | `beside` | Weights that lie beside a model's own |
//! | `parts` | The names of a model's numbered files |
//! | `shards` | Which safetensors files hold a model |
//! | `safetensors` | The reader of safetensors files |
//! | `gguf` | The reader of GGUF files, and the writer of their headers |
//! | `kind` | What a file is, by its first bytes |
//! | `checkpoint` | What a path holds: a config and a catalog |
//! | `pipeline` | What sentence-transformers saves beside an encoder |
//! | `mmproj` | Which GGUF file has a model's tower |
//! | `tower` | A checkpoint as a tower's program sees it |
//! | `programs` | Finding programs |
//! | `module` | A weight with its scales, and reading its rows |
//! | `names` | Tensor names, between a file's spelling and a program's |
//! | `keys` | The config's keys that a program does not read |
//! | `quantizable` | Which matrices may be quantized, and to which formats |
//! | `random` | Seeded random weights |
//! | `rounding` | Rounding rows to a type, with or without a Hessian |
//! | `made` | Tensors that a pass adds |
//! | `sorted` | Matrices whose columns are out of order |
//! | `binding` | Where each tensor of a contract has its rows |
//! | `bind` | Finding those places |
//! | `contract` | The check of a checkpoint against a program's contract |
//! | `model` | A program joined with a checkpoint |
//! | `convert` | A checkpoint as a GGUF file would hold it |
//! | `quantize` | Quantizing a model's matrices as they are read |
//! | `adapter` | LoRA adapters |
//! | `survey` | How much of a checkpoint a program explains |

mod adapter;
pub mod beside;
mod bind;
mod binding;
mod blocks;
mod catalog;
mod checkpoint;
mod contract;
mod convert;
mod error;
mod file;
mod ggml_type;
mod gguf;
mod keys;
mod kind;
mod known;
mod made;
pub mod mmproj;
mod model;
mod module;
pub mod names;
mod parts;
mod pipeline;
pub mod programs;
mod quantizable;
mod quantize;
mod random;
mod rounding;
mod safetensors;
mod scheme;
pub mod shards;
mod sorted;
mod survey;
mod tower;
mod transposed;

pub use adapter::{Adapter, AdapterFloats};
pub use beside::ADAPTER_FILES;
pub use blocks::{BLOCK_TYPES, BlockType};
pub use checkpoint::{CONFIG_FILES, Checkpoint, PROCESSOR_FILES, SIDE_FILES};
pub use contract::{FormatShare, Summary};
pub use convert::{Conversion, Draft, FileTensor, Origin, Role};
pub use error::Error;
pub use file::{read_text, with_file_at};
pub use ggml_type::GgmlType;
pub use gguf::{list_models as list_gguf_models, write as gguf_header};
pub use kind::HeaderLength;
pub use model::Model;
pub use parts::PartName;
pub use pipeline::{TextSettings, is_pipeline_file};
pub use quantize::Quantization;
pub use random::{RANDOM_FORMATS, Random};
pub use rounding::{Moments, Objective};
pub use survey::Survey;

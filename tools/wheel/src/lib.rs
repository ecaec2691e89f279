//! `hipc._native`: what the Python module is made of. Its types for users are in `hipc/_model.py` and `hipc/_encoder.py`.

mod encoder;
mod model;
mod owner;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;

pyo3::create_exception!(hipc, Error, PyException, "A fault. Its message names the file, the place and the cause.");

/// Runs the `hipc` command in this process, and gives its exit code.
#[pyfunction]
fn command(python: Python, words: Vec<OsString>) -> u8 {
    python.detach(|| hipc_cli::main(words))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    let python = module.py();
    // That is where `hipc[cuda]` has put NVIDIA's libraries, whether or not its environment is active.
    let entries = python.import("sys")?.getattr("path")?.try_iter()?;
    hipc_dispatch::set_python_path(entries.filter_map(|entry| entry.ok()?.extract::<PathBuf>().ok()).collect());

    module.add("version", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", python.get_type::<Error>())?;
    module.add_class::<model::Model>()?;
    module.add_class::<encoder::Encoder>()?;
    module.add_function(wrap_pyfunction!(command, module)?)
}

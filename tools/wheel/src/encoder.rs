//! A loaded encoder, in Python's plain types.

use anyhow::Result;
use hipc_runtime::{LibraryEncoder, TextChoices};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::model::Options;
use crate::owner::Owner;

/// An encoder on its thread, until it is closed.
#[pyclass(frozen)]
pub struct Encoder(Owner<LibraryEncoder>);

impl Encoder {
    /// Waits for work that has one result. It is told whether that is still wanted.
    fn wait_for<T: Send + 'static>(
        &self,
        python: Python,
        work: impl FnOnce(&mut LibraryEncoder, &dyn Fn() -> bool) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let results = self.0.send(|encoder, outlet| {
            outlet.give(work(encoder, &|| !outlet.is_unwanted())?);
            Ok(())
        })?;
        Ok(results.next(python)?.expect("it gives a result or fails"))
    }
}

#[pymethods]
impl Encoder {
    #[new]
    fn new(python: Python, program: String, weights: String, options: Options) -> PyResult<Self> {
        let options = options.for_runtime()?;
        Ok(Self(Owner::start(python, move || options.load_encoder(&program, &weights))?))
    }

    fn width(&self, python: Python) -> PyResult<usize> {
        self.wait_for(python, |encoder, _| Ok(encoder.width()))
    }

    /// The floats of all the embeddings.
    fn embed<'py>(
        &self,
        python: Python<'py>,
        texts: Vec<String>,
        truncate: bool,
        prompt_name: Option<String>,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let choices = TextChoices { truncate, prompt_name };
        let vectors = self.wait_for(python, move |encoder, is_wanted| encoder.embed(&texts, &choices, is_wanted))?;
        Ok(PyByteArray::new(python, bytemuck::cast_slice(&vectors.concat())))
    }

    fn rerank(&self, python: Python, query: String, documents: Vec<String>, truncate: bool) -> PyResult<Vec<f32>> {
        self.wait_for(python, move |encoder, is_wanted| encoder.rerank(&query, &documents, truncate, is_wanted))
    }

    fn close(&self, python: Python) {
        self.0.close(python);
    }
}

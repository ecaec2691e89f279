//! A loaded model, in Python's plain types.

use std::ops::ControlFlow;

use anyhow::{Context, Result, ensure};
use hipc_dispatch::DeviceKind;
use hipc_runtime::{Ask, Event, LibraryOptions, Runtime, SamplingChoices, Text};
use hipc_text::{Chat, Message, Prompt, Tokenizer};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::owner::{Outlet, Owner, Results};

const DEVICES: [(&str, DeviceKind); 3] =
    [("cpu", DeviceKind::Cpu), ("cuda", DeviceKind::Cuda), ("reference", DeviceKind::Reference)];

/// The keywords of `hipc.load` and `hipc.load_encoder`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Options {
    device: Option<String>,
    threads: Option<usize>,
    context: Option<usize>,
    exact: bool,
    draft: Option<String>,
}

/// The keywords of a reply. Each is there, and `None` if it was not given.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Generation {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    seed: Option<u64>,
    stop: Vec<String>,
}

/// A model on its thread, until it is closed.
#[pyclass(frozen)]
pub struct Model(Owner<(Runtime, Text)>);

/// The text of a reply, as it is made.
#[pyclass(frozen)]
struct Reply(Results<String>);

fn tokenizer(text: &Text) -> Result<&Tokenizer> {
    text.tokenizer.as_ref().context("the checkpoint has no tokenizer, which text needs")
}

fn device(name: &str) -> PyResult<DeviceKind> {
    let found = DEVICES.iter().find(|(known, _)| *known == name).map(|&(_, kind)| kind);
    found.ok_or_else(|| PyValueError::new_err(format!("the device {name:?} is not `cpu`, `cuda` or `reference`")))
}

impl Options {
    pub fn for_runtime(self) -> PyResult<LibraryOptions> {
        let Options { threads, context, exact, draft, .. } = self;
        let device = self.device.as_deref().map(device).transpose()?;
        Ok(LibraryOptions { device, threads, context, exact, draft, self_check: true })
    }
}

impl Model {
    fn send<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Runtime, &Text, &Outlet<T>) -> Result<()> + Send + 'static,
    ) -> PyResult<Results<T>> {
        self.0.send(|(runtime, text), outlet| work(runtime, text, outlet))
    }

    /// Waits for work that has one result.
    fn with_tokenizer<T: Send + 'static>(
        &self,
        python: Python,
        work: impl FnOnce(&Tokenizer) -> Result<T, hipc_text::Error> + Send + 'static,
    ) -> PyResult<T> {
        let results = self.send(|_, text, outlet| {
            outlet.give(work(tokenizer(text)?)?);
            Ok(())
        })?;
        Ok(results.next(python)?.expect("it gives a result or fails"))
    }

    fn reply(
        &self,
        generation: Generation,
        is_chat: bool,
        prompt: impl FnOnce(&Tokenizer) -> Result<Prompt> + Send + 'static,
    ) -> PyResult<Reply> {
        let Generation { max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, seed, stop } = generation;
        let choices = SamplingChoices {
            temperature,
            top_k,
            top_p,
            min_p,
            repetition_penalty,
            seed,
            ..SamplingChoices::default()
        };
        let work = move |runtime: &mut Runtime, text: &Text, outlet: &Outlet<String>| {
            let mut ask = Ask::new(
                prompt(tokenizer(text)?)?,
                choices.over(&text.defaults),
                max_tokens.unwrap_or(usize::MAX),
                stop,
            );
            ask.expected.thoughts = is_chat;
            let mut stream = runtime.stream(text, ask)?;
            while let Some(event) = stream.next_unless(|| outlet.is_unwanted()) {
                let (Event::Token { said, .. } | Event::End { said, .. }) = event?;
                if !said.content.is_empty() {
                    outlet.give(said.content);
                }
            }
            Ok(())
        };
        self.send(work).map(Reply)
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(python: Python, program: String, weights: String, options: Options) -> PyResult<Self> {
        let options = options.for_runtime()?;
        Ok(Self(Owner::start(python, move || options.load(&program, &weights))?))
    }

    fn encode(&self, python: Python, text: String) -> PyResult<Vec<u32>> {
        self.with_tokenizer(python, move |tokenizer| tokenizer.encode(&text))
    }

    fn decode(&self, python: Python, tokens: Vec<u32>) -> PyResult<String> {
        self.with_tokenizer(python, move |tokenizer| tokenizer.decode(&tokens))
    }

    fn generate(&self, tokens: Vec<u32>, generation: Generation) -> PyResult<Reply> {
        self.reply(generation, false, |_| Ok(Prompt::raw(tokens)))
    }

    /// Each message is a role and a text.
    fn chat(&self, messages: Vec<(String, String)>, thinks: Option<bool>, generation: Generation) -> PyResult<Reply> {
        let messages = messages.iter().map(|(role, content)| Message::new(role, content)).collect();
        self.reply(generation, true, move |tokenizer| {
            Ok(tokenizer.encode_chat(&Chat { messages, thinks, ..Chat::default() })?)
        })
    }

    /// The floats of each token's logits or, with `hidden`, of its residual after each layer, in an array for each.
    fn read<'py>(&self, python: Python<'py>, tokens: Vec<u32>, hidden: bool) -> PyResult<Vec<Bound<'py, PyByteArray>>> {
        let results = self.send(move |runtime, _, outlet| {
            ensure!(!tokens.is_empty(), "there are no tokens");
            let mut arrays = vec![Vec::new(); if hidden { runtime.engine().compiler().graph.hidden.len() } else { 1 }];
            runtime.read_text(&tokens, hidden, &mut |engine| {
                for (layer, array) in arrays.iter_mut().enumerate() {
                    array.extend(if hidden { engine.hidden(layer)? } else { engine.logits()? });
                }
                Ok(if outlet.is_unwanted() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
            })?;
            arrays.into_iter().for_each(|array: Vec<f32>| outlet.give(array));
            Ok(())
        })?;
        let mut arrays = Vec::new();
        while let Some(floats) = results.next(python)? {
            arrays.push(PyByteArray::new(python, bytemuck::cast_slice(&floats)));
        }
        Ok(arrays)
    }

    fn close(&self, python: Python) {
        self.0.close(python);
    }
}

#[pymethods]
impl Reply {
    /// The next piece, or `None` at the end.
    fn next(&self, python: Python) -> PyResult<Option<String>> {
        self.0.next(python)
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}

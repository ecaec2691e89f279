//! Runs an encoder. Each input is a sequence that lasts for one forward, beside as many others as fit.

use std::sync::Arc;

use hipc_ir::encoder::{Encodes, Given, Pooling};
use hipc_ir::format::Weights;
use hipc_ir::graph::Graph;

use crate::picture::fill;
use crate::{Engine, Error, Feed, Picture, Progress, Result, Sampling, Sequence, Settings, Want, Workload};

/// No device's usual batch has more rows.
const USUAL_ROWS: usize = 2048;

/// One input of an encoder.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// There is a segment for each token, or none.
    Text {
        tokens: &'a [u32],
        segments: &'a [u32],
    },
    Picture(&'a Picture),
}

/// An encoder that is loaded on a device.
pub struct Encoder {
    engine: Engine,
}

impl Encoder {
    /// The context of `settings` is the most rows of one input. Its other sizes are chosen here.
    pub fn new(graph: Arc<Graph>, weights: Arc<dyn Weights>, settings: &Settings, progress: Progress) -> Result<Self> {
        let pooling = graph.pooling().ok_or_else(|| Error::Usage("this program is no encoder".into()))?;
        let sequences = Pooling::MOST_INPUTS / pooling.unit();
        // Each input may leave its last page nearly empty.
        let cache_tokens = settings.context.max(USUAL_ROWS) + sequences * settings.lowering.page;
        let settings = Settings {
            sequences,
            spare_sequences: false,
            cache_tokens: Some(cache_tokens),
            batch_rows: None,
            workload: settings.self_check.then(Workload::default),
            ..settings.clone()
        };
        Ok(Self { engine: Engine::new(graph, weights, &settings, progress)? })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The elements of one vector.
    pub fn width(&self) -> usize {
        self.engine.state.shape.vocabulary
    }

    /// The vectors of each input, end to end: one for a text, and one for each of a picture's squares.
    pub fn encode(&mut self, inputs: &[Input]) -> Result<Vec<Vec<f32>>> {
        let mut all = Vec::with_capacity(inputs.len());
        while all.len() < inputs.len() {
            all.extend(self.encode_some(inputs[all.len()..].iter().copied())?);
        }
        Ok(all)
    }

    /// The same for as many of the first inputs as make one batch, which is at least one.
    pub fn encode_some<'a>(&mut self, inputs: impl Iterator<Item = Input<'a>>) -> Result<Vec<Vec<f32>>> {
        let mut opened = Vec::new();
        let encoded = self.open_batch(inputs, &mut opened).and_then(|()| self.run(&opened));
        for Opened { sequence, .. } in opened {
            self.engine.close(sequence);
        }
        encoded
    }

    /// Opens a sequence for each input, until the next would make the batch larger than suits the device.
    fn open_batch<'a>(&mut self, inputs: impl Iterator<Item = Input<'a>>, opened: &mut Vec<Opened>) -> Result<()> {
        let usual_rows = self.engine.compiler().batch_rows().min(self.engine.batch_rows());
        let mut rows = 0;
        for input in inputs.take(self.engine.state.shape.sequences) {
            let tokens = self.engine.tokens_of(input)?;
            rows += tokens.len();
            if rows > usual_rows && !opened.is_empty() {
                break;
            }
            let sequence = self.engine.open(Sampling::GREEDY)?;
            self.engine.give(&sequence, input);
            opened.push(Opened { sequence, tokens });
        }
        Ok(())
    }

    fn run(&mut self, opened: &[Opened]) -> Result<Vec<Vec<f32>>> {
        let feeds = opened.iter().map(|Opened { sequence, tokens }| Feed { sequence, tokens, want: Want::Nothing });
        self.engine.run_batch(&Vec::from_iter(feeds), false)?;
        let floats = self.engine.logits()?;
        if !floats.iter().all(|float| float.is_finite()) {
            return Err(Error::VectorNotFinite);
        }
        let pooling = self.engine.state.shape.pooling.expect("an encoder pools");
        let mut rest = &floats[..];
        let take = |Opened { tokens, .. }: &Opened| {
            let len = pooling.pooled(tokens.len(), 1) * self.width();
            rest.split_off(..len).expect("the batch has these vectors").to_vec()
        };
        Ok(opened.iter().map(take).collect())
    }
}

/// An input that has its sequence.
struct Opened {
    sequence: Sequence,
    tokens: Vec<u32>,
}

impl Engine {
    /// A token for each row of an input, if it is of the kind that this encoder takes.
    fn tokens_of(&self, input: Input) -> Result<Vec<u32>> {
        match (input, &self.compiler().graph.encodes) {
            (Input::Text { tokens: [], .. }, _) => Err(Error::Usage("the text has no tokens".into())),
            (Input::Text { tokens, .. }, Some(Encodes::Text { .. })) => Ok(tokens.to_vec()),
            (Input::Picture(picture), Some(Encodes::Image(tower))) => {
                picture.check(tower)?;
                Ok(vec![0; picture.patches(tower)])
            }
            _ => Err(Error::Usage("the encoder takes another kind of input".into())),
        }
    }

    /// Gives an empty sequence the floats of an input that [`Self::tokens_of`] has accepted.
    fn give(&mut self, sequence: &Sequence, input: Input) {
        let graph = &self.compiler().graph;
        let floats = match (input, &graph.encodes) {
            (Input::Picture(picture), Some(Encodes::Image(tower))) => picture.floats(graph, tower),
            (Input::Text { segments, .. }, _) => {
                let mut floats = vec![0.0; segments.len() * graph.fetched()];
                for (row, &segment) in floats.chunks_mut(graph.fetched().max(1)).zip(segments) {
                    fill(graph, row, Given::Segment, [segment as f32]);
                }
                floats
            }
            (Input::Picture(_), _) => return,
        };
        self.state.give(sequence.0, 0, floats);
    }

    /// For an instrument that feeds a tower so many tokens: gives its empty sequence a picture of noise. Any other model
    /// needs nothing.
    pub fn give_noise(&mut self, sequence: &Sequence, rows: usize) {
        if let Some(Encodes::Image(tower)) = &self.compiler().graph.encodes {
            let picture = Picture::of_noise(tower, rows);
            self.give(sequence, Input::Picture(&picture));
        }
    }
}

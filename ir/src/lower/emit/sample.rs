//! Emits the launches that end a tape: the sampler, and the survey that a wide one needs.

use super::emitter::Emitter;
use crate::backend::WideSampler;
use crate::id::BufferId;
use crate::primitive::logits::{Sample, Scores, Survey, Wide, WideTypes};
use crate::tape::{Access, Domain, Work};

/// The sampler's input and its result, or else an encoder's vectors.
pub(super) struct Sampled {
    pub logits: BufferId,
    pub tokens: Option<BufferId>,
}

impl Emitter<'_> {
    pub fn sample(&mut self) -> Sampled {
        let context = self.context;
        let Scores { logits: node, ids } = context.scores;
        if context.graph.encodes.is_some() {
            let vectors = self.stored_anywhere(context.unrounded(node)).expect("every output is stored");
            return Sampled { logits: vectors, tokens: None };
        }
        self.device = context.device(node);
        let wide = self.backend().wide_sampler.map(|sampler| self.survey(sampler));
        let logits = self.read(context.unrounded(node));
        let ids = ids.map(|ids| self.read(context.unrounded(ids)));
        let tokens = self.fresh(Sample::TOKEN, Domain::Wanted, Access::Write);
        let sampled = Sampled { logits: self.arg(logits), tokens: Some(self.arg(tokens)) };
        let sample = Sample { logits, ids, tokens, vocabulary: context.graph.vocabulary(), wide };
        self.launch(Work::Sample(sample), Domain::Wanted, Vec::new(), Some(node));
        sampled
    }

    /// Launches the survey, and gives the launch after it a wide sampler's operands.
    fn survey(&mut self, sampler: WideSampler) -> Wide {
        let context = self.context;
        let Scores { logits: node, ids } = context.scores;
        let types = WideTypes::new(sampler, context.key.logit_rows, context.graph[node].len);
        let survey = Survey {
            logits: self.read(context.unrounded(node)),
            ids: ids.map(|ids| self.read(context.unrounded(ids))),
            tops: self.fresh(types.tops, Domain::Wanted, Access::Write),
            vocabulary: context.graph.vocabulary(),
        };
        let tops = self.arg(survey.tops);
        self.launch(Work::Survey(survey), Domain::Wanted, Vec::new(), Some(node));
        Wide {
            tops: self.operand(tops, Access::Read),
            candidates: self.fresh(types.candidates, Domain::Wanted, Access::Scratch),
            counters: self.counters(types.counters),
        }
    }
}

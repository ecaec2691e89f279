//! Runs the trials of one abridged tape: launch by launch against the CPU, and then whole against that.

use fastrand::Rng;
use hipc_ir::KernelId;
use hipc_ir::primitive::linear::Matmul;
use hipc_ir::table::Table;
use hipc_ir::tape::{Access, Place, Type, Work};
use hipc_kernels::codec;

use super::effects::{self, Surroundings};
use super::judge::{Judgement, judge};
use super::oracle::{Call, Oracle};
use super::trial::{Kind, Trial, uniform};
use crate::executor::{Launching, Rig};
use crate::{Compiler, Error};

/// Why a tape did not pass.
pub(super) enum Failure {
    /// The launch at this place differs from the CPU.
    Wrong { at: usize, what: String },
    /// The driver has failed in this launch.
    LaunchCrashed { at: usize, error: Error },
    /// The launches have passed one by one, and then this way of launching has left the GPU unusable.
    WayCrashed { way: Launching, error: Error },
    /// Serial launches give other bits when they run again.
    Unsteady,
    /// Something outside the launches has failed.
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure::Other(error)
    }
}

/// A result of an examination.
type Outcome<T> = Result<T, Failure>;

/// One tape under test.
pub(super) struct Examination<'a> {
    pub rig: Rig<'a>,
    pub compiler: &'a Compiler,
    pub oracle: &'a mut Oracle,
    /// The kernels that have no verdict yet. The others run only to feed those.
    pub open: &'a [KernelId],
    /// The ways of launching that nothing has spoken against, fastest first.
    pub ways: Vec<Launching>,
    /// The launches for which the CPU has had no finite result, as with a damaged weight.
    pub unjudged: Vec<usize>,
}

impl Examination<'_> {
    /// Gives the fastest way of launching that agrees with serial launches.
    pub fn run(&mut self) -> Outcome<Launching> {
        let key = self.rig.tape.key;
        let kinds = [Kind::Full, Kind::Partial, Kind::Single { past: 0 }, Kind::Single { past: 20 }];
        for (seed, kind) in (0..).step_by(2).zip(kinds) {
            // The other trials only judge kernels.
            if self.open.is_empty() && kind != Kind::Partial {
                continue;
            }
            let mut trial = Trial::new(self.compiler, key, kind, seed);
            if self.launch_by_launch(&trial)?.is_some() {
                trial = Trial::new(self.compiler, key, kind, seed + 1);
                self.launch_by_launch(&trial)?.map_or(Ok(()), Err)?;
            }
            match kind {
                Kind::Full => self.redraw(&trial)?,
                Kind::Partial => self.try_ways(&trial)?,
                Kind::Single { .. } => {}
            }
        }
        Ok(self.ways[0])
    }

    /// Gives back, in place of failing, a difference that proves nothing until it comes again on other tokens.
    fn launch_by_launch(&mut self, trial: &Trial) -> Outcome<Option<Failure>> {
        if self.open.is_empty() {
            return Ok(None);
        }
        self.rig.set_launching(Launching::SERIAL)?;
        trial.install(&mut self.rig)?;
        for at in 0..self.rig.tape.launches.len() {
            match self.launch_on_finite_inputs(at, trial.table())? {
                Judgement::Agrees => {}
                Judgement::Unknown => {
                    self.unjudged.push(at);
                    self.randomize(at, Access::Write)?;
                }
                Judgement::Differs { what, may_be_chance: true } => return Ok(Some(Failure::Wrong { at, what })),
                Judgement::Differs { what, may_be_chance: false } => return Err(Failure::Wrong { at, what }),
            }
        }
        Ok(None)
    }

    /// Abridging can make two inputs equal, which a row program may turn into NaN. It then gets random inputs.
    fn launch_on_finite_inputs(&mut self, at: usize, table: Table) -> Outcome<Judgement> {
        let tape = self.rig.tape;
        let work = &tape.kernels[tape.launches[at].kernel].work;
        let takes_any_values = matches!(work, Work::Rows(_) | Work::Matmul(Matmul { routing: None, .. }));
        match self.launch(at, table)? {
            Judgement::Unknown if takes_any_values => {
                self.randomize(at, Access::Read)?;
                self.launch(at, table)
            }
            judgement => Ok(judgement),
        }
    }

    /// Fills the rows that a launch reads, or writes, with random values.
    fn randomize(&mut self, at: usize, access: Access) -> Outcome<()> {
        let tape = self.rig.tape;
        let launch = &tape.launches[at];
        let mut random = Rng::with_seed(at as u64);
        for (param, &arg) in tape.kernels[launch.kernel].params.iter().zip(&launch.args) {
            if let Type::Rows(ty) = param.ty
                && param.access == access
            {
                let row = |_| codec::encode(ty, &Vec::from_iter((0..ty.elements()).map(|_| uniform(&mut random, 1.0))));
                let rows = tape.buffers[arg].rows.min(super::trial::MOST_ROWS);
                self.rig.write(arg, &Vec::from_iter((0..rows).flat_map(row)))?;
            }
        }
        Ok(())
    }

    /// Whether a launch is to be judged.
    fn is_open(&self, at: usize) -> bool {
        let launch = &self.rig.tape.launches[at];
        launch.device == self.rig.card && self.open.contains(&launch.kernel)
    }

    /// Samples again from the logits that a trial has left, if the tape has one row of them.
    fn redraw(&mut self, trial: &Trial) -> Outcome<()> {
        let tape = self.rig.tape;
        let at = tape.launches.len() - 1;
        let sampler = tape.launches[at].kernel;
        if tape.tokens.is_none() || !self.is_open(at) || tape.kernels[sampler].rows > 1 {
            return Ok(());
        }
        for words in trial.redraws() {
            self.rig.set_table(Table(&words))?;
            if let Judgement::Differs { what, .. } = self.launch(at, Table(&words))? {
                return Err(Failure::Wrong { at, what });
            }
        }
        Ok(())
    }

    /// Runs a launch, after those before it, on a trial's table that the rig has.
    fn launch(&mut self, at: usize, table: Table) -> Outcome<Judgement> {
        let tape = self.rig.tape;
        let launch = &tape.launches[at];
        let kernel = &tape.kernels[launch.kernel];
        // SAFETY: a trial's table fits its key, and the rig was furnished for its pages and sequences.
        let run =
            |rig: &mut Rig| unsafe { rig.launch(at, table) }.map_err(|error| Failure::LaunchCrashed { at, error });
        if !self.is_open(at) {
            return run(&mut self.rig).map(|()| Judgement::Agrees);
        }
        let rows = kernel.domain.count(table.header());
        let args = || kernel.params.iter().zip(launch.args.iter().copied());
        let mut inputs = Vec::new();
        for (nth, (param, arg)) in args().enumerate() {
            // What an earlier launch has left there must not pass for a result.
            if param.access == Access::Write && matches!(tape.buffers[arg].place, Place::Arena(_)) {
                self.rig.write(arg, &vec![0xff; self.rig.length(arg, rows)])?;
                inputs.push(Vec::new());
            } else {
                inputs.push(self.rig.read(arg, kernel.domain_of(nth).count(table.header()))?);
            }
        }
        let surroundings = Surroundings::of(&mut self.rig, at)?;
        run(&mut self.rig)?;
        let mut outputs = Vec::new();
        for (param, arg) in args() {
            let changes = matches!(param.access, Access::Write | Access::Update);
            outputs.push(if changes { self.rig.read(arg, rows)? } else { Vec::new() });
        }
        let places = launch.args.iter().map(|&arg| tape.buffers[arg].place).collect();
        let call = Call { kernel, order: self.compiler.target.order(), places, starts: &launch.starts, inputs, table };
        // SAFETY: the tape is verified, and each input was read whole from a rig that the table fits.
        let judgement = unsafe { judge(self.oracle, &call, &outputs)? };
        if !matches!(judgement, Judgement::Agrees) {
            return Ok(judgement);
        }
        let fault = effects::fault(&mut self.rig, at, table, &surroundings)?;
        Ok(fault.map_or(judgement, |what| Judgement::Differs { what: what.into(), may_be_chance: false }))
    }

    /// Drops ways of launching, from the fastest on, until one gives the bits of serial launches.
    fn try_ways(&mut self, trial: &Trial) -> Outcome<()> {
        let serial = self.whole(Launching::SERIAL, trial)?;
        while let Some(&way) = self.ways.first() {
            match self.whole(way, trial) {
                Ok(results) if results == serial => return Ok(()),
                Ok(_) => {}
                Err(error) if self.rig.wait().is_err() => return Err(Failure::WayCrashed { way, error }),
                // A driver may refuse what it cannot capture.
                Err(error) => tracing::info!("self-check: with {way:?}, {error}"),
            }
            self.ways.remove(0);
        }
        Err(Failure::Unsteady)
    }

    fn whole(&mut self, way: Launching, trial: &Trial) -> crate::Result<Vec<Vec<u8>>> {
        self.rig.set_launching(way)?;
        trial.install(&mut self.rig)?;
        // SAFETY: a trial's forwards fit its key, and the rig was furnished for its pages and sequences.
        unsafe { self.rig.run(trial.table(), &trial.forwards(), trial.staging)? };
        effects::left_behind(&mut self.rig, trial.table())
    }
}

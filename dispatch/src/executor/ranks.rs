//! The executor of a sharded model: each call goes to every rank's own executor.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use hipc_ir::NodeId;
use hipc_ir::table::Table;
use hipc_ir::tape::{Encoding, Key, Verified};
use hipc_kernels::cuda::Tuning;

use super::crew::{Crew, Hand};
use super::{Executor, Launching, Output, Staged};
use crate::device::Seat;
use crate::state::{Bank, Fork, FreshPage, Slot};
use crate::{Compiler, Error, Probe, Progress, Result, Seen, Span, Stage};

const UNHEARD: Progress = &|_, _| {};

/// What has changed in the row table since the ranks last ran. It goes with their next job, which spares a round.
#[derive(Default)]
struct Changes {
    words: Vec<Range<usize>>,
    fresh: Vec<FreshPage>,
}

/// A [`Seen`] of one rank, kept until all have run.
struct Stored {
    launch: Option<usize>,
    node: NodeId,
    encoding: Encoding,
    values: Vec<Vec<f32>>,
}

/// What a probe finds on one rank.
#[derive(Default)]
struct Probed {
    stored: Vec<Stored>,
    spans: Vec<Span>,
}

/// All ranks of one model.
pub(crate) struct Ranks {
    crew: Crew,
    compiler: Compiler,
    /// A copy of the host's row table. A thread that is stuck may outlive the engine's.
    table: Arc<Vec<u32>>,
    changes: Changes,
    ready: Vec<Key>,
    /// Whether the ranks capture graphs. NCCL needs all of them to replay a collective, or none.
    captures: bool,
    /// The bytes of a slot of each bank, on one rank.
    slot_sizes: Vec<(Bank, usize)>,
}

impl Ranks {
    /// The crew's executors are loaded and furnished. They all take the slowest of their ways of launching.
    pub fn join(crew: Crew, compiler: Compiler, table_words: usize) -> Result<Self> {
        let ways = crew.apart(UNHEARD, |hand| Ok(hand.executor().launching()))?;
        let way = ways.into_iter().reduce(Launching::within).unwrap_or(Launching::SERIAL);
        let team = crew.team.clone();
        crew.together(move |hand| {
            let seat = Seat { team: team.clone(), rank: hand.rank };
            hand.executor().set_launching(way);
            hand.executor().join(seat)
        })?;
        let banks = (0..compiler.graph.pools().len()).map(Bank::Pool).chain([Bank::States]);
        let slot_sizes = crew.first(UNHEARD, move |hand| {
            Ok(banks.clone().map(|bank| (bank, hand.executor().slot_bytes(bank))).collect())
        })?;
        let table = Arc::new(vec![0; table_words]);
        Ok(Self {
            crew,
            compiler,
            table,
            changes: Changes::default(),
            ready: Vec::new(),
            captures: way.graphs,
            slot_sizes,
        })
    }

    /// The first rank compiles, and the others then find its kernels in the cache.
    pub fn compile_once(crew: &Crew, tapes: &Arc<Vec<Verified>>, progress: Progress) -> Result<()> {
        let tapes = tapes.clone();
        crew.first(progress, move |hand| {
            Stage::Compiling.go_through(&tapes, hand.progress, |tape| hand.executor().compile(tape))
        })
    }

    /// Each rank lowers these tapes for itself, and binds them once the verifier has found that they keep in step.
    fn bind(&mut self, keys: Vec<Key>) -> Result<()> {
        let tapes = self.crew.apart(UNHEARD, move |hand| {
            let tapes = keys.iter().map(|&key| hand.executor().compiler.tape(key));
            Ok(Arc::new(tapes.collect::<Result<Vec<_>>>()?))
        })?;
        for nth in 0..tapes[0].len() {
            Verified::verify_ranks(&Vec::from_iter(tapes.iter().map(|own| &own[nth]))).map_err(Error::Tape)?;
        }
        Self::compile_once(&self.crew, &tapes[0], UNHEARD)?;

        let own_tapes = tapes.clone();
        self.crew.apart(UNHEARD, move |hand| {
            let tapes = &own_tapes[hand.rank];
            tapes.iter().try_for_each(|tape| hand.executor().compile(tape))?;
            hand.executor().make_room(tapes)
        })?;
        // The first capture of a collective may connect the ranks.
        let mut ready = self.crew.together(move |hand| {
            let tapes = tapes[hand.rank].to_vec();
            hand.executor().bind_all(tapes)?;
            Ok(hand.executor().ready_keys())
        })?;
        self.ready = ready.remove(0);
        self.agree_on_graphs()
    }

    /// Once any rank has had no room for a graph, all go without.
    fn agree_on_graphs(&mut self) -> Result<()> {
        if !self.captures {
            return Ok(());
        }
        let have_lacked = self.crew.apart(UNHEARD, |hand| Ok(hand.executor().has_lacked_graph_memory()))?;
        if !have_lacked.contains(&true) {
            return Ok(());
        }
        self.captures = false;
        self.crew.apart(UNHEARD, |hand| {
            let way = Launching { graphs: false, ..hand.executor().launching() };
            hand.executor().set_launching(way);
            Ok(())
        })?;
        let keys = std::mem::take(&mut self.ready);
        self.bind(keys)
    }

    fn unbind(&mut self) {
        self.ready.clear();
        // A crew that has been given up has nothing bound.
        _ = self.crew.apart(UNHEARD, |hand| {
            hand.executor().unbind();
            Ok(())
        });
    }

    /// Runs a job on all ranks, after they have taken in the row table's changes.
    fn with_table<T: Send + 'static>(
        &mut self,
        job: impl Fn(&mut Hand, Table) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let changes = std::mem::take(&mut self.changes);
        let table = self.table.clone();
        self.crew.together(move |hand| {
            hand.executor().update(Table(&table), &changes.words, &changes.fresh)?;
            job(hand, Table(&table))
        })
    }

    /// Each rank samples for itself, and goes on from its own tokens. Ranks that differ no longer compute one model.
    fn take_tokens(&self, of_ranks: &[Vec<u32>], out: &mut [u32]) -> Result<()> {
        if let Some(rank) = of_ranks.iter().position(|own| *own != of_ranks[0]) {
            return Err(self
                .crew
                .give_up(format!("ranks 0 and {rank} have sampled other tokens from the same logits")));
        }
        out.copy_from_slice(&of_ranks[0]);
        Ok(())
    }

    /// Shows the model's own values, put together from the ranks'. All ranks store the same nodes in the same order.
    fn show(&self, of_ranks: &[Probed], visit: &mut dyn FnMut(Seen)) {
        let sharded = self.compiler.sharded.as_ref().expect("ranks run a sharded graph");
        for (nth, &Stored { launch, node, encoding, ref values }) in of_ranks[0].stored.iter().enumerate() {
            let Some(origin) = sharded.origin(node) else { continue };
            let row_of_each = |row: usize| Vec::from_iter(of_ranks.iter().map(|own| &own.stored[nth].values[row][..]));
            let mut values = Vec::from_iter((0..values.len()).map(|row| origin.assemble(&row_of_each(row))));
            let width = values.first().map_or(0, Vec::len);
            visit(Seen { launch, node: origin.node, encoding, width, values: &mut values });
        }
    }
}

/// Runs one rank's forward to its end, with a probe of its own.
fn run_one(hand: &mut Hand, key: Key, table: Table, shows_values: bool, is_timed: bool) -> Result<Probed> {
    let mut probed = Probed::default();
    let mut keep = |Seen { launch, node, encoding, values, .. }: Seen| {
        probed.stored.push(Stored { launch, node, encoding, values: values.clone() })
    };
    let probe = match (shows_values, is_timed) {
        (true, _) => Probe::Values(&mut keep),
        (_, true) => Probe::Times(&mut probed.spans),
        _ => Probe::None,
    };
    hand.executor().run(key, table, probe)?;
    hand.executor().wait()?;
    Ok(probed)
}

impl Executor for Ranks {
    fn prepare(&mut self, keys: &[Key]) -> Result<()> {
        // A larger arena drops what was bound before.
        while keys.iter().any(|key| !self.ready.contains(key)) {
            let started = Instant::now();
            let mut known = HashSet::<Key>::from_iter(self.ready.iter().copied());
            let lacking = Vec::from_iter(keys.iter().copied().filter(|&key| known.insert(key)));
            let count = lacking.len();
            // Ranks must have the same tapes bound, since they capture them together.
            self.bind(lacking).inspect_err(|_| self.unbind())?;
            tracing::info!("bound {count} tape(s) on each rank in {:.0?}", started.elapsed());
        }
        Ok(())
    }

    fn ready_keys(&self) -> Vec<Key> {
        self.ready.clone()
    }

    fn prepare_chain(&mut self, forwards: &[Staged]) -> Result<bool> {
        if !self.captures {
            return Ok(false);
        }
        let forwards = forwards.to_vec();
        // A rank that has lacked memory may have dropped graphs that the others still have.
        let outcomes = self.crew.together(move |hand| {
            let is_captured = hand.executor().prepare_chain(&forwards)?;
            Ok((!hand.executor().has_lacked_graph_memory()).then_some(is_captured))
        })?;
        if outcomes.contains(&None) {
            self.agree_on_graphs()?;
        }
        Ok(outcomes.iter().all(|&outcome| outcome == Some(true)))
    }

    fn update(&mut self, table: Table, changed: &[Range<usize>], fresh: &[FreshPage]) -> Result<()> {
        let own = Arc::make_mut(&mut self.table);
        for words in changed {
            own[words.clone()].copy_from_slice(&table.0[words.clone()]);
        }
        self.changes.words.extend_from_slice(changed);
        self.changes.fresh.extend_from_slice(fresh);
        Ok(())
    }

    /// A probe is shown the values after the forward, so it cannot change them. Times are the first rank's.
    fn run(&mut self, key: Key, _: Table, probe: Probe) -> Result<()> {
        let shows_values = matches!(probe, Probe::Values(_));
        let is_timed = matches!(probe, Probe::Times(_));
        let probed = self.with_table(move |hand, table| run_one(hand, key, table, shows_values, is_timed))?;
        match probe {
            Probe::None => {}
            Probe::Values(visit) => self.show(&probed, visit),
            Probe::Times(spans) => spans.extend(&probed[0].spans),
        }
        Ok(())
    }

    fn run_chain(&mut self, at: usize, out: &mut [u32]) -> Result<()> {
        let words = out.len();
        let mailboxes = self.with_table(move |hand, _| {
            let mut mailbox = vec![0; words];
            hand.executor().run_chain(at, &mut mailbox)?;
            Ok(mailbox)
        })?;
        self.take_tokens(&mailboxes, out)
    }

    fn tuning(&self) -> Option<Tuning> {
        self.crew.first(UNHEARD, |hand| Ok(hand.executor().tuning())).ok()?
    }

    fn tune(&mut self, tuning: Tuning) {
        self.ready.clear();
        // A crew that has been given up says so at the next batch.
        _ = self.crew.apart(UNHEARD, move |hand| {
            hand.executor().tune(tuning);
            Ok(())
        });
    }

    /// One rank's, as the bytes of a tape are.
    fn bandwidth(&mut self) -> Result<Option<f64>> {
        self.crew.first(UNHEARD, |hand| hand.executor().bandwidth())
    }

    fn peak(&self, _: bool) -> Option<f64> {
        None
    }

    fn has_given_up(&self) -> bool {
        self.crew.team.has_failed()
    }

    fn fork(&mut self, fork: &Fork) -> Result<()> {
        let fork = fork.clone();
        self.crew.apart(UNHEARD, move |hand| hand.executor().fork(&fork)).map(drop)
    }

    fn identity(&self) -> Result<String> {
        Ok(self.crew.apart(UNHEARD, |hand| hand.executor().identity())?.join(" beside "))
    }

    fn slot_bytes(&self, bank: Bank) -> usize {
        self.slot_sizes.iter().find(|(sized, _)| *sized == bank).map_or(0, |&(_, bytes)| self.crew.team.ranks * bytes)
    }

    fn download(&mut self, slot: Slot, out: &mut [u8]) -> Result<()> {
        let bytes = out.len() / self.crew.team.ranks;
        let shares = self.crew.apart(UNHEARD, move |hand| {
            let mut share = vec![0; bytes];
            hand.executor().download(slot, &mut share)?;
            Ok(share)
        })?;
        out.copy_from_slice(&shares.concat());
        Ok(())
    }

    fn upload(&mut self, slot: Slot, bytes: &[u8]) -> Result<()> {
        let share = bytes.len() / self.crew.team.ranks;
        let bytes = bytes.to_vec();
        let upload = move |hand: &mut Hand| {
            let own = &bytes[hand.rank * share..][..share];
            hand.executor().upload(slot, own)
        };
        self.crew.apart(UNHEARD, upload).map(drop)
    }

    fn read(&mut self, output: Output, out: &mut [u32]) -> Result<()> {
        let words = out.len();
        let read = move |hand: &mut Hand| {
            let mut own = vec![0; words];
            hand.executor().read(output, &mut own)?;
            Ok(own)
        };
        match output {
            Output::Tokens => self.take_tokens(&self.crew.apart(UNHEARD, read)?, out),
            Output::Logits | Output::Hidden(_) => self.crew.first(UNHEARD, read).map(|own| out.copy_from_slice(&own)),
        }
    }
}

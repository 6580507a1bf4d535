//! Runs a model's steps over a batch.

use warpweld_core::{Batch, Capacity, PAGE_TOKENS, Plan, Program, Progress, Result, Weights};

use crate::Cpu;
use crate::attention::{Attending, Cache, SPAN_STATE_VECTORS};
use crate::input::Input;
use crate::lanes::{self, LANES, Lanes, slabs};
use crate::matrix::Matrix;
use crate::memory::{self, Buffer, Disjoint};
use crate::model::{Model, Step, matrix_names};
use crate::pass::{PASS_TOKENS, Pass};
use crate::pool::Pool;
use crate::simd::Simd;

/// The vectors that steps pass along, each as `[slab][token]`, and their working memory.
struct Activations {
    residual: Buffer<Lanes>,
    projections: Buffer<Lanes>,
    inner: Buffer<Lanes>,
    input: Input,
    span_states: Buffer<Lanes>,
}

impl Activations {
    fn new(slabs: usize) -> Option<Self> {
        let buffer = || Buffer::new(&[slabs, PASS_TOKENS]);
        Some(Self {
            residual: buffer()?,
            projections: buffer()?,
            inner: buffer()?,
            input: Input::new(slabs, PASS_TOKENS)?,
            span_states: Buffer::new(&[SPAN_STATE_VECTORS])?,
        })
    }
}

pub struct Runner<S> {
    simd: S,
    pool: Pool,
    capacity: Capacity,
    hidden_slabs: usize,
    vocabulary: usize,
    model: Model,
    activations: Activations,
    logits: Buffer<f32>,
}

impl<S: Simd> Runner<S> {
    pub fn new(
        simd: S,
        cpu: &Cpu,
        plan: &Plan,
        weights: &Weights,
        capacity: Capacity,
        progress: Progress,
    ) -> Result<Self> {
        let (names, vocabulary) = (matrix_names(plan), plan.vocabulary);
        let exhausted = || {
            let sizes = [
                (names.iter().map(|&name| Matrix::packed_bytes(&weights[name])).sum(), 1),
                (capacity.pages, PAGE_TOKENS * plan.cache_bytes_per_token()),
                (capacity.logit_rows, vocabulary * size_of::<f32>()),
            ];
            let sizes = sizes.map(|(count, bytes)| (count as u64).saturating_mul(bytes as u64));
            memory::exhausted(sizes.into_iter().fold(0, u64::saturating_add))
        };
        let mut pool = Pool::new(cpu.threads)?;
        // What may be refused comes before the packing, which takes time.
        let caches = plan.attentions().map(|step| Cache::new(step.heads, capacity.pages));
        let caches = caches.collect::<Option<_>>().ok_or_else(exhausted)?;
        let logits = Buffer::new(&[capacity.logit_rows, vocabulary]).ok_or_else(exhausted)?;
        let matrices = Matrix::pack_all((simd, &mut pool), &names, weights, cpu.precise, progress);
        let model = Model::new(plan, weights, &matrices.ok_or_else(exhausted)?, caches, progress);
        let hidden_slabs = slabs(plan.hidden);
        let activations =
            Activations::new(model.widest_slabs().max(hidden_slabs)).ok_or_else(exhausted)?;
        Ok(Self { simd, pool, capacity, hidden_slabs, vocabulary, model, activations, logits })
    }

    /// Runs one pass, and writes its logits from row `first_row` on.
    fn run(&mut self, pass: &Pass, first_row: usize) {
        let Self { simd, hidden_slabs, vocabulary, .. } = *self;
        let Self { pool, model: Model { steps, rotations }, .. } = self;
        let Activations { residual, projections, inner, input, span_states } =
            &mut self.activations;
        rotations.iter_mut().for_each(|rotations| rotations.set(pass));
        let mut tokens = pass.tokens.len();
        for step in steps {
            let residual = &mut residual[..hidden_slabs * tokens];
            match step {
                Step::Embed(table) => pool.for_chunks(residual, tokens, |_, slab, values| {
                    table.look_up(slab, &pass.tokens, values);
                }),
                Step::Qkv(norm, parts) => {
                    let forms = parts.each_ref().map(|part| part.matrix.form());
                    input.set((simd, pool), residual, tokens, Some(norm), &forms);
                    let [q, k, v] = parts.each_ref().map(|part| part.matrix.strips);
                    let outputs = &mut projections[..(q + k + v) * tokens];
                    pool.for_chunks(outputs, tokens, |_, strip, outputs| {
                        let part = usize::from(strip >= q) + usize::from(strip >= q + k);
                        parts[part].apply(strip - [0, q, q + k][part], input, outputs);
                    });
                }
                Step::Attention { step, cache, rotations: index } => {
                    let rotations = &rotations[*index];
                    let attending = Attending { simd, step, pass, rotations, projections };
                    let inner = &mut inner[..slabs(step.heads.widths()[0]) * tokens];
                    attending.append(pool, cache);
                    attending.attend(pool, cache, span_states, inner);
                }
                Step::GateUp(norm, [gate, up]) => {
                    let forms = [gate.matrix.form(), up.matrix.form()];
                    input.set((simd, pool), residual, tokens, Some(norm), &forms);
                    let outputs = &mut inner[..gate.matrix.strips * tokens];
                    pool.for_chunks(outputs, tokens, |scratch, strip, gates| {
                        let [ups] = scratch.take([tokens]);
                        gate.apply(strip, input, gates);
                        up.apply(strip, input, ups);
                        lanes::swiglu(simd, gates, ups);
                    });
                }
                Step::AddProjection(linear) => {
                    let inner = &inner[..linear.matrix.slabs * tokens];
                    input.set((simd, pool), inner, tokens, None, &[linear.matrix.form()]);
                    pool.for_chunks(residual, tokens, |scratch, strip, residual| {
                        let [updates] = scratch.take([tokens]);
                        linear.apply(strip, input, updates);
                        lanes::add(simd, residual, updates);
                    });
                }
                Step::KeepWanted => {
                    let slab = |slab| pass.wanted().map(move |token| slab * tokens + token);
                    for (to, from) in (0..hidden_slabs).flat_map(slab).enumerate() {
                        residual[to] = residual[from];
                    }
                    tokens = pass.wanted().count();
                    if tokens == 0 {
                        return;
                    }
                }
                Step::Logits(norm, output) => {
                    input.set((simd, pool), residual, tokens, Some(norm), &[output.matrix.form()]);
                    let logits = Disjoint::new(&mut self.logits[first_row * vocabulary..]);
                    pool.for_each(output.matrix.strips, |scratch, strip| {
                        let [outputs] = scratch.take([tokens]);
                        output.apply(strip, input, outputs);
                        let count = LANES.min(vocabulary - strip * LANES);
                        for (row, outputs) in outputs.iter().enumerate() {
                            let start = row * vocabulary + strip * LANES;
                            // SAFETY: these columns are this strip's alone.
                            unsafe { logits.part(start..start + count) }
                                .copy_from_slice(&outputs[..count]);
                        }
                    });
                }
            }
        }
    }
}

impl<S: Simd> Program for Runner<S> {
    fn forward(&mut self, batch: &Batch) -> Result<&[f32]> {
        self.capacity.check(batch, self.vocabulary)?;
        let mut rows = 0;
        for pass in Pass::cut(batch) {
            self.run(&pass, rows);
            rows += pass.wanted().count();
        }
        Ok(&self.logits[..rows * self.vocabulary])
    }
}

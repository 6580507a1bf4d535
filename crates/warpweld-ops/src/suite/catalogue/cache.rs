//! Rope, the cache and attention.

use std::ops::Range;

use crate::suite::Entry;
use crate::suite::trial::Trial;
use crate::{DType, Pairing, Places, Positions, Result, Rope, Tensor};

const HEADS: &[&str] = &["tokens", "query heads", "key heads", "dim"];
const APPENDS: &[&[usize]] = &[
    &[5, 4, 2, 64],
    &[1, 32, 8, 128],
    &[7, 3, 1, 10],
    &[9, 2, 2, 96],
    &[33, 6, 3, 32],
    &[2, 1, 1, 6],
    &[19, 2, 1, 16],
];
const APPEND_TIMES: &[&[usize]] = &[&[1, 32, 8, 128], &[16384, 32, 8, 128]];
/// The positions in a page.
const PAGE_SLOTS: usize = 16;

pub const ENTRIES: &[Entry] = &[
    Entry {
        name: "rope",
        dtypes: DType::COMMON,
        axes: &["tokens", "heads", "dim"],
        checked: &[
            &[3, 32, 128],
            &[1, 32, 128],
            &[5, 2, 1024],
            &[4, 3, 10],
            &[2, 5, 96],
            &[1, 4, 64],
            &[1100, 33, 128],
        ],
        timed: &[&[1, 32, 128], &[16384, 32, 128]],
        build: |t| {
            let ([tokens, _, dim], x) = (t.sizes(), t.input("x", &t.case.sizes)?);
            let places = match t.pick(&[0, 1, 2, 0, 2, 1]) {
                0 => t.option("position", &[3, 0, 0, 131_071]).into(),
                1 => on_device(t, &[t.pick(&[1_048_575, 131_071, 1])])?,
                _ => on_device(
                    t,
                    &(0..tokens).map(|token| 1 + token * 524_287 % 1_048_576).collect::<Vec<_>>(),
                )?,
            };
            t.sometimes_over(&[&x]);
            with_theta(t, dim, |t, rope| t.call(t.device.rope(&x, rope, places)))
        },
    },
    Entry {
        name: "kv_append",
        dtypes: DType::FLOATS,
        axes: HEADS,
        checked: APPENDS,
        timed: APPEND_TIMES,
        build: |t| {
            let [tokens, _, heads, dim] = t.sizes();
            let [k, v] =
                [t.input("k", &[tokens, heads, dim])?, t.input("v", &[tokens, heads, dim])?];
            let (places, caches) =
                Sequences::new(t, 1, tokens, 0).caches(t, [heads, dim], |_, _| true)?;
            t.bound = Some(0.0);
            t.call(t.device.kv_append([&k, &v], caches.each_ref(), places))
        },
    },
    Entry {
        name: "kv_compact",
        dtypes: DType::FLOATS,
        axes: &["heads", "slots", "dim", "source"],
        checked: &[&[2, 4096, 16, 1], &[3, 50, 128, 40], &[1, 9, 7, 3], &[2, 20, 24, 20]],
        timed: &[&[8, 8192, 128, 1024]],
        build: |t| {
            let [heads, slots, dim, source] = t.sizes();
            let caches =
                [t.input("keys", &[heads, slots, dim])?, t.input("values", &[heads, slots, dim])?];
            let count = t.option("count", &[slots.saturating_sub(source) as u32]) as usize;
            t.option("source", &[source as u32]);
            (t.bound, t.bytes) = (Some(0.0), 4 * heads * count * dim * t.case.dtype.bytes());
            t.call(t.device.kv_compact(caches.each_ref(), source, count))
        },
    },
    Entry {
        name: "rope_qk_append",
        dtypes: DType::FLOATS,
        axes: HEADS,
        checked: APPENDS,
        timed: APPEND_TIMES,
        build: |t| {
            let ([tokens, query_heads, heads, dim], batches) =
                (t.sizes(), t.pick(&[1, 2, 3, 1, 2, 1, 1]));
            // As a projection leaves them: token by token.
            let q = t.input("q", &[batches, tokens, query_heads, dim])?.transpose(1, 2)?;
            let k = t.input("k", &[batches, tokens, heads, dim])?.transpose(1, 2)?;
            let sequences = Sequences::new(t, batches, tokens, 0);
            let (places, keys) =
                (sequences.places(t)?, sequences.cache(t, "keys", [heads, dim], |_, _| true)?);
            let pairs = dim / t.pick(&[2, 4, 3]);
            with_angles(t, (Pairing::Adjacent, t.case.dtype), [tokens, pairs, dim], |t, rope| {
                t.call(t.device.rope_qk_append(&q, &k, rope, &keys, places))
            })
        },
    },
    Entry {
        name: "rope_qkv_append",
        dtypes: DType::COMMON,
        axes: HEADS,
        checked: APPENDS,
        timed: APPEND_TIMES,
        build: |t| {
            let [tokens, query_heads, heads, dim] = t.sizes();
            let q = t.input("q", &[tokens, query_heads, dim])?;
            let [k, v] =
                [t.input("k", &[tokens, heads, dim])?, t.input("v", &[tokens, heads, dim])?];
            let (places, caches) =
                Sequences::new(t, 1, tokens, 0).caches(t, [heads, dim], |_, _| true)?;
            t.sometimes_over(&[&q, &k]);
            with_angles(t, (Pairing::Halves, DType::F32), [tokens, dim / 2, dim], |t, rope| {
                t.call(t.device.rope_qkv_append([&q, &k, &v], rope, caches.each_ref(), places))
            })
        },
    },
    Entry {
        name: "attention",
        dtypes: DType::COMMON,
        axes: &["tokens", "query heads", "key heads", "dim", "earlier positions"],
        checked: &[
            &[1, 8, 2, 128, 300],
            &[17, 4, 4, 64, 1],
            &[5, 6, 2, 96, 40],
            &[70, 6, 1, 64, 9],
            &[3, 2, 1, 256, 150],
            &[9, 1, 1, 64, 7],
            &[3, 8, 2, 128, 200],
        ],
        timed: &[&[1, 32, 8, 128, 8192], &[2048, 32, 8, 128, 1]],
        build: |t| {
            let [tokens, query_heads, heads, dim, earlier] = t.sizes();
            let q =
                t.shaped("q", t.case.dtype, &[tokens, query_heads, dim], |_, value| 2.0 * value)?;
            let window = t.option("window", &[0u32, 8, 0, 33, 0, 8, 0]) as usize;
            let is_seen = |position, run: &Range<usize>| {
                position < run.end && (window == 0 || position + window >= run.start)
            };
            let (places, caches) =
                Sequences::new(t, 1, tokens, earlier).caches(t, [heads, dim], is_seen)?;
            let (scale, window) = (
                t.option("scale", &[(dim as f32).sqrt().recip()]),
                (window > 0).then_some(window as u32),
            );
            t.bound = Some(1e-2);
            t.call(t.device.attention(&q, caches.each_ref(), places, scale, window))
        },
    },
];

fn on_device(t: &mut Trial, positions: &[usize]) -> Result<Places> {
    let positions = t.indices("positions", &[positions.len()], positions.iter().copied())?;
    t.positions.push(positions.clone());
    Ok((&positions).into())
}

fn pairing(t: &mut Trial, choices: &[Pairing]) -> Pairing {
    t.option("adjacent", &[t.pick(choices) == Pairing::Adjacent]);
    t.pick(choices)
}

fn with_theta(
    t: &mut Trial,
    dim: usize,
    call: impl FnOnce(&mut Trial, Rope) -> Result<()>,
) -> Result<()> {
    let pairing = pairing(t, &[Pairing::Halves, Pairing::Adjacent]);
    let pairs = t.option("pairs", &[(dim / t.pick(&[2, 2, 2, 3, 4])) as u32]) as usize;
    let (theta, step) =
        (t.option("theta", &[1e4, 1e6, 1e4]), t.option("factor_step", &[0.0, 0.0, 0.0, 0.0, 0.25]));
    let factors: Vec<_> = (0..pairs).map(|pair| 1.0 / (1.0 + step * pair as f64)).collect();
    call(
        t,
        Rope::Theta {
            pairing,
            theta,
            pairs: Some(pairs),
            factors: (step != 0.0).then_some(&factors),
        },
    )
}

/// Tables in most variants, and θ in the others.
fn with_angles(
    t: &mut Trial,
    (usual, dtype): (Pairing, DType),
    [tokens, pairs, dim]: [usize; 3],
    call: impl FnOnce(&mut Trial, Rope) -> Result<()>,
) -> Result<()> {
    if t.pick(&[false, true, false, false, true]) {
        return with_theta(t, dim, call);
    }
    let mut table = |name, function: fn(f64) -> f64| {
        t.shaped(name, dtype, &[tokens, pairs], |at, _| function(at as f64))
    };
    let (cos, sin) = (table("cos", f64::cos)?, table("sin", f64::sin)?);
    let pairing = pairing(t, &[usual]);
    call(t, Rope::Tables { pairing, cos: &cos, sin: &sin })
}

/// A call's tokens, as runs of positions in one sequence or several, in a dense or a paged cache.
struct Sequences {
    runs: Vec<Range<usize>>,
    is_packed: bool,
    is_paged: bool,
    /// The positions that each has room for.
    room: usize,
}

impl Sequences {
    fn new(t: &Trial, batches: usize, tokens: usize, earlier: usize) -> Self {
        let (is_packed, is_paged) = t.pick(&[
            (false, false),
            (false, false),
            (false, true),
            (true, true),
            (false, false),
            (false, false),
            (true, false),
        ]);
        let (is_packed, first) = (is_packed && batches == 1, earlier + if t.timed { 0 } else { 2 });
        let mut runs = vec![first..first + tokens; batches];
        if is_packed {
            // The second sequence has no tokens in this call.
            runs = [(first + 20, tokens / 3), (5, 0), (first, tokens - tokens / 3)]
                .map(|(first, count)| first..first + count)
                .into();
        }
        let end = runs.iter().map(|run| run.end).max().unwrap_or(0);
        Self {
            runs,
            is_packed,
            is_paged,
            room: if t.timed { end } else { (end + 1).next_multiple_of(PAGE_SLOTS) },
        }
    }

    fn pages(&self) -> usize {
        self.runs.len() * self.room / PAGE_SLOTS
    }

    fn places(&self, t: &mut Trial) -> Result<Places> {
        let (count, first) = (self.runs.len(), self.runs[0].start);
        let places = if self.is_packed {
            let starts =
                (0..=count).map(|sequence| self.runs[..sequence].iter().map(|run| run.len()).sum());
            let starts = t.indices("starts", &[count + 1], starts)?;
            let lengths = t.indices("lengths", &[count], self.runs.iter().map(|run| run.end))?;
            t.positions.push(lengths.clone());
            Positions::Packed { starts, lengths }.into()
        } else if t.pick(&[false, true, true, false, true]) {
            on_device(t, &[first])?
        } else {
            t.option("position", &[first as u32]).into()
        };
        if !self.is_paged {
            return Ok(places);
        }
        Ok(Places::paged(
            places,
            &t.indices("pages", &[count, self.pages() / count], (0..self.pages()).rev())?,
        ))
    }

    /// A cache with NaN wherever `is_filled` refuses a position of a run's sequence.
    fn cache(
        &self,
        t: &mut Trial,
        name: &'static str,
        [heads, dim]: [usize; 2],
        is_filled: impl Fn(usize, &Range<usize>) -> bool,
    ) -> Result<Tensor> {
        let (pages, slots) =
            if self.is_paged { (self.pages(), PAGE_SLOTS) } else { (self.runs.len(), self.room) };
        t.shaped(name, t.case.dtype, &[pages, heads, slots, dim], |at, value| {
            let (page, slot) = (at / dim / slots / heads, at / dim % slots);
            let place = if self.is_paged { pages - 1 - page } else { page } * slots + slot;
            if is_filled(place % self.room, &self.runs[place / self.room]) {
                value
            } else {
                f64::NAN
            }
        })
    }

    fn caches(
        &self,
        t: &mut Trial,
        sizes: [usize; 2],
        is_filled: impl Fn(usize, &Range<usize>) -> bool,
    ) -> Result<(Places, [Tensor; 2])> {
        Ok((
            self.places(t)?,
            [
                self.cache(t, "keys", sizes, &is_filled)?,
                self.cache(t, "values", sizes, &is_filled)?,
            ],
        ))
    }
}

//! Times an op in a graph, over rotating buffers so that large ones do not stay in a cache.

use std::time::{Duration, Instant};

use super::{Case, Entry, Spacing};
use crate::{DType, Device, Graph, Result};

/// A call that moves more than this has fewer sets of buffers.
const LARGE_BYTES: usize = 10_000_000;
const SMALL_SETS: usize = 32;
const LARGE_SETS: usize = 4;
/// The median of this many rounds counts, and each replays the graph for about this long.
const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_millis(5);

/// What timing an op found.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// The time of one call.
    pub seconds: f64,
    /// The bytes that it must move: each input and each output once.
    pub bytes: usize,
}

impl Entry {
    /// Times the op with its usual options.
    pub fn time(&self, device: &Device, dtype: DType, sizes: &[usize]) -> Result<Timing> {
        let case = Case { dtype, sizes: sizes.to_vec(), variant: 0, spacing: Spacing::Dense };
        let first = self.trial(device, &case, true)?;
        let (mut calls, sets) =
            (first.calls, if first.bytes > LARGE_BYTES { LARGE_SETS } else { SMALL_SETS });
        for _ in 1..sets {
            calls.extend(self.trial(device, &case, true)?.calls);
        }
        let graph = Graph::new(&device.session, calls)?;
        let time = |replays: u32| {
            let start = Instant::now();
            (0..replays).try_for_each(|_| graph.replay())?;
            device.synchronize().map(|()| start.elapsed() / replays)
        };
        time(1)?;
        let replays = ROUND.div_duration_f64(time(1)?).ceil().min(1e4) as u32;
        let mut times: Vec<_> = (0..ROUNDS).map(|_| time(replays)).collect::<Result<_>>()?;
        times.sort();
        Ok(Timing { seconds: times[ROUNDS / 2].as_secs_f64() / sets as f64, bytes: first.bytes })
    }
}

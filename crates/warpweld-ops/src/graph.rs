//! Sequences of ops, recorded once and replayed.

use std::sync::{Arc, Mutex};

use warpweld_core::ensure;
use warpweld_core::op::{Call, Replay};

use crate::session::{Session, lock};
use crate::{Device, Result};

/// Recorded ops. It keeps their tensors and weights alive.
pub struct Graph {
    /// It names the calls' memory, so it is dropped before them.
    replay: Option<Replay>,
    calls: Vec<Arc<Call>>,
    session: Session,
}

/// # Graphs
impl Device {
    /// Records the ops that `body` calls on the device that it is lent, without running them, and
    /// returns them with its result.
    ///
    /// Host numbers and host slices are frozen. Tensors, positions among them, are read at each
    /// replay, so one graph serves every step of decoding.
    ///
    /// ```
    /// # let device = warpweld_ops::Device::auto()?;
    /// let x = device.tensor(&[1.0f32, 2.0], &[2])?;
    /// let (graph, y) = device.record(|device| device.mul(&x, &x).run())?;
    /// x.write(&[3.0f32, 4.0])?;
    /// graph.replay()?;
    /// assert_eq!(y.to_vec::<f32>()?, [9.0, 16.0]);
    /// # Ok::<(), warpweld_ops::Error>(())
    /// ```
    pub fn record<T>(&self, body: impl FnOnce(&Self) -> Result<T>) -> Result<(Graph, T)> {
        ensure!(self.session.recording.is_none(), "record", "a recording cannot hold another");
        let (mut recorder, recording) = (self.clone(), Arc::new(Mutex::new(Some(Vec::new()))));
        recorder.session.recording = Some(recording.clone());
        let result = body(&recorder);
        let calls = lock(&recording).take().unwrap_or_default();
        result.and_then(|result| {
            Ok((Graph::new(&self.session, calls.into_iter().map(Arc::new).collect())?, result))
        })
    }
}

impl Graph {
    /// The calls were checked for the session's executor, and have work.
    pub(crate) fn new(session: &Session, calls: Vec<Arc<Call>>) -> Result<Self> {
        let mut replay = None;
        if !calls.iter().any(|call| session.routed.contains(&call.name())) {
            // SAFETY: the calls are this executor's, and the graph keeps them past the recording.
            replay = unsafe { session.executor.record(&calls) }?;
        }
        Ok(Self { replay, calls, session: session.clone() })
    }

    /// Queues the ops again. On a GPU that is one call to the driver.
    pub fn replay(&self) -> Result<()> {
        match &self.replay {
            Some(replay) => replay(),
            None => self.calls.iter().try_for_each(|call| self.session.run(call)),
        }
    }
}

//! The loop that steps the engine.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use tokio::sync::mpsc::{OwnedPermit, Sender, UnboundedSender};
use warpweld_engine::{Engine, Event, Request, RequestId, Result};

use super::{Health, Places};
use crate::metrics::Metrics;

/// A step's events, each with room reserved for it in its reader's channel.
pub type Letters = Vec<(OwnedPermit<Event>, Event)>;

/// One sequence, on its way to the engine.
pub struct Job {
    request: Request,
    reader: Reader,
}

struct Reader {
    events: Sender<Event>,
    _place: Places,
}

impl Job {
    /// `request` must have passed [`Request::check`].
    pub fn new(request: Request, events: Sender<Event>, place: Places) -> Self {
        Self { request, reader: Reader { events, _place: place } }
    }
}

pub struct Driver {
    engine: Engine,
    readers: HashMap<RequestId, Reader>,
    inbox: mpsc::Receiver<Vec<Job>>,
    outbox: UnboundedSender<Letters>,
    health: Arc<Health>,
    metrics: Arc<Metrics>,
}

impl Driver {
    pub fn new(
        engine: Engine,
        inbox: mpsc::Receiver<Vec<Job>>,
        outbox: UnboundedSender<Letters>,
        health: Arc<Health>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self { engine, readers: HashMap::new(), inbox, outbox, health, metrics }
    }

    /// Serves jobs until no more can come or the engine fails. A device's errors are lasting, so
    /// nothing is tried after one.
    pub fn run(mut self) {
        match catch_unwind(AssertUnwindSafe(|| self.serve())) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => self.health.fail(error.to_string()),
            Err(_) => self.health.fail("it panicked".into()),
        }
    }

    fn serve(&mut self) -> Result<()> {
        loop {
            let mut jobs = Vec::new();
            if self.engine.is_idle() {
                let Ok(first) = self.inbox.recv() else { return Ok(()) };
                jobs = first;
            }
            for Job { request, reader } in jobs.into_iter().chain(self.inbox.try_iter().flatten()) {
                self.readers.insert(self.engine.submit(request)?, reader);
            }
            for (id, _) in self.readers.extract_if(|_, reader| reader.events.is_closed()) {
                self.engine.cancel(id);
            }
            self.metrics.set_engine(self.engine.stats());
            let letters = self.step()?;
            self.metrics.set_engine(self.engine.stats());
            // The receiver goes only with the runtime, and so with every reader.
            let _ = self.outbox.send(letters);
        }
    }

    fn step(&mut self) -> Result<Letters> {
        let (mut letters, mut over) = (Letters::new(), Vec::new());
        for event in self.health.timed(|| self.engine.step())? {
            let id = event.id();
            let Some(reader) = self.readers.get(&id) else { continue };
            let permit = reader.events.clone().try_reserve_owned().ok();
            if permit.is_none() || event.is_last() {
                self.readers.remove(&id);
                over.push(id);
            }
            letters.extend(permit.map(|permit| (permit, event)));
        }
        over.into_iter().for_each(|id| self.engine.cancel(id));
        Ok(letters)
    }
}

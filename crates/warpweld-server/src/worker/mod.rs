//! The engine's thread, as the routes see it.

mod health;
mod thread;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::mpsc::{Receiver, channel, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use warpweld_engine::{Engine, Event, Request};

pub use self::health::Health;
use self::thread::{Driver, Job, Letters};
use crate::STACK_BYTES;
use crate::error::{ApiError, Result};
use crate::metrics::Metrics;

/// A request is dropped when this many of its events lie unread: its client has stopped reading,
/// and the connection's buffers are full.
const MOST_UNREAD_EVENTS: usize = 4096;

/// Hands requests to the engine. Dropping it ends the engine's thread, once that is idle.
pub struct Worker {
    jobs: mpsc::Sender<Vec<Job>>,
    /// One permit for each sequence that is being prepared, waits or runs.
    places: Arc<Semaphore>,
    most_places: usize,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
}

/// The right of some sequences to wait and to run.
pub type Places = OwnedSemaphorePermit;

impl Worker {
    /// Starts the engine's thread, which drops `alive` after the engine. Needs a runtime.
    pub fn start(
        engine: Engine,
        queue_length: usize,
        step_timeout: Duration,
        alive: impl Send + 'static,
    ) -> std::io::Result<Self> {
        let most_places = queue_length.saturating_add(engine.capacity().sequences);
        let most_places = most_places.min(Semaphore::MAX_PERMITS);
        let (health, metrics) = (Arc::new(Health::new()), Arc::new(Metrics::new(engine.stats())));
        let (jobs, inbox) = mpsc::channel();
        // Waking a task for each stream would cost the engine's thread a share of every step. So it
        // wakes one, which wakes the rest.
        let (outbox, mut post) = unbounded_channel::<Letters>();
        tokio::spawn(async move {
            while let Some(letters) = post.recv().await {
                letters.into_iter().for_each(|(permit, event)| drop(permit.send(event)));
            }
        });
        tokio::spawn(health.clone().watch_steps(step_timeout));
        let driver = Driver::new(engine, inbox, outbox, health.clone(), metrics.clone());
        std::thread::Builder::new().name("engine".into()).stack_size(STACK_BYTES).spawn(
            move || {
                driver.run();
                drop(alive);
            },
        )?;
        Ok(Self {
            jobs,
            places: Arc::new(Semaphore::new(most_places)),
            most_places,
            health,
            metrics,
        })
    }

    /// Takes places for `count` more sequences, unless the queue is full or the engine has failed.
    pub fn admit(&self, count: usize) -> Result<Places> {
        self.health.check()?;
        self.places.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            let message =
                format!("the server is full, at {} sequences; try again", self.most_places);
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("queue_full")
        })
    }

    /// Queues the sequences of a request that has one place already, and returns the events of
    /// each. Dropping those cancels the sequence.
    pub fn submit(
        &self,
        mut places: Places,
        requests: Vec<Request>,
    ) -> Result<Vec<Receiver<Event>>> {
        let (count, most) = (requests.len(), self.most_places);
        if count > most {
            let reason = format!("{count} choices are more than the server's {most} places");
            return Err(ApiError::invalid("n", reason));
        }
        places.merge(self.admit(count - 1)?);
        let job = |request| {
            let (events, receiver) = channel(MOST_UNREAD_EVENTS);
            let place = places.split(1).expect("each sequence has a place");
            (Job::new(request, events, place), receiver)
        };
        let (jobs, receivers) = requests.into_iter().map(job).unzip();
        // If the thread has failed, the receivers end at once, and their readers ask why.
        let _ = self.jobs.send(jobs);
        Ok(receivers)
    }

    /// Whether no request is being prepared, waits or runs.
    pub fn is_idle(&self) -> bool {
        self.places.available_permits() == self.most_places
    }
}

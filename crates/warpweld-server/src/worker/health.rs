//! Whether the engine works: it has not failed, and is not stuck in a step.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::watch;

use crate::error::{ApiError, Result};

/// How often the steps are looked at within their time limit. Looks are counted, rather than time
/// measured, so that a process that was suspended is not taken for stuck.
const LOOKS: u32 = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
enum State {
    Working,
    /// It passes if the step ends after all.
    Stuck(Duration),
    Failed(String),
}

pub struct Health {
    state: watch::Sender<State>,
    /// Grows at the start and at the end of each step, so it is odd during one.
    step_edges: AtomicU64,
}

impl State {
    fn fault(&self) -> Option<String> {
        match self {
            Self::Working => None,
            Self::Stuck(limit) => {
                Some(format!("the engine is stuck: a step has run for over {limit:?}"))
            }
            Self::Failed(cause) => Some(format!("the engine has failed: {cause}")),
        }
    }
}

impl Health {
    pub(super) fn new() -> Self {
        Self { state: watch::Sender::new(State::Working), step_edges: AtomicU64::new(0) }
    }

    pub fn check(&self) -> Result<()> {
        self.state.borrow().fault().map_or(Ok(()), |fault| Err(unavailable(fault)))
    }

    /// Waits until the engine is failed or stuck.
    pub async fn fault(self: Arc<Self>) -> ApiError {
        let mut states = self.state.subscribe();
        let state = states.wait_for(|state| *state != State::Working).await;
        unavailable(state.ok().and_then(|state| state.fault()).unwrap_or_default())
    }

    /// Tells `listener` of each fault, for ever.
    pub async fn report(self: Arc<Self>, listener: impl Fn(&str)) {
        let mut states = self.state.subscribe();
        while states.changed().await.is_ok() {
            let fault = states.borrow_and_update().fault();
            fault.iter().for_each(|fault| listener(fault));
        }
    }

    pub(super) fn fail(&self, cause: String) {
        self.state.send_replace(State::Failed(cause));
    }

    /// Runs a step where [`watch_steps`](Self::watch_steps) sees it.
    pub(super) fn timed<T>(&self, step: impl FnOnce() -> T) -> T {
        self.step_edges.fetch_add(1, Relaxed);
        let outcome = step();
        self.step_edges.fetch_add(1, Relaxed);
        outcome
    }

    /// Marks the engine as stuck whenever one step has lasted longer than `limit`.
    pub(super) async fn watch_steps(self: Arc<Self>, limit: Duration) {
        let (mut last_edges, mut looks) = (0, 0u32);
        loop {
            tokio::time::sleep(limit / LOOKS).await;
            let edges = self.step_edges.load(Relaxed);
            looks = if edges == last_edges && edges % 2 == 1 { looks.saturating_add(1) } else { 0 };
            last_edges = edges;
            let seen = if looks >= LOOKS { State::Stuck(limit) } else { State::Working };
            self.state.send_if_modified(|state| {
                !matches!(state, State::Failed(_)) && std::mem::replace(state, seen.clone()) != seen
            });
        }
    }
}

fn unavailable(fault: String) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, fault)
}

//! Starting and stopping.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use axum::serve::ListenerExt;
use futures_util::FutureExt;
use futures_util::future::select_all;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::routes::{App, router};
use crate::worker::Worker;
use crate::{STACK_BYTES, Served};

/// The most threads that move bytes, and the most that prepare requests. The other cores are the
/// engine's.
const MOST_THREADS: usize = 4;

/// How long clients have to read their answers once the engine has nothing more to do.
const LAST_CALL_SECONDS: usize = 5;

/// How a server guards itself.
#[derive(Clone)]
pub struct Options {
    /// The key that requests must bear, except for `/health`, `/version` and `/metrics`.
    pub api_key: Option<String>,
    /// The origins of the web pages that may send requests, or `*`.
    pub origins: Vec<String>,
    /// How many sequences may wait, beyond those that can run.
    pub queue_length: usize,
    /// A step that takes longer marks the engine as stuck.
    pub step_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        let step_timeout = Duration::from_secs(120);
        Self { api_key: None, origins: Vec::new(), queue_length: 1024, step_timeout }
    }
}

/// Something that a server's operator should hear of. None holds any part of a request.
#[derive(Clone, Copy, Debug)]
pub enum Notice<'a> {
    /// Requests are being taken.
    Listening(SocketAddr),
    /// The engine has failed or is stuck.
    Fault(&'a str),
    /// A signal came, and no more requests are taken.
    Draining,
}

impl std::fmt::Display for Notice<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Listening(address) => write!(f, "listening on http://{address}"),
            Self::Fault(fault) => write!(f, "error: {fault}"),
            Self::Draining => {
                write!(f, "finishing the open requests; signal again to stop at once")
            }
        }
    }
}

/// Serves until SIGTERM or Ctrl-C, and then until the requests that it has taken are answered. A
/// second signal ends it at once.
pub fn serve(
    served: Served,
    listener: TcpListener,
    options: Options,
    notify: fn(Notice),
) -> io::Result<()> {
    let threads = std::thread::available_parallelism()?.get().min(MOST_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .max_blocking_threads(MOST_THREADS)
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()?;
    let (model, engine) = served.split();
    let (alive, engine_gone) = mpsc::channel::<()>();
    let outcome = runtime.block_on(async {
        let worker = Worker::start(engine, options.queue_length, options.step_timeout, alive)?;
        tokio::spawn(worker.health.clone().report(move |fault| notify(Notice::Fault(fault))));
        listen(Arc::new(App { model, worker }), listener, &options, notify).await
    });
    // The engine should let go of its device before the process ends, but it may be stuck.
    let patience = Duration::from_secs(1);
    runtime.shutdown_timeout(patience);
    let _ = engine_gone.recv_timeout(patience);
    outcome
}

async fn listen(
    app: Arc<App>,
    listener: TcpListener,
    options: &Options,
    notify: fn(Notice),
) -> io::Result<()> {
    let (mut signals, address) = (Signals::new()?, listener.local_addr()?);
    listener.set_nonblocking(true)?;
    // Without it a token waits for the one before to be acknowledged, but still arrives.
    let listener =
        tokio::net::TcpListener::from_std(listener)?.tap_io(|to| drop(to.set_nodelay(true)));
    let (drain, draining) = oneshot::channel::<()>();
    let serving = axum::serve(listener, router(app.clone(), options));
    let serving = tokio::spawn(serving.with_graceful_shutdown(draining.map(drop)).into_future());
    notify(Notice::Listening(address));

    signals.next().await;
    drop(drain);
    notify(Notice::Draining);
    select_all([serving.map(drop).boxed(), signals.next().boxed(), at_rest(&app.worker).boxed()])
        .await;
    Ok(())
}

/// Waits until the engine has had nothing to do for a while, so that a client that neither reads
/// nor leaves cannot keep the server from stopping.
async fn at_rest(worker: &Worker) {
    let mut seconds = 0;
    while seconds < LAST_CALL_SECONDS {
        sleep(Duration::from_secs(1)).await;
        seconds = if worker.is_idle() || worker.health.check().is_err() { seconds + 1 } else { 0 };
    }
}

/// The signals that ask the process to end.
#[cfg(unix)]
struct Signals([tokio::signal::unix::Signal; 2]);

#[cfg(windows)]
struct Signals([tokio::signal::windows::CtrlC; 1]);

impl Signals {
    #[cfg(unix)]
    fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    #[cfg(windows)]
    fn new() -> io::Result<Self> {
        Ok(Self([tokio::signal::windows::ctrl_c()?]))
    }

    async fn next(&mut self) {
        select_all(self.0.iter_mut().map(|signal| signal.recv().boxed())).await;
    }
}

//! Threads that share a list of tasks with their caller.
//!
//! There is no barrier. Threads claim tasks from a counter, and a job ends when its tasks are done,
//! whoever did them. So a thread that has lost its core delays nobody unless it holds a task, and
//! then the caller soon sleeps, which frees a core for it.

use std::any::Any;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use bytemuck::{Pod, Zeroable};
use warpweld_core::{Error, Result, ensure};

use crate::lanes::Lanes;
use crate::memory::Disjoint;

const MOST_THREADS: usize = 1024;
/// How long a waiting thread keeps its core: longer than the gaps between steps.
const SPIN: Duration = Duration::from_micros(30);
/// How long it then offers its core to others before it sleeps: longer than the gaps between tokens.
const YIELD: Duration = Duration::from_micros(500);

/// A thread's own working memory.
#[derive(Default)]
pub struct Scratch(Vec<Aligned>);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(128))]
struct Aligned(Lanes);

impl Scratch {
    /// Slices of these lengths, holding whatever the last task left.
    pub fn take<const N: usize>(&mut self, lengths: [usize; N]) -> [&mut [Lanes]; N] {
        self.0.resize(self.0.len().max(lengths.iter().sum()), Aligned::zeroed());
        let mut rest = bytemuck::cast_slice_mut(&mut self.0);
        lengths.map(|length| rest.split_off_mut(..length).expect("there is room for all"))
    }
}

struct Job<'a> {
    tasks: usize,
    run: &'a (dyn Fn(&mut Scratch, Range<usize>) + Sync),
    caller: Thread,
}

/// What threads poll, on one cache line.
#[derive(Default)]
#[repr(align(128))]
struct Board {
    job: AtomicPtr<Job<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    closed: AtomicBool,
    threads: usize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Board {
    /// Runs tasks until none is left to claim. A claim is a run of neighbours, so that memory is
    /// read in long streams, and runs shrink as the job nears its end, so that threads end together.
    fn work(&self, scratch: &mut Scratch) {
        let share = |left: usize| left.div_ceil(2 * self.threads);
        let claim = |left| (left > 0).then(|| left - share(left));
        while let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, claim) {
            // SAFETY: a job is posted before its tasks, and `Pool::run` neither returns nor posts
            // another until the tasks just claimed are counted as finished, below.
            let job = unsafe { &*self.job.load(Relaxed) };
            let (first, count, caller) = (job.tasks - left, share(left), job.caller.clone());
            let tasks = AssertUnwindSafe(|| (job.run)(scratch, first..first + count));
            if let Err(payload) = panic::catch_unwind(tasks) {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
            }
            if self.unfinished.fetch_sub(count, AcqRel) == count {
                caller.unpark();
            }
        }
    }

    fn serve(&self) {
        let mut scratch = Scratch::default();
        while !self.closed.load(Relaxed) {
            wait_until(|| self.unclaimed.load(Relaxed) > 0 || self.closed.load(Relaxed));
            self.work(&mut scratch);
        }
    }
}

/// Spins, then yields, then sleeps. Whoever makes `ready` true must unpark this thread.
fn wait_until(ready: impl Fn() -> bool) {
    let mut start = None;
    loop {
        for _ in 0..32 {
            if ready() {
                return;
            }
            hint::spin_loop();
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < SPIN => {}
            waited if waited < YIELD => thread::yield_now(),
            _ => {
                thread::park();
                start = None;
            }
        }
    }
}

/// The calling thread and its helpers.
pub struct Pool {
    board: Arc<Board>,
    helpers: Vec<JoinHandle<()>>,
    scratch: Scratch,
}

impl Pool {
    pub fn new(threads: usize) -> Result<Self> {
        ensure!(threads <= MOST_THREADS, "threads", "the limit is {MOST_THREADS}, not {threads}");
        let board = Arc::new(Board { threads, ..Board::default() });
        let mut pool = Self { board, helpers: Vec::new(), scratch: Scratch::default() };
        for index in 1..threads {
            let board = pool.board.clone();
            let builder = thread::Builder::new().name(format!("warpweld-{index}"));
            pool.helpers.push(builder.spawn(move || board.serve()).map_err(|error| {
                Error::Device(format!("cannot start {threads} threads: {error}; try fewer"))
            })?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.board.threads
    }

    /// Calls `task` once with each index below `tasks`. A task's panic continues in the caller.
    pub fn for_each(&mut self, tasks: usize, task: impl Fn(&mut Scratch, usize) + Sync) {
        self.run(tasks, &|scratch, indices| indices.for_each(|index| task(scratch, index)));
    }

    /// Calls `task` once with each whole chunk of `items`, and its index.
    pub fn for_chunks<T: Send>(
        &mut self,
        items: &mut [T],
        length: usize,
        task: impl Fn(&mut Scratch, usize, &mut [T]) + Sync,
    ) {
        let (tasks, items) = (items.len().checked_div(length).unwrap_or(0), Disjoint::new(items));
        self.for_each(tasks, |scratch, index| {
            // SAFETY: each index comes once, and chunks do not overlap.
            task(scratch, index, unsafe { items.part(index * length..(index + 1) * length) });
        });
    }

    fn run(&mut self, tasks: usize, run: &(dyn Fn(&mut Scratch, Range<usize>) + Sync)) {
        if tasks <= 1 || self.helpers.is_empty() {
            return run(&mut self.scratch, 0..tasks);
        }
        let (board, job) = (&self.board, Job { tasks, run, caller: thread::current() });
        board.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        board.unfinished.store(tasks, Relaxed);
        board.unclaimed.store(tasks, Release);
        // Unparking a thread that is awake makes no system call.
        self.helpers.iter().take(tasks - 1).for_each(|helper| helper.thread().unpark());
        board.work(&mut self.scratch);
        wait_until(|| board.unfinished.load(Acquire) == 0);
        let payload = board.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(payload) = payload {
            panic::resume_unwind(payload);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, Relaxed);
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
        for helper in self.helpers.drain(..) {
            helper.join().expect("a helper catches its tasks' panics");
        }
    }
}

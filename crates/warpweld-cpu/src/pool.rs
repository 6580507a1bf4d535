//! Threads that share a list of tasks with their caller.
//!
//! Each thread has a *share* of a job: a run of neighbouring tasks, so that it reads memory in one
//! long stream. It claims them on a cache line of its own, and then helps with the others' shares.
//!
//! There is no barrier: a job ends when its tasks are done, whoever did them. So a thread that has
//! lost its core delays nobody unless it holds a task, and then the rest soon sleep, which frees a
//! core for it.
//!
//! Tasks are numbered on from one job to the next. Nothing has to be reset between jobs, and a
//! thread that wakes up late finds the tasks that it knows of already claimed.

use std::any::Any;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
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

/// Runs some of a job's tasks.
type Job<'a> = &'a (dyn Fn(&mut Scratch, Range<usize>) + Sync);

/// Keeps a value on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Line<T>(T);

/// What the caller writes, and helpers poll.
#[derive(Default)]
struct Notice {
    job: AtomicPtr<Job<'static>>,
    /// The numbers of the job's tasks. The end is written last.
    start: AtomicU64,
    end: AtomicU64,
    closed: AtomicBool,
}

#[derive(Default)]
struct Board {
    notice: Line<Notice>,
    /// For each thread's share, the number after the last task that was claimed.
    claimed: Vec<Line<AtomicU64>>,
    finished: Line<AtomicU64>,
    sleepers: AtomicUsize,
    bed: Mutex<()>,
    alarm: Condvar,
    panic: Line<Mutex<Option<Box<dyn Any + Send>>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Board {
    /// Claims a quarter of what is left of a share, so that threads end together.
    fn claim(&self, tasks: &Range<u64>, owner: usize) -> Option<Range<u64>> {
        let (count, threads) = (tasks.end - tasks.start, self.claimed.len() as u64);
        let [start, end] =
            [owner, owner + 1].map(|owner| tasks.start + (count * owner as u64).div_ceil(threads));
        let next = |claimed: u64| {
            let first = claimed.max(start);
            (first < end).then(|| first..first + (end - first).div_ceil(4))
        };
        let advance = |claimed| next(claimed).map(|run| run.end);
        next(self.claimed[owner].0.fetch_update(Relaxed, Relaxed, advance).ok()?)
    }

    /// Runs `tasks` until none is left to claim, starting with the share of thread `me`.
    fn work(&self, me: usize, tasks: Range<u64>, scratch: &mut Scratch) {
        for owner in (me..self.claimed.len()).chain(0..me) {
            let mut count = 0;
            while let Some(run) = self.claim(&tasks, owner) {
                // SAFETY: a job is posted before its tasks, and `Pool::run` neither returns nor
                // posts another until the tasks just claimed are counted as finished, below.
                let job = unsafe { *self.notice.0.job.load(Relaxed) };
                let [first, end] = [run.start, run.end].map(|task| (task - tasks.start) as usize);
                if let Err(payload) =
                    panic::catch_unwind(AssertUnwindSafe(|| job(scratch, first..end)))
                {
                    *lock(&self.panic.0) = Some(payload);
                }
                count += run.end - run.start;
            }
            if count > 0 && self.finished.0.fetch_add(count, SeqCst) + count == tasks.end {
                self.wake();
            }
        }
    }

    fn serve(&self, me: usize) {
        let (notice, mut scratch, mut end) = (&self.notice.0, Scratch::default(), 0);
        while !notice.closed.load(Relaxed) {
            self.wait_until(|| notice.end.load(SeqCst) > end || notice.closed.load(SeqCst));
            end = notice.end.load(SeqCst);
            // The start is a later job's only if this one is over.
            self.work(me, notice.start.load(Relaxed).min(end)..end, &mut scratch);
        }
    }

    /// Spins, then yields, then sleeps. Whoever makes `ready` true must then call `wake`.
    fn wait_until(&self, ready: impl Fn() -> bool) {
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
                _ => break,
            }
        }
        self.sleepers.fetch_add(1, SeqCst);
        drop(self.alarm.wait_while(lock(&self.bed), |()| !ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.bed));
            self.alarm.notify_all();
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
        let claimed = (0..threads).map(|_| Line::default()).collect();
        let board = Arc::new(Board { claimed, ..Board::default() });
        let mut pool = Self { board, helpers: Vec::new(), scratch: Scratch::default() };
        for index in 1..threads {
            let board = pool.board.clone();
            let builder = thread::Builder::new().name(format!("warpweld-{index}"));
            pool.helpers.push(builder.spawn(move || board.serve(index)).map_err(|error| {
                Error::Device(format!("cannot start {threads} threads: {error}; try fewer"))
            })?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.board.claimed.len()
    }

    /// The thread whose share of so many `tasks` holds `task`.
    pub fn owner(&self, task: usize, tasks: usize) -> usize {
        task * self.threads() / tasks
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

    fn run(&mut self, tasks: usize, job: Job) {
        if tasks <= 1 || self.helpers.is_empty() {
            return job(&mut self.scratch, 0..tasks);
        }
        let (board, notice) = (&self.board, &self.board.notice.0);
        let start = notice.end.load(Relaxed);
        let end = start + tasks as u64;
        notice.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        notice.start.store(start, Relaxed);
        notice.end.store(end, SeqCst);
        board.wake();
        board.work(0, start..end, &mut self.scratch);
        board.wait_until(|| board.finished.0.load(SeqCst) == end);
        let payload = lock(&board.panic.0).take();
        if let Some(payload) = payload {
            panic::resume_unwind(payload);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.notice.0.closed.store(true, SeqCst);
        self.board.wake();
        for helper in self.helpers.drain(..) {
            helper.join().expect("a helper catches its tasks' panics");
        }
    }
}

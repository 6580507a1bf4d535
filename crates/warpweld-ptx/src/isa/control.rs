//! Branches and loops.
//!
//! The simulator runs a warp's lanes in step. Where they disagree it runs one side with the other lanes
//! masked off, and they meet again where the branch or loop ends.

use std::fmt;

use super::variable::Var;
use crate::builder::{self, emit, emit_guarded, region};
use crate::instruction::{Register, arguments, symbol};
use crate::sim::{FaultKind, Problem, Warp};
use crate::value::Val;

#[derive(Clone, Copy)]
struct Label(usize);

impl Label {
    fn new() -> Self {
        builder::with(|builder| {
            builder.program.labels.push(usize::MAX);
            Self(builder.program.labels.len() - 1)
        })
    }

    /// Puts the label here. A warp that reaches it, by a jump or not, does `meaning`.
    fn place(self, meaning: impl Fn(&mut Warp) + Send + Sync + 'static) {
        let here = position();
        builder::with(|builder| builder.program.labels[self.0] = here);
        step(format!("{self}:"), meaning);
    }

    /// A jump here, which the lanes where `guard` holds take. All the active lanes do `meaning`.
    fn branch(self, guard: Option<Register>, meaning: impl Fn(&mut Warp) + Send + Sync + 'static) {
        let meaning = move |warp: &mut Warp| {
            meaning(warp);
            Ok(())
        };
        emit_guarded(guard, "bra".into(), arguments![symbol(self)], Box::new(meaning));
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "$L{}", self.0)
    }
}

fn position() -> usize {
    builder::with(|builder| builder.program.instructions.len())
}

fn step(text: impl Into<String>, meaning: impl Fn(&mut Warp) + Send + Sync + 'static) {
    emit(text, arguments![], move |warp| {
        meaning(warp);
        Ok(())
    });
}

/// Remembers the active lanes until the matching [`reconverge`].
fn diverge(warp: &mut Warp) {
    warp.state.enclosing_lanes.push(warp.state.active);
}

fn reconverge(warp: &mut Warp) {
    warp.state.active = warp.state.enclosing_lanes.pop().expect("branches nest");
}

/// Runs `body` in the threads where `condition` holds.
pub fn when(condition: impl Into<Val<bool>>, body: impl FnOnce()) {
    let condition = condition.into();
    match condition.constant() {
        Some(true) => region(body),
        Some(false) => {}
        None => {
            let end = Label::new();
            skip_unless(condition, end);
            region(body);
            end.place(reconverge);
        }
    }
}

/// Runs `yes` in the threads where `condition` holds, and `no` in the others.
pub fn if_else(condition: impl Into<Val<bool>>, yes: impl FnOnce(), no: impl FnOnce()) {
    let condition = condition.into();
    match condition.constant() {
        Some(true) => region(yes),
        Some(false) => region(no),
        None => {
            let (otherwise, end) = (Label::new(), Label::new());
            skip_unless(condition, otherwise);
            region(yes);
            // The lanes that wait for the other side run it before these go on.
            end.branch(None, |_| {});
            otherwise.place(move |warp| {
                let entered = warp.state.enclosing_lanes.last().expect("inside a branch");
                warp.continue_with(entered & !warp.state.active, end.0);
            });
            region(no);
            end.place(reconverge);
        }
    }
}

fn skip_unless(condition: Val<bool>, label: Label) {
    let skip = (!condition).register();
    label.branch(Some(skip), move |warp| {
        diverge(warp);
        warp.continue_with(warp.state.active & !warp.mask(skip), label.0);
    });
}

/// Runs `body` once, and again for as long as it returns true.
pub fn do_while(body: impl FnOnce() -> Val<bool>) {
    repeat(Unrolling::Allowed, body);
}

#[derive(PartialEq)]
enum Unrolling {
    Allowed,
    Forbidden,
}

fn repeat(unrolling: Unrolling, body: impl FnOnce() -> Val<bool>) {
    let top = Label::new();
    step("", diverge);
    let start = position();
    top.place(|_| {});
    if unrolling == Unrolling::Forbidden {
        step(".pragma \"nounroll\"", |_| {});
    }
    region(|| {
        let again = body().register();
        top.branch(Some(again), move |warp| warp.repeat_with(warp.mask(again), top.0));
    });
    let end = position();
    builder::with(|builder| builder.program.loops.push(start..end));
    step("", reconverge);
}

/// Runs `body` for as long as `condition` holds, which is traced twice: before the loop and at its end.
pub fn repeat_while(mut condition: impl FnMut() -> Val<bool>, body: impl FnOnce()) {
    when(condition(), || {
        do_while(|| {
            body();
            condition()
        });
    });
}

/// Runs `body` for `start`, `start + step` and so on, below `end`. The driver's compiler may unroll it.
pub fn for_range(
    start: impl Into<Val<u32>>,
    end: impl Into<Val<u32>>,
    step: impl Into<Val<u32>>,
    body: impl FnOnce(Val<u32>),
) {
    count(Unrolling::Allowed, [start.into(), end.into(), step.into()], body);
}

/// A [`for_range`] that the driver's compiler may not unroll.
pub fn for_range_rolled(
    start: impl Into<Val<u32>>,
    end: impl Into<Val<u32>>,
    step: impl Into<Val<u32>>,
    body: impl FnOnce(Val<u32>),
) {
    count(Unrolling::Forbidden, [start.into(), end.into(), step.into()], body);
}

fn count(unrolling: Unrolling, [start, end, step]: [Val<u32>; 3], body: impl FnOnce(Val<u32>)) {
    when(start.lt(end), || {
        let counter = Var::<u32>::new(start);
        repeat(unrolling, || {
            let index = counter.get();
            body(index);
            counter.set(index + step);
            counter.get().lt(end)
        });
    });
}

/// Ends the launch with an error.
#[track_caller]
pub fn trap() {
    emit("trap", arguments![], |warp| {
        Err(Problem::new(FaultKind::Trap, warp.first_lane(), "the kernel gave up"))
    });
}

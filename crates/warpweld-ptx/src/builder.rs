//! The kernel that this thread is building. Keeping it here lets values be `Copy` and free of lifetimes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::panic::Location;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::instruction::{Argument, Instruction, Meaning, Register};
use crate::kernel::Entry;
use crate::sim::{Outcome, Warp};
use crate::target::{Feature, IsaVersion, Target};
use crate::types::Class;

/// What tracing a kernel's closure leaves behind.
pub(crate) struct Program {
    pub entry: Entry,
    pub isa: IsaVersion,
    pub shared_bytes: u32,
    pub instructions: Vec<Instruction>,
    /// The class of each register, by id.
    pub registers: Vec<Class>,
    /// Registers that asynchronous instructions go on using after they are issued.
    pub pinned: Vec<Register>,
    /// The instruction that each label stands for.
    pub labels: Vec<usize>,
    /// The instructions of each loop, inner loops first.
    pub loops: Vec<Range<usize>>,
    /// The source lines that emitted instructions.
    pub sites: Vec<&'static Location<'static>>,
}

pub(crate) struct Builder {
    pub program: Program,
    /// How many registers there were at the last `wgmma.fence`.
    pub fenced_registers: u32,
    open_regions: Vec<u32>,
    /// The source line that instructions are credited to, if not the one that emits them.
    credited: Option<&'static Location<'static>>,
    site_indices: HashMap<&'static Location<'static>, u16>,
}

thread_local! {
    static BUILDER: RefCell<Option<Builder>> = const { RefCell::new(None) };
}

/// Runs `body` and collects what it emits.
pub(crate) fn trace(entry: Entry, body: impl FnOnce()) -> Program {
    /// Puts back the builder of an enclosing build, even after a panic.
    struct Enclosing(Option<Builder>);
    impl Drop for Enclosing {
        fn drop(&mut self) {
            BUILDER.set(self.0.take());
        }
    }

    let program = Program {
        isa: entry.target.oldest_isa(),
        entry,
        shared_bytes: 0,
        instructions: Vec::new(),
        registers: Vec::new(),
        pinned: Vec::new(),
        labels: Vec::new(),
        loops: Vec::new(),
        sites: Vec::new(),
    };
    let builder = Builder {
        program,
        fenced_registers: 0,
        open_regions: Vec::new(),
        credited: None,
        site_indices: HashMap::new(),
    };
    let _enclosing = Enclosing(BUILDER.replace(Some(builder)));
    region(body);
    BUILDER.take().expect("the builder was installed above").program
}

pub(crate) fn with<R>(action: impl FnOnce(&mut Builder) -> R) -> R {
    BUILDER.with_borrow_mut(|builder| {
        action(builder.as_mut().expect("kernel code can only run inside `Kernel::build`"))
    })
}

/// Runs `body` as a branch or a loop body: the registers that it makes are unusable afterwards.
pub(crate) fn region<R>(body: impl FnOnce() -> R) -> R {
    static REGIONS: AtomicU32 = AtomicU32::new(0);
    with(|builder| builder.open_regions.push(REGIONS.fetch_add(1, Ordering::Relaxed)));
    let result = body();
    with(|builder| builder.open_regions.pop());
    result
}

/// Credits what `body` emits to the caller's source line, which `#[track_caller]` cannot carry into a closure.
#[track_caller]
pub(crate) fn on_behalf_of_caller(body: impl FnOnce()) {
    let caller = Location::caller();
    let enclosing = with(|builder| builder.credited.replace(caller));
    body();
    with(|builder| builder.credited = enclosing);
}

pub(crate) fn new_register(class: Class) -> Register {
    with(|builder| {
        let id = builder.program.registers.len() as u32;
        builder.program.registers.push(class);
        let region = *builder.open_regions.last().expect("the kernel is a region");
        Register { id, class, region }
    })
}

/// Appends an instruction: its printed form, then its simulated meaning.
#[track_caller]
pub(crate) fn emit(
    opcode: impl Into<String>,
    arguments: Vec<Argument>,
    meaning: impl Fn(&mut Warp) -> Outcome + Send + Sync + 'static,
) {
    emit_guarded(None, opcode.into(), arguments, Box::new(meaning));
}

/// Appends an instruction that only the lanes where `guard` holds execute.
#[track_caller]
pub(crate) fn emit_guarded(
    guard: Option<Register>,
    opcode: String,
    arguments: Vec<Argument>,
    meaning: Meaning,
) {
    let caller = Location::caller();
    let in_scope = with(|Builder { program, open_regions, site_indices, credited, .. }| {
        let caller = credited.unwrap_or(caller);
        let site = *site_indices.entry(caller).or_insert_with(|| {
            program.sites.push(caller);
            u16::try_from(program.sites.len() - 1).expect("a kernel of under 65,536 source lines")
        });
        let instruction = Instruction { guard, opcode, arguments, meaning, site };
        let in_scope = instruction.registers().all(|used| open_regions.contains(&used.region));
        program.instructions.push(instruction);
        in_scope
    });
    assert!(
        in_scope,
        "a value is used outside the branch, loop or kernel that made it: use a `Var`"
    );
}

/// Refuses an instruction that the target lacks.
#[track_caller]
pub(crate) fn require(feature: Feature, instruction: &str) {
    let target = target();
    assert!(target.has(feature), "{target} has no `{instruction}` instruction");
}

/// Raises the kernel's PTX version for an instruction that is newer than its target.
pub(crate) fn require_isa(version: IsaVersion) {
    with(|builder| builder.program.isa = builder.program.isa.max(version));
}

/// The target of the kernel being built.
pub fn target() -> Target {
    with(|builder| builder.program.entry.target)
}

/// The threads in each block of the kernel being built.
pub fn block_threads() -> u32 {
    with(|builder| builder.program.entry.threads)
}

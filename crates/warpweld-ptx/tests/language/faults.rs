//! Planted faults. Each kernel is built twice: the simulator must catch the faulty one and pass its mended
//! twin, whatever the seed.

use warpweld_ptx::prelude::*;
use warpweld_ptx::sim::FaultKind::{self, *};
use warpweld_ptx::sim::{Error, Fault, Launch, RaceChecks, Settings, Simulator};

use crate::rig::upload;

/// 1,024 zeroed words.
type Data = Ptr<Global, u32>;

/// The fault that `launches` meets when it is told not to be mended.
#[track_caller]
fn caught(
    kind: FaultKind,
    launches: impl Fn(&mut dyn FnMut(u32, u32, Launch, &dyn Fn(Data)), bool),
) -> Fault {
    let run = |seed, mended| {
        let mut gpu =
            Simulator::new(Settings { seed, race_checks: RaceChecks::All, ..Settings::default() });
        let data: Address<u32> = upload(&mut gpu, &[0u32; 1024]);
        let mut outcome = Ok(());
        let mut launch = |blocks, threads, launch, body: &dyn Fn(Data)| {
            let kernel = Kernel::build(Entry::new("planted", Target::Sm90a, threads), body);
            if outcome.is_ok() {
                outcome = gpu.launch(&kernel, [blocks, 1, 1], &data.to_bytes(), launch);
            }
        };
        launches(&mut launch, mended);
        outcome
    };
    let faults = (0..8).map(|seed| {
        run(seed, true)
            .unwrap_or_else(|error| panic!("the mended kernel fails with seed {seed}: {error}"));
        match run(seed, false) {
            Err(Error::Fault(fault)) if fault.kind == kind => *fault,
            other => panic!("seed {seed} gives {other:?}, not {kind:?}"),
        }
    });
    let fault = faults.reduce(|first, _| first).unwrap();
    assert_eq!(fault.source_line.file(), file!(), "{fault}");
    fault
}

#[track_caller]
fn caught_in_grid(kind: FaultKind, blocks: u32, threads: u32, body: impl Fn(Data, bool)) -> Fault {
    caught(kind, |launch, mended| {
        launch(blocks, threads, Launch::default(), &|data| body(data, mended))
    })
}

#[track_caller]
fn caught_in_block(kind: FaultKind, threads: u32, body: impl Fn(Data, bool)) -> Fault {
    caught_in_grid(kind, 1, threads, body)
}

fn only_if(mended: bool, mend: impl FnOnce()) {
    if mended {
        mend();
    }
}

/// 1,024 bytes of shared memory, and two mbarriers that are ready for use.
fn slot_and_barriers(arrivals: [u32; 2]) -> (Ptr<Shared, u32>, [Ptr<Shared, Mbarrier>; 2]) {
    let mut shared = SharedMemory::new();
    let slot = shared.allocate(256);
    let barriers = arrivals.map(|arrivals| {
        let barrier = shared.allocate::<Mbarrier>(1);
        when(thread_index().eq(0), || barrier.init(arrivals));
        barrier
    });
    fence_mbarrier_init();
    sync_block();
    (slot, barriers)
}

fn fetch(slot: Ptr<Shared, u32>, data: Data, full: Ptr<Shared, Mbarrier>) {
    when(lane_index().eq(0), || {
        full.arrive_expect_bytes(1024);
        bulk_copy(slot, data, 1024, full, Eviction::Normal);
    });
}

#[test]
fn a_global_access_out_of_bounds() {
    let fault = caught_in_block(OutOfBounds, 64, |data, mended| {
        (data + thread_index() + if mended { 960 } else { 961 }).store(1);
    });
    let message = fault.to_string();
    assert!(message.contains("in planted, block [0, 0, 0], thread 63"), "{message}");
    assert!(message.contains("offset 4096 of an allocation of 4096 bytes"), "{message}");
}

#[test]
fn a_shared_access_out_of_bounds() {
    caught_in_block(OutOfBounds, 32, |_, mended| {
        (SharedMemory::new().allocate::<u32>(32) + (lane_index() - u32::from(!mended))).load();
    });
}

#[test]
fn a_misaligned_vector() {
    caught_in_block(Misaligned, 32, |data, mended| {
        _ = (data + if mended { 4 } else { 2 }).load_n::<4>()
    });
}

#[test]
fn a_missing_block_barrier() {
    let fault = caught_in_block(SharedRace, 64, |_, mended| {
        let shared = SharedMemory::new().allocate::<u16>(64);
        (shared + thread_index()).store(1);
        only_if(mended, sync_block);
        (shared + (63 - thread_index())).load();
    });
    assert!(fault.detail.contains("by thread") && fault.detail.contains(file!()), "{fault}");
}

#[test]
fn scratch_overwritten_while_others_read_it() {
    caught_in_block(SharedRace, 256, |_, mended| {
        let shared = SharedMemory::new().allocate::<u32>(1);
        for_range(0, 2, 1, |turn| {
            shared.store_if(thread_index().eq(0), turn);
            sync_block();
            shared.load();
            sync_warp();
            only_if(mended, sync_block);
        });
    });
}

#[test]
fn a_missing_warp_barrier() {
    caught_in_block(SharedRace, 32, |_, mended| {
        let shared = SharedMemory::new().allocate::<u32>(32);
        (shared + lane_index()).store(1);
        only_if(mended, sync_warp);
        (shared + (lane_index() ^ 1)).load();
    });
}

#[test]
fn an_mbarrier_used_before_it_is_ready() {
    caught_in_block(SharedRace, 32, |_, mended| {
        let barrier = SharedMemory::new().allocate::<Mbarrier>(1);
        when(lane_index().eq(0), || barrier.init(1));
        only_if(mended, sync_block);
        when(lane_index().eq(1), || barrier.arrive());
    });
}

#[test]
fn a_copy_read_before_its_wait() {
    let fault = caught_in_block(SharedRace, 32, |data, mended| {
        let mine = SharedMemory::new().allocate::<u32>(128) + lane_index() * 4;
        copy_async(mine, data);
        commit_copies();
        wait_copies(u32::from(!mended));
        mine.load();
    });
    assert!(fault.detail.contains("asynchronous copy"), "{fault}");
}

#[test]
fn a_bulk_copy_awaited_with_the_wrong_parity() {
    caught_in_block(SharedRace, 32, |data, mended| {
        let (slot, [full, _]) = slot_and_barriers([1, 1]);
        fetch(slot, data, full);
        full.wait(u32::from(!mended));
        slot.load();
    });
}

#[test]
fn a_slot_released_by_one_lane_while_others_read_it() {
    caught_in_block(SharedRace, 64, |data, mended| {
        let (slot, [full, empty]) = slot_and_barriers([1, 1]);
        let produce = |turn: Val<u32>| {
            empty.wait((turn + 1) % 2);
            fetch(slot, data, full);
        };
        let consume = |turn: Val<u32>| {
            full.wait(turn % 2);
            (slot + lane_index()).load();
            only_if(mended, sync_warp);
            when(lane_index().eq(0), || empty.arrive());
        };
        if_else(warp_index().eq(0), || for_range(0, 3, 1, produce), || for_range(0, 3, 1, consume));
    });
}

#[test]
fn a_bulk_copy_left_in_flight() {
    let kernel = Kernel::build(Entry::new("planted", Target::Sm90a, 32), |data| {
        let (slot, [full, _]) = slot_and_barriers([1, 1]);
        fetch(slot, data, full);
    });
    let mut gpu = Simulator::new(Settings::default());
    let data = gpu.allocate(1024).unwrap();
    let error = gpu.launch(&kernel, [1, 1, 1], &data.to_bytes(), Launch::default()).unwrap_err();
    assert!(error.to_string().contains("bulk copy in flight"), "{error}");
}

#[test]
fn an_mbarrier_that_expects_no_bytes() {
    caught_in_block(Misuse, 32, |data, mended| {
        let (slot, [full, _]) = slot_and_barriers([1, 1]);
        when(lane_index().eq(0), || {
            bulk_copy(slot, data, 64, full, Eviction::Normal);
            full.arrive_expect_bytes(if mended { 64 } else { 0 });
        });
        full.wait(0);
    });
}

#[test]
fn a_bulk_copy_over_unfenced_stores() {
    caught_in_block(MissingProxyFence, 32, |data, mended| {
        let (slot, [full, _]) = slot_and_barriers([1, 1]);
        (slot + lane_index()).store(0);
        sync_warp();
        when(lane_index().eq(0) & mended, fence_proxy_async);
        fetch(slot, data, full);
        full.wait(0);
    });
}

/// A tile of eight rows that the warpgroup has written, and sums for it.
fn written_tile(fenced: bool) -> (Ptr<Shared, u32>, [Var<f32>; 4]) {
    let tile = SharedMemory::new().allocate_aligned::<u32>(256, 1024);
    (tile + thread_index() * 2).store_n([Val::from(0); 2]);
    only_if(fenced, fence_proxy_async);
    sync_block();
    (tile, Var::array(0.0))
}

fn multiply(sums: [Var<f32>; 4], a: Val<u32>, tile: Ptr<Shared, u32>) {
    let a = [a.bitcast(); 4];
    wgmma_fence();
    wgmma(&sums, a, SwizzledTile::new(tile.cast()), true);
    wgmma_commit();
}

#[test]
fn a_wgmma_of_unfenced_stores() {
    caught_in_block(MissingProxyFence, 128, |data, mended| {
        let (tile, sums) = written_tile(mended);
        multiply(sums, data.load(), tile);
        wgmma_wait(0);
    });
}

#[test]
fn a_tile_overwritten_under_a_wgmma() {
    caught_in_block(SharedRace, 128, |data, mended| {
        let (tile, sums) = written_tile(true);
        multiply(sums, data.load(), tile);
        only_if(mended, || wgmma_wait(0));
        sync_block();
        when(thread_index().eq(0), || {
            tile.store(1);
            fence_proxy_async();
        });
        wgmma_wait(0);
    });
}

#[test]
fn registers_replaced_under_a_wgmma() {
    caught_in_block(Misuse, 128, |_, mended| {
        let (tile, sums) = written_tile(true);
        for_range(0, 2, 1, |turn| {
            multiply(sums, turn, tile);
            wgmma_wait(u32::from(!mended));
        });
    });
}

/// Each block writes a row, meets the others at `counter`, and reads its neighbour's row.
fn exchange_rows(data: Data, arrive: impl FnOnce(Data), poll: impl FnOnce(Data) -> Val<u32>) {
    let (block, rows) = (block_index(Axis::X), data + 4);
    (rows + block * 64 + thread_index()).store(block);
    sync_block();
    when(thread_index().eq(0), || {
        arrive(data);
        do_while(|| poll(data).lt(grid_blocks(Axis::X)));
    });
    sync_block();
    (rows + (block ^ 1) * 64 + thread_index()).load();
}

#[test]
fn a_missing_release_between_blocks() {
    let fault = caught_in_grid(GlobalRace, 4, 64, |data, mended| {
        let arrive = |counter: Data| {
            if mended { counter.release(Scope::Gpu) } else { counter }.reduce_add(1)
        };
        exchange_rows(data, arrive, |counter| counter.acquire(Scope::Gpu).load());
    });
    assert!(fault.detail.contains("another block"), "{fault}");
}

#[test]
fn a_missing_acquire_between_blocks() {
    caught_in_grid(GlobalRace, 4, 64, |data, mended| {
        let poll = |counter: Data| {
            let arrived = counter.relaxed(Scope::Gpu).load();
            only_if(mended, || fence(Scope::Gpu));
            arrived
        };
        exchange_rows(data, |counter| counter.release(Scope::Gpu).reduce_add(1), poll);
    });
}

#[test]
fn a_fence_of_too_narrow_a_scope() {
    caught_in_grid(GlobalRace, 4, 64, |data, mended| {
        let arrive = |counter: Data| {
            fence(if mended { Scope::Gpu } else { Scope::Block });
            counter.reduce_add(1);
        };
        exchange_rows(data, arrive, |counter| counter.acquire(Scope::Gpu).load());
    });
}

#[test]
fn polling_with_plain_accesses() {
    caught_in_grid(GlobalRace, 2, 32, |data, mended| {
        let mine = if mended { data.relaxed(Scope::Gpu) } else { data } + lane_index();
        if_else(block_index(Axis::X).eq(0), || do_while(|| mine.load().eq(0)), || mine.store(1));
    });
}

const DEPENDENT: Launch = Launch { dependent: true, cooperative: false };

#[test]
fn a_read_before_the_dependent_launch_wait() {
    let fault = caught(LaunchRace, |launch, mended| {
        let (weights, activations) = (0, 32);
        launch(1, 32, Launch::default(), &|data| (data + weights + lane_index()).store(1));
        launch(1, 32, Launch::default(), &|data| {
            launch_dependents();
            (data + activations + lane_index()).store(2);
        });
        launch(2, 32, DEPENDENT, &|data| {
            (data.read_only() + weights).load();
            only_if(mended, wait_for_previous_launch);
            (data + activations).load();
            wait_for_previous_launch();
        });
    });
    assert!(fault.detail.contains("earlier launch of planted"), "{fault}");
}

#[test]
fn a_write_before_the_dependent_launch_wait() {
    caught(LaunchRace, |launch, mended| {
        launch(1, 32, Launch::default(), &|data| _ = data.load());
        launch(1, 32, DEPENDENT, &|data| {
            only_if(mended, wait_for_previous_launch);
            (data + lane_index()).store(1);
        });
    });
}

#[test]
fn a_read_only_load_of_what_an_overlapping_launch_writes() {
    caught(GlobalRace, |launch, mended| {
        launch(1, 32, Launch::default(), &|data| (data + lane_index()).store(1));
        launch(1, 32, DEPENDENT, &|data| {
            wait_for_previous_launch();
            if mended { data } else { data.read_only() }.load();
        });
    });
}

#[test]
fn a_barrier_that_half_a_warp_reaches() {
    caught_in_block(Divergence, 64, |_, mended| {
        when(thread_index().lt(48) | mended, || sync_block())
    });
}

#[test]
fn a_barrier_that_one_warp_skips() {
    caught_in_block(Divergence, 64, |_, mended| {
        when(thread_index().lt(32) | mended, || sync_block())
    });
}

#[test]
fn a_shuffle_in_a_divergent_branch() {
    caught_in_block(Divergence, 32, |_, mended| {
        when(lane_index().lt(16) | mended, || _ = lane_index().shuffle_xor(1))
    });
}

#[test]
fn a_deadlock_at_two_barriers() {
    caught_in_block(Deadlock, 64, |_, mended| {
        Barrier::new(warp_index() * u32::from(!mended), 64).sync()
    });
}

#[test]
fn a_deadlock_at_an_mbarrier() {
    caught_in_block(Deadlock, 64, |_, mended| {
        let (_, [barrier, _]) = slot_and_barriers([if mended { 64 } else { 65 }, 1]);
        barrier.arrive();
        barrier.wait(0);
    });
}

#[test]
fn a_spin_on_blocks_that_are_not_resident() {
    caught(Deadlock, |launch, mended| {
        launch(if mended { 4 } else { 6 }, 64, Launch::default(), &|data| {
            let arrive = |counter: Data| counter.release(Scope::Gpu).reduce_add(1);
            exchange_rows(data, arrive, |counter| counter.acquire(Scope::Gpu).load());
        });
    });
}

#[test]
fn a_bounded_spin_that_gives_up() {
    caught_in_block(Trap, 32, |data, mended| {
        let deadline = global_timer_ns() + 1000;
        let missing = || data.relaxed(Scope::Gpu).load().ne(u32::from(!mended));
        repeat_while(missing, || when(global_timer_ns().gt(deadline), || trap()));
    });
}

//! Moving data between lanes, warps, blocks and memories.

use warpweld_ptx::prelude::*;

fn counting(len: u32) -> Vec<u32> {
    (0..len).collect()
}

on_targets! {
    fn indices_cover_the_grid(rig) {
        let found: Vec<u32> = rig.run_grid([3, 2, 5], 64, &[0u32], 30 * 64, |_, output| {
            let block = [Axis::Z, Axis::Y, Axis::X]
                .into_iter()
                .fold(Val::from(0), |outer, axis| outer * grid_blocks(axis) + block_index(axis));
            (output + block * 64 + thread_index()).store(block * 64 + warp_index() * WARP_LANES + lane_index());
        });
        assert_eq!(found, counting(30 * 64));
    }

    fn shuffles_and_votes(rig) {
        let lanes: Vec<_> = (0..32u32).map(|lane| [lane]).collect();
        rig.agree(
            &lanes,
            |[lane]| [
                lane.shuffle_xor(5), lane.shuffle(31 - lane), lane.shuffle_within(6, 4),
                ((lane.cast::<u64>() << 31).shuffle_xor(1) >> 31).cast(), lane.cast::<f16>().shuffle(9).cast(),
                ballot(lane.lt(3)), vote_all(lane.lt(31)).cast(), vote_any(lane.eq(31)).cast(),
            ],
            |[lane]| [lane ^ 5, 31 - lane, lane / 4 * 4 + 2, lane ^ 1, 9, 7, 0, 1],
        );
    }

    fn loads_and_stores_of_every_width(rig) {
        fn copy<T: Scalar, const N: usize>(input: Ptr<Global, u32>, output: Ptr<Global, u32>) {
            let shared = SharedMemory::new().allocate::<T>(32 * N as u32);
            let [mine, mirrored] = [lane_index(), 31 - lane_index()].map(|lane| lane * N as u32);
            (shared + mine).store_n((input.read_only().cast::<T>() + mine).load_n::<N>());
            sync_warp();
            (output.cast::<T>() + mirrored.cast::<u64>()).store_n((shared + mirrored).load_n::<N>());
        }
        let input: Vec<u32> = (1..=128u32).map(|word| word.wrapping_mul(0x9E37_79B9)).collect();
        assert_eq!(rig.run(32, &input, 8, copy::<u8, 1>), input[..8]);
        assert_eq!(rig.run(32, &input, 32, copy::<u8, 4>), input[..32]);
        assert_eq!(rig.run(32, &input, 16, copy::<bf16, 1>), input[..16]);
        assert_eq!(rig.run(32, &input, 64, copy::<f16, 4>), input[..64]);
        assert_eq!(rig.run(32, &input, 64, copy::<F16x2, 2>), input[..64]);
        assert_eq!(rig.run(32, &input, 128, copy::<f32, 4>), input);
        assert_eq!(rig.run(32, &input, 128, copy::<f64, 2>), input);
    }

    fn predicated_accesses_touch_nothing_else(rig) {
        let found: Vec<u32> = rig.run(32, &[10u32, 11, 12], 5, |input, output| {
            let lane = lane_index();
            (output + lane).store_if(lane.lt(5), (input + (lane - 1)).load_if(lane.gt(0) & lane.lt(4), 99));
        });
        assert_eq!(found, [99, 10, 11, 12, 99]);
    }

    fn the_last_block_to_arrive_sees_all_the_others(rig) {
        let found: Vec<u32> = rig.run_grid([9, 1, 1], 32, &[0u32], 16, |tickets, output| {
            let (block, parts) = (block_index(Axis::X), output + 7);
            when(lane_index().eq(0), || {
                (parts + block).store(block);
                (output + 1).cast::<f32>().reduce_add(0.5);
                (output + 2).cast::<u64>().release(Scope::Gpu).reduce_add(1 << 31);
                (output + 4).cast::<i32>().acquire_release(Scope::Gpu).atomic_add(0);
                sleep_ns(global_timer_ns().cast::<u32>() % 8);
                fence(Scope::Gpu);
                when(tickets.atomic_add(1).eq(8), || {
                    fence(Scope::Gpu);
                    output.store((0..9).fold(Val::from(0), |sum, part| sum + (parts + part).load()));
                });
                when(block.gt(9), trap);
            });
        });
        assert_eq!(found[..4], [36, 4.5f32.to_bits(), 1 << 31, 4]);
    }

    fn warps_hand_over_through_named_barriers_and_flags(rig) {
        let found: Vec<u32> = rig.run(96, &counting(32), 32, |input, output| {
            launch_dependents();
            wait_for_previous_launch();
            let mut shared = SharedMemory::new();
            let (values, flag) = (shared.allocate::<u32>(32), shared.allocate::<u32>(1));
            let (warp, lane) = (warp_index(), lane_index());
            flag.store_if(thread_index().eq(0), 0);
            sync_block();
            when(warp.eq(0), || {
                (values + lane).store((input + lane).load());
                Barrier::new(warp + 1, 64).arrive();
            });
            when(warp.eq(1), || {
                Barrier::new(1, 64).sync();
                (values + lane).reduce_add(100);
                sync_warp();
                fence(Scope::Block);
                flag.relaxed(Scope::Block).store_if(lane.eq(0), 1);
            });
            when(warp.eq(2), || {
                do_while(|| flag.acquire(Scope::Block).load().eq(0));
                (output + lane).store((values + (31 - lane)).load());
            });
        });
        assert_eq!(found, Vec::from_iter((100..132).rev()));
    }

    fn copies_land_by_group(rig: AsyncCopy) {
        let found: Vec<u32> = rig.run(32, &counting(200), 256, |input, output| {
            let shared = SharedMemory::new().allocate::<u32>(256);
            let [first, second] = [0, 128].map(|start| lane_index() * 4 + start);
            copy_async(shared + first, input + first);
            commit_copies();
            copy_async_or_zero(shared + second, input + second, second.lt(200));
            commit_copies();
            for (pending, at) in [(1, first), (0, second)] {
                wait_copies(pending);
                (output + at).store_n((shared + at).load_n::<4>());
            }
        });
        assert_eq!(found, [counting(200), vec![0; 56]].concat());
    }

    fn a_ring_streams_through_two_slots(rig: Mbarrier) {
        const SLOT: u32 = 128;
        let found: Vec<u32> = rig.run(160, &counting(7 * SLOT), SLOT as usize, |input, output| {
            let bulk = target().has(Feature::BulkCopy);
            let mut shared = SharedMemory::new();
            let ring = shared.allocate::<u32>(2 * SLOT);
            let (full, empty) = (shared.allocate::<Mbarrier>(2), shared.allocate::<Mbarrier>(2));
            let (thread, lane) = (thread_index(), lane_index());
            when(thread.lt(2), || {
                (full + thread).init(if bulk { 1 } else { 32 });
                (empty + thread).init(4);
                fence_mbarrier_init();
            });
            sync_block();
            let produce = |step: Val<u32>| {
                let (slot, source) = (step % 2, input + step * SLOT);
                (empty + slot).wait((step / 2 + 1) % 2);
                if bulk {
                    when(elect_lane(), || {
                        (full + slot).arrive_expect_bytes(4 * SLOT);
                        for (start, eviction) in [(0, Eviction::First), (SLOT / 2, Eviction::Normal)] {
                            bulk_copy(ring + slot * SLOT + start, source + start, 2 * SLOT, full + slot, eviction);
                        }
                    });
                } else {
                    copy_async(ring + slot * SLOT + lane * 4, source + lane * 4);
                    (full + slot).arrive_after_copies();
                }
            };
            let consume = |step: Val<u32>| {
                let slot = step % 2;
                do_while(|| !(full + slot).test(step / 2 % 2));
                (output + thread).store((output + thread).load() + (ring + slot * SLOT + thread).load());
                sync_warp();
                when(elect_lane(), || (empty + slot).arrive());
            };
            if_else(warp_index().eq(4), || for_range(0, 7, 1, produce), || for_range(0, 7, 1, consume));
        });
        assert_eq!(found, Vec::from_iter((0..SLOT).map(|thread| 7 * thread + 21 * SLOT)));
    }
}

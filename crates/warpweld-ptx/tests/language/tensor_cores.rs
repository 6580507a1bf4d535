//! Matrix instructions, against products of plain row-major matrices.

use warpweld_ptx::prelude::*;

/// Small integers, so that every product is exact.
fn matrix(len: u32) -> Vec<f16> {
    (0..len)
        .map(|index| f16::from_f32((index.wrapping_mul(0x9E37_79B9) >> 28) as f32 - 7.0))
        .collect()
}

/// `a × bᵀ`, where both have rows of `depth`.
fn product(a: &[f16], b: &[f16], depth: usize) -> Vec<f32> {
    let dot = |a: &[f16], b: &[f16]| a.iter().zip(b).map(|(a, b)| a.to_f32() * b.to_f32()).sum();
    a.chunks(depth).flat_map(|a| b.chunks(depth).map(move |b| dot(a, b))).collect()
}

/// The 8×8 tile whose first half is at `start`, in a matrix with rows of `stride`.
fn tile(start: Ptr<Global, f16>, stride: u32) -> Val<F16x2> {
    (start + lane_index() / 4 * stride + lane_index() % 4 * 2).cast::<F16x2>().load()
}

fn a_fragment(start: Ptr<Global, f16>, stride: u32) -> [Val<F16x2>; 4] {
    [0, 8 * stride, 8, 8 * stride + 8].map(|offset| tile(start + offset, stride))
}

/// Stores a warp's 16 rows of sums.
fn store_sums(output: Ptr<Global, f32>, sums: &[Var<f32>]) {
    let stride = 2 * sums.len() as u32;
    let mine = output + lane_index() / 4 * stride + lane_index() % 4 * 2;
    for (index, pair) in (0..).zip(sums.chunks(2)) {
        (mine + (index % 2 * 8 * stride + index / 2 * 8)).store_n([pair[0].get(), pair[1].get()]);
    }
}

on_targets! {
    fn mma_multiplies(rig) {
        let input = matrix(24 * 32);
        let found = rig.run(32, &input, 16 * 8, |input, output| {
            let sums = Var::array(0.0);
            for_range(0, 32, 16, |k| mma(sums, a_fragment(input + k, 32), [0, 8].map(|half| tile(input + 16 * 32 + k + half, 32))));
            store_sums(output, &sums);
        });
        assert_eq!(found, product(&input[..16 * 32], &input[16 * 32..], 32));
    }

    fn bytes_multiply(rig: ByteProduct) {
        let input: Vec<u8> = (0..24 * 48u32).map(|at| (at * at % 251 + at % 5) as u8).collect();
        let found: Vec<i32> = rig.run(32, &input, 16 * 8, |input, output| {
            let (sums, lane) = (Var::array(0), lane_index());
            let word = |row: u32, step: u32| (input.cast::<u32>() + (lane / 4 + row) * 12 + lane % 4 + step * 4).load();
            let (a, b) = ([0, 1, 2].map(|step| [word(0, step), word(8, step)]), [0, 1, 2].map(|step| word(16, step)));
            mma_bytes(sums, &a[..2], &b[..2]);
            mma_bytes(sums, &a[2..], &b[2..]);
            for (sum, i) in sums.into_iter().zip(0u32..) {
                (output + lane * 2 + (i / 2 * 64 + i % 2)).store(sum);
            }
        });
        let dot = |at: usize| (0..48).map(|k| i32::from(input[at / 8 * 48 + k]) * i32::from(input[(16 + at % 8) * 48 + k] as i8)).sum();
        assert_eq!(found, (0..128).map(dot).collect::<Vec<i32>>());
    }

    fn mma_multiplies_bf16(rig: Bf16Product) {
        let input = matrix(24 * 16);
        let stored: Vec<_> = input.iter().map(|value| bf16::from_f32(value.to_f32())).collect();
        let found = rig.run(32, &stored, 16 * 8, |input, output| {
            let (input, sums) = (input.cast::<f16>(), Var::array(0.0));
            let b = [0, 8].map(|half| tile(input + 16 * 16 + half, 16).bitcast());
            mma_bf16(sums, a_fragment(input, 16).map(Val::bitcast), b);
            store_sums(output, &sums);
        });
        assert_eq!(found, product(&input[..16 * 16], &input[16 * 16..], 16));
    }

    fn tiles_load_and_transpose(rig) {
        let input: Vec<u16> = (0..256).collect();
        let found: Vec<u16> = rig.run(32, &input, 3 * 256, |input, output| {
            let (shared, lane) = (SharedMemory::new().allocate::<u32>(128), lane_index());
            (shared + lane * 4).store_n((input.cast::<u32>() + lane * 4).load_n::<4>());
            sync_warp();
            let plain = load_matrices(shared + lane * 4);
            let tiles = [plain, load_matrices_transposed(shared + lane * 4), plain.map(transpose_matrix)];
            for (index, &tile) in tiles.as_flattened().iter().enumerate() {
                (output.cast::<F16x2>() + 32 * index + lane).store(tile);
            }
        });
        let transposed: Vec<u16> = (0..256).map(|at| at / 64 * 64 + at % 8 * 8 + at / 8 % 8).collect();
        assert_eq!(found, [input, transposed.clone(), transposed].concat());
    }

    fn wgmma_multiplies_without_being_serialised(rig: Wgmma) {
        const DEPTH: u32 = 128;
        const COLUMNS: u32 = 48;
        let input = matrix((64 + COLUMNS) * DEPTH);
        let found = rig.run(384, &input, 64 * COLUMNS as usize, |input, output| {
            let tile_halves = COLUMNS * SwizzledTile::ROW_HALVES;
            let tiles = SharedMemory::new().allocate_aligned::<f16>(2 * tile_halves, SwizzledTile::ALIGN_BYTES);
            for_range(thread_index(), COLUMNS * DEPTH, 384, |at| {
                let (row, k) = (at / DEPTH, at % DEPTH);
                (tiles + k / 64 * tile_halves + SwizzledTile::index(row, k % 64)).store((input + 64 * DEPTH + at).load());
            });
            fence_proxy_async();
            sync_block();
            let warp = warp_index();
            let multiply = || {
                grow_registers(232);
                let sums = Var::array::<24>(f32::NAN);
                for_range_rolled(0, 2, 1, |slab| {
                    let a = [0, 16, 32, 48].map(|k| a_fragment(input + warp * 16 * DEPTH + slab * 64 + k, DEPTH));
                    let b = SwizzledTile::new(tiles + slab * tile_halves);
                    wgmma_fence();
                    for (step, a) in (0..).zip(a) {
                        let accumulate = slab.gt(0) | (step > 0);
                        wgmma(&sums[..16], a, b.k_step(step), accumulate);
                        wgmma(&sums[16..], a, b.skip_rows(32).k_step(step), accumulate);
                    }
                    wgmma_commit();
                    wgmma_wait(0);
                });
                store_sums(output + warp * 16 * COLUMNS, &sums);
            };
            if_else(warp.lt(4), multiply, || shrink_registers(40));
        });
        let (a, b) = input.split_at(64 * DEPTH as usize);
        assert_eq!(found, product(a, b, DEPTH as usize));
    }
}

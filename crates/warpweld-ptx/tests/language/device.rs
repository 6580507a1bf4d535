//! The simulator's side of a driver's job.

use warpweld_ptx::prelude::*;
use warpweld_ptx::sim::{Error, Launch, Settings, Simulator};

use crate::rig::upload;

#[test]
fn memory_runs_out_and_comes_back() {
    let mut gpu = Simulator::new(Settings { memory_bytes: 100, ..Settings::default() });
    let address = gpu.allocate(80).unwrap();
    assert!(matches!(
        gpu.allocate(21),
        Err(Error::OutOfMemory { requested_bytes: 21, free_bytes: 20 })
    ));
    assert!(matches!(gpu.allocate(u64::MAX), Err(Error::OutOfMemory { .. })));
    assert!(gpu.fill(address + 1, 80, 0).is_err() && gpu.free(address + 1).is_err());
    gpu.free(address).unwrap();
    assert_eq!(gpu.free_bytes(), 100);
    assert!(gpu.free(address).is_err() && gpu.write(address, &[0]).is_err());
}

#[test]
fn new_memory_is_poisoned() {
    let kernel = Kernel::build(Entry::new("leak", Target::Sm80, 32), |output: Ptr<Global, f32>| {
        output.store_if(lane_index().eq(0), SharedMemory::new().allocate::<f32>(1).load());
    });
    let mut gpu = Simulator::new(Settings::default());
    let address = gpu.allocate(8).unwrap();
    gpu.fill(address, 4, 0).unwrap();
    gpu.launch(&kernel, [1, 1, 1], &address.to_bytes(), Launch::default()).unwrap();
    let mut found = [0f32; 2];
    gpu.read(address, bytemuck::cast_slice_mut(&mut found)).unwrap();
    assert!(found.iter().all(|value| value.is_nan()), "{found:?}");
}

#[test]
fn impossible_launches_are_refused() {
    let refusal = |target, shared_bytes, blocks, parameter: &[u8], launch| {
        let entry = Entry::new("idle", target, 32).with_min_blocks(2);
        let kernel =
            Kernel::build(entry, |_: Val<u8>| _ = SharedMemory::new().allocate::<u8>(shared_bytes));
        let launched = Simulator::new(Settings::for_target(Target::Sm80)).launch(
            &kernel,
            [blocks, 1, 1],
            parameter,
            launch,
        );
        launched.err().map(|error| error.to_string()).unwrap_or_default()
    };
    let plain = Launch::default();
    let cooperative = Launch { cooperative: true, ..plain };
    assert_eq!(refusal(Target::Sm75, 0, 8, &[0], cooperative), "");
    assert!(refusal(Target::Sm80, 0, 9, &[0], cooperative).contains("only 8 fit"));
    assert!(refusal(Target::Sm80, 60 << 10, 5, &[0], cooperative).contains("only 4 fit"));
    assert!(refusal(Target::Sm90a, 0, 1, &[0], plain).contains("built for sm_90a"));
    assert!(refusal(Target::Sm80, 100 << 10, 1, &[0], plain).contains("shared memory"));
    assert!(refusal(Target::Sm80, 0, 0, &[0], plain).contains("not [0, 1, 1]"));
    assert!(refusal(Target::Sm80, 0, 1, &[], plain).contains("parameter"));
    assert!(
        refusal(Target::Sm80, 0, 1, &[0], Launch { dependent: true, ..plain })
            .contains("dependent")
    );
}

#[test]
fn the_seed_decides_the_order_of_warps() {
    let kernel = Kernel::build(Entry::new("queue", Target::Sm80, 256), |data: Ptr<Global, u32>| {
        let warp = warp_index();
        when(lane_index().eq(0), || (data + 1 + warp).store(data.atomic_add(1)));
    });
    let order = |seed| {
        let mut gpu = Simulator::new(Settings { seed, ..Settings::default() });
        let mut places = [0u32; 9];
        let data: Address<u32> = upload(&mut gpu, &places);
        gpu.launch(&kernel, [1, 1, 1], &data.to_bytes(), Launch::default()).unwrap();
        gpu.read(data.get(), bytemuck::cast_slice_mut(&mut places)).unwrap();
        places
    };
    assert_eq!(order(1), order(1));
    assert_ne!(order(1), order(2));
}

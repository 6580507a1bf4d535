//! What a direct call costs the host.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Instant;

use warpweld_core::synthetic::Random;
use warpweld_ops::kernel::{Entry, Kernel, KernelSpec, Target, Val};
use warpweld_ops::{DType, Device, DeviceKind, Mhc, Pairing, Result, Rope, WeightType};

use crate::{open, random};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it hands everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller promises the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller promises the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Prints the host's time for `call`, and returns how often it allocates once it is warm.
fn allocations(name: &str, call: impl Fn() -> Result<()>) -> Result<usize> {
    const CALLS: u32 = 100;
    (0..CALLS).try_for_each(|_| call())?;
    let (before, start) = (ALLOCATIONS.get(), Instant::now());
    (0..CALLS).try_for_each(|_| call())?;
    let (time, count) = (start.elapsed() / CALLS, ALLOCATIONS.get() - before);
    println!("{name}: {time:?} a call");
    Ok(count)
}

fn calls_allocate_nothing(device: &Device) -> Result<()> {
    let tensor = |shape: &[usize]| random(device, DType::BF16, shape);
    let [x, y, weight] = [(); 3].map(|()| tensor(&[256]));
    let ([q, k, v, turned], caches) =
        ([(); 4].map(|()| tensor(&[1, 2, 64])), [(); 2].map(|()| tensor(&[2, 8, 64])));
    let (position, coefficients) =
        (device.zeros(DType::U32, &[1])?, device.zeros(DType::F32, &[24])?);
    let (mhc, streams) =
        (Mhc::new(4, tensor(&[1024, 24]), random(device, DType::F32, &[24])), tensor(&[1, 4, 256]));
    let (rope, caches, [batch, sums]) =
        (Rope::new(Pairing::Halves, 1e4), caches.each_ref(), [(); 2].map(|()| tensor(&[20, 256])));
    device.upload_matrix("w", &Random::new(0).matrix(WeightType::Q4_K, 256, 256))?;
    let calls: [(&str, &dyn Fn() -> Result<()>); _] = [
        ("map", &|| device.map([&x, &weight], |[x, weight]| x.tanh() * weight).write_to(&y)),
        ("add_rms_norm", &|| device.add_rms_norm(&x, &y, &weight, 1e-6).write_to([&x, &y])),
        ("rope_qkv_append", &|| {
            device.rope_qkv_append([&q, &k, &v], rope, caches, &position).write_to([&q, &k])
        }),
        ("attention", &|| device.attention(&q, caches, &position, 0.125, None).write_to(&turned)),
        ("q4k_gemv", &|| device.q4k_gemv(&x, "w").write_to(&y)),
        ("q4k_gemm", &|| device.q4k_gemm(&batch, "w").write_to(&sums)),
        ("mhc_prepare", &|| device.mhc_prepare(&streams, &mhc).write_to([&coefficients, &y])),
    ];
    for (name, call) in calls {
        device.synchronize()?;
        assert_eq!(allocations(name, call)?, 0, "{name}");
    }
    Ok(())
}

#[test]
fn calls_allocate_nothing_on_the_cpu() {
    calls_allocate_nothing(&open(DeviceKind::Cpu)).unwrap();
}

/// A kernel whose launch costs only what the driver takes.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Idle;

impl KernelSpec for Idle {
    type Args = u32;

    fn build(&self, target: Target) -> Kernel {
        Kernel::build(Entry::new("idle", target, 32), |_: Val<u32>| {})
    }
}

#[test]
#[ignore = "needs a GPU"]
fn calls_allocate_nothing_on_a_gpu() -> Result<()> {
    let gpu = warpweld_cuda::runtime::Gpu::cuda(0, None)?;
    let (idle, early) = (gpu.compile(&Idle)?, warpweld_cuda::runtime::Start::Early);
    assert_eq!(allocations("a bare launch", || gpu.launch(&idle, [1; 3], &0, early))?, 0);
    calls_allocate_nothing(&open(DeviceKind::Cuda(0)))
}

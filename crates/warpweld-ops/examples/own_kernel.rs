//! A fused kernel of one's own: `y = x / ‖x‖` for each row, with a warp to a row.
//!
//! Run it with `cargo run -p warpweld-ops --example own_kernel -- sim`, or with `cuda`.

use warpweld_ops::kernel::*;
use warpweld_ops::{Device, DeviceOptions, Result};

record! {
    struct Rows { values: Address<f32>, columns: u32 }
}

/// What the kernel is generated from, and its key in the cache.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Normalise;

impl KernelSpec for Normalise {
    type Args = Rows;

    fn build(&self, target: Target) -> Kernel {
        Kernel::build(Entry::new("normalise", target, WARP_LANES), |args: Rows<Traced>| {
            let row = args.values + block_index(Axis::X).mul_wide(args.columns);
            let squares = Var::new(0.0f32);
            for_range(lane_index(), args.columns, WARP_LANES, |column| {
                let x = (row + column).load();
                squares.update(|sum| x.fma(x, sum));
            });
            let length = sum_lanes(squares.get(), WARP_LANES).sqrt();
            for_range(lane_index(), args.columns, WARP_LANES, |column| {
                (row + column).store((row + column).load() / length);
            });
        })
    }
}

fn main() -> Result<()> {
    let kind = std::env::args().nth(1).as_deref().unwrap_or("sim").parse()?;
    let device = Device::open(kind, DeviceOptions::default())?;
    let x = device.tensor(&[3.0f32, 4.0, 0.0, 2.0], &[2, 2])?;
    let args = Rows { values: Address::new(x.address()), columns: 2 };
    // SAFETY: two blocks touch two dense rows of two values, which is `x`.
    unsafe { device.launch(&Normalise, [2, 1, 1], &args, &[&x]) }?;
    assert_eq!(x.to_vec::<f32>()?, [0.6, 0.8, 0.0, 1.0]);
    println!("{:?} on {device}", x.to_vec::<f32>()?);
    Ok(())
}

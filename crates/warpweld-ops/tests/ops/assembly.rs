//! The ops' kernels assemble for every target, and those of the usual shapes do not spill.

use warpweld_ops::suite::{Case, Entry, Spacing};
use warpweld_ops::{DType, Device, DeviceKind, DeviceOptions, Result, Target};
use warpweld_ptx::ptxas;

/// Shapes with the widths of real models, and rows enough for the kernels that large calls take.
const USUAL: [(&str, &[usize]); 11] = [
    ("rms_norm", &[1, 4096]),
    ("rms_norm", &[16, 4096]),
    ("rms_norm", &[512, 128]),
    ("rms_norm", &[2, 65_536]),
    ("add_rms_norm", &[16, 4096]),
    ("layer_norm", &[16, 4096]),
    ("swiglu", &[8, 14_336]),
    ("rope_qkv_append", &[32, 32, 8, 128]),
    ("attention", &[1, 32, 8, 128, 300]),
    ("norm_gate_up_swiglu_q4k", &[1, 16, 4096]),
    ("mhc_layer", &[16, 4, 512]),
];

#[test]
#[ignore = "needs ptxas"]
fn ptxas_assembles_the_kernels_of_every_op() -> Result<()> {
    for target in Target::ALL {
        let options = DeviceOptions { gpu_target: Some(target), ..Default::default() };
        let device = Device::open(DeviceKind::Sim, options)?;
        for (op, sizes) in USUAL {
            let case = Case {
                dtype: DType::BF16,
                sizes: sizes.into(),
                variant: 0,
                spacing: Spacing::Dense,
            };
            Entry::named(op)?.check_case(&device, &case, &mut 0.0)?;
        }
        let tuned = device.simulated_kernels().len();
        for entry in Entry::all() {
            for (number, &dtype) in entry.dtypes.iter().enumerate() {
                let case = entry.cases(dtype).nth(number).expect("an op has four cases or more");
                entry.check_case(&device, &case, &mut 0.0)?;
            }
        }
        for (number, kernel) in device.simulated_kernels().iter().enumerate() {
            let name = format!("kernel {number}, {}, for {target}", kernel.entry().name);
            let assembly =
                ptxas::assemble(kernel).unwrap_or_else(|error| panic!("{name}: {error}"));
            assert!(number >= tuned || assembly.spill_bytes == 0, "{name} spills");
        }
    }
    Ok(())
}

//! Runs a kernel body on one input and one output.

use bytemuck::Pod;
use warpweld_ptx::prelude::*;
use warpweld_ptx::ptxas;
use warpweld_ptx::sim::{Launch, RaceChecks, Settings, Simulator};

record! {
    pub struct Buffers { input: Address<u8>, output: Address<u8> }
}

/// Makes two tests of each body, for every target that has the feature: one simulates, one also assembles.
macro_rules! on_targets {
    ($(fn $name:ident($rig:ident $(: $feature:ident)?) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn check(assemble: bool) {
                for target in Target::ALL {
                    $(if !target.has(Feature::$feature) { continue; })?
                    let $rig = $crate::rig::Rig { target, assemble };
                    $body
                }
            }

            #[test]
            fn simulates() {
                check(false);
            }

            #[test]
            #[ignore = "needs ptxas"]
            fn assembles() {
                check(true);
            }
        }
    )*};
}

pub struct Rig {
    pub target: Target,
    pub assemble: bool,
}

impl Rig {
    /// The `len` outputs of one block of `threads`, under every race check.
    pub fn run<I: Pod + Record, O: Pod + Record>(
        &self,
        threads: u32,
        input: &[I],
        len: usize,
        body: impl FnOnce(Ptr<Global, I>, Ptr<Global, O>),
    ) -> Vec<O> {
        self.run_grid([1, 1, 1], threads, input, len, body)
    }

    pub fn run_grid<I: Pod + Record, O: Pod + Record>(
        &self,
        blocks: [u32; 3],
        threads: u32,
        input: &[I],
        len: usize,
        body: impl FnOnce(Ptr<Global, I>, Ptr<Global, O>),
    ) -> Vec<O> {
        let entry = Entry::new("test", self.target, threads);
        let kernel = Kernel::build(entry, |args: Buffers<Traced>| {
            body(args.input.cast(), args.output.cast())
        });
        if self.assemble {
            let assembly =
                ptxas::assemble(&kernel).unwrap_or_else(|error| panic!("{error}\n{kernel}"));
            assert!(assembly.registers > 0 && !assembly.cubin.is_empty());
            assert_eq!((assembly.spill_bytes, assembly.warnings), (0, vec![]), "{kernel}");
        }
        let mut gpu = Simulator::new(Settings {
            race_checks: RaceChecks::All,
            ..Settings::for_target(self.target)
        });
        let mut output = vec![<O as Record>::zeroed(); len];
        let args = Buffers { input: upload(&mut gpu, input), output: upload(&mut gpu, &output) };
        let launched = gpu.launch(&kernel, blocks, &args.to_bytes(), Launch::default());
        launched.unwrap_or_else(|error| panic!("{}: {error}", self.target));
        gpu.read(args.output.get(), bytemuck::cast_slice_mut(&mut output)).unwrap();
        output
    }

    /// Checks, bit for bit, that a thread for each row of `inputs` computes what `host` does.
    #[track_caller]
    pub fn agree<I: Pod + Scalar, O: Pod + Scalar, const N: usize, const M: usize>(
        &self,
        inputs: &[[I; N]],
        device: impl FnOnce([Val<I>; N]) -> [Val<O>; M],
        host: impl Fn([I; N]) -> [O; M],
    ) {
        let found: Vec<[O; M]> = self.run(64, inputs, inputs.len(), |input, output| {
            for_range(thread_index(), inputs.len() as u32, 64, |row| {
                let results = device((input + row).load());
                for (index, result) in results.into_iter().enumerate() {
                    ((output + row).cast() + index).store(result);
                }
            });
        });
        for (&input, found) in inputs.iter().zip(found) {
            let expected = host(input);
            let same = found.to_bytes() == expected.to_bytes();
            assert!(same, "{}: {input:?} gave\n{found:?}, not\n{expected:?}", self.target);
        }
    }
}

pub fn upload<T: Pod, U>(gpu: &mut Simulator, values: &[T]) -> Address<U> {
    let address = gpu.allocate(size_of_val(values) as u64).unwrap();
    gpu.write(address, bytemuck::cast_slice(values)).unwrap();
    Address::new(address)
}

/// Every pair of `values`.
pub fn pairs<T: Copy>(values: &[T]) -> Vec<[T; 2]> {
    values.iter().flat_map(|&a| values.iter().map(move |&b| [a, b])).collect()
}

//! Kernels, generated and compiled on first use.

use std::any::{Any, TypeId};

use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Mutex;

use foldhash::{HashMap, HashMapExt, HashSet};
use rayon::prelude::*;
use warpweld_core::{Error, Result};
use warpweld_ptx::{Kernel, Record, Target};

use super::device::Loaded;
use super::{Gpu, Launch};

/// Everything that one kernel is generated from. It is also the kernel's key in the cache, which
/// therefore cannot omit a field.
pub trait KernelSpec: Clone + Eq + Hash + Send + Sync + 'static {
    /// The kernel's one parameter.
    type Args: Record;

    /// Generates the kernel.
    fn build(&self, target: Target) -> Kernel;

    /// Whether it streams through the first-level cache and needs all of it. Such a kernel may not
    /// overlap one that is built around shared memory.
    fn streams(&self) -> bool {
        false
    }
}

/// A kernel that is ready to launch with an argument of type `A`.
#[derive(Clone)]
pub struct Compiled<A> {
    pub(super) kernel: Loaded,
    argument: PhantomData<fn(A)>,
}

impl<A: Record> Compiled<A> {
    /// A launch of `grid` blocks. An empty grid does nothing.
    pub fn launch(&self, grid: [u32; 3], argument: &A) -> Launch {
        let (kernel, argument) = (self.kernel.clone(), argument.to_bytes());
        Launch { kernel, grid, argument, dependent: false, cooperative: false }
    }
}

/// A `HashMap<S, Loaded>` for each type of spec `S`.
#[derive(Default)]
pub(super) struct KernelCache(Mutex<HashMap<TypeId, Box<dyn Any + Send>>>);

impl KernelCache {
    fn with<S: KernelSpec, R>(&self, action: impl FnOnce(&mut HashMap<S, Loaded>) -> R) -> R {
        let mut maps = self.0.lock().expect("nothing panics while it holds the cache");
        let map =
            maps.entry(TypeId::of::<S>()).or_insert_with(|| Box::new(HashMap::<S, Loaded>::new()));
        action(map.downcast_mut().expect("a map is filed under its key's type"))
    }
}

impl Gpu {
    /// The kernel that `spec` describes, compiled now if it has not been before.
    pub fn compile<S: KernelSpec>(&self, spec: &S) -> Result<Compiled<S::Args>> {
        let kernel = match self.kernels.with::<S, _>(|map| map.get(spec).cloned()) {
            Some(kernel) => kernel,
            None => {
                // The cache is not held meanwhile, so that other threads can compile too.
                let kernel = self.load(spec)?;
                self.kernels.with(|map| map.entry(spec.clone()).or_insert(kernel).clone())
            }
        };
        Ok(Compiled { kernel, argument: PhantomData })
    }

    /// Compiles the distinct `specs` on all cores, so that [`compile`](Self::compile) finds them.
    pub fn compile_all<S: KernelSpec>(&self, specs: impl IntoIterator<Item = S>) -> Result<()> {
        let distinct: HashSet<S> = specs.into_iter().collect();
        distinct.par_iter().try_for_each(|spec| self.compile(spec).map(drop))
    }

    fn load<S: KernelSpec>(&self, spec: &S) -> Result<Loaded> {
        let device = self.properties();
        let kernel = spec.build(device.target);
        let (name, shared_bytes) = (&kernel.entry().name, kernel.shared_bytes() as usize);
        assert_eq!(
            kernel.parameter_bytes(),
            S::Args::BYTES,
            "{name} does not take its spec's Args"
        );
        if shared_bytes > device.shared_bytes_per_block {
            return Err(Error::Unsupported(format!(
                "kernel {name} needs {shared_bytes} bytes of shared memory, and {} has {}",
                device.name, device.shared_bytes_per_block
            )));
        }
        self.device.load(kernel, spec.streams())
    }
}

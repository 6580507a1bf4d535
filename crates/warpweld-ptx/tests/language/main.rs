//! The language and the simulator, used as a kernel's author uses them.

#[macro_use]
mod rig;

mod arithmetic;
mod building;
mod device;
mod faults;
mod movement;
mod tensor_cores;

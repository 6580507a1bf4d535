//! Dependent launch: a kernel that starts while the one before it still runs. On targets without it
//! launches never overlap, and these emit nothing.

use crate::builder::{emit, target};
use crate::instruction::arguments;
use crate::target::Feature;

/// Lets the next launch start, if it is a dependent one, once every block has called this or ended.
/// It orders no memory access.
pub fn launch_dependents() {
    if target().has(Feature::DependentLaunch) {
        // The simulator assumes the worst: that the next launch started as early as this one.
        emit("griddepcontrol.launch_dependents", arguments![], |_| Ok(()));
    }
}

/// Waits until the previous launch has ended and its writes are visible. Until then a dependent launch
/// may read only what was written before the latest ordinary launch, and write only what none since touches.
pub fn wait_for_previous_launch() {
    if target().has(Feature::DependentLaunch) {
        emit("griddepcontrol.wait", arguments![], |warp| {
            warp.state.view.see_earlier_launches(warp.state.active);
            Ok(())
        });
    }
}

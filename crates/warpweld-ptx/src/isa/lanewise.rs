//! Instructions that are a function of each lane's own operands. That one function both folds constants
//! and simulates the instruction.

use crate::builder::emit;
use crate::instruction::arguments;
use crate::sim::{LANES, vectorised};
use crate::types::Value;
use crate::value::Val;

macro_rules! lanewise {
    ($name:ident($($input:ident: $type:ident),+)) => {
        pub(super) fn $name<$($type: Value,)+ R: Value>(
            opcode: impl Into<String>,
            $($input: Val<$type>,)+
            function: impl Fn($($type),+) -> R + Send + Sync + 'static,
        ) -> Val<R> {
            if let ($(Some($input),)+) = ($($input.constant(),)+) {
                return function($($input),+).into();
            }
            $(let $input = $input.operand();)+
            Val::defined_by(|result| {
                emit(opcode, arguments![result, $($input),+], move |warp| {
                    vectorised(#[inline(always)] || {
                        $(let $input = warp.read::<$type>($input);)+
                        let mut lanes = [R::default(); LANES];
                        for lane in 0..LANES {
                            lanes[lane] = function($($input[lane]),+);
                        }
                        warp.write(result, lanes);
                    });
                    Ok(())
                });
            })
        }
    };
}

lanewise!(unary(a: A));
lanewise!(binary(a: A, b: B));
lanewise!(ternary(a: A, b: B, c: C));
lanewise!(quaternary(a: A, b: B, c: C, d: D));

//! A number and a token in one integer, so that comparing keys ranks tokens: by the number, and
//! of equals the lower id first.

use warpweld_ptx::prelude::*;

const SIGN: u32 = 1 << 31;

pub fn of(number: Val<f32>, token: Val<u32>) -> Val<u64> {
    // Adding zero makes −0 tie with 0.
    let bits = (number + 0.0).bitcast::<u32>();
    let ordered = select(bits.ge(SIGN), !bits, bits | SIGN);
    ordered.cast::<u64>() << 32u32 | (!token).cast::<u64>()
}

/// The lowest key with this number.
pub fn lowest(number: Val<f32>) -> Val<u64> {
    of(number, u32::MAX.into())
}

pub fn number(key: Val<u64>) -> Val<f32> {
    let ordered = (key >> 32u32).cast::<u32>();
    select(ordered.ge(SIGN), ordered ^ SIGN, !ordered).bitcast()
}

pub fn token(key: Val<u64>) -> Val<u32> {
    !key.cast::<u32>()
}

/// A key that exactly `wanted` keys reach, by bisection between the numbers `bar` and `top`; or the
/// lowest key of `bar`, if fewer reach that. `reaching` counts the keys from a given one up.
pub fn cut(
    [bar, top]: [Val<f32>; 2],
    wanted: Val<u32>,
    reaching: impl FnOnce(Val<u64>) -> Val<u32>,
) -> Val<u64> {
    let (low, high) = (Var::<u64>::new(lowest(bar)), Var::<u64>::new(of(top, 0.into()) + 1));
    do_while(|| {
        let middle = low.get() + (high.get() - low.get()) / 2;
        let count = reaching(middle);
        low.update(|low| select(count.ge(wanted), middle, low));
        high.update(|high| select(count.ge(wanted), high, middle));
        count.ne(wanted) & (high.get() - low.get()).gt(1)
    });
    low.get()
}

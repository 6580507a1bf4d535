//! The one measure of error that every check uses.

/// The worst element's error, over its own magnitude plus the RMS of its row in `expected`.
///
/// It is infinite if the lengths differ or any value is NaN, so no bound accepts those.
pub fn worst_error<A, E>(actual: &[A], expected: &[E], columns: usize) -> f64
where
    A: Copy + Into<f64>,
    E: Copy + Into<f64>,
{
    if actual.len() != expected.len() {
        return f64::INFINITY;
    }
    let mut worst: f64 = 0.0;
    for (actual, expected) in actual.chunks(columns).zip(expected.chunks(columns)) {
        let squares: f64 = expected.iter().map(|&value| value.into().powi(2)).sum();
        let rms = (squares / expected.len() as f64).sqrt();
        for (&actual, &expected) in actual.iter().zip(expected) {
            let (actual, expected): (f64, f64) = (actual.into(), expected.into());
            let error = (actual - expected).abs() / (expected.abs() + rms).max(f64::MIN_POSITIVE);
            worst = worst.max(if error.is_nan() { f64::INFINITY } else { error });
        }
    }
    worst
}

#[cfg(test)]
mod tests {
    use super::worst_error;

    #[test]
    fn error_is_relative_to_the_element_and_its_row() {
        assert_eq!(worst_error(&[2.0, -1.0, 0.0, 0.0], &[2.0, -2.0, 0.0, 0.0], 2), 0.25);
    }

    #[test]
    fn nan_and_missing_values_never_pass() {
        assert_eq!(worst_error(&[f32::NAN, 1.0], &[1.0, 1.0], 2), f64::INFINITY);
        assert_eq!(worst_error(&[1.0, 1.0], &[f32::NAN, 1.0], 2), f64::INFINITY);
        assert_eq!(worst_error(&[1.0], &[1.0, 1.0], 2), f64::INFINITY);
    }
}

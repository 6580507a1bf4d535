//! Limits on the schemas that answers are held to.
//!
//! llguidance bounds the grammar that it builds, but not all that it spends on the way there.

use serde_json::Value;

use crate::error::{Result, require};

/// References are followed by recursion, so only a schema's size bounds the stack that it takes.
const MOST_VALUES: usize = 10_000;
const MOST_KEYS: usize = 1000;
const MOST_PATTERN_BYTES: usize = 16 << 10;

/// `multipleOf` takes a table with an entry for each remainder.
const MOST_DIVISOR_DIGITS: usize = 5;

/// Checks a schema from the request's field `param`.
pub fn check(schema: &Value, param: &str) -> Result<()> {
    let (mut pending, mut values, mut pattern_bytes) = (vec![schema], 0, 0);
    while let Some(value) = pending.pop() {
        values += 1;
        require!(values <= MOST_VALUES, param, "a schema may hold at most {MOST_VALUES} values");
        pending.extend(value.as_array().into_iter().flatten());
        pending.extend(value.as_object().into_iter().flat_map(|fields| fields.values()));

        let keys =
            |keyword| value[keyword].as_object().into_iter().flat_map(|fields| fields.keys());
        require!(
            keys("properties").count() <= MOST_KEYS,
            param,
            "an object may have at most {MOST_KEYS} properties"
        );
        let patterns =
            keys("patternProperties").map(String::as_str).chain(value["pattern"].as_str());
        pattern_bytes += patterns.map(str::len).sum::<usize>();
        require!(
            pattern_bytes <= MOST_PATTERN_BYTES,
            param,
            "patterns may take at most {MOST_PATTERN_BYTES} bytes"
        );
        let divisor = value["multipleOf"].as_f64().unwrap_or(1.0).to_string().replace('.', "");
        let digits = divisor.trim_start_matches('0').len();
        require!(
            digits <= MOST_DIVISOR_DIGITS,
            param,
            "multipleOf may have at most {MOST_DIVISOR_DIGITS} digits"
        );
    }
    Ok(())
}

//! Warpweld's CPU back end.

//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// Settings for a property test that tries the same cases on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Says why a test does less than it could. Unlike `eprintln!`, this is shown for a test that passes.
pub fn skip(reason: &(impl std::fmt::Display + ?Sized)) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "skipped: {reason}");
}

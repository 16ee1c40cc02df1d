//! Makes a libFuzzer program of a target in `inlet::fuzz`.

use std::path::Path;

use inlet::fuzz::Target;

#[macro_export]
macro_rules! target {
    ($target:ident) => {
        libfuzzer_sys::fuzz_target!(
            init: $crate::write_corpus(env!("CARGO_BIN_NAME"), inlet::fuzz::$target).expect("cannot write the samples"),
            |input: &[u8]| {
                (inlet::fuzz::$target.parse)(input);
            }
        );
    };
}

/// Puts the target's samples where `cargo fuzz` keeps its corpus.
pub fn write_corpus(name: &str, target: Target) -> std::io::Result<()> {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(name);
    std::fs::create_dir_all(&corpus)?;
    let mut samples = (target.samples)().into_iter().enumerate();
    samples.try_for_each(|(nth, sample)| std::fs::write(corpus.join(format!("sample-{nth}")), sample))
}

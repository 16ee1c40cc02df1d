//! Log lines on stderr, above the progress bars if there are any.

use std::io::{self, Write};

use indicatif::MultiProgress;
use regex::Regex;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// `INLET_LOG` sets the level. Libraries stay silent, because their messages can hold queries and addresses.
pub fn start() -> MultiProgress {
    let bars = MultiProgress::new();
    let level = std::env::var("INLET_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(Level::INFO);
    let above = bars.clone();
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(move || Above(above.clone()));
    // A program that embeds inlet may have set up its own logging, which then stays.
    let _ = tracing_subscriber::registry().with(lines).with(Targets::new().with_target("inlet", level)).try_init();
    bars
}

struct Above(MultiProgress);

impl Write for Above {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A closed stderr is no reason to stop a pipeline.
        let _ = self.0.suspend(|| io::stderr().write_all(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A mistyped command line can put a URL where its text is repeated: as a path, or as an unexpected argument.
pub fn without_passwords(text: &str) -> String {
    let hide = |text: String, (pattern, stars): (&str, &str)| match Regex::new(pattern) {
        Ok(pattern) => pattern.replace_all(&text, stars).into_owned(),
        Err(_) => text,
    };
    let in_credentials = r"(^|[\s'`])((?:\w+:/+)?[^\s:@'`]+:)(?:[^\s/]\S*)?@";
    let hidden = [(in_credentials, "$1$2***@"), (r"(?i)((?:password|token|secret)=)[^\s&']+", "$1***")]
        .into_iter()
        .fold(text.to_owned(), hide);
    hidden.replace("user:***@host", "user:password@host")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passwords_are_hidden_wherever_a_url_lands() {
        for text in [
            "found 'mysql://me:s3cret@db/x'",
            "cannot read postgres:/me:s3/c@ret@db/x: no",
            "me:s3cret@db",
            "a?password=s3cret",
        ] {
            assert!(!without_passwords(text).contains("s3") && !without_passwords(text).contains("ret"), "{text}");
        }
        for text in ["postgres://me@db:5432/x", "Access denied for user 'me'@'host' (using password: YES)"] {
            assert_eq!(without_passwords(text), text);
        }
    }
}

//! Feeds each parser seeded random mutations of valid input, and checks that it does not panic.

use std::panic::catch_unwind;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;

const DEFAULT_MUTANT_COUNT: u64 = 5000;
const ODD_BYTES: &[u8] = b"\x00\x01\x7f\x80\xfc\xfe\xff\"'`\\()[]{},.-e09 ";
const ODD_WORDS: [&str; 9] =
    ["null", "-1", "0", "32767", "2147483648", "9223372036854775807", "-9223372036854775808", "1e999", "é😀"];

fn mutate(bytes: &mut Vec<u8>, donor: &[u8], random: &mut StdRng) {
    let start = random.random_range(0..=bytes.len());
    let span = start..bytes.len().min(start + random.random_range(0..12));
    let one_byte = start..bytes.len().min(start + 1);
    let word = start..start + bytes[start..].iter().take_while(|byte| byte.is_ascii_alphanumeric()).count();
    let (range, new) = match random.random_range(0..8) {
        0 => (one_byte, vec![random.random()]),
        1 => (one_byte, vec![*ODD_BYTES.choose(random).unwrap()]),
        2 => (span.clone(), vec![0xff; span.len()]),
        3 => (span, Vec::new()),
        4 => (start..start, bytes[span].repeat(random.random_range(1..40))),
        5 => (span, donor.iter().skip(random.random_range(0..=donor.len())).take(24).copied().collect()),
        6 => (word, ODD_WORDS.choose(random).unwrap().as_bytes().to_vec()),
        _ => (start..bytes.len(), Vec::new()),
    };
    bytes.splice(range, new);
}

/// The parser must accept every sample, and refuse some of the mutated samples. `INLET_TEST_MUTANTS` sets how many
/// mutations are tried.
fn try_mutants(Target { samples, parse }: Target) {
    let samples = samples();
    samples.iter().for_each(|sample| assert!(parse(sample).is_some(), "refused: {}", sample.escape_ascii()));
    let count = std::env::var("INLET_TEST_MUTANTS").map_or(DEFAULT_MUTANT_COUNT, |count| count.parse().unwrap());
    let (mut random, mut refusals, mut fatal) = (StdRng::seed_from_u64(0), 0, Vec::new());
    for _ in 0..count {
        let mut mutant = samples.choose(&mut random).unwrap().clone();
        for _ in 0..random.random_range(1..4) {
            mutate(&mut mutant, samples.choose(&mut random).unwrap(), &mut random);
        }
        match catch_unwind(|| parse(&mutant)) {
            Ok(parsed) => refusals += u64::from(parsed.is_none()),
            Err(_) if fatal.len() > 8 => break,
            Err(_) => fatal.push(mutant.escape_ascii().to_string()),
        }
    }
    assert!(fatal.is_empty() && refusals > 0, "{refusals} refusals, and panics on:\n{}", fatal.join("\n"));
}

macro_rules! for_each_target {
    ($($name:ident: $target:expr,)*) => {$(
        #[test]
        fn $name() {
            try_mutants($target);
        }
    )*};
}

for_each_target! {
    avro_messages: AVRO_MESSAGES,
    binary_row: BINARY_ROW,
    binlog_rows: BINLOG_ROWS,
    catalog_addresses: CATALOG_ADDRESSES,
    checkpoint_records: CHECKPOINT_RECORDS,
    ddl: DDL,
    deletion_vectors: DELETION_VECTORS,
    expressions: EXPRESSIONS,
    json_schema_messages: JSON_SCHEMA_MESSAGES,
    message_sequences: MESSAGE_SEQUENCES,
    messages: MESSAGES,
    pgoutput: PGOUTPUT,
    protobuf: PROTOBUF,
    pulsar_entries: PULSAR_ENTRIES,
}

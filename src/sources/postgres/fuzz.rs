//! The fuzz target of `pgoutput`'s messages and the values in them.

use std::sync::LazyLock;

use super::log::PostgresLog;
use super::start::LogState;
use super::{binary_values, pgoutput, text_values};
use crate::changelog::{DataType, SourceState};
use crate::fuzz::{Target, tagged_samples};

static TYPES: LazyLock<Vec<DataType>> = LazyLock::new(|| {
    let types =
        "BOOLEAN SMALLINT INT BIGINT FLOAT DOUBLE DECIMAL(38,2) DATE TIMESTAMP(6) BYTES ARRAY<INT> ARRAY<STRING>";
    types.split(' ').flat_map(str::parse).chain([DataType::TimestampTz]).collect()
});

pub const PGOUTPUT: Target = Target {
    samples: || {
        let messages: [&[u8]; 5] = [
            b"B\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02\0\0\0\x03",
            b"C\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x03",
            b"R\0\0\0\x07public\0t\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff",
            b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x0212u",
            b"T\0\0\0\x02\0\0\0\0\x07\0\0\0\x08",
        ];
        let texts =
            ["t", "-12", "1.5e3", "-0.25", "2024-02-29", "0044-03-15 12:00:00.5+00 BC", r"\x00ff", r#"{1,NULL,"2"}"#];
        let numeric = b"\0\x02\0\0\x40\0\0\x02\0\x0c\x0d\xac";
        // The replication stream puts 25 bytes before each message: a `w`, two positions and a time.
        let framed = messages.map(|body| [&[b'w'; 25], body].concat());
        [framed.to_vec(), tagged_samples(b't', &texts.map(str::as_bytes)), tagged_samples(b'b', &[numeric])].concat()
    },
    // The first byte selects the decoder: `t` for a value as text, `b` for a binary value, and any other for a message.
    parse: |input| match input.split_first()? {
        (b't', text) => TYPES.iter().flat_map(|lake| text_values::decode(lake, text)).map(drop).max(),
        (b'b', bytes) => TYPES.iter().flat_map(|lake| binary_values::decode(lake, bytes)).map(drop).max(),
        _ => pgoutput::parse(input).map(drop),
    },
};

pub fn restore(state: SourceState) -> Option<()> {
    crate::sources::database::restore::<PostgresLog, LogState>(state).map(drop)
}

//! The fuzz targets of Paimon's binary formats.

use super::{DeletionMasks, DeletionVector, binary_row};
use crate::changelog::{DataType, Datum};
use crate::fuzz::Target;

const TYPES: [DataType; 4] =
    [DataType::String, DataType::Timestamp, DataType::Decimal { precision: 38, scale: 0 }, DataType::Bytes];

pub const BINARY_ROW: Target = Target {
    samples: || {
        let values = [Datum::text("more than a slot"), Datum::Integer(-1), Datum::Decimal(7), Datum::bytes(&[1][..])];
        vec![binary_row::serialize(&TYPES, |index| values[index].clone())]
    },
    parse: |row| binary_row::fields(row, &TYPES).map(drop),
};

/// The input leaves out the length and the checksum, and the target adds them. Otherwise every mutated input would be
/// rejected before it reached the bitmap parser.
pub const DELETION_VECTORS: Target = Target {
    samples: || {
        let masks = DeletionMasks::from([("a".into(), (5..900).chain([0, 70_000]).collect())]);
        let files = [false, true].into_iter().flat_map(|wide| DeletionVector::encode("index", masks.clone(), wide));
        // The file starts with a version byte and a length of four bytes, and ends with a checksum of four bytes.
        files.map(|(_, file)| file[5..file.len() - 4].to_vec()).collect()
    },
    parse: |body| {
        let (length, checksum) = ((body.len() as u32).to_be_bytes(), crc32fast::hash(body).to_be_bytes());
        DeletionVector::decode(&[&length, body, &checksum].concat()).map(drop)
    },
};

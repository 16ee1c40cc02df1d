//! The fuzz target for expressions, and the small table over which both that target and the unit tests evaluate them.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, StringArray};

use super::{ExpressionContext, parse_expression, parse_zone};
use crate::changelog::{Column, DataType, convert};
use crate::fuzz::{Target, owned_samples};
use crate::settings::Secret;

/// 2024-03-10T01:02:03.456Z.
pub(super) const NOW: i64 = 1_710_032_523_456;

/// Each entry is a column's name, its type, and its values in the first two rows. The third row is all NULL.
const TABLE: [(&str, &str, [&str; 2]); 17] = [
    ("yes", "BOOLEAN", ["true", "false"]),
    ("tiny", "TINYINT", ["100", "-128"]),
    ("n", "INT", ["7", "-7"]),
    ("zero", "INT", ["2", "0"]),
    ("big", "BIGINT", ["9007199254740993", "-1"]),
    ("f", "FLOAT", ["2.5", "-0.1"]),
    ("d", "DOUBLE", ["1.005", "-2e10"]),
    ("price", "DECIMAL(8,2)", ["12.35", "-0.50"]),
    ("huge", "DECIMAL(38,0)", ["99999999999999999999999999999999999999", "1"]),
    ("s", "STRING", [" Ab1 ", "straße😀"]),
    ("raw", "BYTES", ["YWJj", ""]),
    ("day", "DATE", ["2024-01-31", "1969-12-31"]),
    ("wall", "TIMESTAMP(6)", ["2024-03-30T23:30:00.123456", "1969-12-31T00:00:00"]),
    ("at", "TIMESTAMP(3) WITH LOCAL TIME ZONE", ["2024-06-30T22:30:00Z", "1999-12-31T23:59:59.999Z"]),
    ("list", "ARRAY<INT>", ["[5,6]", "[]"]),
    ("tags", "MAP<STRING, ARRAY<INT>>", [r#"{"a":[1]}"#, r#"{"b":null}"#]),
    ("pair", "ROW<k STRING, v INT>", [r#"{"k":"x","v":1}"#, r#"{"v":2}"#]),
];

pub(super) fn context() -> Option<ExpressionContext> {
    Some(ExpressionContext {
        zone: parse_zone("Europe/Berlin").ok()?,
        max_decimal_precision: 19,
        hash_key: Some(Secret("key".into())),
    })
}

pub(super) fn table() -> Option<(Vec<Column>, Vec<ArrayRef>)> {
    let column = |(name, data_type, [first, second]): (&str, &str, [&str; 2])| {
        let data_type: DataType = data_type.parse().ok()?;
        // The array is sliced to check that the functions respect an array's offset.
        let texts: ArrayRef = Arc::new(StringArray::from(vec![Some(second), Some(first), Some(second), None]));
        let array = convert(&texts, &DataType::String, &data_type).ok()?.slice(1, 3);
        Some((Column::new(name, data_type), array))
    };
    TABLE.into_iter().map(column).collect()
}

pub const EXPRESSIONS: Target = Target {
    samples: || {
        owned_samples(&[
            "CASE WHEN n BETWEEN 1 AND 9 THEN price * 1.25 ELSE TRY_CAST(s AS DECIMAL(10, 2)) END",
            "SUBSTR(s, 2, 3) || UPPER(TRIM(s)) LIKE 'a%' AND n NOT IN (1, 2)",
            "DATE_FORMAT(TIMESTAMPADD(DAY, 3, wall), 'yyyy-MM-dd''T''HH:mm:ss.SSS')",
            "ROUND(d / 3, 2) + big % 7 + list[1]",
            "s SIMILAR TO '[[:alpha:]!_]+(a|b)%' ESCAPE '!' OR wall - INTERVAL '1 02:03:04.5' DAY TO SECOND > day",
            "ROW(MAP['a', ARRAY[n, 2]], POSITION('b' IN OVERLAY(s PLACING 'b' FROM 2 FOR 1) FROM 2))",
            "REGEXP_REPLACE(s, '(b)[0-9]+', '$1')",
            "TO_TIMESTAMP('2024-01-31 10:00:00', 'yyyy-MM-dd HH:mm:ss')",
        ])
    },
    parse: |text| {
        static BUILT: LazyLock<Option<(Vec<Column>, Vec<ArrayRef>)>> = LazyLock::new(table);
        let (columns, arrays) = BUILT.as_ref()?;
        let expression = parse_expression(&String::from_utf8_lossy(text)).ok()?.bind(columns, &context()?).ok()?;
        let values = expression.evaluate(arrays, 3, NOW).ok()?;
        assert_eq!((values.data_type(), values.len()), (&expression.data_type().to_arrow(), 3));
        Some(())
    },
};

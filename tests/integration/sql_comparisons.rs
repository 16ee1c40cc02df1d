//! `inlet sql` compares decimals without losing digits, and compares times over the whole range that the lake can
//! store.

use serde_json::json;

use crate::support::Lake;

fn lake_with(column_type: &str, values: &[&str]) -> Lake {
    let lake = Lake::new();
    lake.append("in.jsonl", values.iter().enumerate().map(|(id, value)| json!({"id": id, "v": value, "ratio": 0.1})));
    lake.sync("in.jsonl", &["--primary-key=id", &format!("--set=inlet.type.v={column_type}")]);
    lake
}

#[track_caller]
fn assert_matches(lake: &Lake, cases: &[(&str, &str)]) {
    for (condition, ids) in cases {
        assert_eq!(lake.sql(&format!("SELECT id FROM \"in\" WHERE {condition} ORDER BY id")), *ids, "{condition}");
    }
}

#[test]
fn a_number_is_compared_with_a_decimal_as_it_is_written() {
    let lake =
        lake_with("DECIMAL(30, 2)", &["-1234567.89", "1234567.89", "12345678901234567.88", "12345678901234567.89"]);
    let cases = [
        ("v = 1234567.89", "1"),
        ("v > 1234567.890", "2 3"),
        ("v IN (-1234567.89, 0.5)", "0"),
        ("v BETWEEN 0.0 AND 1234567.89", "1"),
        ("v = 12345678901234567.89", "3"),
        ("id IN (SELECT id FROM \"in\" WHERE v = 1234567.89)", "1"),
        ("ratio = 0.1 AND v < 1e3", "0"),
    ];
    assert_matches(&lake, &cases);
    assert_eq!(lake.sql("SELECT v = 1234567.89, count(*) FROM \"in\" GROUP BY 1 ORDER BY 1"), "false,3 true,1");
}

#[test]
fn extreme_dates_are_compared_like_any_other() {
    for (column_type, last) in [
        ("DATE", "9999-12-31"),
        ("TIMESTAMP(6)", "9999-12-31 23:59:59.999999"),
        ("TIMESTAMP(6) WITH LOCAL TIME ZONE", "9999-12-31 23:59:59.999999"),
    ] {
        let first = if column_type == "DATE" { "0001-01-01" } else { "0001-01-01 00:00:00" };
        let zone = if column_type.ends_with("ZONE") { "Z" } else { "" };
        let lake = lake_with(column_type, &[&format!("{first}{zone}"), &format!("{last}{zone}")]);
        let cases = [
            ("v > now()", "1"),
            ("v < current_date", "0"),
            ("v > now() + INTERVAL '1 day'", "1"),
            ("now() BETWEEN DATE '2000-01-01' AND v", "1"),
            (&format!("v = '{last}'"), "1"),
            (&format!("v = TIMESTAMP '{last}'"), "1"),
        ];
        assert_matches(&lake, &cases);
    }
}

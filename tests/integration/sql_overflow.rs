//! Integer arithmetic and sums in `inlet sql` are exact or fail, and never wrap around.

use serde_json::json;

use crate::support::Lake;

/// `big` overflows on the way, although its total fits. The total of the group 0 does not.
fn lake_with_extremes() -> Lake {
    let lake = Lake::new();
    let rows = [(0, i64::MAX), (0, i64::MAX - 1), (1, i64::MIN), (1, 0), (2, 7 - i64::MAX)];
    let row =
        |(id, (team, big))| json!({"id": id, "team": team, "big": big, "small": i32::MAX, "wide": "9".repeat(38)});
    lake.append("t.jsonl", rows.into_iter().enumerate().map(row));
    lake.sync("t.jsonl", &["--primary-key=id", "--set=inlet.type.small=INT", "--set=inlet.type.wide=DECIMAL(38, 0)"]);
    lake
}

#[test]
fn an_overflow_is_an_error_wherever_it_occurs() {
    let lake = lake_with_extremes();
    for query in [
        "SELECT big + 1 FROM t",
        "SELECT big - 1 FROM t",
        "SELECT big * 2 FROM t",
        "SELECT -big FROM t",
        "SELECT small * small FROM t",
        "SELECT 9223372036854775807 + 1",
        "SELECT id FROM t WHERE big + 2 < 0",
        "SELECT id FROM t ORDER BY big + 1",
        "SELECT count(*) FROM t GROUP BY ROLLUP (big + 1)",
        "SELECT a.id FROM t a JOIN t b ON a.big + 1 = b.big",
        "SELECT id FROM t WHERE id IN (SELECT big * 3 FROM t)",
        "SELECT max(big + 1) OVER () FROM t",
        "WITH RECURSIVE r (n) AS (SELECT 1 UNION ALL SELECT n * 2 FROM r WHERE n > 0) SELECT count(*) FROM r",
        "SELECT sum(big) FROM t WHERE team = 0",
        "SELECT sum(DISTINCT big), count(DISTINCT id) FROM t WHERE team = 0",
        "SELECT sum(big) FROM t GROUP BY team",
        "SELECT sum(big) OVER (ORDER BY id) FROM t",
        "SELECT sum(big) OVER (ORDER BY id ROWS 1 PRECEDING) FROM t",
        "SELECT sum(DISTINCT big) OVER (ORDER BY id ROWS 1 PRECEDING) FROM t",
        "SELECT sum(wide) FROM t",
    ] {
        println!("{query}");
        lake.try_sql(query, "csv").assert_failure(1, "does not fit", "AS DECIMAL(");
    }
}

#[test]
fn the_casts_that_the_errors_name_give_exact_results() {
    let lake = lake_with_extremes();
    assert_eq!(lake.sql("SELECT CAST(big AS DECIMAL(38, 0)) + 1 FROM t WHERE id = 0"), "9223372036854775808");
    assert_eq!(lake.sql("SELECT sum(CAST(big AS DECIMAL(38, 0))) FROM t WHERE team = 0"), "18446744073709551613");
    assert_eq!(lake.sql("SELECT sum(CAST(wide AS DECIMAL(60, 0))) FROM t"), format!("4{}5", "9".repeat(37)));
}

#[test]
fn results_that_fit_keep_their_values_types_and_names() {
    let lake = lake_with_extremes();
    for (query, expected) in [
        ("SELECT sum(big), sum(small), sum(id) / 4, sum(NULLIF(id, id)), sum(id * 0.5) FROM t", "5,10737418235,2,,5.0"),
        ("SELECT team + 1, sum(id + 1) FROM t GROUP BY team + 1 HAVING sum(id) > 1 ORDER BY 1", "2,7 3,5"),
        ("SELECT sum(id) FILTER (WHERE id > 2), sum(DISTINCT team), count(DISTINCT id) FROM t", "7,3,5"),
        ("SELECT sum(id) OVER (ORDER BY id ROWS 1 PRECEDING) FROM t ORDER BY id", "0 1 3 5 7"),
        ("SELECT sum(DISTINCT team) OVER (ORDER BY id ROWS 1 PRECEDING) FROM t ORDER BY id", "0 0 1 1 3"),
        ("SELECT (SELECT sum(b.id) + 1 FROM t b WHERE b.team = a.id) FROM t a ORDER BY a.id", "2 6 5  "),
        ("SELECT (SELECT count(*) + 1 FROM t b WHERE b.team = a.id) FROM t a ORDER BY a.id", "3 3 2 1 1"),
        ("SELECT -id, id + NULL FROM t WHERE id = 1 + 1 LIMIT 2 - 1", "-2,"),
        ("SELECT CASE WHEN team = 1 THEN big + 1 END FROM t WHERE id IN (0, 3) ORDER BY id", " 1"),
        ("SELECT DATE '2024-01-31' + 1, DATE '2024-01-31' - DATE '2024-01-01'", "2024-02-01,30"),
        ("WITH RECURSIVE r (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 4) SELECT sum(n) FROM r", "10"),
    ] {
        assert_eq!(lake.sql(query), expected, "{query}");
    }
    let named = lake.try_sql("SELECT sum(id) + 1 FROM t", "csv").assert_success().stdout;
    assert_eq!(named, "sum(t.id) + Int64(1)\n11\n");
}

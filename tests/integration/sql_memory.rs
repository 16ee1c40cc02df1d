//! `inlet sql` stays within its memory budget, by spilling and by streaming its output.

use crate::support::{Database, Lake};

/// Copies a table whose column `other` is a permutation of its keys, and whose texts are distinct.
fn lake_with(rows: u64, text_bytes: u64) -> Lake {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(&format!(
        "CREATE TABLE t (id bigint PRIMARY KEY, other bigint, body text);
         INSERT INTO t SELECT i, i * 7919 % {rows}, rpad(md5(i::text), {text_bytes}, 'x')
         FROM generate_series(0::bigint, {rows} - 1) i;"
    ));
    lake.sync(&database.url(), &[]);
    lake
}

fn queries_stay_within(budget: u64, slack: u64, rows: u64, text_bytes: u64) {
    let lake = lake_with(rows, text_bytes);
    let run = |query: &str, format: &str| {
        let memory = format!("--memory={budget}MiB");
        let (output, peak) = lake.run_for_peak_memory(&["sql", &lake.warehouse, query, "--format", format, &memory]);
        println!("{peak} MiB for {query}");
        assert!(peak <= budget + slack, "{peak} MiB for {query}");
        output
    };
    let only_row = |query: &str| run(query, "csv").lines().nth(1).unwrap().to_owned();

    assert_eq!(run("SELECT * FROM public.t", "table").lines().count() as u64, rows + 2);

    let sorted = run("SELECT other, body FROM public.t ORDER BY other", "csv");
    assert!(sorted.lines().skip(1).map(|line| line.split_once(',').unwrap().0.parse::<u64>().unwrap()).eq(0..rows));

    let last = only_row(&format!("SELECT other, body FROM public.t ORDER BY other LIMIT 1 OFFSET {}", rows - 1));
    assert_eq!(Some(last.as_str()), sorted.lines().last());

    let groups = "SELECT body, sum(id) AS total FROM public.t GROUP BY body";
    assert_eq!(
        only_row(&format!("SELECT count(*), sum(total), sum(octet_length(body)) FROM ({groups})")),
        format!("{rows},{},{}", rows * (rows - 1) / 2, rows * text_bytes)
    );

    let join = "SELECT a.body || b.body AS pair FROM public.t a JOIN public.t b ON a.other = b.id";
    for (query, pairs) in [(join.to_owned(), rows), (format!("SELECT '' AS pair UNION ALL {join}"), rows + 1)] {
        assert_eq!(
            only_row(&format!("SELECT count(*), sum(octet_length(pair)) FROM ({query})")),
            format!("{pairs},{}", 2 * rows * text_bytes)
        );
    }
}

#[test]
fn queries_on_more_rows_than_fit_in_memory() {
    // The slack is for the code of a debug build.
    queries_stay_within(128, 96, 50_000, 4000);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn queries_on_three_million_rows() {
    queries_stay_within(512, 0, 3_000_000, 200);
}

#[test]
fn a_query_that_cannot_spill_names_a_remedy_that_works() {
    let mut lake = lake_with(10_000, 4000);
    lake.environment.push(("TMPDIR", "/nonexistent".into()));
    let run = |query: &str, memory: &str| lake.run(&["sql", &lake.warehouse, query, "--memory", memory]);
    let (collect, sort) =
        ("SELECT cardinality(array_agg(body)) FROM public.t", "SELECT * FROM public.t ORDER BY other");
    run(collect, "32MiB").assert_failure(1, "cannot spill to disk", "--memory");
    run(sort, "32MiB").assert_failure(1, "temporary file", "TMPDIR");
    assert!(run(collect, "1GiB").assert_success().stdout.contains("10000"));
    assert_eq!(run(sort, "2GiB").assert_success().stdout.lines().count(), 10_002);
    assert_eq!(run(sort, "1MiB").code, Some(2));
}

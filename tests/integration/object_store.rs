//! A warehouse on S3, as MinIO serves it.

use crate::support::{Database, Lake, start_minio};

#[test]
fn a_warehouse_on_s3_is_written_compacted_fenced_and_read() {
    let ((_minio, environment), database) = (start_minio(), Database::postgres());
    let mut lake = Lake { warehouse: "s3://lake/some/prefix".into(), environment, ..Lake::new() };
    // The data is large and random enough to need a multipart upload.
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT, noise TEXT);
         INSERT INTO t SELECT i, 0, (SELECT string_agg(md5(i || '-' || j), '') FROM generate_series(1, 50) j) FROM generate_series(1, 10000) i;",
    );
    let options = ["--set", "num-sorted-run.compaction-trigger=2", "--set", "snapshot.num-retained.max=3"];
    let totals = "SELECT count(*) || ',' || sum(n) || ',' || min(noise) FROM public.t";
    let expected = || format!("\"{}\"", database.execute(totals));
    let first = lake.start_sync(&database.url(), &options);
    for round in 1..4 {
        lake.wait_for(totals, &expected());
        database.execute(&format!(
            "UPDATE t SET n = n + {round} WHERE id % 7 = {round}; DELETE FROM t WHERE id % 100 = {round};"
        ));
    }
    lake.sync(&database.url(), &options);
    first.wait().assert_failure(1, "another process has taken over", "one process");
    assert_eq!(lake.sql(totals), expected());

    lake.environment.push(("AWS_SECRET_ACCESS_KEY", "wrong".into()));
    lake.try_sync(&database.url(), &[]).assert_failure(1, "s3://lake/some/prefix", "credentials");
}

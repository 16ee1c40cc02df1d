//! Tests that the files and bytes of a table stay in proportion to its rows.

use std::ops::Range;

use serde_json::json;
use twox_hash::XxHash64;

use super::{Fixture, Row, parse_schema, row};
use crate::changelog::RowKind::{self, Delete, Insert};
use crate::changelog::{Alteration, Change, ColumnOrigin, SizeEstimate};
use crate::connector::CatchUp;
use crate::storage::Folder;
use crate::units::MIB;

pub async fn new_fixture(key: &[&str], options: &str) -> Fixture {
    Fixture::new(Folder::in_memory(), parse_schema("id BIGINT, token STRING", key), options, 512 * MIB).await
}

/// A row with a value that does not compress well.
pub fn token_row(id: i64, version: u64) -> Row {
    let [high, low] = [0, 1].map(|half| XxHash64::oneshot(2 * version + half, &id.to_le_bytes()));
    row(json!({"id": id, "token": format!("t{high:x}{low:x}")}))
}

pub fn inserts(ids: Range<i64>) -> Vec<(RowKind, Row)> {
    ids.map(|id| (Insert, token_row(id, 0))).collect()
}

async fn table_bytes(fixture: &Fixture) -> u64 {
    fixture.latest().await.1.tree.files().map(|file| file.size).sum()
}

async fn start_copy(fixture: &mut Fixture) {
    let origins = ColumnOrigin::by_name(&fixture.schema, |_| true);
    let alteration = Alteration { schema: fixture.schema.clone().into(), origins };
    fixture.apply(Change::CopyStarted { alteration, size: SizeEstimate::default() }).await;
}

#[tokio::test]
async fn a_table_shrinks_after_most_of_its_rows_are_deleted() {
    let layouts: [(&[&str], &str); 5] = [
        (&["id"], ""),
        (&["id"], "deletion-vectors.enabled=true"),
        (&["id"], "changelog-producer=lookup"),
        (&["id"], "bucket=-1"),
        (&[], ""),
    ];
    for ((key, options), checkpoints) in layouts.into_iter().flat_map(|layout| [(layout, 1), (layout, 9)]) {
        let mut fixture = new_fixture(key, options).await;
        fixture.write(&inserts(0..10_000)).await;
        fixture.checkpoint(CatchUp::UntilIdle).await;
        let before = table_bytes(&fixture).await;

        let deleted = |id| if key.is_empty() { token_row(id, 0) } else { row(json!({"id": id})) };
        let deletes = Vec::from_iter((0..10_000).filter(|id| id % 100 != 0).map(|id| (Delete, deleted(id))));
        for part in deletes.chunks(deletes.len() / checkpoints) {
            fixture.write(part).await;
            fixture.checkpoint(CatchUp::UntilIdle).await;
        }
        let after = table_bytes(&fixture).await;
        assert!(after * 3 < before, "{key:?} {options} in {checkpoints} checkpoints: {before} bytes became {after}");
        assert_eq!(fixture.rows_at(None).await.len(), 100);
    }
}

#[tokio::test]
async fn deletes_during_a_copy_are_kept_for_the_rows_that_are_still_to_come() {
    let mut fixture = new_fixture(&["id"], "file.compression=none").await;
    start_copy(&mut fixture).await;
    for part in 0..6 {
        fixture.write(&Vec::from_iter((0..1000).map(|nth| (Delete, row(json!({"id": nth * 6 + part})))))).await;
        fixture.checkpoint(CatchUp::UntilIdle).await;
    }
    fixture.apply(Change::CopiedRows(fixture.batch(&inserts(0..6010)))).await;
    fixture.apply(Change::CopyFinished).await;
    fixture.checkpoint(CatchUp::UntilIdle).await;
    assert_eq!(fixture.rows_at(None).await, Vec::from_iter((6000..6010).map(|id| token_row(id, 0))));
    assert_eq!(fixture.latest().await.1.tree.files().map(|file| file.rows).sum::<i64>(), 10);
}

//! Tests of several sinks that write one table, as the members of a consumer group do.

use std::collections::{BTreeMap, BTreeSet};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::{Fixture, Row, parse_schema, read, row};
use crate::changelog::{Change, RowKind};
use crate::connector::{CatchUp, GroupCommits, Maintenance, MaintenanceShare, Role, Sink, SinkContext};
use crate::error::Kind;
use crate::sinks::lake::LakeSink;
use crate::storage::Folder;
use crate::table::format::Level;
use crate::table::read::Scan;
use crate::table::views::{GROUP_OPTION, audit};
use crate::units::MIB;

const MEMBERS: usize = 3;
const LEADER: usize = 0;
/// A leader that the group has replaced, and that takes all buckets for its own. It writes no rows.
const REPLACED: usize = MEMBERS;
const BUCKETS: usize = 6;
const WITH_VIEWS: &str = "bucket=6 inlet.views=iceberg,delta";

struct Group {
    /// Its own sink is unused.
    fixture: Fixture,
    members: Vec<LakeSink>,
}

impl Group {
    async fn new(options: &str) -> Self {
        let schema = parse_schema("id BIGINT, n BIGINT", &["id"]);
        let fixture = Fixture::new(Folder::in_memory(), schema, options, 64 * MIB).await;
        let mut group = Self { fixture, members: Vec::new() };
        for member in 0..=REPLACED {
            let sink = group.open(member).await;
            group.members.push(sink);
            group.send_schema(member).await;
            group.checkpoint(member).await;
        }
        group
    }

    async fn open(&self, member: usize) -> LakeSink {
        let fixture = &self.fixture;
        let partitions = Vec::from_iter((0..MEMBERS).map(|partition| [partition, REPLACED].contains(&member)));
        let context = SinkContext {
            warehouse: &fixture.warehouse,
            env: &fixture.folder.env,
            pipeline: "test",
            identity: "0123456789ab",
            memory: fixture.memory,
            source_can_copy_again: false,
            role: if [LEADER, REPLACED].contains(&member) { Role::Leader } else { Role::Follower },
            maintenance_share: MaintenanceShare::of_partitions(partitions),
        };
        let mut sink = LakeSink::new(Some(fixture.config.clone()), &context);
        sink.recover(fixture.record.as_ref()).await.unwrap();
        sink.commit().await.unwrap();
        sink
    }

    async fn send_schema(&mut self, member: usize) {
        let schema = Change::Schema(self.fixture.schema.clone().into());
        self.members[member].apply(self.fixture.folder.id.clone(), schema).await.unwrap();
    }

    /// Gives the member these changes, and commits them.
    async fn commit(&mut self, member: usize, changes: &[(RowKind, Row)]) {
        let rows = Change::Rows(self.fixture.batch(changes));
        self.members[member].apply(self.fixture.folder.id.clone(), rows).await.unwrap();
        self.checkpoint(member).await;
    }

    async fn checkpoint(&mut self, member: usize) {
        let (sink, id) = (&mut self.members[member], self.fixture.checkpoint.next());
        sink.prepare(id).await.unwrap();
        self.fixture.record = Some(sink.renumber(id, true).await.unwrap().0);
        self.fixture.checkpoint = id;
        sink.commit().await.unwrap();
    }

    async fn poll(&mut self, member: usize, has_new_checkpoint: bool) {
        let sink = &mut self.members[member];
        sink.load_group_commits(has_new_checkpoint).await.unwrap();
        sink.finish_publishing().await.unwrap();
        sink.make_rows_visible(false).await.unwrap();
        sink.finish_publishing().await.unwrap();
    }

    /// The rows that a reader finds if it skips level 0 and merges nothing, sorted by their keys. Both views must show
    /// the same files.
    async fn published_rows(&self) -> Vec<Row> {
        let (layout, version) = self.fixture.latest().await;
        assert_eq!(audit::check(&layout).await.unwrap(), [version.id().unwrap(); 2]);
        let files = layout.read_optimized_files(&version.tree);
        let rows = read(&layout.schema, Scan::full(&layout, &files).unwrap().inserts()).await;
        by_key(rows.into_iter().map(|(_, row)| row).collect())
    }
}

fn by_key(mut rows: Vec<Row>) -> Vec<Row> {
    rows.sort_by_key(|row| row["id"].as_u64());
    rows
}

fn inserts(n: usize) -> Vec<(RowKind, Row)> {
    Vec::from_iter((0..100).map(|id| (RowKind::Insert, row(json!({"id": id, "n": n})))))
}

async fn buckets_with_new_files(fixture: &Fixture) -> usize {
    let (_, version) = fixture.latest().await;
    BTreeSet::from_iter(version.tree.files().filter(|file| file.level == Level::ZERO).map(|file| &file.bucket)).len()
}

#[tokio::test]
async fn each_member_compacts_its_share_and_the_views_do_not_wait_for_the_others() {
    let mut group = Group::new(WITH_VIEWS).await;
    group.commit(1, &inserts(1)).await;
    let mut shown = 0;
    for member in 0..MEMBERS {
        group.poll(member, true).await;
        assert_eq!(buckets_with_new_files(&group.fixture).await, BUCKETS - (member + 1) * BUCKETS / MEMBERS);
        group.poll(LEADER, false).await;
        let before = std::mem::replace(&mut shown, group.published_rows().await.len());
        assert!(shown > before);
    }
    assert_eq!(shown, 100);
}

#[tokio::test]
async fn background_compaction_is_shared_too() {
    let mut group = Group::new("bucket=6 num-sorted-run.compaction-trigger=2").await;
    for n in 0..3 {
        group.commit(LEADER, &inserts(n)).await;
    }
    for member in 0..MEMBERS {
        group.checkpoint(member).await;
        group.members[member].catch_up(CatchUp::UntilIdle).await.unwrap();
        assert_eq!(buckets_with_new_files(&group.fixture).await, BUCKETS - (member + 1) * BUCKETS / MEMBERS);
    }
}

#[tokio::test]
async fn a_follower_that_ends_its_run_leaves_the_views_complete() {
    let mut group = Group::new(WITH_VIEWS).await;
    group.commit(1, &inserts(1)).await;
    group.members[1].make_rows_visible(true).await.unwrap();
    group.members[1].finish_publishing().await.unwrap();
    assert_eq!(group.published_rows().await.len(), 100);

    // A single process takes over, and its views show whole checkpoints again.
    assert!(group.fixture.latest().await.0.schema.options.contains_key(GROUP_OPTION));
    group.fixture.restart().await;
    group.fixture.checkpoint(CatchUp::UntilIdle).await;
    assert!(!group.fixture.latest().await.0.schema.options.contains_key(GROUP_OPTION));
}

#[tokio::test]
async fn a_member_does_not_compact_a_column_that_it_does_not_know() {
    let mut group = Group::new(WITH_VIEWS).await;
    group.fixture.schema = parse_schema("id BIGINT, n BIGINT, more BIGINT", &["id"]);
    group.send_schema(1).await;
    group.commit(1, &[(RowKind::Insert, row(json!({"id": 1, "more": 7})))]).await;
    assert_eq!(group.members[REPLACED].load_group_commits(true).await.unwrap_err().kind(), Kind::GroupConflict);
    assert!(group.members[REPLACED].make_rows_visible(false).await.is_err());
    assert_eq!(group.fixture.rows_at(None).await, [row(json!({"id": 1, "more": 7}))]);
}

/// A member that has loaded the table in one step and compacts it in a later one acts as if it had been paused.
#[tokio::test]
async fn stale_and_overlapping_compactions_change_no_row() {
    for seed in 0..6 {
        let (mut random, is_sum) = (StdRng::seed_from_u64(seed), seed % 2 == 1);
        let engine = if is_sum { "merge-engine=aggregation fields.n.aggregate-function=sum" } else { "" };
        let mut group = Group::new(&format!("{WITH_VIEWS} {engine}")).await;
        let mut model = BTreeMap::<usize, usize>::new();
        for step in 1..=80 {
            let member = random.random_range(0..=REPLACED);
            match random.random_range(0..8) {
                0..3 if member != REPLACED => {
                    let mut changes = Vec::new();
                    for _ in 0..8 {
                        // The order of a sum's changes does not matter, so every member may have every key.
                        let partition = if is_sum { random.random_range(0..MEMBERS) } else { member };
                        let id = random.random_range(0..10usize) * MEMBERS + partition;
                        let is_delete = !is_sum && random.random_range(0..4) == 0;
                        let before = model.remove(&id).filter(|_| is_sum).unwrap_or(0);
                        model.extend((!is_delete).then_some((id, before + step)));
                        let kind = if is_delete { RowKind::Delete } else { RowKind::Insert };
                        changes.push((kind, row(json!({"id": id, "n": step}))));
                    }
                    group.commit(member, &changes).await;
                }
                0..5 => group.members[member].load_group_commits(true).await.unwrap(),
                5 | 6 => group.members[member].make_rows_visible(false).await.unwrap(),
                _ => {
                    group.members[member].finish_publishing().await.unwrap();
                    let restarted = group.open(member).await;
                    group.members[member] = restarted;
                    group.send_schema(member).await;
                }
            }
            let expected = Vec::from_iter(model.iter().map(|(id, n)| row(json!({"id": id, "n": n}))));
            assert_eq!(by_key(group.fixture.rows_at(None).await), expected, "seed {seed}, step {step}");
            if step % 20 == 0 {
                group.members[REPLACED].finish_publishing().await.unwrap();
                // One poll by each member, of which the leader's is the last, shows every committed row.
                for member in (0..MEMBERS).rev() {
                    group.poll(member, true).await;
                }
                assert_eq!(group.published_rows().await, expected, "seed {seed}, step {step}");
            }
        }
    }
}

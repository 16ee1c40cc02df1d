//! A process's membership in a Kafka consumer group. The group is used only to distribute the partitions.
//!
//! The consumer that joins the group reads no messages. A slow lake therefore cannot get it evicted, and reading can
//! restart from a checkpoint without a rebalance. Correctness does not depend on the group's assignment being
//! exclusive: see [`Member::merge`].

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use rdkafka::Offset;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::sync::{mpsc, watch};

use super::KafkaSource;
use super::brokers::{Brokers, PartitionId};
use super::reader::KafkaQueue;
use super::start_offsets::Cursor;
use crate::changelog::SourceState;
use crate::connector::{Assignment, Link, MaintenanceShare, Member, MergedState};
use crate::environment::Job;
use crate::error::{Error, Result};
use crate::events::InternalEvent;
use crate::sources::queue::{self, QueueConfig};

const GROUP_DEFAULTS: [(&str, &str); 3] = [
    ("session.timeout.ms", "10000"),
    ("heartbeat.interval.ms", "1000"),
    // `range` would give the first partition of every topic to one member.
    ("partition.assignment.strategy", "roundrobin"),
];
const FATAL_JOIN_ERRORS: [Code; 5] = [
    Code::GroupAuthorizationFailed,
    Code::InvalidSessionTimeout,
    Code::InconsistentGroupProtocol,
    Code::InvalidGroupId,
    Code::Fatal,
];
const POLL_TIMEOUT: Duration = Duration::from_millis(100);
const LEAVE_TIMEOUT: Duration = Duration::from_secs(3);
const LOGIN_RETRY_PAUSE: Duration = Duration::from_secs(1);

type Offsets = Vec<(PartitionId, i64)>;

/// The partitions that the group has assigned to this process for now.
#[derive(Clone)]
pub struct AssignedPartitions {
    partitions: BTreeSet<PartitionId>,
    /// Whether this process is the leader, which publishes the views. This is not Kafka's group leader, but the process
    /// with the first partition of the first topic.
    is_leader: bool,
    maintenance_share: MaintenanceShare,
    commits: mpsc::WeakUnboundedSender<Offsets>,
}

impl AssignedPartitions {
    /// `topics` has the number of partitions of each of the group's topics.
    fn new(
        partitions: BTreeSet<PartitionId>,
        topics: &BTreeMap<String, i32>,
        commits: mpsc::WeakUnboundedSender<Offsets>,
    ) -> Self {
        let is_own = Vec::from_iter(partition_ids(topics).map(|id| partitions.contains(&id)));
        let is_leader = is_own.first() == Some(&true);
        Self { partitions, is_leader, maintenance_share: MaintenanceShare::of_partitions(is_own), commits }
    }

    pub(super) fn contains(&self, topic: &str, number: i32) -> bool {
        self.partitions.contains(&(topic.to_owned(), number))
    }

    /// Passes offsets to the member's consumer to commit, because the brokers accept a group's offsets only from its
    /// members.
    pub(super) fn commit(&self, offsets: Offsets) {
        // If the member has left the group, the offsets are dropped.
        let _ = self.commits.upgrade().map(|commits| commits.send(offsets));
    }
}

pub struct KafkaMember {
    source: KafkaSource,
    group: String,
    /// For a run with `--once`, the end offset of each partition when the run began.
    end_offsets: Offsets,
    assignments: watch::Receiver<Option<AssignedPartitions>>,
    /// The offsets to commit go through this channel. Closing it makes the member leave the group.
    commits: mpsc::UnboundedSender<Offsets>,
    membership: Job<()>,
}

impl KafkaMember {
    pub(super) async fn join(source: KafkaSource, group: String, once: bool) -> Result<Self> {
        let (brokers, config) = (connect_member(&source, &group).await?, source.config.clone());
        let (brokers, end_offsets) = Job::spawn(async move {
            let end_offsets = if once { fetch_end_offsets(&brokers, &config)? } else { Vec::new() };
            Ok((brokers, end_offsets))
        })
        .await?;
        let ((assignment_sender, assignments), (commits, mut to_commit)) =
            (watch::channel(None), mpsc::unbounded_channel());
        let commit_sender = commits.downgrade();
        let (own_source, own_group) = (source.clone(), group.clone());
        let membership = Job::spawn(async move {
            let mut brokers = brokers;
            while stay_in_group(&brokers, &own_source, &commit_sender, &assignment_sender, &mut to_commit)?
                == Exit::LogInAgain
            {
                tokio::time::sleep(LOGIN_RETRY_PAUSE).await;
                // If the password cannot be read now, the old client fails again. The reader reports the cause.
                if let Ok(renewed) = connect_member(&own_source, &own_group).await {
                    brokers = renewed;
                }
            }
            Ok(())
        });
        Ok(Self { source, group, end_offsets, assignments, commits, membership })
    }
}

#[async_trait]
impl Member for KafkaMember {
    async fn assignment(&mut self) -> Result<Assignment> {
        let assigned = self.assignments.wait_for(Option::is_some).await.ok().and_then(|assigned| assigned.clone());
        let Some(assigned) = assigned.filter(|_| self.assignments.has_changed().is_ok()) else {
            return (&mut self.membership).await.and(Err(Error::internal("a member left its group unasked")));
        };
        let (source, group) = (self.source.clone(), self.group.clone());
        Ok(Assignment {
            is_leader: assigned.is_leader,
            maintenance_share: assigned.maintenance_share.clone(),
            read: Box::new(move |link| Box::pin(read_assigned(source, group, assigned, link))),
        })
    }

    async fn wait_for_reassignment(&mut self) {
        // If the membership has failed, `assignment` reports the error.
        let _ = self.assignments.changed().await;
    }

    fn merge(
        &self,
        base: Option<&SourceState>,
        own: &SourceState,
        newest: Option<&SourceState>,
    ) -> Result<Option<MergedState>> {
        queue::merge_progress::<Cursor>(base, own, newest)
    }

    fn has_reached_end_offsets(&self, state: Option<&SourceState>) -> Result<bool> {
        let cursors = queue::saved_cursors::<Cursor>(state)?;
        Ok(self.end_offsets.iter().all(|((topic, number), end)| {
            cursors.get(topic).and_then(|of_topic| of_topic.get(number)).is_some_and(|cursor| cursor.next >= *end)
        }))
    }

    async fn leave(self: Box<Self>) {
        drop(self.commits);
        if self.assignments.has_changed().is_ok() {
            let _ = tokio::time::timeout(LEAVE_TIMEOUT, self.membership).await;
        }
    }
}

async fn connect_member(source: &KafkaSource, group: &str) -> Result<Brokers> {
    let mut client = source.properties.login_config().await?;
    client.set("group.id", group).set("auto.offset.reset", "latest");
    for (key, value) in GROUP_DEFAULTS {
        if client.get(key).is_none() {
            client.set(key, value);
        }
    }
    let mut brokers = Brokers::connect(client, &source.properties)?;
    brokers.is_assigned = true;
    Ok(brokers)
}

async fn read_assigned(source: KafkaSource, group: String, assigned: AssignedPartitions, link: Link) -> Result<()> {
    let mut client = source.properties.login_config().await?;
    client.set("group.id", group);
    let config = source.config.clone();
    let brokers = Brokers::connect_to_read(client, &source.properties, &config, link.context.memory)?;
    queue::run_read_loop(KafkaQueue::new(brokers, source, link.context.once, Some(assigned)), &config, link).await
}

fn partition_ids(topics: &BTreeMap<String, i32>) -> impl Iterator<Item = PartitionId> {
    topics.iter().flat_map(|(topic, count)| (0..*count).map(|number| (topic.clone(), number)))
}

fn fetch_end_offsets(brokers: &Brokers, config: &QueueConfig) -> Result<Offsets> {
    let ids = Vec::from_iter(partition_ids(&brokers.topics(config)?));
    let ends = if ids.is_empty() { Vec::new() } else { brokers.offsets_at(&ids, Offset::End)? };
    let leaderless = || Error::unreachable("a partition has no leader").help("check the brokers");
    ids.into_iter().zip(ends).map(|(id, end)| Ok((id, end.ok_or_else(leaderless)?))).collect()
}

/// Why [`stay_in_group`] has returned.
#[derive(PartialEq)]
enum Exit {
    Leave,
    /// The brokers have refused a password that may have been renewed since. Only a new client can use the new one.
    LogInAgain,
}

/// Keeps the consumer in its group, and publishes each assignment. Blocks until `commits` is closed. Connection errors
/// are ignored here, because the reader reports them.
fn stay_in_group(
    brokers: &Brokers,
    source: &KafkaSource,
    commit_sender: &mpsc::WeakUnboundedSender<Offsets>,
    assignments: &watch::Sender<Option<AssignedPartitions>>,
    commits: &mut mpsc::UnboundedReceiver<Offsets>,
) -> Result<Exit> {
    let config = &*source.config;
    let (mut topics, mut last_discovery) = (None::<BTreeMap<String, i32>>, None::<Instant>);
    let mut partitions = None;
    loop {
        if last_discovery.is_none_or(|then| then.elapsed() >= config.discovery_interval) {
            let found = brokers.topics(config).ok();
            match found.as_ref().filter(|found| topics.as_ref().is_none_or(|known| !known.keys().eq(found.keys()))) {
                Some(found) if found.is_empty() => partitions = Some(BTreeSet::new()),
                Some(found) => {
                    let names = Vec::from_iter(found.keys().map(String::as_str));
                    brokers.consumer.subscribe(&names).map_err(|error| brokers.explain_error(error))?;
                }
                None => {}
            }
            (topics, last_discovery) = (found.or(topics), Some(Instant::now()));
            if let (Some(partitions), Some(topics)) = (&partitions, &topics) {
                let new = AssignedPartitions::new(partitions.clone(), topics, commit_sender.clone());
                let is_same = |old: &AssignedPartitions| {
                    old.partitions == new.partitions && old.maintenance_share == new.maintenance_share
                };
                if !assignments.borrow().as_ref().is_some_and(is_same) {
                    InternalEvent::PartitionsAssigned { count: partitions.len() }.emit();
                    assignments.send_replace(Some(new));
                }
            }
        }
        if let Some(error) = brokers.consumer.poll(POLL_TIMEOUT).and_then(Result::err) {
            let code = error.rdkafka_error_code();
            if code.is_some_and(|code| FATAL_JOIN_ERRORS.contains(&code)) {
                return Err(Error::setup(format!("cannot join the consumer group: {error}"))
                    .help("check the group's ACLs and session.timeout.ms, and that only inlet uses the group"));
            } else if code == Some(Code::Authentication) && source.properties.has_renewable_password() {
                return Ok(if commits.is_closed() { Exit::Leave } else { Exit::LogInAgain });
            }
        }
        if let Some(assigned) = brokers.consumer.context().take_assignment() {
            // New partitions may have caused the rebalance. The members have to agree on their number, so the
            // assignment is published after a new discovery.
            (partitions, last_discovery) = (Some(assigned), None);
        }
        loop {
            match commits.try_recv() {
                Ok(offsets) => brokers.commit(&offsets, CommitMode::Async)?,
                Err(mpsc::error::TryRecvError::Empty) => break,
                Err(mpsc::error::TryRecvError::Disconnected) => return Ok(Exit::Leave),
            }
        }
    }
}

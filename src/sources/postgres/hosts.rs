//! Chooses one server among the hosts of the settings. All connections of a session then go to that host.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use super::connection::Connection;
use super::slot::Slot;
use super::start::LogState;
use super::timeline;
use crate::error::{Error, Kind, Result};
use crate::sources::database::{OTHER_SERVER_HELP, ServerConfig};

/// Once a suitable host has answered, the other hosts get this long. One of them may be a better choice.
const WAIT_FOR_OTHER_HOSTS: Duration = Duration::from_secs(3);
/// How long a pipeline waits for a host that may have its slot, before it copies its tables from another host.
const WAIT_FOR_SLOT: Duration = Duration::from_secs(300);
const INSTANCE_SQL: &str = "
    SELECT system_identifier::text, pg_postmaster_start_time()::text, pg_is_in_recovery(),
           current_setting('server_version_num')::int / 10000
    FROM pg_control_system()";

/// One running server in one role. After a restart or a promotion, the server is another instance.
#[derive(Clone, PartialEq)]
pub struct Instance {
    /// Identifies the cluster and the database. A primary and its standbys have the same value.
    pub system: String,
    pub started: String,
    pub is_standby: bool,
    /// The major version.
    pub version: i32,
}

impl Instance {
    /// Fails if the checkpoint is from another cluster or database.
    pub fn require_system_of(&self, saved: &LogState) -> Result<()> {
        match saved.system == self.system {
            true => Ok(()),
            false => Err(Error::setup("this pipeline was started on another Postgres server or database")
                .help(OTHER_SERVER_HELP)),
        }
    }
}

/// A connection to one host.
pub struct Host {
    /// The settings, with only this host.
    pub server: Arc<ServerConfig>,
    pub connection: Connection,
    pub instance: Instance,
}

impl Host {
    pub async fn connect(server: Arc<ServerConfig>) -> Result<Self> {
        let connection = Connection::open(&server).await?;
        let row = server.with_connect_timeout(connection.query_one(INSTANCE_SQL, &[])).await?;
        let system = format!("{}/{}", row.get::<_, &str>(0), server.database.as_deref().unwrap_or_default());
        let instance = Instance { system, started: row.get(1), is_standby: row.get(2), version: row.get(3) };
        Ok(Self { server, connection, instance })
    }

    /// Opens another connection to `instance`. Fails if the host's address leads to another server by now.
    pub async fn reconnect(server: Arc<ServerConfig>, instance: &Instance) -> Result<Self> {
        let host = Self::connect(server).await?;
        match host.instance == *instance {
            true => Ok(host),
            false => Err(Error::unreachable(format!("{} was restarted, promoted or replaced", host.address()))
                .help("run the command again")),
        }
    }

    pub fn address(&self) -> String {
        format!("{}:{}", self.server.hostname, self.server.port)
    }
}

/// The kind of server to connect to, as `target_session_attrs` names it.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Any,
    Primary,
    Standby,
    PreferStandby,
}

impl Role {
    pub fn wanted_by(server: &ServerConfig) -> Self {
        match server.parameter("target_session_attrs") {
            Some("primary" | "read-write") => Self::Primary,
            Some("standby" | "read-only") => Self::Standby,
            Some("prefer-standby") => Self::PreferStandby,
            _ => Self::Any,
        }
    }
}

/// The hosts of a pipeline's source.
pub struct Hosts {
    server: Arc<ServerConfig>,
    /// When the pipeline began to wait for an unreachable host that may have its slot.
    slot_missing_since: Mutex<Option<Instant>>,
}

impl Hosts {
    pub fn new(server: Arc<ServerConfig>) -> Self {
        Self { server, slot_missing_since: Mutex::default() }
    }

    /// Connects for a command that has no checkpoint at hand. A primary is accepted even if the settings ask for a
    /// standby, because a pipeline keeps reading its standby after that is promoted.
    pub async fn any(&self) -> Result<Host> {
        let role = match Role::wanted_by(&self.server) {
            Role::Standby => Role::PreferStandby,
            role => role,
        };
        Ok(choose(&self.server, role, None).await?.best.host)
    }

    /// Connects to the host whose log the pipeline reads. `saved` is the state in its checkpoint, if it has one.
    pub async fn choose(&self, saved: Option<&LogState>) -> Result<Host> {
        let Choice { best, connect_errors } = choose(&self.server, Role::wanted_by(&self.server), saved).await?;
        let Host { server, instance, .. } = &best.host;
        let is_old_primary = match saved.and_then(|saved| saved.timeline) {
            Some(earlier) if !connect_errors.is_empty() && !instance.is_standby => {
                timeline::current(server).await? < earlier
            }
            _ => false,
        };
        // If the pipeline was reading a primary and another primary lacks the slot, a failover has happened, and
        // waiting would not help. If a standby is involved, or the best host is an outdated primary, the host with the
        // slot may only be restarting. The pipeline then waits for it, because moving to another host means copying
        // every table again.
        let involves_standby = saved.is_some_and(|saved| saved.slot_is_from_standby || instance.is_standby);
        let mut missing_since = self.slot_missing_since.lock().unwrap_or_else(PoisonError::into_inner);
        if !is_old_primary && (best.has_slot || !involves_standby) {
            *missing_since = None;
        } else if !connect_errors.is_empty() && missing_since.get_or_insert_with(Instant::now).elapsed() < WAIT_FOR_SLOT
        {
            let cause =
                format!("the host that the pipeline has been reading does not answer: {}", connect_errors.join("; "));
            return Err(Error::unreachable(cause).help("start the missing host, or take it out of the URL"));
        }
        Ok(best.host)
    }
}

/// Connects to the primary of the cluster that `standby` belongs to.
pub async fn primary_of(standby: &Instance, server: &Arc<ServerConfig>) -> Result<Host> {
    let primary = choose(server, Role::Primary, None).await?.best.host;
    match primary.instance.system == standby.system {
        true => Ok(primary),
        false => Err(Error::setup(format!("{} is not the primary of the standby", primary.address()))
            .help("list only a primary and its own standbys in the URL")),
    }
}

/// Connects to one of the hosts that `copy-from` names.
pub async fn replica(server: &Arc<ServerConfig>) -> Result<Host> {
    Ok(choose(server, Role::PreferStandby, None).await?.best.host)
}

struct Candidate {
    host: Host,
    /// Whether the host has the pipeline's slot. A standby's synchronized copy does not count, because it cannot be
    /// read.
    has_slot: bool,
}

impl Candidate {
    async fn probe(server: ServerConfig, saved: Option<&LogState>) -> Result<Self> {
        let host = Host::connect(Arc::new(server)).await?;
        let slot = match saved.filter(|saved| saved.system == host.instance.system) {
            Some(saved) => Slot { connection: &host.connection, name: &saved.slot }.state().await?,
            None => None,
        };
        Ok(Self { has_slot: slot.is_some_and(|slot| !slot.is_synchronized_copy), host })
    }

    /// Lower ranks are better. `None` means that the host must not be used.
    fn rank(&self, role: Role, saved: Option<&LogState>, is_only_host: bool) -> Option<u8> {
        let has_read_standby = saved.is_some_and(|saved| saved.slot_is_from_standby);
        match (role, self.host.instance.is_standby) {
            (Role::Primary, true) => None,
            _ if self.has_slot && (has_read_standby || role == Role::PreferStandby) => Some(0),
            (Role::Primary | Role::Any, false) | (Role::Standby | Role::PreferStandby, true) => Some(1),
            (Role::PreferStandby, false) => Some(2),
            (Role::Standby, false) => None,
            // A pipeline that reads a primary meets a standby only during a failover, and waits for the promotion.
            (Role::Any, true) => (has_read_standby || (saved.is_none() && is_only_host)).then_some(2),
        }
    }
}

struct Choice {
    best: Candidate,
    /// One message for each host that could not be reached.
    connect_errors: Vec<String>,
}

async fn choose(server: &Arc<ServerConfig>, role: Role, saved: Option<&LogState>) -> Result<Choice> {
    let (is_only_host, mut probes) = (server.other_hosts.is_empty(), FuturesUnordered::new());
    for (order, host) in server.each_host().into_iter().enumerate() {
        probes.push(async move { (order, Candidate::probe(host, saved).await) });
    }
    let (mut suitable, mut unsuitable, mut errors, mut deadline) = (Vec::new(), Vec::new(), Vec::new(), None);
    loop {
        let answer = match deadline {
            Some(deadline) => timeout_at(deadline, probes.next()).await.unwrap_or(None),
            None => probes.next().await,
        };
        match answer {
            Some((order, Ok(candidate))) => match candidate.rank(role, saved, is_only_host) {
                Some(rank) => {
                    deadline = deadline.or(Some(Instant::now() + WAIT_FOR_OTHER_HOSTS));
                    suitable.push((rank, order, candidate));
                }
                None => unsuitable.push(candidate.host),
            },
            Some((_, Err(error))) => errors.push(error),
            None => break,
        }
    }
    let mut connect_errors = Vec::from_iter(errors.iter().map(ToString::to_string));
    connect_errors.extend((!probes.is_empty()).then(|| "a host does not answer".to_owned()));

    // An old primary can go on running after its standby was promoted. The promoted server has the later timeline.
    let has_several_primaries =
        suitable.iter().filter(|(.., candidate)| !candidate.host.instance.is_standby).count() > 1;
    let (mut ranked, mut timeline_error) = (Vec::new(), None);
    for (rank, order, candidate) in suitable {
        let Host { server, instance, .. } = &candidate.host;
        let timeline = if has_several_primaries { timeline::current(server).await } else { Ok(0) };
        let is_other_system = saved.is_some_and(|saved| saved.system != instance.system);
        match timeline {
            Ok(timeline) => {
                ranked.push(((is_other_system, rank, instance.is_standby, Reverse(timeline), order), candidate));
            }
            Err(error) => timeline_error = Some(error),
        }
    }
    // A primary whose timeline could not be read may be the newest one. It is ignored only if another primary is on a
    // later timeline than the checkpoint.
    let earlier = saved.and_then(|saved| saved.timeline).unwrap_or(u32::MAX);
    let has_promoted = ranked.iter().any(|((.., Reverse(timeline), _), _)| *timeline > earlier);
    if let Some(error) = timeline_error.filter(|_| !has_promoted) {
        return Err(error);
    }
    match ranked.into_iter().min_by_key(|(key, _)| *key) {
        Some((_, best)) => Ok(Choice { best, connect_errors }),
        None => Err(no_suitable_host(role, &unsuitable, errors)),
    }
}

fn no_suitable_host(role: Role, unsuitable: &[Host], mut errors: Vec<Error>) -> Error {
    let have_all_refused = errors.len() == 1 || errors.iter().all(|error| error.kind() != Kind::Unreachable);
    if let Some(error) = errors.pop_if(|_| unsuitable.is_empty() && have_all_refused) {
        return error;
    }
    let (wanted, found, help) = match role {
        Role::Standby => ("standby", "primary", "add a standby to the URL, or remove target_session_attrs"),
        Role::PreferStandby => ("server", "", "check the hosts and their ports, and that the servers are running"),
        Role::Any | Role::Primary => (
            "primary",
            "standby",
            "wait for the failover to end, or add the primary to the URL; to read a standby, add \
             target_session_attrs=standby",
        ),
    };
    let roles = unsuitable.iter().map(|host| format!("{} is a {found}", host.address()));
    let causes = Vec::from_iter(roles.chain(errors.iter().map(ToString::to_string))).join("; ");
    Error::unreachable(format!("no {wanted} can be reached: {causes}")).help(help)
}

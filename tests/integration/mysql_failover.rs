//! MySQL and MariaDB fail over to real replicas, and move to new servers.

use crate::support::{
    Database, Engine, Event, Lake, Proxy, Reader, RunningInlet, Server, assert_mirrors, causes_recopy, wait_until,
};

const ENGINES: [Engine; 2] = [Engine::MySql, Engine::MariaDb];
const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);";

/// A primary with the table `t`, its replica, and a pipeline that reads the primary through an address that can move.
struct Cluster {
    running: RunningInlet,
    lake: Lake,
    primary: Database,
    replica: Database,
    address: Proxy,
}

impl Cluster {
    fn start(engine: Engine, flags: &[&str]) -> Self {
        let (primary, lake) = (Database::new(engine.start_node()), Lake::new());
        primary.execute(TABLE);
        let (replica, address) = (primary.start_replica(), Proxy::to(primary.server.port));
        let running = lake.start_sync(&primary.mysql_url_at(address.port), flags);
        let cluster = Self { running, lake, primary, replica, address };
        cluster.wait_for_ids("1");
        cluster
    }

    #[track_caller]
    fn wait_for_ids(&self, ids: &str) {
        self.lake.wait_for(&format!("SELECT id FROM {}.t ORDER BY id", self.primary.name), ids);
    }

    /// Gives the lake a row that the replica lacks.
    fn write_past_the_replica(&self) {
        self.replica.execute("STOP REPLICA");
        self.primary.execute("INSERT INTO t VALUES (2)");
        self.wait_for_ids("1 2");
    }

    fn move_address_to_the_replica(&self) {
        self.address.cut();
        self.address.lead_to(self.replica.server.port);
        self.address.restore();
    }
}

/// The ids of `t` in the one tag that keeps its rows from before a lost position.
#[track_caller]
fn rescued_ids(lake: &Lake, database: &Database) -> String {
    let [tag]: [String; 1] = serde_json::from_value(database.status_in(lake, "t")["rescue_tags"].clone()).unwrap();
    lake.sql(&format!("SELECT id FROM {}.t VERSION AS OF '{tag}' ORDER BY id", database.name))
}

#[test]
fn a_promoted_replica_that_lacks_a_transaction_is_copied_and_a_tag_keeps_the_lost_row() {
    for engine in ENGINES {
        let cluster = Cluster::start(engine, &[]);
        cluster.write_past_the_replica();
        cluster.replica.promote_replica();
        // On MariaDB, these transactions take the number of the lost one, and go beyond it.
        cluster.replica.execute("INSERT INTO t VALUES (3); INSERT INTO t VALUES (4);");
        cluster.move_address_to_the_replica();
        cluster.wait_for_ids("1 3 4");
        assert_eq!(rescued_ids(&cluster.lake, &cluster.replica), "1 2");
        assert_eq!(cluster.running.stop().recopies_of("t"), 1);
        cluster.replica.execute("INSERT INTO t VALUES (5)");
        assert!(!cluster.lake.sync(&cluster.replica.mysql_url_at(cluster.address.port), &[]).repeated_work());
        assert_mirrors(&cluster.lake, &cluster.replica, &[Reader::Inlet]);
    }
}

#[test]
fn a_stopped_pipeline_goes_on_at_the_address_of_a_promoted_replica() {
    for engine in ENGINES {
        let cluster = Cluster::start(engine, &[]);
        cluster.write_past_the_replica();
        let Cluster { running, lake, replica, .. } = cluster;
        running.stop();
        replica.promote_replica();
        // MariaDB does not show the user that replication is no longer configured.
        assert!(causes_recopy(
            &lake,
            &replica,
            if engine == Engine::MariaDb { "INSERT INTO t VALUES (3)" } else { "" }
        ));
        assert_eq!(rescued_ids(&lake, &replica), "1 2");
    }
}

#[test]
fn a_clone_from_an_older_backup_at_another_address_is_refused() {
    let (database, lake) = (Database::new(Engine::MySql.start_node()), Lake::new());
    let backed_up = database.execute(&format!("{TABLE} SELECT @@global.gtid_executed"));
    let clone = database.create_on(&Engine::MySql.start_node());
    clone.execute(&format!("{TABLE} SET GLOBAL gtid_purged = '+{backed_up}';"));
    causes_recopy(&lake, &database, "INSERT INTO t VALUES (2)");
    lake.try_sync(&clone.url(), &[]).assert_failure(1, "another MySQL server", "--accept-new-server");
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn a_replica_that_is_merely_behind_is_waited_for() {
    for engine in ENGINES {
        let cluster = Cluster::start(engine, &[]);
        cluster.write_past_the_replica();
        cluster.move_address_to_the_replica();
        wait_until("the status shows the wait", || {
            cluster.lake.status()["trouble"].to_string().contains("not reached")
        });
        assert!(cluster.lake.status().to_string().contains("`START REPLICA`"));
        cluster.replica.execute("START REPLICA");
        cluster.primary.execute("INSERT INTO t VALUES (3)");
        cluster.wait_for_ids("1 2 3");
        cluster.replica.promote_replica();
        cluster.replica.execute("INSERT INTO t VALUES (4)");
        cluster.wait_for_ids("1 2 3 4");
        assert!(!cluster.running.stop().recopied_any());
    }
}

#[test]
fn a_replica_that_will_never_catch_up_can_be_accepted() {
    let cluster = Cluster::start(Engine::MariaDb, &[]);
    cluster.write_past_the_replica();
    let Cluster { running, lake, replica, .. } = cluster;
    running.stop();
    lake.try_sync(&replica.url(), &[]).assert_failure(1, "has not reached", "--accept-new-server");
    lake.sync(&replica.url(), &["--accept-new-server"]);
    assert_mirrors(&lake, &replica, &[Reader::Inlet]);
    assert_eq!(rescued_ids(&lake, &replica), "1 2");
}

#[test]
fn a_switchover_is_noticed_although_the_old_connections_stay_open() {
    let cluster = Cluster::start(Engine::MariaDb, &[]);
    cluster.primary.execute("SET GLOBAL read_only = ON");
    cluster.replica.promote_replica();
    cluster.address.lead_to(cluster.replica.server.port);
    cluster.replica.execute("INSERT INTO t VALUES (2)");
    cluster.wait_for_ids("1 2");
    assert!(!cluster.running.stop().recopied_any());
}

#[test]
fn an_unfinished_copy_keeps_no_row_of_a_lost_transaction() {
    let cluster = Cluster::start(Engine::MariaDb, &["--copy-rate", "100"]);
    let Cluster { primary, replica, lake, .. } = &cluster;
    cluster.running.signal("STOP");
    primary.execute("CREATE TABLE big (id INT PRIMARY KEY, n INT) SELECT seq AS id, 0 AS n FROM seq_1_to_600");
    cluster.running.signal("CONT");
    wait_until("the copy starts", || cluster.running.log().copies_of("big") > 0);
    replica.wait_for_all_of(primary);
    replica.promote_replica();
    // The copy sees this change and the log does not, as if the primary had failed just before sending it.
    primary.execute_unlogged("UPDATE big SET n = 1");
    wait_until("changed rows are copied", || primary.status_in(lake, "big")["copied_rows"].as_i64() > Some(300));
    cluster.move_address_to_the_replica();
    lake.wait_for(&format!("SELECT count(*), sum(n) FROM {}.big", primary.name), "600,0");
    assert_eq!(cluster.running.stop().recopies_of("t"), 0);
}

#[test]
fn a_database_moves_to_a_new_server_of_either_kind() {
    let (mut database, lake) = (Database::new(Server::mysql(&[])), Lake::new());
    causes_recopy(&lake, &database, &format!("{TABLE} INSERT INTO t VALUES (2); CREATE TABLE left_behind LIKE t;"));
    for (server, id) in [(Server::mariadb(&[]), 3), (Server::mariadb(&[]), 4), (Engine::MySql.start_node(), 5)] {
        database = database.create_on(&server);
        database.execute(&format!("{TABLE} INSERT INTO t VALUES ({id});"));
        lake.try_sync(&database.url(), &[]).assert_failure(1, "another MySQL server", "--accept-new-server");
        let log = lake.sync(&database.url(), &["--accept-new-server"]);
        assert!(log.has(|event| matches!(event, Event::RowsRescued { .. })), "{log}");
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
        if id == 3 {
            assert_eq!(rescued_ids(&lake, &database), "1 2");
        }
        assert!(!causes_recopy(&lake, &database, "INSERT INTO t VALUES (9)"));
    }
}

#[test]
fn check_knows_that_a_retention_of_zero_means_none_on_azure() {
    for (options, is_azure) in [(&["--version=10.11.0-MariaDB-azure"][..], true), (&[], false)] {
        let database = Database::new(Server::mariadb(&[options, &["--expire-logs-days=0"]].concat()));
        let findings = Lake::new().run(&["check", &database.url()]).assert_success().stdout;
        assert_eq!(findings.contains("deletes its log as soon as"), is_azure, "{findings}");
        assert_eq!(findings.contains("keeps its log until it is purged"), !is_azure, "{findings}");
    }
}

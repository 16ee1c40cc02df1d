//! Real MongoDB servers: single-member replica sets, and sharded clusters made of them. All require a password and
//! offer TLS.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};

use bson::{Document, doc};
use mongodb::Client;

use super::processes::{Process, command_as_owner, folder_with_certificates, server_program, supervise};
use super::{PASSWORD, block_on, free_port, output_of, wait_until};

const TEST_COMMANDS: &str = "enableTestCommands=1";

pub struct Mongo {
    pub port: u16,
    /// A client that is logged in as an administrator.
    pub client: Client,
    pub process: Process,
}

/// One test's own database, with a user that may only read it.
pub struct MongoDatabase {
    pub server: Arc<Mongo>,
    /// The name of both the database and its user.
    pub name: String,
}

/// A config server and the shards `a` and `b` behind a router.
pub struct MongoCluster {
    pub router: Arc<Mongo>,
    pub shards: [Arc<Mongo>; 2],
    _config_server: Arc<Mongo>,
}

impl MongoCluster {
    pub fn start() -> Self {
        let member = |set: &str, role: &str| {
            let no_minimum = "reshardingMinimumOperationDurationMillis=0";
            Mongo::start_member(set, &[role, "--setParameter", TEST_COMMANDS, "--setParameter", no_minimum])
        };
        let config_server = member("settings", "--configsvr");
        let config_address = format!("settings/localhost:{}", config_server.port);
        let (port, process) = launch("mongos", &["--configdb", &config_address, "--setParameter", TEST_COMMANDS]);
        let router = Arc::new(Mongo { port, client: connect(port, &format!("root:{PASSWORD}@")), process });
        let shards = ["a", "b"].map(|name| {
            let shard = member(name, "--shardsvr");
            router.run("admin", doc! {"addShard": format!("{name}/localhost:{}", shard.port), "name": name});
            shard
        });
        Self { router, shards, _config_server: config_server }
    }
}

fn launch(program: &str, options: &[&str]) -> (u16, Process) {
    let (folder, port) = (folder_with_certificates(), free_port());
    let files = "umask 077; cat data/server.key data/server.crt >server.pem; echo membersonly >keyfile";
    output_of(command_as_owner(&folder, "sh").args(["-c", files]), "");
    let settings = "--bind_ip 127.0.0.1 --keyFile keyfile \
        --tlsMode allowTLS --tlsCertificateKeyFile server.pem --tlsCAFile ca.pem --tlsAllowConnectionsWithoutCertificates";
    let sockets = folder.clone();
    let process = supervise(folder, "KILL", server_program("mongodb", program), |command| {
        command
            .args(settings.split_whitespace())
            .args(["--port", &port.to_string(), "--unixSocketPrefix"])
            .arg(sockets)
            .args(["--filePermissions", "0777"])
            .args(options)
    });
    (port, process)
}

fn connect(port: u16, user: &str) -> Client {
    let options = "directConnection=true&serverSelectionTimeoutMS=180000";
    block_on(Client::with_uri_str(format!("mongodb://{user}127.0.0.1:{port}/?{options}"))).unwrap()
}

impl Mongo {
    pub fn start(options: &[&str]) -> Arc<Self> {
        Self::start_member("rs0", options)
    }

    fn start_member(set: &str, options: &[&str]) -> Arc<Self> {
        let settings = ["--dbpath", "data", "--replSet", set, "--wiredTigerCacheSizeGB", "0.5"];
        let (port, process) = launch("mongod", &[&settings, options].concat());
        let first = connect(port, "").database("admin");
        let run = |command: Document| block_on(first.run_command(command)).unwrap();
        run(doc! {"replSetInitiate": {"_id": set, "members": [{"_id": 0, "host": format!("localhost:{port}")}]}});
        wait_until("MongoDB has a primary", || run(doc! {"hello": 1}).get_bool("isWritablePrimary").unwrap());
        run(doc! {"createUser": "root", "pwd": PASSWORD, "roles": ["root"]});
        Arc::new(Self { port, client: connect(port, &format!("root:{PASSWORD}@")), process })
    }

    /// Adds a member that never becomes the primary, to a set that [`Mongo::start`] has made.
    pub fn add_secondary(&self) -> Self {
        let (port, process) =
            launch("mongod", &["--dbpath", "data", "--replSet", "rs0", "--wiredTigerCacheSizeGB", "0.5"]);
        let mut config = self.run("admin", doc! {"replSetGetConfig": 1}).get_document("config").unwrap().clone();
        let member = doc! {"_id": 1, "host": format!("localhost:{port}"), "priority": 0, "votes": 0};
        config.get_array_mut("members").unwrap().push(member.into());
        config.insert("version", config.get_i32("version").unwrap() + 1);
        let unnamed = connect(port, "").database("admin");
        let hello = || block_on(unnamed.run_command(doc! {"hello": 1}));
        hello().unwrap();
        self.run("admin", doc! {"replSetReconfig": config});
        wait_until("the member is a secondary", || hello().is_ok_and(|hello| hello.get_bool("secondary").unwrap()));
        Self { port, client: connect(port, &format!("root:{PASSWORD}@")), process }
    }

    #[track_caller]
    pub fn run(&self, database: &str, command: Document) -> Document {
        let answer = block_on(self.client.database(database).run_command(command)).unwrap();
        assert!(!answer.contains_key("writeErrors"), "{answer}");
        answer
    }
}

impl MongoDatabase {
    pub fn shared() -> Self {
        static SERVER: LazyLock<Arc<Mongo>> = LazyLock::new(|| Mongo::start(&[]));
        Self::new(SERVER.clone())
    }

    pub fn new(server: Arc<Mongo>) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("store{}", COUNT.fetch_add(1, Ordering::Relaxed));
        // SCRAM-SHA-1 takes fewer rounds of hashing, which is slow in a debug build.
        server
            .run(&name, doc! {"createUser": &name, "pwd": PASSWORD, "roles": ["read"], "mechanisms": ["SCRAM-SHA-1"]});
        Self { server, name }
    }

    pub fn url(&self) -> String {
        format!("mongodb://{0}:{PASSWORD}@localhost:{1}/{0}", self.name, self.server.port)
    }

    pub fn table(&self, collection: &str) -> String {
        format!("{}.{collection}", self.name)
    }

    #[track_caller]
    pub fn run(&self, command: Document) -> Document {
        self.server.run(&self.name, command)
    }

    #[track_caller]
    pub fn insert(&self, collection: &str, documents: impl IntoIterator<Item = Document>) {
        self.run(doc! {"insert": collection, "documents": Vec::from_iter(documents)});
    }

    #[track_caller]
    pub fn update(&self, collection: &str, filter: Document, update: Document) {
        let many = update.keys().any(|key| key.starts_with('$'));
        self.run(doc! {"update": collection, "updates": [{"q": filter, "u": update, "multi": many}]});
    }

    #[track_caller]
    pub fn delete(&self, collection: &str, filter: Document) {
        self.run(doc! {"delete": collection, "deletes": [{"q": filter, "limit": 0}]});
    }
}

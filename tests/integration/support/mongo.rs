//! Real MongoDB replica sets of one member, which ask for a password and offer TLS.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};

use bson::{Document, doc};
use mongodb::Client;

use super::processes::{Process, as_owner, certified_folder, server_program, supervise};
use super::{PASSWORD, block_on, free_port, output_of, wait_until};

pub struct Mongo {
    pub port: u16,
    /// As an administrator.
    pub client: Client,
    pub process: Process,
}

/// One test's own database, with a user that may only read it.
pub struct MongoDatabase {
    pub server: Arc<Mongo>,
    /// Also the user's name.
    pub name: String,
}

impl Mongo {
    pub fn start(options: &[&str]) -> Arc<Self> {
        let (folder, port) = (certified_folder(), free_port());
        let files = "umask 077; cat data/server.key data/server.crt >server.pem; echo membersonly >keyfile";
        output_of(as_owner(&folder, "sh").args(["-c", files]), "");
        let settings = "--dbpath data --bind_ip 127.0.0.1 --replSet rs0 --keyFile keyfile --wiredTigerCacheSizeGB 0.5 \
            --tlsMode allowTLS --tlsCertificateKeyFile server.pem --tlsCAFile ca.pem --tlsAllowConnectionsWithoutCertificates";
        let sockets = folder.clone();
        let process = supervise(folder, "KILL", server_program("mongodb", "mongod"), |command| {
            command
                .args(settings.split_whitespace())
                .args(["--port", &port.to_string(), "--unixSocketPrefix"])
                .arg(sockets)
                .args(["--filePermissions", "0777"])
                .args(options)
        });
        let connect = |user: &str| {
            block_on(Client::with_uri_str(format!("mongodb://{user}127.0.0.1:{port}/?directConnection=true"))).unwrap()
        };
        let first = connect("").database("admin");
        let run = |command: Document| block_on(first.run_command(command)).unwrap();
        run(doc! {"replSetInitiate": {"_id": "rs0", "members": [{"_id": 0, "host": format!("localhost:{port}")}]}});
        wait_until("MongoDB has a primary", || run(doc! {"hello": 1}).get_bool("isWritablePrimary").unwrap());
        run(doc! {"createUser": "root", "pwd": PASSWORD, "roles": ["root"]});
        Arc::new(Self { port, client: connect(&format!("root:{PASSWORD}@")), process })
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
        // Fewer rounds of hashing, which is slow in a debug build.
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

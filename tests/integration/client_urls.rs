//! A URL that `psql` or MySQL's clients take works for inlet too, also through a proxy that behaves as Neon's does.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::{Database, Event, Lake, PASSWORD, Server, free_port, output_of, tool_path, wait_until};

fn with_table(database: Database) -> Database {
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
    database
}

/// Asserts that `psql` takes the URL, and that inlet then reads a new row from the log with it.
#[track_caller]
fn assert_works_as_in_psql(lake: &Lake, database: &Database, url: &str) {
    let mut psql = Command::new(tool_path("postgres/bin/psql"));
    psql.env_clear().current_dir(&lake.folder).env("HOME", lake.folder.path()).envs(lake.environment.clone());
    let count =
        output_of(psql.args(["-XAtqw", url]), "INSERT INTO t SELECT max(id) + 1 FROM t; SELECT count(*) FROM t");
    lake.sync(url, &["--name", &database.name]);
    assert_eq!(lake.sql("SELECT count(*) FROM public.t"), count.trim(), "{url}");
}

/// Runs a shell script in the server's folder, with the tests' OpenSSL, and has the server read its files again.
fn change_certificates(server: &Server, script: &str) {
    let loaded_at = || server.execute("SELECT pg_conf_load_time()");
    let (before, path) = (loaded_at(), format!("{}:/usr/bin:/bin", tool_path("postgres/bin").display()));
    output_of(Command::new("sh").args(["-ec", script]).env("PATH", path).current_dir(server.file("")), "");
    server.execute("SELECT pg_reload_conf()");
    wait_until("the server has reloaded", || loaded_at() != before);
}

#[test]
fn the_parameters_of_libpq_work() {
    let (database, lake) = (with_table(Database::postgres()), Lake::new());
    let (name, port, ca) = (&database.name, database.server.port, database.server.file("ca.pem"));
    lake.sync(&database.url(), &[]);
    for parameters in [
        "sslmode=require&channel_binding=require&require_auth=scram-sha-256&connect_timeout=10&gssencmode=disable",
        "sslmode=require&sslnegotiation=direct&ssl_min_protocol_version=TLSv1.3&sslsni=0&require_auth=!password,!md5",
        "options=-c%20DateStyle%3DGerman&client_encoding=auto&keepalives=1&keepalives_idle=5&tcp_user_timeout=900\
         &fallback_application_name=x&target_session_attrs=read-write&channel_binding=disable&ssl=true",
        &format!("host=localhost&hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert={}", ca.display()),
    ] {
        assert_works_as_in_psql(&lake, &database, &format!("{}?{parameters}", database.url()));
    }

    database.execute_as_admin(&format!("CREATE ROLE \"{name}@corp\" LOGIN REPLICATION PASSWORD 'a+b' IN ROLE {name}"));
    let without_path = format!("postgresql://127.0.0.1:{port}?user={name}%40corp&password=a+b&dbname={name}");
    assert_works_as_in_psql(&lake, &database, &without_path);
    lake.sync(&without_path.replace("%40", "@"), &[]);

    for (parameters, code, cause, remedy) in [
        ("require_auth=md5", 1, "require_auth", "pg_hba.conf"),
        ("require_auth=!scram-sha-256", 1, "require_auth", "pg_hba.conf"),
        ("require_auth=scram", 2, "require_auth", "scram-sha-256"),
        ("channel_binding=require&sslmode=disable", 1, "channel binding", "channel_binding=prefer"),
        ("channel_binding=always", 2, "channel_binding", "correct"),
        ("gssencmode=require", 2, "use disable or prefer", "correct"),
        ("password=first&half=2", 2, "a URL parameter that comes after the password", "%26"),
        ("port=1,2", 2, "one for each host", "correct"),
    ] {
        lake.try_sync(&format!("{}?{parameters}", database.url()), &[]).assert_failure(code, cause, remedy);
    }
    // The administrator is trusted without a password, so nothing binds that login to the connection.
    let trusted = format!("postgres://admin@127.0.0.1:{port}/{name}?channel_binding=require");
    lake.try_sync(&trusted, &[]).assert_failure(1, "channel binding", "scram-sha-256");
}

#[test]
fn the_sessions_have_the_users_application_name_and_a_successor_still_ends_them() {
    let (database, lake) = (with_table(Database::postgres()), Lake::new());
    let url = format!("{}?application_name=etl", database.url());
    let first = lake.start_sync(&url, &[]);
    lake.wait_for("SELECT id FROM public.t", "1");
    let names = format!("SELECT DISTINCT application_name FROM pg_stat_activity WHERE usename = '{}'", database.name);
    assert_eq!(database.execute_as_admin(&names), "etl (inlet)");

    first.signal("STOP");
    database.execute("INSERT INTO t VALUES (2)");
    lake.sync(&url, &[]);
    assert_eq!(lake.sql("SELECT count(*) FROM public.t"), "2");
}

#[test]
fn services_variables_and_the_password_file_fill_in_what_a_url_leaves_out() {
    let (database, mut lake) = (with_table(Database::postgres()), Lake::new());
    let (name, port) = (&database.name, database.server.port);
    lake.write("services", &format!("[other]\nuser=nobody\n\n[shop]\n# a comment\nhost=127.0.0.1\nuser={name}\n"));
    lake.write("passwords", &format!("127.0.0.1:1:*:*:wrong\n127.0.0.1:{port}:*:{name}:{PASSWORD}\n"));
    output_of(Command::new("chmod").args(["600", "passwords"]).current_dir(&lake.folder), "");
    lake.environment.extend([
        ("PGSERVICEFILE", "services".into()),
        ("PGHOST", "127.0.0.1".into()),
        ("PGPORT", port.to_string()),
        ("PGUSER", "overridden".into()),
    ]);
    lake.try_sync("postgres://?service=shop", &[]).assert_failure(1, "asks for a password", ".pgpass");
    lake.try_sync("postgres://?service=none", &[]).assert_failure(2, "the service `none`", "PGSERVICEFILE");
    assert_works_as_in_psql(&lake, &database, "postgres://?service=shop&passfile=passwords");
    lake.environment.push(("PGPASSFILE", "passwords".into()));
    assert_works_as_in_psql(&lake, &database, &format!("postgres://{name}@"));
}

#[test]
fn a_version_1_certificate_is_accepted_unverified_and_a_revoked_one_is_refused() {
    let server = Server::postgres(&["--wal_level=logical"]);
    let (database, lake) = (with_table(Database::new(server.clone())), Lake::new());
    let url = |parameters: &str| format!("{}?{parameters}", database.url());
    let verified = url(&format!("sslrootcert={}", server.file("ca.pem").display()));
    change_certificates(
        &server,
        "printf '[ca]\ndefault_ca=own\n[own]\ndatabase=index\ncrlnumber=number\ndefault_md=sha256\n' >ca.conf
         touch index; echo 01 >number; ca='openssl ca -config ca.conf -cert ca.pem -keyfile ca.key'
         $ca -gencrl -crldays 1 -out none.crl; $ca -revoke data/server.crt; $ca -gencrl -crldays 1 -out server.crl",
    );
    lake.sync(&format!("{verified}&sslcrl={}", server.file("none.crl").display()), &[]);
    let revoked = format!("{verified}&sslcrl={}", server.file("server.crl").display());
    lake.try_sync(&revoked, &[]).assert_failure(1, "Revoked", "sslrootcert");

    let sign =
        "openssl req -new -key data/server.key -subj /CN=localhost -CA ca.pem -CAkey ca.key -out data/server.crt";
    let check = "openssl x509 -in data/server.crt -text | grep -q 'Version: 1'";
    change_certificates(&server, &format!("{sign} -x509v1 -config /dev/null; {check}"));
    for parameters in ["sslmode=prefer", "sslmode=require&channel_binding=require&ssl_max_protocol_version=TLSv1.2"] {
        assert_works_as_in_psql(&lake, &database, &url(parameters));
    }
    lake.try_sync(&verified, &[]).assert_failure(1, "handshake", "subjectAltName");
    change_certificates(&server, &format!("{sign} -config /dev/null -addext subjectAltName=DNS:localhost"));
    assert_works_as_in_psql(&lake, &database, &verified);
}

/// A proxy without TLS that passes on only the start-up parameters that Neon's does. While `is_waking` is set, it answers
/// each login with the code XX000.
fn start_serverless_proxy(target: u16, is_waking: Arc<AtomicBool>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let with_length = |body: &[u8]| [&(body.len() as u32 + 4).to_be_bytes()[..], body].concat();
    let serve = move |mut client: TcpStream, is_waking: bool| -> std::io::Result<()> {
        let mut length = [0; 4];
        client.read_exact(&mut length)?;
        let mut startup = vec![0; u32::from_be_bytes(length) as usize - 4];
        client.read_exact(&mut startup)?;
        if is_waking {
            let error = with_length(b"SERROR\0CXX000\0MCouldn't connect to compute node\0\0");
            return client.write_all(&[&b"E"[..], &error].concat());
        }
        let words = Vec::from_iter(str::from_utf8(&startup[4..]).unwrap().split('\0'));
        let kept = words.chunks(2).filter(|pair| ["user", "database", "replication"].contains(&pair[0]));
        let parameters = String::from_iter(kept.map(|pair| format!("{}\0{}\0", pair[0], pair[1]))) + "\0";
        let mut server = TcpStream::connect(("127.0.0.1", target))?;
        server.write_all(&with_length(&[&startup[..4], parameters.as_bytes()].concat()))?;
        for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
            to.set_nodelay(true)?;
            std::thread::spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
        }
        Ok(())
    };
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|client| drop(serve(client, is_waking.load(Ordering::Relaxed))));
    });
    port
}

#[test]
fn a_proxy_that_drops_parameters_and_fails_with_xx000_changes_no_value_and_stops_nothing() {
    let (database, lake, is_waking) = (Database::postgres(), Lake::new(), Arc::new(AtomicBool::new(false)));
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, day DATE, bytes BYTEA); INSERT INTO t VALUES (1)");
    let port = start_serverless_proxy(database.server.port, is_waking.clone());
    let url = database.url().replace(&format!(":{}/", database.server.port), &format!(":{port}/")) + "?sslmode=disable";
    let mut inlet = lake.start_sync(&url, &[]);
    lake.wait_for("SELECT id FROM public.t", "1");

    is_waking.store(true, Ordering::Relaxed);
    let name = &database.name;
    database
        .execute_as_admin(&format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{name}'"));
    wait_until("a login has failed", || {
        inlet.assert_running();
        inlet.log().has(|event| matches!(event, Event::Retrying { error, .. } if error.contains("compute")))
    });
    is_waking.store(false, Ordering::Relaxed);
    database.execute(r"INSERT INTO t VALUES (2, '2026-03-04', '\x00ff41')");
    lake.wait_for("SELECT day FROM public.t WHERE id = 2", "2026-03-04");
    assert!(!inlet.stop().recopied_any());
    lake.verify(&url, &[]).assert_success();
}

#[test]
fn the_parameters_of_mysqls_clients_work() {
    let (database, lake) = (with_table(Database::mysql()), Lake::new());
    let (name, port, socket) = (&database.name, database.server.port, database.server.file("data/socket"));
    database.execute(&format!(
        "CREATE USER '{name}@corp' IDENTIFIED BY 'a+b'; GRANT SELECT ON {name}.* TO '{name}@corp';
         GRANT SHOW DATABASES, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO '{name}@corp';"
    ));
    for (id, url) in (2..).zip([
        format!("mysql://127.0.0.1:{port}?user={name}@corp&password=a+b&database={name}"),
        database.url()
            + "?ssl-mode=REQUIRED&connect-timeout=5000&get-server-public-key=true&tls-versions=[TLSv1.2,TLSv1.3]",
        database.url() + "?useSSL=false&serverTimezone=UTC&charset=utf8mb4&compression=true",
        format!("mysql://{name}:{PASSWORD}@({})/{name}", socket.display()),
    ]) {
        database.execute(&format!("INSERT INTO t VALUES ({id})"));
        lake.sync(&url, &[]);
        assert_eq!(lake.sql(&format!("SELECT count(*) FROM {name}.t")), id.to_string());
    }
    let several = database.url().replace("127.0.0.1", &format!("127.0.0.1:{},127.0.0.1", free_port()));
    lake.try_sync(&several, &[]).assert_failure(2, "give one address", "correct");
}

#[test]
fn the_url_of_a_replica_is_checked_and_its_password_is_never_shown() {
    let lake = Lake::new();
    // This only prints the pipeline, and connects to nothing.
    let print = |source: &str, replica: &str| {
        lake.run(&["sync", source, "lake", "--print-pipeline", "--copy-from", &replica.replace("PW", PASSWORD)])
    };
    let source = "postgres://me@db.invalid/shop";
    for replica in ["postgres://me:PW@replica.invalid", "postgresql://replica.invalid?password=PW&sslmode=require"] {
        assert!(print(source, replica).assert_success().stdout.contains("copy-from: ${COPY_FROM}"));
    }
    print(source, "mysql://me:PW@replica.invalid").assert_failure(2, "`copy-from`", "postgres://");
    print(source, "postgres://me:PW@/shop").assert_failure(2, "names no host", "postgres://");
    print(source, "postgres://me:PW").assert_failure(2, "invalid port", "postgres://");
    print("mongodb://db.invalid/shop", "mongodb://me:PW@replica.invalid").assert_failure(2, "readPreference", "remove");
}

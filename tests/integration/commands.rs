//! The output of the commands, and the equivalence of `sync` to the pipeline file that it prints.

use std::process::Command;

use crate::support::{Database, Lake, Outcome, PASSWORD, Reader, assert_mirrors, project_path};

fn quickstart() -> (Lake, String) {
    let lake = Lake::new();
    std::os::unix::fs::symlink(project_path("pipelines"), lake.folder.path().join("pipelines")).unwrap();
    let shown = lake.run(&["run", "pipelines/quickstart.yaml"]).assert_success().stdout;
    (lake, shown)
}

#[test]
fn the_quickstart_shows_its_tables_and_a_query_that_works() {
    let (lake, shown) = quickstart();
    assert!(shown.contains("shop.orders ") && shown.contains("shop.products "), "{shown}");
    let suggestion = shown.split_once("Try: ").unwrap().1;
    let answer = Outcome::from_command(Command::new("sh").args(["-c", suggestion]).current_dir(&lake.folder), "")
        .assert_success();
    assert!(answer.stdout.contains("shipped"), "{}", answer.stdout);
    let joined =
        "SELECT o.id, quantity * price FROM shop.orders o JOIN shop.products p ON p.id = product_id ORDER BY 1";
    assert_eq!(lake.sql(joined), "101,39.9 102,39.0 104,12.0");
}

#[test]
fn sql_prints_three_formats_and_never_writes() {
    let (lake, _) = quickstart();
    let query = "SELECT id, carrier, '' AS empty, 'a,\"b' AS odd, [1.5, NULL] AS list FROM shop.orders WHERE id = 102";
    let printed = |format| lake.try_sql(query, format).assert_success().stdout;
    assert_eq!(printed("csv"), "id,carrier,empty,odd,list\n102,,\"\",\"a,\"\"b\",\"[1.5,null]\"\n");
    assert_eq!(
        printed("jsonl"),
        "{\"id\":102,\"carrier\":null,\"empty\":\"\",\"odd\":\"a,\\\"b\",\"list\":[1.5,null]}\n"
    );
    assert!(printed("table").ends_with("102  NULL            a,\"b  [1.5,null]\n"));

    lake.try_sql("SELECT * FROM shop.order", "csv").assert_failure(1, "shop.order", "table list");
    for writing in ["DELETE FROM shop.orders", "COPY shop.orders TO 'out.csv'", "CREATE TABLE t (a INT)"] {
        lake.try_sql(writing, "csv").assert_failure(1, "not supported", "writes nothing");
    }
    lake.run(&["sql", "elsewhere", "SELECT 1"]).assert_failure(1, "elsewhere holds no tables", "location");
}

#[test]
fn status_and_table_commands_describe_the_lake() {
    let (lake, _) = quickstart();
    let printed =
        |arguments: &[&str]| Vec::from_iter(lake.run(arguments).assert_success().stdout.split_whitespace()).join(" ");
    assert!(printed(&["status", "lake"]).contains("position 11 messages"));
    assert_eq!(
        (&lake.status()["name"], &lake.status()["tables"][1]["name"]),
        (&"quickstart".into(), &"shop.products".into())
    );
    assert!(printed(&["table", "list", "lake"]).contains("shop.products current id 1 3"));
    let description = printed(&["table", "describe", "lake", "shop.orders"]);
    assert!(
        description.contains("id BIGINT NOT NULL product_id BIGINT") && description.contains("bucket 1"),
        "{description}"
    );
    lake.run(&["table", "describe", "lake", "shop.ordres"]).assert_failure(1, "no table", "shop.orders");
}

#[test]
fn the_printed_pipeline_does_what_the_flags_say() {
    let (database, mut lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE orders (id INT PRIMARY KEY); CREATE TABLE audit_a (id INT PRIMARY KEY);
         CREATE TABLE audit_old (id INT PRIMARY KEY); CREATE TABLE other (id INT PRIMARY KEY);",
    );
    let flags = "--tables orders,audit_* --exclude *_old --set bucket=2 --set public.orders:bucket=5 --name first/try \
                 --memory 64MiB --checkpoint-interval 1s --print-pipeline";
    let yaml = lake.try_sync(&database.url(), &Vec::from_iter(flags.split_whitespace())).assert_success().stdout;
    lake.write("p.yaml", &yaml);
    lake.run(&["run", "p.yaml"]).assert_failure(2, "PGPASSWORD is not set", "export");

    lake.environment.push(("PGPASSWORD", PASSWORD.into()));
    lake.run(&["run", "p.yaml"]).assert_success();
    assert_eq!((&lake.status()["name"], lake.status()["tables"].as_array().unwrap().len()), (&"first/try".into(), 2));
    let buckets = |table| lake.metadata(table, "schema")[0]["options"]["bucket"].clone();
    assert_eq!([buckets("public.orders"), buckets("public.audit_a")], ["5", "2"]);
    lake.run(&["run", "p.yaml", "--set", "bucket=3"]).assert_failure(
        2,
        "public.audit_a has bucket=2",
        "leave the option out",
    );

    lake.sync(&database.url(), &["--name", "first/try"]);
    assert_mirrors(&lake, &database, &[Reader::Inlet]);
}

#[test]
fn a_file_in_flinks_own_keys_takes_flinks_defaults() {
    let (database, mut lake) = (Database::mysql(), Lake::new());
    let name = &database.name;
    database.execute("CREATE TABLE t (id INT PRIMARY KEY, paid TINYINT(1), old INT); INSERT INTO t VALUES (1, 0, 0);");
    let example = std::fs::read_to_string(project_path("pipelines/mysql.yaml")).unwrap();
    lake.write(
        "p.yaml",
        &example.replace("shop", name).replace("inlet", name).replace("  mode: mirror\n", "  parallelism: 1\n"),
    );
    lake.environment = vec![
        ("MYSQL_HOST", "127.0.0.1".into()),
        ("MYSQL_TCP_PORT", database.server.port.to_string()),
        ("MYSQL_PWD", PASSWORD.into()),
    ];
    let run = || lake.run(&["run", "p.yaml", "--once"]);
    run().assert_success();

    database.execute("TRUNCATE t; INSERT INTO t VALUES (2, 0, 0);");
    run().assert_success();
    database.execute("ALTER TABLE t DROP COLUMN old; INSERT INTO t VALUES (3, 1);");
    run().assert_success();
    assert_eq!(lake.sql(&format!("SELECT * FROM {name}.t ORDER BY id")), "2,false,0 3,true,");
}

#[test]
fn a_terminal_gets_bars_and_a_live_line() {
    let (database, mut lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE big (id INT PRIMARY KEY); INSERT INTO big SELECT generate_series(1, 30000); ANALYZE big;",
    );
    let file = lake.pipeline_file(&database, &["scan.incremental.snapshot.chunk.size: 10"]);
    let in_terminal = format!(
        "import os, pty, signal, sys\npid, terminal = pty.fork()\n\
         if pid == 0: os.execv(sys.argv[1], ['inlet', 'run', '{file}'])\n\
         signal.alarm(180)\nscreen = b''\n\
         while b'changes/s' not in screen.partition(b'copied')[2]: screen += os.read(terminal, 4096)\n\
         os.kill(pid, signal.SIGINT)\nprint(screen.decode(errors='replace'))\nsys.exit(os.waitpid(pid, 0)[1] != 0)"
    );
    let mut python = Command::new(crate::support::tool_path("python/bin/python"));
    python.args(["-c", &in_terminal, env!("CARGO_BIN_EXE_inlet")]).current_dir(&lake.folder);
    let screen =
        Outcome::from_command(python.envs(lake.environment.clone()).env("TERM", "xterm"), "").assert_success().stdout;
    assert!(
        ["public.big ", " rows/s, ", " left", "changes/s, lag"].iter().all(|part| screen.contains(part)),
        "{screen}"
    );
}

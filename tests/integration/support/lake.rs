//! A warehouse in a temporary folder, and the `inlet` processes that work on it.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use futures::TryStreamExt;
use object_store::aws::AmazonS3Builder;
use object_store::{ObjectStore, ObjectStoreExt};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use super::log::LOG_SETTINGS;
use super::{Database, Log, PASSWORD, assert_never_diverged, block_on, run_with_input, wait_until};

/// Keeps the clients of AWS and Azure from looking for an instance's credentials. Nothing listens on port 1.
const NO_METADATA_SERVICE: [(&str, &str); 4] = [
    ("AWS_EC2_METADATA_DISABLED", "true"),
    ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://127.0.0.1:1"),
    ("AWS_METADATA_ENDPOINT", "http://127.0.0.1:1"),
    ("IDENTITY_ENDPOINT", "http://127.0.0.1:1"),
];

fn inlet() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_inlet"));
    let prefixes = ["PG", "AWS_", "AZURE_", "OSS_", "HADOOP_"];
    for (name, _) in std::env::vars().filter(|(name, _)| prefixes.iter().any(|prefix| name.starts_with(prefix))) {
        command.env_remove(name);
    }
    // The caller's own password files and profiles must not be used.
    command.env_remove("MYSQL_PWD").env("HOME", "/nonexistent").envs(NO_METADATA_SERVICE).env("TZ", "America/St_Johns");
    command
}

pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn from_command(command: &mut Command, input: &str) -> Self {
        let output = run_with_input(command, input);
        Self::new(
            output.status.code(),
            String::from_utf8(output.stdout).unwrap(),
            String::from_utf8(output.stderr).unwrap(),
        )
    }

    fn new(code: Option<i32>, stdout: String, stderr: String) -> Self {
        assert!(!stderr.contains(PASSWORD) && !stdout.contains(PASSWORD), "a password was printed: {stdout}{stderr}");
        assert!(!stderr.contains("panicked"), "{stderr}");
        Self { code, stdout, stderr }
    }

    #[track_caller]
    pub fn assert_success(self) -> Self {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts the exit code, exactly one error line that contains `cause`, and one help line that contains `remedy`.
    #[track_caller]
    pub fn assert_failure(self, code: i32, cause: &str, remedy: &str) {
        let lines = |start: &str| Vec::from_iter(self.stderr.lines().filter(|line| line.starts_with(start)));
        let (errors, helps) = (lines("error: "), lines("  help: "));
        assert_eq!((self.code, errors.len(), helps.len()), (Some(code), 1, 1), "{}", self.stderr);
        assert!(errors[0].contains(cause) && helps[0].contains(remedy), "{}", self.stderr);
    }
}

pub struct Lake {
    pub folder: TempDir,
    pub warehouse: String,
    pub environment: Vec<(&'static str, String)>,
}

impl Lake {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { warehouse: folder.path().join("lake").display().to_string(), folder, environment: Vec::new() }
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = inlet();
        command.args(arguments).current_dir(&self.folder).envs(self.environment.clone());
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Outcome {
        Outcome::from_command(&mut self.command(arguments), "")
    }

    /// Runs a command that must succeed, and returns its log.
    #[track_caller]
    pub fn run_for_log(&self, arguments: &[&str]) -> Log {
        Log::parse(&Outcome::from_command(self.command(arguments).envs(LOG_SETTINGS), "").assert_success().stderr)
    }

    /// Runs a command that must succeed. Returns its output, and its peak resident memory in MiB.
    #[track_caller]
    pub fn run_for_peak_memory(&self, arguments: &[&str]) -> (String, u64) {
        let output = NamedTempFile::new().unwrap();
        let mut running = self.start_with_stdout(arguments, File::create(&output).unwrap().into());
        let mut peak = 0;
        // A large input takes longer than `wait_until` allows.
        while !running.has_exited() {
            let status = fs::read_to_string(running.proc_folder().join("status")).unwrap_or_default();
            let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
            peak = kibibytes.map_or(peak, |digits| digits.parse::<u64>().unwrap() / 1024);
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        assert_never_diverged(&running.finish());
        (fs::read_to_string(&output).unwrap(), peak)
    }

    pub fn try_sync(&self, source: &str, flags: &[&str]) -> Outcome {
        self.run(&[&["sync", source, &self.warehouse, "--once"], flags].concat())
    }

    #[track_caller]
    pub fn sync(&self, source: &str, flags: &[&str]) -> Log {
        self.run_for_log(&[&["sync", source, &self.warehouse, "--once"], flags].concat())
    }

    pub fn verify(&self, source: &str, flags: &[&str]) -> Outcome {
        self.run(&[&["verify", source, &self.warehouse], flags].concat())
    }

    pub fn start_sync(&self, source: &str, flags: &[&str]) -> RunningInlet {
        self.start(&[&["sync", source, &self.warehouse, "--checkpoint-interval", "200ms"], flags].concat())
    }

    pub fn start(&self, arguments: &[&str]) -> RunningInlet {
        self.start_with_stdout(arguments, Stdio::null())
    }

    fn start_with_stdout(&self, arguments: &[&str], stdout: Stdio) -> RunningInlet {
        let log = NamedTempFile::new().unwrap();
        let stderr = File::create(&log).unwrap();
        let mut command = self.command(arguments);
        command.envs(LOG_SETTINGS).stdin(Stdio::null()).stdout(stdout).stderr(stderr);
        RunningInlet { child: command.spawn().unwrap(), log }
    }

    /// Writes the pipeline file that is equivalent to `inlet sync`, with `source_lines` added to its source block.
    /// Returns the file's name.
    pub fn pipeline_file(&mut self, database: &Database, source_lines: &[&str]) -> &'static str {
        let yaml = self.run(&["sync", &database.url(), &self.warehouse, "--print-pipeline"]).assert_success().stdout;
        let lines = String::from_iter(source_lines.iter().map(|line| format!("  {line}\n")));
        self.environment.extend([("PGPASSWORD", PASSWORD.into()), ("MYSQL_PWD", PASSWORD.into())]);
        self.write("pipeline.yaml", &yaml.replacen("source:\n", &format!("source:\n{lines}"), 1));
        "pipeline.yaml"
    }

    pub fn write(&self, name: &str, text: &str) {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// Runs `inlet table VERB WAREHOUSE …`. `words` holds the verb and the other arguments, separated by spaces.
    pub fn try_table_command(&self, words: &str) -> Outcome {
        let mut words = Vec::from_iter(words.split(' '));
        words.splice(..1, ["table", words[0], &self.warehouse]);
        self.run(&words)
    }

    #[track_caller]
    pub fn table_command(&self, words: &str) -> String {
        self.try_table_command(words).assert_success().stdout
    }

    /// Adds lines to a file that pipelines read.
    pub fn append(&self, name: &str, lines: impl IntoIterator<Item = Value>) {
        let mut file = File::options().create(true).append(true).open(self.folder.path().join(name)).unwrap();
        file.write_all(String::from_iter(lines.into_iter().map(|line| format!("{line}\n"))).as_bytes()).unwrap();
    }

    pub fn try_sql(&self, query: &str, format: &str) -> Outcome {
        self.run(&["sql", &self.warehouse, query, "--format", format])
    }

    /// The rows as CSV, without the header, joined by spaces.
    #[track_caller]
    pub fn sql(&self, query: &str) -> String {
        Vec::from_iter(self.try_sql(query, "csv").assert_success().stdout.lines().skip(1)).join(" ")
    }

    #[track_caller]
    pub fn wait_for(&self, query: &str, expected: &str) {
        wait_until(&format!("`{query}` gives {expected}"), || {
            Vec::from_iter(self.try_sql(query, "csv").stdout.lines().skip(1)).join(" ") == expected
        });
    }

    /// The first pipeline's status, or null.
    pub fn status(&self) -> Value {
        let status = self.run(&["status", &self.warehouse, "--json"]).stdout;
        serde_json::from_str::<Value>(&status).unwrap_or_default()["pipelines"][0].clone()
    }

    /// Downloads a warehouse from MinIO into a local folder, for the readers that have no S3 client installed.
    pub fn download(&self) -> Self {
        let (local, store) = (Self::new(), self.warehouse.strip_prefix("s3://").unwrap());
        let (bucket, prefix) = store.split_once('/').unwrap();
        let configure = |builder: AmazonS3Builder, (key, value): &(&str, String)| {
            builder.with_config(key.to_lowercase().parse().unwrap(), value)
        };
        let builder = self.environment.iter().fold(AmazonS3Builder::new(), configure);
        local.fill_from(
            block_on(async { builder.with_bucket_name(bucket).with_allow_http(true).build().unwrap() }),
            prefix,
        );
        local
    }

    /// Downloads the files below `prefix` into this local warehouse.
    pub(super) fn fill_from(&self, store: impl ObjectStore, prefix: &str) {
        block_on(async {
            let mut files = store.list(Some(&prefix.into()));
            while let Some(file) = files.try_next().await.unwrap() {
                let path = PathBuf::from(file.location.as_ref().replacen(prefix, &self.warehouse, 1));
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, store.get(&file.location).await.unwrap().bytes().await.unwrap()).unwrap();
            }
        });
    }

    pub fn table_folder(&self, table: &str) -> PathBuf {
        let (database, table) = table.split_once('.').unwrap();
        PathBuf::from(&self.warehouse).join(format!("{database}.db")).join(table)
    }

    /// Parses the JSON files in one of a table's folders, such as `schema`, and sorts them by `id`.
    pub fn metadata(&self, table: &str, folder: &str) -> Vec<Value> {
        let paths = fs::read_dir(self.table_folder(table).join(folder))
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path());
        let files = paths.filter_map(|path| serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok());
        let mut files: Vec<Value> = files.filter(Value::is_object).collect();
        files.sort_by_key(|file| file["id"].as_i64());
        files
    }

    /// Returns the sorted names of the files in one of a table's folders.
    pub fn file_names(&self, table: &str, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.table_folder(table).join(folder)).into_iter().flatten();
        let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    }

    /// Returns the actions of one kind from all commits of a table's Delta log.
    pub fn delta_actions(&self, table: &str, kind: &str) -> Vec<Value> {
        let commits = self.file_names(table, "_delta_log").into_iter().filter(|name| name.ends_with(".json"));
        let read = |name| fs::read_to_string(self.table_folder(table).join("_delta_log").join(name)).unwrap();
        let lines = String::from_iter(commits.map(read));
        lines.lines().filter_map(|line| serde_json::from_str::<Value>(line).unwrap().get(kind).cloned()).collect()
    }

    /// Each column's name and type.
    pub fn columns(&self, table: &str) -> Vec<(String, String)> {
        let schema = self.metadata(table, "schema").pop().unwrap_or_else(|| panic!("{table} has no schema"));
        let column = |field: &Value| {
            let kind = field["type"]
                .as_str()
                .map_or_else(|| format!("ARRAY {}", field["type"]["element"].as_str().unwrap()), String::from);
            (field["name"].as_str().unwrap().to_owned(), kind.replace(" NOT NULL", ""))
        };
        schema["fields"].as_array().unwrap().iter().map(column).collect()
    }

    pub fn column_types(&self, table: &str) -> String {
        Vec::from_iter(self.columns(table).into_iter().map(|(name, kind)| format!("{name} {kind}"))).join(", ")
    }
}

/// A process that is killed when this is dropped.
pub struct RunningInlet {
    child: Child,
    log: NamedTempFile,
}

impl RunningInlet {
    pub fn log(&self) -> Log {
        Log::parse(&String::from_utf8_lossy(&fs::read(&self.log).unwrap()))
    }

    pub fn proc_folder(&self) -> PathBuf {
        format!("/proc/{}", self.child.id()).into()
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "{}", self.log());
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    fn outcome(&mut self) -> Outcome {
        wait_until("inlet exits", || self.has_exited());
        Outcome::new(self.child.wait().unwrap().code(), String::new(), self.log().to_string())
    }

    pub fn wait(mut self) -> Outcome {
        self.outcome()
    }

    /// Waits until the process exits, and asserts that it succeeded.
    #[track_caller]
    pub fn finish(mut self) -> Log {
        self.outcome().assert_success();
        self.log()
    }

    #[track_caller]
    pub fn stop(self) -> Log {
        self.signal("TERM");
        self.finish()
    }
}

impl Drop for RunningInlet {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        if std::thread::panicking() {
            println!("{}", self.log());
        }
    }
}

//! The processes of test servers. A server is stopped and its files are deleted when its handle is dropped, or when the
//! test process ends.

use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use super::{output_of, project_path, tool_path, wait_until};

/// A script that runs a server until stdin closes, which happens even if the test process is killed. For each line on
/// stdin, the script stops the server, runs the line as a shell command, and starts the server again.
const SUPERVISOR: &str = r#"signal=$1; shift
    while "$@" >>log 2>&1 & read -r between; kill "-$signal" $!; wait; [ -n "$between" ]; do
        eval "$between" && touch restarted
    done
    rm -rf "$PWD""#;
const NOBODY: u32 = 65534;

pub struct Process {
    pub folder: PathBuf,
    supervisor: Child,
}

impl Process {
    /// Kills the server, runs a shell command in its folder, and starts it again. Does not wait until it is ready.
    pub fn restart(&self, between: &str) {
        writeln!(self.supervisor.stdin.as_ref().unwrap(), "{between}").unwrap();
        wait_until("the server starts again", || std::fs::remove_file(self.folder.join("restarted")).is_ok());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.supervisor.wait().unwrap();
    }
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub fn new_folder() -> PathBuf {
    let folder = tempfile::Builder::new().prefix("inlet-server-").tempdir().unwrap().keep();
    // Postgres refuses to run as root.
    if folder.metadata().unwrap().uid() == 0 {
        chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
    }
    folder
}

pub fn command_as_owner(folder: &Path, program: impl AsRef<std::ffi::OsStr>) -> Command {
    let (mut command, owner) = (Command::new(program), folder.metadata().unwrap());
    command.current_dir(folder).env("HOME", folder).uid(owner.uid()).gid(owner.gid());
    command
}

/// Creates a certificate authority in `ca.pem`, and certificates signed by it for `localhost` and for a client.
pub fn create_certificates(folder: &Path) {
    for files in [
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        "-subj /CN=localhost -keyout data/server.key -out data/server.crt -CA ca.pem -CAkey ca.key \
             -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE",
        "-subj /CN=client -keyout client.key -out client.crt -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE",
    ] {
        let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split(' ');
        output_of(
            command_as_owner(folder, tool_path("postgres/bin/openssl")).args(request).args(files.split_whitespace()),
            "",
        );
    }
}

pub fn supervise(
    folder: PathBuf,
    signal: &str,
    program: PathBuf,
    configure: impl FnOnce(&mut Command) -> &mut Command,
) -> Process {
    let mut command = command_as_owner(&folder, "sh");
    command.args(["-c", SUPERVISOR, "sh", signal]).arg(program).stdin(Stdio::piped());
    Process { supervisor: configure(&mut command).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(), folder }
}

pub fn folder_with_certificates() -> PathBuf {
    let folder = new_folder();
    output_of(command_as_owner(&folder, "mkdir").arg("data"), "");
    create_certificates(&folder);
    folder
}

/// Starts a script from `tests/servers`. The script is copied first, because the server's user may not be allowed to
/// read the project's folder.
pub fn launch(name: &str, arguments: &[String]) -> Process {
    let folder = folder_with_certificates();
    std::fs::copy(project_path("tests/servers").join(name), folder.join("start")).unwrap();
    supervise(folder, "KILL", "bash".into(), |command| command.arg("start").args(arguments))
}

/// Returns the path of a server's program. Set `INLET_TEST_SERVERS` to `oldest` or `newest` to use the oldest or the
/// newest version that inlet supports.
pub fn server_program(engine: &str, name: &str) -> PathBuf {
    let release = std::env::var("INLET_TEST_SERVERS").map(|release| format!("-{release}")).unwrap_or_default();
    tool_path(&format!("{engine}{release}/bin/{name}"))
}

//! The two ways to install the binary. Both start from the last commit or the tracked files, not from this build.

use std::path::Path;
use std::process::Command;

use crate::support::{Database, Lake, Outcome, output_of, project_path};

fn cargo(arguments: &[&str]) -> Command {
    // Sharing the target folder saves building the dependencies again.
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(arguments).arg("--locked").env("CARGO_TARGET_DIR", target).current_dir(project_path(""));
    cargo
}

#[test]
#[ignore = "installs over this build, so scripts/test --slow runs it last and alone"]
fn the_binary_installs_from_git_and_from_the_package() {
    let scratch = tempfile::tempdir().unwrap();
    output_of(&mut cargo(&["package", "--no-verify", "--allow-dirty"]), "");
    let name = concat!("inlet-", env!("CARGO_PKG_VERSION"));
    let package = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("package").join(format!("{name}.crate"));
    output_of(Command::new("tar").arg("-xzf").arg(package).current_dir(&scratch), "");

    let database = Database::postgres();
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (7);");
    let (repository, unpacked) =
        (format!("file://{}", env!("CARGO_MANIFEST_DIR")), scratch.path().join(name).display().to_string());
    for origin in [["--git", &repository], ["--path", &unpacked]] {
        let (root, elsewhere) = (tempfile::tempdir().unwrap(), Lake::new());
        output_of(cargo(&["install"]).args(origin).arg("--root").arg(root.path()), "");
        let installed = |arguments: &[&str]| {
            Outcome::from_command(
                Command::new(root.path().join("bin/inlet")).args(arguments).current_dir(&elsewhere.folder),
                "",
            )
            .assert_success()
        };
        installed(&["sync", &database.url(), "./lake", "--once"]);
        assert_eq!(installed(&["sql", "./lake", "SELECT id FROM public.t", "--format", "csv"]).stdout, "id\n7\n");
    }
}

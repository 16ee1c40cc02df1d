//! A file system that is small enough to fill.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

const MOUNT_SCRIPT: &str = r#"mount -t tmpfs -o size=48m tmpfs "$1" && echo mounted && read -r _"#;

/// A tmpfs in its own mount namespace, which needs no privileges. Tests reach it through `/proc/PID/root` of the
/// process that holds the namespace.
pub struct SmallDisk {
    pub path: PathBuf,
    holder: Child,
    _mount_point: TempDir,
}

impl SmallDisk {
    pub fn mount() -> Self {
        let (mount_point, mut unshare) = (tempfile::tempdir().unwrap(), Command::new("unshare"));
        unshare.args(["--map-root-user", "--mount", "sh", "-c", MOUNT_SCRIPT, "sh"]).arg(mount_point.path());
        let mut holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(BufReader::new(holder.stdout.take().unwrap()).lines().next().unwrap().unwrap(), "mounted");
        let path = format!("/proc/{}/root{}", holder.id(), mount_point.path().display()).into();
        Self { path, holder, _mount_point: mount_point }
    }

    /// Fills all the space that is currently free.
    pub fn fill(&self) {
        let mut ballast = File::options().create(true).append(true).open(self.path.join("ballast")).unwrap();
        assert_eq!(io::copy(&mut io::repeat(1), &mut ballast).unwrap_err().kind(), io::ErrorKind::StorageFull);
    }

    pub fn free(&self) {
        fs::remove_file(self.path.join("ballast")).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        self.holder.wait().unwrap();
    }
}

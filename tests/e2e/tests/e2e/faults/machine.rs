//! A PostgreSQL server and a disk that belong to one test, so that it can break them.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::Stdio;

use pritok_e2e::{project_root, skip};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

/// The shell that keeps the server ends with its input, and so with the test, however that ends.
const KEEPER: &str = r#"
    . scripts/lib/common.sh
    trap stop_postgres EXIT
    start_postgres -c fsync=off
    echo "$POSTGRES_URL"
    while read -r mode; do restart_postgres "$mode" </dev/null; echo; done"#;

pub struct Postgres {
    pub url: String,
    keeper: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Postgres {
    pub async fn start() -> Self {
        let mut bash = Command::new("bash");
        bash.args(["-c", KEEPER]).current_dir(project_root()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut keeper = bash.spawn().unwrap();
        let mut answers = BufReader::new(keeper.stdout.take().unwrap()).lines();
        Self { url: answers.next_line().await.unwrap().expect("a server"), keeper, answers }
    }

    /// With a crash, whatever was not yet written to its log is lost.
    pub async fn restart(&mut self, crash: bool) {
        let mode = if crash { "immediate\n" } else { "fast\n" };
        self.keeper.stdin.as_mut().unwrap().write_all(mode.as_bytes()).await.unwrap();
        self.answers.next_line().await.unwrap().expect("a restart");
    }
}

/// A small file system where the user may mount one, and otherwise a plain folder.
pub struct Disk {
    folder: TempDir,
    is_mounted: bool,
}

fn succeeds(program: &str, arguments: &[&str], folder: &Path) -> bool {
    let output = std::process::Command::new(program).args(arguments).arg(folder).output();
    output.is_ok_and(|output| output.status.success())
}

impl Disk {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let is_mounted = succeeds("mount", &["-t", "tmpfs", "-o", "size=32m", "spool"], folder.path());
        if !is_mounted {
            skip("only the fault of a full spool disk: mounting a small disk needs root");
        }
        Self { folder, is_mounted }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// It stays full until the file is dropped.
    pub fn fill(&self) -> Option<File> {
        let mut ballast = self.is_mounted.then(|| tempfile::tempfile_in(self.path()).unwrap())?;
        let error = io::copy(&mut io::repeat(0), &mut ballast).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        Some(ballast)
    }

    /// Its files, those too that have no name and that the processes keep open.
    pub fn files(&self, pids: &[u32]) -> Vec<String> {
        let listed = |folder: &Path| {
            fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path()).collect::<Vec<_>>()
        };
        let open = pids.iter().flat_map(|pid| listed(Path::new(&format!("/proc/{pid}/fd"))));
        let all = open.filter_map(|link| fs::read_link(link).ok()).chain(listed(self.path()));
        all.filter(|path| path.starts_with(self.path())).map(|path| path.display().to_string()).collect()
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if self.is_mounted {
            succeeds("umount", &["--lazy"], self.path());
        }
    }
}

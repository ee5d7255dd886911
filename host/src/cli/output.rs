//! Reports. Writing never panics: a reader such as `head` may close the pipe at any time.

use std::io::Write;

pub fn complain(message: &str) {
    let _ = writeln!(std::io::stderr(), "pritok: {message}");
}

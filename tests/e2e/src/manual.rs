//! Reading the manual, so that tests can try its examples.

use std::fs;
use std::path::PathBuf;

use crate::project_root;

pub struct Page {
    pub path: PathBuf,
    pub text: String,
}

impl Page {
    /// `name` is relative to `docs/`.
    pub fn named(name: &str) -> Self {
        Self::at(project_root().join("docs").join(name))
    }

    fn at(path: PathBuf) -> Self {
        Self { text: fs::read_to_string(&path).expect("a page of the manual"), path }
    }

    /// The READMEs and all of `docs/`.
    pub fn all() -> Vec<Self> {
        let folders = [project_root(), project_root().join("docs")];
        let files = folders.iter().flat_map(|folder| fs::read_dir(folder).expect("a folder")).flatten();
        let pages = files
            .map(|file| file.path())
            .filter(|path| path.extension().is_some_and(|ending| ending == "md"));
        let is_ours = |path: &PathBuf| {
            path.parent().is_some_and(|folder| folder.ends_with("docs"))
                || path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("README"))
        };
        pages.filter(is_ours).map(Self::at).collect()
    }

    /// Each fenced block's language and text.
    pub fn blocks(&self) -> impl Iterator<Item = (&str, &str)> {
        self.text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
    }

    /// The text outside fenced blocks.
    pub fn prose(&self) -> impl Iterator<Item = &str> {
        self.text.split("```").step_by(2)
    }
}

/// The fenced blocks in one language on a page of the manual.
pub fn code_blocks(page: &str, language: &str) -> Vec<String> {
    Page::named(page)
        .blocks()
        .filter(|(found, _)| *found == language)
        .map(|(_, text)| text.to_owned())
        .collect()
}

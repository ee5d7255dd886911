//! The examples in the READMEs and in `docs/`. They are found by their form, so a new page is checked too.

use std::collections::BTreeSet;
use std::fs;

use pritok_e2e::manual::Page;
use pritok_e2e::{Pritok, TestDatabase, project_root};

/// What an example may leave to the reader.
const BASICS: [(&str, &str); 3] = [
    ("CDC1C_DB_URL", "postgresql://etl@db.invalid/warehouse"),
    ("CDC1C_ODATA_URL", "http://onec.invalid/base"),
    ("PRITOK_SQLSERVER_URL", "mssql://etl:secret@sql.invalid/clinic"),
];

/// With no settings, so that no example can reach anything.
async fn bare() -> Pritok {
    Pritok::new(&TestDatabase::create().await).without(&["CDC1C_DB_URL"])
}

/// The simple commands of a script, each as its words, without quotes, comments or redirections.
pub fn commands(script: &str) -> Vec<Vec<String>> {
    let mut commands = Vec::new();
    for line in script.replace("\\\n", " ").lines() {
        let (mut words, mut quote) = (vec![String::new()], None);
        for letter in line.chars() {
            match (quote, letter) {
                (None, '#' | '>') if words.last().unwrap().is_empty() => break,
                (None, '"' | '\'') => quote = Some(letter),
                (Some(open), _) if open == letter => quote = None,
                (None, ' ') => words.push(String::new()),
                (None, '|' | '&' | ';') => commands.push(std::mem::replace(&mut words, vec![String::new()])),
                _ => words.last_mut().unwrap().push(letter),
            }
        }
        commands.push(words);
    }
    commands.iter_mut().for_each(|words| words.retain(|word| !word.is_empty()));
    commands
}

/// The arguments, if the command runs `pritok`: by itself, from a unit file or in its container.
pub fn arguments(words: &[String]) -> Option<Vec<&str>> {
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let is_container =
        words.first() == Some(&"docker") && words.contains(&"run") && !words.contains(&"--entrypoint");
    let at = match is_container {
        true => words.iter().rposition(|word| *word == "pritok")?,
        false => words.iter().position(|word| word.starts_with("ExecStart=") || !word.contains('='))?,
    };
    (words[at] == "pritok" || words[at].ends_with("/pritok")).then(|| words[at + 1..].to_vec())
}

/// The error, if the arguments are not understood. A missing env file stops the program right after it has read them.
async fn misuse(pritok: &Pritok, arguments: &[&str]) -> Option<String> {
    let stop = if arguments.contains(&"--env-file") { &[][..] } else { &["--env-file", "/nowhere"] };
    let run = pritok.run(&[stop, arguments].concat()).await;
    (run.code != Some(0) && !run.log.contains("there is no file")).then_some(run.log)
}

async fn assert_valid_settings(mut pritok: Pritok, example: &str) {
    let arguments = ["doctor", "--only", "settings"];
    let mut report = pritok.run(&arguments).await;
    while let Some((variable, value)) = BASICS.iter().find(|(name, _)| {
        report.stdout.contains(&format!("{name} is not set")) && !pritok.variables().contains_key(*name)
    }) {
        pritok = pritok.with(variable, value);
        report = pritok.run(&arguments).await;
    }
    assert!(report.code == Some(0) && !report.stdout.contains("is not one that"), "{example}\n{report:?}");
}

pub fn tokens(text: &str, extra: char) -> impl Iterator<Item = &str> {
    text.split(move |letter: char| !(letter.is_ascii_alphanumeric() || letter == extra))
}

fn is_variable(name: &&str) -> bool {
    ["CDC1C_", "PRITOK_"].iter().any(|prefix| name.strip_prefix(prefix).is_some_and(|rest| !rest.is_empty()))
}

/// The help of every command, by its words.
async fn helps(pritok: &Pritok) -> Vec<(Vec<String>, String)> {
    let (mut helps, mut left) = (Vec::new(), vec![Vec::<String>::new()]);
    while let Some(words) = left.pop() {
        let asked: Vec<_> = words.iter().map(String::as_str).chain(["-h"]).collect();
        let help = pritok.with("COLUMNS", 999).ok(&asked).await.stdout;
        let listed =
            help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
        left.extend(
            names
                .filter(|name| !["", "help"].contains(name))
                .map(|name| [&words[..], &[name.to_owned()]].concat()),
        );
        helps.push((words, help));
    }
    helps
}

#[tokio::test]
async fn every_command_is_one_that_the_program_takes() {
    let (pritok, mut count) = (bare().await, 0);
    assert!(misuse(&pritok, &["full-load", "X", "--form", "3d"]).await.is_some());
    for page in Page::all() {
        let scripts =
            page.blocks().filter(|(language, _)| ["sh", "bash", "console", "ini"].contains(language));
        for words in scripts.flat_map(|(_, script)| commands(script)) {
            if let Some(arguments) = arguments(&words) {
                assert_eq!(misuse(&pritok, &arguments).await, None, "{words:?} in {:?}", page.path);
                count += 1;
            }
            for script in words.iter().filter(|word| word.starts_with("scripts/")) {
                assert!(project_root().join(script).is_file(), "{script} in {:?}", page.path);
            }
        }
        // In a sentence a command may have no operands, or a word in capitals instead of one.
        for span in page.prose().flat_map(|text| text.split('`').skip(1).step_by(2)) {
            let Some(rest) = span.strip_prefix("pritok ") else { continue };
            let words: Vec<_> = rest.split_whitespace().take_while(|word| !word.starts_with('[')).collect();
            let error = misuse(&pritok, &words).await.unwrap_or_default();
            let is_unknown =
                ["unexpected argument", "unrecognized subcommand"].iter().any(|text| error.contains(text));
            assert!(!is_unknown, "{span} in {:?}: {error}", page.path);
        }
    }
    assert!(count > 30, "{count}");
}

#[tokio::test]
async fn every_example_of_settings_is_valid() {
    let (pritok, mut count) = (bare().await, 0);
    let deploy = |file| fs::read_to_string(project_root().join("deploy").join(file)).unwrap();
    let starter = deploy("starter/pritok.toml");
    let uncommented: String =
        starter.lines().map(|line| line.strip_prefix('#').unwrap_or(line).to_owned() + "\n").collect();
    let env_lines = deploy("pritok.env.example") + &deploy("compose.yaml").replace(": ", "=");
    let pages = Page::all();
    let deployed = [("toml", starter.as_str()), ("toml", &uncommented), ("sh", &env_lines)];
    for (language, example) in pages.iter().flat_map(Page::blocks).chain(deployed) {
        let mut pritok = pritok.clone();
        if language == "toml" {
            pritok.write_config(example);
            for (variable, _) in example.split("${").skip(1).filter_map(|rest| rest.split_once('}')) {
                pritok = pritok.with(variable, "secret");
            }
        } else {
            pritok.write_config("");
            let words = commands(example).concat();
            let assignments: Vec<_> = words.iter().filter_map(|word| word.split_once('=')).collect();
            let assignments: Vec<_> = assignments
                .into_iter()
                .filter(|(name, _)| is_variable(name) && !name.starts_with("PRITOK_TEST_"))
                .collect();
            if assignments.is_empty() {
                continue;
            }
            pritok = assignments.into_iter().fold(pritok, |pritok, (name, value)| pritok.with(name, value));
        }
        assert_valid_settings(pritok, example).await;
        count += 1;
    }
    assert!(count > 10, "{count}");
}

#[tokio::test]
async fn the_manual_and_the_help_name_the_same_commands_flags_and_variables() {
    let (helps, pages) = (helps(&bare().await).await, Page::all());
    let help: String = helps.iter().map(|(_, help)| help.as_str()).collect();
    let manual: String = pages.iter().map(|page| page.text.as_str()).collect();
    for (words, _) in helps.iter().filter(|(words, _)| !words.is_empty()) {
        let mentions = [words.join(" "), format!("`{}", words.last().unwrap())];
        assert!(mentions.iter().any(|mention| manual.contains(mention)), "{words:?} is not in the manual");
    }

    let variables = |text| tokens(text, '_').filter(is_variable).collect::<BTreeSet<_>>();
    let unlisted = ["CDC1C_ODATA_PASSWORD", "PRITOK_API_TOKEN", "PRITOK_CACHE_DIR", "CDC1C_RUNNER"];
    let mut documented = variables(&manual);
    documented.retain(|name| !name.starts_with("PRITOK_TEST_") && !unlisted.contains(name));
    assert_eq!(documented.difference(&variables(&help)).collect::<Vec<_>>(), [&""; 0]);
    // A page may give the keys, and the rule that makes variables of them.
    for variable in variables(&help).difference(&documented) {
        let key = variable.trim_start_matches("PRITOK_").to_lowercase();
        assert!(manual.contains(&format!("`{key}`")), "{variable} is not in the manual");
    }

    let flags = |text| {
        tokens(text, '-')
            .filter(|word| word.starts_with("--") && word.len() > 2 && !word.ends_with('-'))
            .collect::<BTreeSet<_>>()
    };
    let (known, mentioned) = (flags(&help), flags(&manual));
    for flag in known.difference(&mentioned) {
        assert!(
            manual.contains(&format!("`{}`", flag[2..].replace('-', "_"))),
            "{flag} is not in the manual"
        );
    }
    // A flag of another program must be in one of the page's examples.
    for page in &pages {
        let spans = page.prose().flat_map(|text| text.split('`').skip(1).step_by(2));
        let is_ours = |span: &&str| {
            span.starts_with("--")
                || helps.iter().any(|(words, _)| words.len() == 1 && span.starts_with(&words[0]))
        };
        for flag in spans.filter(is_ours).flat_map(flags) {
            let is_shown = page.blocks().any(|(_, example)| example.contains(flag));
            assert!(known.contains(flag) || is_shown, "{flag} in {:?}", page.path);
        }
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let slug = |heading: &str| -> String {
        let kept = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        kept.chars().filter(|letter| letter.is_alphanumeric() || "-_".contains(*letter)).collect()
    };
    let mut broken = Vec::new();
    for page in Page::all() {
        for link in page.links() {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
            let text = fs::read_to_string(&target).unwrap_or_default();
            let has_heading =
                anchor.is_empty() || text.lines().any(|line| line.starts_with('#') && slug(line) == anchor);
            broken.extend((!target.exists() || !has_heading).then(|| format!("{link} in {:?}", page.path)));
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn the_index_lists_every_page_and_every_listed_page_is_checked() {
    let index = Page::named("README.md");
    let docs = project_root().join("docs").canonicalize().unwrap();
    let files = index.links().filter_map(|link| docs.join(link.split('#').next()?).canonicalize().ok());
    let listed: BTreeSet<_> = files.chain([docs.join("README.md")]).collect();
    let checked: BTreeSet<_> = Page::all().iter().map(|page| page.path.canonicalize().unwrap()).collect();
    let differing: Vec<_> =
        listed.symmetric_difference(&checked).filter(|path| path.starts_with(&docs)).collect();
    assert!(differing.is_empty(), "{differing:?}");
}

#[test]
fn each_russian_page_has_the_same_examples_as_its_english_page() {
    let examples = |name: &str| -> Vec<String> {
        let without_comment = |line: &str| match line.starts_with("//") {
            true => String::new(),
            false => line.split(" #").next().unwrap().trim_end().to_owned(),
        };
        Page::named(name).blocks().flat_map(|(_, example)| example.lines().map(without_comment)).collect()
    };
    for (russian, english) in [
        ("../README.ru.md", "../README.md"),
        ("ru/first-steps.md", "tasks/first-steps.md"),
        ("ru/set-up-1c.md", "tasks/set-up-1c.md"),
        ("ru/query-1c-data.md", "tasks/query-1c-data.md"),
    ] {
        assert!(!examples(english).is_empty(), "{english}");
        assert_eq!(examples(russian), examples(english), "{russian}");
    }
}

//! The command line: arguments, logging, signals and exit codes.

mod full_load;
mod handler;
mod logging;
mod objects;
mod output;
mod plugin;
mod plugin_test;
mod quarantine;
mod table;
mod verify;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Arg, ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::config::handlers::HandlersSettings;
use crate::config::{Environment, Mode, Settings, keys};
use crate::daemon::{self, Part, RunOptions};
use crate::error::{Error, ErrorKind, Result};
use crate::retry;

/// Keeps a PostgreSQL warehouse in step with 1C:Enterprise and runs WebAssembly handlers over what changed.
#[derive(Parser)]
#[command(name = "pritok", version)]
struct Cli {
    /// Folder with pritok.toml and plugins/ [default: /config] [env: PRITOK_CONFIG_DIR]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Settings")]
    config_dir: Option<PathBuf>,
    #[command(flatten)]
    run: RunArgs,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Replicate and run handlers (the default)
    Run(RunArgs),
    /// List the objects that 1C publishes, with their tables and loads
    Objects(objects::Arguments),
    /// Load an object's history from 1C
    FullLoad(full_load::Arguments),
    /// Compare the warehouse with its sources, changing nothing; exits with 3 on a difference
    Verify(verify::Arguments),
    /// Tables that are copied from SQL Server
    #[command(subcommand)]
    Table(table::Command),
    /// Entries that could not be stored
    #[command(subcommand)]
    Quarantine(quarantine::Command),
    /// Make, try out and install plugins
    #[command(subcommand)]
    Plugin(plugin::Command),
    /// See and steer handlers
    #[command(subcommand)]
    Handler(handler::Command),
}

#[derive(Args, Default)]
struct RunArgs {
    /// One cycle of each source, then the handlers that are due
    #[arg(long)]
    once: bool,
    /// Store packages but leave them in 1C's queue
    #[arg(long)]
    no_ack: bool,
    /// Run only these parts
    #[arg(long, value_delimiter = ',', value_name = "PARTS")]
    only: Vec<Part>,
}

impl RunArgs {
    /// Joins the flags given before and after `run`.
    fn options(self, other: Self, settings: &Settings) -> RunOptions {
        RunOptions {
            mode: if self.once || other.once { Mode::Once } else { settings.mode },
            acknowledge: !(self.no_ack || other.no_ack),
            only: [self.only, other.only].concat(),
        }
    }
}

pub fn main() -> ExitCode {
    let matches = Cli::command().args(setting_flags()).get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    match execute(cli, &matches) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::complain(&retry::explain(&error));
            ExitCode::from(match error.kind() {
                ErrorKind::Settings => 2,
                ErrorKind::Differences => 3,
                _ => 1,
            })
        }
    }
}

fn execute(cli: Cli, matches: &ArgMatches) -> Result<()> {
    let (config_dir, environment) = surroundings(cli.config_dir);
    // A fault here waits for a command that needs these settings; most of `plugin` does not.
    let settings = load_settings(&config_dir, &environment, matches);
    logging::start(settings.as_ref().map_or(tracing::Level::INFO, |settings| settings.log_level));
    let runtime = tokio::runtime::Runtime::new().map_err(cannot_start)?;
    let outcome = runtime.block_on(async {
        match cli.command.unwrap_or(Command::Run(RunArgs::default())) {
            Command::Run(run) => {
                let settings = settings?;
                daemon::run(&settings, &run.options(cli.run, &settings), &stop_on_signal()?).await
            }
            Command::Objects(arguments) => objects::run(arguments, &settings?).await,
            Command::FullLoad(arguments) => full_load::run(arguments, &settings?, &stop_on_signal()?).await,
            Command::Verify(arguments) => verify::run(arguments, &settings?).await,
            Command::Table(command) => table::run(command, &settings?).await,
            Command::Quarantine(command) => quarantine::run(command, &settings?).await,
            Command::Plugin(command) => {
                plugin::run(command, &HandlersSettings::load(&config_dir, &environment)?, settings).await
            }
            Command::Handler(command) => handler::run(command, &settings?, &stop_on_signal()?).await,
        }
    });
    runtime.shutdown_background();
    outcome
}

fn setting_flags() -> impl Iterator<Item = Arg> {
    keys::all().filter_map(|key| {
        let flag = Arg::new(key.name).long(key.flag()?).value_name("VALUE").global(true);
        Some(flag.help_heading("Settings").help(format!("{} [env: {}]", key.help, key.variable)))
    })
}

fn surroundings(config_dir: Option<PathBuf>) -> (PathBuf, Environment) {
    let environment: Environment = std::env::vars_os()
        .map(|(name, value)| {
            // An env file saved on Windows puts its byte order mark before the first name.
            let name = name.to_string_lossy().trim_start_matches('\u{feff}').to_owned();
            (name, value.to_string_lossy().into_owned())
        })
        .collect();
    let from_environment =
        environment.get("PRITOK_CONFIG_DIR").map(|dir| dir.trim()).filter(|dir| !dir.is_empty());
    let config_dir = config_dir.unwrap_or_else(|| from_environment.unwrap_or("/config").into());
    (config_dir, environment)
}

fn load_settings(config_dir: &Path, environment: &Environment, matches: &ArgMatches) -> Result<Settings> {
    let flags: Vec<_> = keys::all()
        .filter_map(|key| Some((key.name, matches.try_get_one::<String>(key.name).ok()??.clone())))
        .collect();
    Settings::load(config_dir, environment, &flags)
}

/// The first SIGTERM or SIGINT lets each job finish its step; a second one ends the process.
fn stop_on_signal() -> Result<CancellationToken> {
    let mut terminate = signal(SignalKind::terminate()).map_err(cannot_start)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(cannot_start)?;
    let stop = CancellationToken::new();
    let trigger = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if trigger.is_cancelled() {
                tracing::warn!("stopping at once; unfinished work is rolled back");
                std::process::exit(1);
            }
            tracing::info!("stopping after the current step");
            trigger.cancel();
        }
    });
    Ok(stop)
}

fn cannot_start(cause: std::io::Error) -> Error {
    Error::new(ErrorKind::Refused, format!("cannot start: {cause}"))
}

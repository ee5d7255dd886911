//! The command line: arguments, logging, signals and exit codes.

mod accept;
mod doctor;
mod full_load;
mod handler;
mod logging;
mod mart;
mod migrate;
mod nodes;
mod objects;
mod output;
mod plugin;
mod quarantine;
mod status;
mod table;
mod verify;
mod verify_totals;
mod views;
mod wait;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::{Arg, ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::config::{Environment, HandlersSettings, LogFormat, Mode, Settings, env_file, keys, tidy};
use crate::daemon::{Daemon, LoadSettings, Part, RunOptions};
use crate::error::{Error, ErrorKind, Result};
use crate::status::{Observer, cycle};
use crate::{http, jobs};

/// Keeps a PostgreSQL warehouse in step with 1C:Enterprise and SQL Server, and runs WebAssembly handlers over what changed.
#[derive(Parser)]
#[command(name = "pritok", version)]
struct Cli {
    /// Folder with pritok.toml, marts/ and plugins/ [default: /config] [env: PRITOK_CONFIG_DIR]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Settings")]
    config_dir: Option<PathBuf>,
    /// File of NAME=value lines; a variable that is already set wins
    #[arg(long, global = true, value_name = "FILE", help_heading = "Settings")]
    env_file: Option<PathBuf>,
    #[command(flatten)]
    run: RunArgs,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Replicate and run handlers (the default)
    Run(RunArgs),
    /// Check the settings, PostgreSQL, the sources and the plugins, changing nothing
    Doctor(doctor::DoctorArgs),
    /// Show how fresh the warehouse is, and list its problems
    Status(status::StatusArgs),
    /// Wait until the tables and handlers hold all that the sources have now
    Wait(wait::WaitArgs),
    /// Exit with 0 if the daemon can work; for a container's health check
    Health,
    /// List the nodes of the exchange plan, or create or retire one
    Nodes(nodes::NodesArgs),
    /// Confirm that the base and the node in the settings belong to this warehouse
    Accept,
    /// Set up or upgrade the service tables, or take over from cdc-1c
    Migrate(migrate::MigrateArgs),
    /// List the objects that 1C publishes, with their tables and loads, or forget some
    Objects(objects::ObjectsArgs),
    /// Load an object's history from 1C
    FullLoad(full_load::FullLoadArgs),
    /// Compare the warehouse with its sources, changing nothing; exits with 3 on a difference
    Verify(verify::VerifyArgs),
    /// List, update and drop the views with 1C's own names
    #[command(subcommand)]
    Views(views::ViewsCommand),
    /// Tables that are copied from SQL Server
    #[command(subcommand)]
    Table(table::TableCommand),
    /// Entries that could not be stored
    #[command(subcommand)]
    Quarantine(quarantine::QuarantineCommand),
    /// List, explain, check and drop marts
    #[command(subcommand)]
    Mart(mart::MartCommand),
    /// Create, test, install and share plugins
    #[command(subcommand)]
    Plugin(plugin::PluginCommand),
    /// List, run, rebuild, enable, disable and remove handlers
    #[command(subcommand)]
    Handler(handler::HandlerCommand),
    /// Print the script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args, Default, PartialEq)]
struct RunArgs {
    /// One cycle of each source, then the handlers that are due
    #[arg(long)]
    once: bool,
    /// With --once, also run the queued loads, and the schedules and the audit that are due
    #[arg(long)]
    loads: bool,
    /// With --once, print what has changed
    // Its own id, or it would get the value of the global `--json` of another command.
    #[arg(id = "run_json", long = "json")]
    json: bool,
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
            with_loads: self.loads || other.loads,
            only: [self.only, other.only].concat(),
        }
    }
}

fn command_line() -> clap::Command {
    Cli::command().args(setting_flags())
}

pub fn main() -> ExitCode {
    let matches = command_line().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let mut format = LogFormat::Text;
    match execute(cli, &matches, &mut format) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            match format {
                LogFormat::Text => output::error(&error.explain()),
                LogFormat::Json => tracing::error!("{}", error.explain()),
            }
            ExitCode::from(match error.kind() {
                ErrorKind::Settings => 2,
                ErrorKind::Differences | ErrorKind::MartDiffers => 3,
                _ => 1,
            })
        }
    }
}

/// Sets `format` to the one that the log was started in.
fn execute(cli: Cli, matches: &ArgMatches, format: &mut LogFormat) -> Result<()> {
    if !matches!(cli.command, None | Some(Command::Run(_))) && cli.run != RunArgs::default() {
        return Err(Error::settings(
            "--once, --loads, --no-ack and --only go with `pritok run` alone, and --json comes after its command",
        ));
    }
    let (config_dir, environment) = read_environment(cli.config_dir, cli.env_file.as_deref())?;
    // An error here is reported only by a command that needs these settings; most of `plugin` does not.
    let flags = setting_values(matches);
    let settings = match cli.command {
        Some(
            Command::Objects(_)
            | Command::FullLoad(_)
            | Command::Verify(_)
            | Command::Views(_)
            | Command::Table(_)
            | Command::Quarantine(_)
            | Command::Accept,
        ) => Settings::load_choosing(&config_dir, &environment, &flags),
        Some(Command::Status(_) | Command::Wait(_) | Command::Nodes(_)) => {
            Settings::load_choosing(&config_dir, &environment, &flags).map(Settings::only_chosen)
        }
        _ => Settings::load(&config_dir, &environment, &flags),
    };
    let mut level = tracing::Level::INFO;
    if let Ok(settings) = &settings {
        (level, *format) = (settings.log_level, settings.log_format);
    }
    // These say all that they find in their reports.
    if matches!(cli.command, Some(Command::Doctor(_) | Command::Nodes(_))) && level == tracing::Level::INFO {
        level = tracing::Level::ERROR;
    }
    logging::start(level, *format);
    let runtime = tokio::runtime::Runtime::new().map_err(cannot_start)?;
    let outcome = runtime.block_on(async {
        match cli.command.unwrap_or(Command::Run(RunArgs::default())) {
            Command::Run(run) => {
                let settings = settings?;
                let json = run.json || cli.run.json;
                let load = move || {
                    let (_, environment) = read_environment(None, cli.env_file.as_deref())?;
                    Settings::load(&config_dir, &environment, &flags)
                };
                run_daemon(&settings, Box::new(load), run.options(cli.run, &settings), json).await
            }
            Command::Doctor(arguments) => doctor::run(arguments, settings, &environment).await,
            Command::Status(arguments) => status::run(arguments, &settings?).await,
            Command::Health => status::health(&settings?).await,
            Command::Wait(arguments) => wait::run(arguments, &settings?).await,
            Command::Accept => accept::run(&settings?).await,
            Command::Nodes(arguments) if arguments.needs_warehouse() => {
                nodes::run(arguments, &settings?).await
            }
            Command::Nodes(arguments) => {
                // A node is chosen before there need be a warehouse, which is never reached.
                let flags = [flags, vec![("db_url", "postgresql://unused".to_owned())]].concat();
                nodes::run(
                    arguments,
                    &Settings::load_choosing(&config_dir, &environment, &flags)?.only_chosen(),
                )
                .await
            }
            Command::Migrate(arguments) => migrate::run(arguments, &settings?).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command_line(), "pritok", &mut script);
                output::bytes(&script);
                Ok(())
            }
            Command::Objects(arguments) => objects::run(arguments, &settings?).await,
            Command::FullLoad(arguments) => full_load::run(arguments, &settings?, &stop_on_signal()?).await,
            Command::Verify(arguments) => verify::run(arguments, &settings?.only_chosen()).await,
            Command::Views(command) => views::run(command, &settings?, &stop_on_signal()?).await,
            Command::Table(command) => table::run(command, &settings?).await,
            Command::Quarantine(command) => quarantine::run(command, &settings?).await,
            Command::Mart(command) => mart::run(command, &settings?).await,
            Command::Plugin(command) => {
                let handlers = HandlersSettings::load(&config_dir, &environment, &flags)?;
                plugin::run(command, &handlers, &environment, settings).await
            }
            Command::Handler(command) => handler::run(command, &settings?, &stop_on_signal()?).await,
        }
    });
    runtime.shutdown_background();
    outcome
}

async fn run_daemon(settings: &Settings, load: LoadSettings, options: RunOptions, json: bool) -> Result<()> {
    let (mode, started, stop) = (options.mode, Instant::now(), stop_on_signal()?.child_token());
    if json && mode == Mode::Loop {
        return Err(Error::settings(
            "--json reports one cycle: add --once. For a log in JSON, use --log-format json",
        ));
    }
    let daemon = Daemon::new(settings, options, &stop)?;
    if mode == Mode::Loop {
        let hangup = signal(SignalKind::hangup()).map_err(cannot_start)?;
        let current = daemon.reload_settings(load, hangup);
        http::start(Box::new(move || current.borrow().settings.clone()), &stop).await?;
        return daemon.run().await;
    }
    let mut result = daemon.run().await;
    if stop.is_cancelled() {
        result = result.and(Err(jobs::stopped()));
    }
    if json {
        match cycle::report(&Observer::new(settings), started).await {
            Ok(mut report) => {
                report.insert("error".to_owned(), result.as_ref().err().map(Error::explain).into());
                output::json(&report);
            }
            Err(error) => return result.and(Err(error)),
        }
    }
    result
}

fn setting_flags() -> impl Iterator<Item = Arg> {
    keys::all().filter_map(|key| {
        let flag = Arg::new(key.name).long(key.flag()?).value_name("VALUE").global(true);
        Some(flag.help_heading("Settings").help(format!("{} [env: {}]", key.help, key.variable)))
    })
}

fn read_environment(config_dir: Option<PathBuf>, env_file: Option<&Path>) -> Result<(PathBuf, Environment)> {
    let mut environment: Environment = std::env::vars_os()
        .map(|(name, value)| {
            // An env file saved on Windows puts its byte order mark before the first name.
            let name = name.to_string_lossy().trim_start_matches('\u{feff}').to_owned();
            (name, value.to_string_lossy().into_owned())
        })
        .collect();
    for (name, value) in env_file.map(env_file::read).transpose()?.unwrap_or_default() {
        if environment.get(&name).is_none_or(|set| set.trim().is_empty()) {
            environment.insert(name, value);
        }
    }
    let from_environment =
        environment.get("PRITOK_CONFIG_DIR").map(|dir| tidy(dir)).filter(|dir| !dir.is_empty());
    let config_dir = config_dir.unwrap_or_else(|| from_environment.unwrap_or("/config").into());
    Ok((config_dir, environment))
}

fn setting_values(matches: &ArgMatches) -> Vec<(&'static str, String)> {
    keys::all()
        .filter_map(|key| Some((key.name, matches.try_get_one::<String>(key.name).ok()??.clone())))
        .collect()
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
    Error::wrap(ErrorKind::Refused, "cannot start", cause)
}

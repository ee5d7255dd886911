//! The settings of handlers: `[handlers]` for all of them, and a `[[handler]]` for each instance.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value as Json};
use url::Url;

use super::file::{FileTable, NAME as FILE_NAME, substitute};
use super::keys;
use super::outputs::{self, OutputSettings};
use super::postgres_url::PostgresUrl;
use super::section::{Environment, Flags, Section};
pub use super::values::file_name;
use crate::error::{Error, Result};

/// Masking a shorter text would garble messages, and protect nothing.
const SHORTEST_SECRET: usize = 4;

#[derive(Clone)]
pub struct HandlersSettings {
    pub plugins_dir: PathBuf,
    pub marts_dir: PathBuf,
    /// Where compiled code is kept. `None` compiles on every start.
    pub cache_dir: Option<PathBuf>,
    /// The plain `ca_file`.
    pub ca_file: Option<PathBuf>,
    pub instances: Vec<Instance>,
    pub outputs: Vec<OutputSettings>,
    /// For a file that no `[[handler]]` names.
    default_instance: Instance,
}

/// The settings that every kind of handler has.
#[derive(Clone)]
pub struct HandlerOptions {
    /// Where the handler is defined, such as a file in the plugins folder.
    pub file: String,
    /// `None` is the default warehouse.
    pub schema: Option<String>,
    /// `None` is the warehouse's schema.
    pub target_schema: Option<String>,
    /// `None` is the daemon's login.
    pub login: Option<Arc<PostgresUrl>>,
    pub shares_tables: bool,
    pub limits: Limits,
    /// Hidden in the handler's errors.
    pub secrets: Secrets,
}

/// One use of a plugin's file.
#[derive(Clone)]
pub struct Instance {
    pub options: HandlerOptions,
    /// `None` is the name that the plugin gives.
    pub name: Option<String>,
    /// `None` is the interval that the plugin asks for.
    pub min_interval: Option<Duration>,
    pub allow_hosts: Vec<AllowedHost>,
    pub memory_mib: usize,
    pub settings: Map<String, Json>,
    /// Its other keys, as they were given.
    texts: BTreeMap<&'static str, String>,
}

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// For a call of a plugin, and for any handler's wait for the lock on a mart.
    pub run_time: Duration,
    pub statement_time: Duration,
    pub max_cursors: usize,
    pub result_mib: usize,
}

/// The values that `${VARIABLE}` put into a plugin's settings, and those that the plugin declares as secret.
#[derive(Clone, Default)]
pub struct Secrets(Vec<String>);

/// `host`, `host:port` or `*.domain`. Without a port, it is that of HTTP or HTTPS.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AllowedHost {
    host: String,
    subdomains: bool,
    port: Option<u16>,
}

impl HandlersSettings {
    /// For the commands that need no database.
    pub fn load(config_dir: &Path, environment: &Environment, flags: Flags<'_>) -> Result<Self> {
        Self::read(config_dir, &mut FileTable::read(config_dir, environment)?, flags)
    }

    pub(super) fn read(config_dir: &Path, file: &mut FileTable<'_>, flags: Flags<'_>) -> Result<Self> {
        let mut plain = file.peek(&keys::CA_FILE.key)?;
        plain.set_from_variable_and_flag(&keys::CA_FILE.key, file.environment, flags);
        let mut common = Section::default();
        for table in file.take_tables("handlers")? {
            common = table.into_section(keys::LIMITS.iter().chain(keys::HANDLERS))?.over(&common);
        }
        common.set_from_variable(&keys::CACHE_DIR.key, file.environment);
        let mut instances: Vec<Instance> = Vec::new();
        for table in file.take_tables("handler")? {
            let place = table.place.clone();
            let instance = Instance::read(table, &common)?;
            if let Some(name) = &instance.name
                && instances.iter().any(|other| other.name == instance.name)
            {
                return Err(Error::settings(format!("{place}: two handlers are named {name}; rename one")));
            }
            instances.push(instance);
        }
        Ok(Self {
            plugins_dir: config_dir.join("plugins"),
            marts_dir: config_dir.join("marts"),
            cache_dir: cache_dir(&common, config_dir, file.environment)?,
            ca_file: plain.optional(&keys::CA_FILE)?,
            instances,
            outputs: outputs::read_all(file)?,
            default_instance: Instance::from_section(String::new(), &common)?,
        })
    }

    /// Whether `[handlers]` is the same.
    pub fn has_same_defaults(&self, other: &Self) -> bool {
        self.default_instance.is_same(&other.default_instance)
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.has_same_defaults(other)
            && self.outputs == other.outputs
            && self.instances.len() == other.instances.len()
            && self.instances.iter().zip(&other.instances).all(|(one, other)| one.is_same(other))
    }

    pub(super) fn default_options(&self, file: &str) -> HandlerOptions {
        HandlerOptions { file: file.to_owned(), ..self.default_instance.options.clone() }
    }

    pub fn options_of(&self, output: &OutputSettings) -> HandlerOptions {
        let mut options = HandlerOptions { schema: output.schema.clone(), ..self.default_options(FILE_NAME) };
        options.secrets.add(output.secrets());
        options
    }

    /// The warehouses that instances and outputs name.
    pub fn named_schemas(&self) -> impl Iterator<Item = &str> {
        let of_instances = self.instances.iter().map(|instance| &instance.options.schema);
        of_instances.chain(self.outputs.iter().map(|output| &output.schema)).filter_map(Option::as_deref)
    }

    /// A file that no `[[handler]]` names runs once, with the defaults.
    pub fn instances_of(&self, file: &str) -> Vec<Instance> {
        let named: Vec<_> =
            self.instances.iter().filter(|instance| instance.options.file == file).cloned().collect();
        let mut default = self.default_instance.clone();
        default.options.file = file.to_owned();
        if named.is_empty() { vec![default] } else { named }
    }
}

fn cache_dir(common: &Section, config_dir: &Path, environment: &Environment) -> Result<Option<PathBuf>> {
    match common.optional(&keys::CACHE_DIR)? {
        Some(dir) if dir.starts_with(config_dir) => {
            Err(Error::settings("cache_dir holds machine code: keep it outside the config folder"))
        }
        Some(dir) => Ok(Some(dir)),
        None => {
            let folder = |name| environment.get(name).filter(|text| !text.is_empty()).map(PathBuf::from);
            let user_cache = folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")));
            Ok(user_cache.map(|dir| dir.join("pritok")).filter(|dir| !dir.starts_with(config_dir)))
        }
    }
}

impl Instance {
    fn read(mut table: FileTable<'_>, common: &Section) -> Result<Self> {
        let (place, environment) = (table.place.clone(), table.environment);
        let settings = table.take(&keys::HANDLER_SETTINGS)?.unwrap_or_default();
        let hosts = table.take(&keys::HANDLER_ALLOW_HOSTS)?.unwrap_or_default();
        let section = table.into_section(keys::HANDLER.iter().chain(keys::LIMITS))?.over(common);
        let mut instance =
            Self { settings, ..Self::from_section(section.get(&keys::HANDLER_PLUGIN)?, &section)? };
        for value in instance.settings.values_mut() {
            let filled = instance.options.secrets.fill(value, environment);
            filled.map_err(|error| error.during(format!("{place}, `settings`")))?;
        }
        for host in hosts {
            let host = substitute(&host, environment).and_then(|host| host.parse().map_err(Error::settings));
            instance.allow_hosts.push(host.map_err(|error| error.during(format!("{place}, `allow_hosts`")))?);
        }
        Ok(instance)
    }

    fn from_section(file: String, section: &Section) -> Result<Self> {
        let options = HandlerOptions {
            file,
            schema: section.optional(&keys::HANDLER_SCHEMA)?,
            target_schema: section.optional(&keys::HANDLER_TARGET_SCHEMA)?,
            login: section.optional(&keys::HANDLER_DB_URL)?,
            shares_tables: section.get(&keys::HANDLER_SHARES_TABLES)?,
            limits: Limits {
                run_time: section.get(&keys::RUN_TIME)?,
                statement_time: section.get(&keys::STATEMENT_TIME)?,
                max_cursors: section.get(&keys::MAX_CURSORS)?,
                result_mib: section.get(&keys::RESULT_MIB)?,
            },
            secrets: Secrets::default(),
        };
        Ok(Self {
            options,
            name: section.optional(&keys::HANDLER_NAME)?,
            min_interval: section.optional(&keys::HANDLER_MIN_INTERVAL)?,
            allow_hosts: Vec::new(),
            memory_mib: section.get(&keys::MEMORY_MIB)?,
            settings: Map::new(),
            texts: section.without(&keys::CACHE_DIR).texts(),
        })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (&self.texts, &self.allow_hosts, &self.settings)
            == (&other.texts, &other.allow_hosts, &other.settings)
    }

    /// Whether a `[[handler]]` gives it.
    pub fn is_configured(&self) -> bool {
        self.texts.contains_key(keys::HANDLER_PLUGIN.key.name)
    }

    pub fn has_same_rights(&self, other: &Self) -> bool {
        let login = keys::HANDLER_DB_URL.key.name;
        (self.texts.get(login), &self.allow_hosts) == (other.texts.get(login), &other.allow_hosts)
    }

    pub fn settings_json(&self) -> String {
        Json::Object(self.settings.clone()).to_string()
    }
}

impl Secrets {
    pub fn mask(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "***"))
    }

    pub fn add(&mut self, secrets: impl IntoIterator<Item = String>) {
        self.0.extend(secrets.into_iter().filter(|secret| secret.len() >= SHORTEST_SECRET));
        // The longest first: a part that is masked would hide the whole.
        self.0.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    }

    /// Fills in the variables at any depth, and remembers their values.
    fn fill(&mut self, value: &mut Json, environment: &Environment) -> Result<()> {
        match value {
            Json::String(text) => {
                let used = environment.iter().filter(|(name, _)| text.contains(&format!("${{{name}}}")));
                self.add(used.map(|(_, secret)| secret.trim().to_owned()));
                *text = substitute(text, environment)?;
                Ok(())
            }
            Json::Array(items) => items.iter_mut().try_for_each(|item| self.fill(item, environment)),
            Json::Object(table) => table.values_mut().try_for_each(|item| self.fill(item, environment)),
            _ => Ok(()),
        }
    }
}

impl AllowedHost {
    pub fn admits(&self, url: &Url) -> bool {
        let host = url.host_str().unwrap_or_default();
        let named = match self.subdomains {
            true => host.strip_suffix(&self.host).is_some_and(|rest| rest.ends_with('.')),
            false => host == self.host,
        };
        named && self.port.map_or(url.port().is_none(), |port| url.port_or_known_default() == Some(port))
    }
}

impl FromStr for AllowedHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write each as host, host:port or *.domain, with no scheme or path";
        let bare = text.strip_prefix("*.").unwrap_or(text);
        let (host, port) = match bare.rsplit_once(':').filter(|_| !bare.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse().map_err(|_| FORM)?)),
            None => (bare, None),
        };
        let host = url::Host::parse(host).ok().filter(|_| !host.contains('*')).ok_or(FORM)?;
        Ok(Self { host: host.to_string(), subdomains: bare != text, port })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<HandlersSettings> {
        let environment = [("TOKEN".to_owned(), "hunter2".to_owned())].into();
        HandlersSettings::read(Path::new("/config"), &mut FileTable::parse(text, &environment)?, &[])
    }

    #[test]
    fn an_instance_takes_the_common_limits_unless_it_has_its_own() {
        let settings =
            read("[handlers]\nmemory_mib = 64\nrun_time = 5\n[[handler]]\nplugin = 'a'\nrun_time = 9");
        let of = |file| settings.as_ref().unwrap().instances_of(file)[0].clone();
        assert_eq!((of("a.wasm").memory_mib, of("a.wasm").options.limits.run_time.as_secs()), (64, 9));
        assert_eq!((of("b.wasm").memory_mib, of("b.wasm").options.limits.run_time.as_secs()), (64, 5));
    }

    #[test]
    fn variables_in_settings_are_filled_in_and_masked() {
        let settings = read("[[handler]]\nplugin = 'a'\nsettings = { auth = ['Bearer ${TOKEN}'], n = 1 }");
        let instance = &settings.unwrap().instances[0];
        assert_eq!(instance.settings_json(), r#"{"auth":["Bearer hunter2"],"n":1}"#);
        assert_eq!(instance.options.secrets.mask("sent hunter2"), "sent ***");
    }

    #[test]
    fn mistakes_are_named() {
        for (text, message) in [
            ("[[handler]]\nname = 'A'", "`plugin` is missing"),
            ("[[handler]]\nplugin = '../a'", "not the name of a file"),
            ("[[handler]]\nplugin = 'a'\nallow_host = []", "did you mean `allow_hosts`"),
            ("[[handler]]\nplugin = 'a'\nallow_hosts = ['https://a.test']", "no scheme or path"),
            ("[[handler]]\nplugin = 'a'\nname = 'A'\n[[handler]]\nplugin = 'b'\nname = 'A'", "two handlers"),
            ("[handlers]\nmemory_mib = 0", "from 1 to 4096"),
            ("[handlers]\ncache_dir = '/config/cache'", "outside the config folder"),
        ] {
            let error = read(text).err().expect(text).to_string();
            assert!(error.contains(message), "{error}");
        }
    }

    #[test]
    fn a_listed_host_allows_no_other_host() {
        for (listed, url, admitted) in [
            ("A.test", "https://a.test/x", true),
            ("a.test", "http://a.test:8080/", false),
            ("a.test:443", "https://a.test/", true),
            ("a.test:443", "http://a.test/", false),
            ("a.test", "https://a.test@b.test/", false),
            ("a.test", "https://x.a.test/", false),
            ("*.a.test", "https://x.a.test/", true),
            ("*.a.test", "https://xa.test/", false),
            ("[::1]:81", "http://[::1]:81/", true),
        ] {
            let host: AllowedHost = listed.parse().unwrap();
            assert_eq!(host.admits(&url.parse().unwrap()), admitted, "{listed} {url}");
        }
    }
}

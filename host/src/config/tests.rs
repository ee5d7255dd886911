use std::collections::HashMap;

use super::*;

const NODE: &str = "0a1b2c3d-0000-4000-8000-00000000abcd";

fn settings(file: &str, variables: &[(&str, &str)], flags: &[(&str, &str)]) -> Result<Settings> {
    let basics = [
        ("CDC1C_DB_URL", "postgresql+psycopg2://etl:hunter2@db:5433/books"),
        ("CDC1C_ODATA_URL", "http://onec.invalid/trade/odata/standard.odata"),
        ("CDC1C_EXCHANGE_NAME", "ДляODATA"),
    ];
    let environment =
        basics.iter().chain(variables).map(|(name, text)| (name.to_string(), text.to_string())).collect();
    let flags: Vec<_> = flags.iter().map(|(key, text)| (*key, text.to_string())).collect();
    Settings::resolve(Path::new("config"), FileTable::parse(file, &environment)?, &flags)
}

fn exchange(variable: &str, text: &str) -> ExchangeSettings {
    settings("", &[(variable, text)], &[]).unwrap().exchanges.remove(0)
}

fn rejection(file: &str, variables: &[(&str, &str)]) -> String {
    let error = settings(file, variables, &[]).err().expect("the settings should be refused");
    assert_eq!(error.kind(), crate::error::ErrorKind::Settings);
    error.to_string()
}

#[test]
fn the_variables_alone_give_the_documented_defaults() {
    let settings = settings("", &[], &[]).unwrap();
    assert_eq!((settings.mode, settings.log_level, settings.full_load_workers), (Mode::Loop, Level::INFO, 2));
    let ExchangeSettings { poll_interval, settle_time, ref base, .. } = settings.exchanges[0];
    let times = [poll_interval, base.connect_timeout, base.answer_timeout, settle_time];
    assert_eq!(times.map(|time| time.as_secs()), [60, 60, 900, 30]);
    let server = &settings.database.options.servers[0];
    assert_eq!((server.get_port(), server.get_database()), (5433, Some("books")));
}

#[test]
fn flags_win_over_variables_and_those_over_the_file() {
    let interval = |variables, flags| {
        settings("poll_interval = 1", variables, flags).unwrap().exchanges[0].poll_interval
    };
    assert_eq!(interval(&[], &[]).as_secs(), 1);
    assert_eq!(interval(&[("CDC1C_POLL_INTERVAL", "")], &[]).as_secs(), 1);
    assert_eq!(interval(&[("CDC1C_POLL_INTERVAL", "2")], &[]).as_secs(), 2);
    assert_eq!(interval(&[("CDC1C_POLL_INTERVAL", "2")], &[("poll_interval", "3")]).as_secs(), 3);
}

#[test]
fn addresses_names_and_guids_are_taken_as_people_type_them() {
    for typed in [
        "/trade",
        "/trade/",
        "/trade/odata",
        "/trade/ru_RU/",
        "/trade/ru/#e1cib/list/Справочник.Склады",
        "/trade/odata/standard.odata/",
        "/trade/odata/standard.odata/$metadata",
    ] {
        let root = exchange("CDC1C_ODATA_URL", &format!(" \"http://onec.invalid{typed}\"\r")).base.root;
        assert_eq!(root.as_str(), "http://onec.invalid/trade/odata/standard.odata", "{typed}");
    }
    for typed in [NODE.to_uppercase(), format!("{{{NODE}}}"), format!("guid'{NODE}'"), format!("'{NODE}' ")] {
        assert_eq!(exchange("CDC1C_QUEUE_GUID", &typed).node.as_deref(), Some(NODE), "{typed}");
    }
    for typed in ["ExchangePlan_Для_DWH", "«Для_DWH»", "ПланОбмена.Для_DWH"] {
        assert_eq!(exchange("CDC1C_EXCHANGE_NAME", typed).plan.as_deref(), Some("Для_DWH"));
    }
}

#[test]
fn a_login_in_the_address_is_moved_out_of_it() {
    let base = exchange("CDC1C_ODATA_URL", "http://Иван:p%40ss@onec.invalid/trade").base;
    assert_eq!(base.login, Some(("Иван".to_owned(), "p@ss".to_owned())));
    assert_eq!(base.root.as_str(), "http://onec.invalid/trade/odata/standard.odata");
}

#[test]
fn bad_values_are_refused_by_the_name_they_were_given_under() {
    for (variable, text) in [
        ("CDC1C_POLL_INTERVAL", "NaN"),
        ("CDC1C_POLL_INTERVAL", "0"),
        ("CDC1C_POLL_INTERVAL", "1e99"),
        ("CDC1C_FULL_LOAD_WORKERS", "0"),
        ("CDC1C_MODE", "forever"),
        ("CDC1C_EXCHANGE_NAME", "План')&x=1"),
        ("CDC1C_ODATA_URL", "onec/trade"),
        ("CDC1C_DB_URL", ""),
        ("PRITOK_PROXY", "socks5://proxy.invalid"),
        ("PRITOK_MAX_REPLY_MIB", "0"),
        ("PRITOK_LEGACY_TLS", "maybe"),
    ] {
        assert!(rejection("", &[(variable, text)]).starts_with(variable), "{variable}={text}");
    }
}

#[test]
fn no_error_repeats_a_password() {
    for url in [
        "mysql://u:hunter2@db/x",
        "postgresql://u:hunter2/x@db/x",
        "postgresql://u:12#hunter2@db/x",
        "u:hunter2@db",
    ] {
        assert!(!rejection("", &[("CDC1C_DB_URL", url)]).contains("hunter2"), "{url}");
    }
    let rejection = rejection("mode = 'once'\nodata_password = hunter2", &[]);
    assert!(rejection.contains("line 2") && !rejection.contains("hunter2"), "{rejection}");
}

#[test]
fn an_unknown_key_suggests_the_nearest() {
    assert!(rejection("pol_interval = 5", &[]).contains("did you mean `poll_interval`?"));
    assert!(rejection("[[exchanges]]", &[]).contains("did you mean `exchange`?"));
    assert!(rejection("[[exchange]]\nqueue_uid = 'x'", &[]).contains("number 1, `queue_uid`"));
}

#[test]
fn a_file_from_windows_lists_exchanges_that_inherit_and_use_variables() {
    let file = "\u{feff}odata_user = 'Обмен'\r\nodata_password = ' ${SECRET}$${x}'\r\n\
                [[exchange]]\r\nqueue_guid = 'a'\r\n[[exchange]]\r\nexchange_name = 'Второй'\r\npoll_interval = 0.5\r\n";
    let exchanges = settings(file, &[("SECRET", "тайна")], &[]).unwrap().exchanges;
    let found: Vec<_> =
        exchanges.iter().map(|one| (one.plan.as_deref(), one.poll_interval.as_millis())).collect();
    assert_eq!(found, [(Some("ДляODATA"), 60_000), (Some("Второй"), 500)]);
    assert_eq!(exchanges[1].base.login, Some(("Обмен".to_owned(), " тайна${x}".to_owned())));
    assert!(rejection(file, &[]).contains("the variable SECRET is not set"));
}

#[test]
fn exchanges_that_would_harm_each_other_are_refused() {
    let same_node = format!("[[exchange]]\nqueue_guid = '{}'", NODE.to_uppercase());
    assert!(rejection(&same_node, &[("CDC1C_QUEUE_GUID", NODE)]).contains("given twice"));
    let two_bases = "[[exchange]]\n[[exchange]]\nodata_url = 'http://onec.invalid/payroll'";
    assert!(rejection(two_bases, &[]).contains("its own db_schema"));
    for usual_default in ["public", "etl"] {
        assert!(
            rejection(&format!("{two_bases}\ndb_schema = '{usual_default}'"), &[])
                .contains("its own db_schema")
        );
    }
    let other_case = format!("{same_node}\nexchange_name = 'дляodata'\ndb_schema = 'second'");
    assert!(rejection(&other_case, &[("CDC1C_QUEUE_GUID", NODE)]).contains("given twice"));
}

#[test]
fn a_proxy_is_shown_without_its_login() {
    let proxy = exchange("PRITOK_PROXY", "etl:hunter%402@proxy.invalid:3128").base.proxy.unwrap();
    assert_eq!(proxy.to_string(), "the proxy http://proxy.invalid:3128 (from PRITOK_PROXY)");
    assert_eq!(proxy.login, Some(("etl".to_owned(), "hunter@2".to_owned())));
    for text in ["http://etl:hunter2/x@proxy.invalid", "http://etl:12#hunter2@proxy.invalid"] {
        assert!(!rejection("", &[("PRITOK_PROXY", text)]).contains("hunter2"), "{text}");
    }
}

#[test]
fn of_an_interval_and_a_crontab_the_one_with_the_higher_priority_wins() {
    // From the lowest priority: the file, a variable, a flag, and the source's own table.
    for (interval_at, cron_at) in (0..4).flat_map(|one| (0..4).map(move |other| (one, other))) {
        let (mut plain, mut own, mut flags) = (String::new(), String::new(), Vec::new());
        let mut variables = vec![("PRITOK_SQLSERVER_URL", "mssql://etl:secret@sql.invalid/clinic")];
        for (place, key, variable, text) in [
            (interval_at, "sqlserver_interval", "PRITOK_SQLSERVER_INTERVAL", "5"),
            (cron_at, "sqlserver_cron", "PRITOK_SQLSERVER_CRON", "0 3 * * *"),
        ] {
            match place {
                0 => plain += &format!("{key} = '{text}'\n"),
                1 => variables.push((variable, text)),
                2 => flags.push((key, text)),
                _ => own += &format!("{key} = '{text}'\n"),
            }
        }
        let file = if own.is_empty() { plain } else { format!("{plain}[[sqlserver]]\n{own}") };
        let source = settings(&file, &variables, &flags).unwrap().sqlservers.remove(0);
        assert_eq!(source.cron.is_some(), cron_at >= interval_at, "{interval_at} {cron_at}");
        assert_eq!(source.interval.as_secs(), 5);
    }
}

#[test]
fn the_pool_grows_with_the_jobs_up_to_a_limit() {
    let sizes = |workers| {
        let settings = settings("", &[("CDC1C_FULL_LOAD_WORKERS", workers)], &[]).unwrap();
        (settings.database.pool_size, settings.exchanges[0].database.pool_size)
    };
    assert_eq!([sizes("1"), sizes("6"), sizes("64")], [(4, 4), (9, 9), (16, 16)]);
}

#[test]
fn a_listen_address_is_taken_as_people_type_it() {
    for (typed, meant) in [
        ("8080", Some("127.0.0.1:8080")),
        ("http://localhost:8080/", Some("127.0.0.1:8080")),
        (":8080", Some("0.0.0.0:8080")),
        ("[::1]:80", Some("[::1]:80")),
        ("0.0.0.0", None),
        ("server:8080", None),
        ("80800", None),
    ] {
        assert_eq!(values::listen_address(typed).ok(), meant.map(|text| text.parse().unwrap()), "{typed}");
    }
}

/// The rows of the first table under a heading of the manual, each as its cells by column title.
fn manual_table(page: &str, heading: &str) -> Vec<HashMap<String, String>> {
    let text = std::fs::read_to_string(format!("{}/../docs/{page}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let lines = text.lines().skip_while(|line| !(line.starts_with('#') && line.contains(heading)));
    let mut table = lines.skip_while(|line| !line.starts_with('|')).take_while(|line| line.starts_with('|'));
    let cells = |line: &str| line.split('|').map(|cell| cell.trim().replace('`', "")).collect::<Vec<_>>();
    let titles = cells(table.next().expect(heading));
    table.skip(1).map(|line| titles.iter().cloned().zip(cells(line)).collect()).collect()
}

#[test]
fn the_manual_lists_exactly_the_declared_settings() {
    let columns =
        [&keys::TABLE_COLUMNS.map(|one| one.key)[..], &keys::TABLE_LISTS.map(|one| one.key)].concat();
    for (page, heading, group) in [
        ("settings.md", "The process", keys::GENERAL),
        ("settings.md", "1C and its exchange", keys::EXCHANGE),
        ("settings.md", "Compiled plugins", keys::HANDLERS),
        ("reference/sql-server-settings.md", "Settings of the source", keys::SQLSERVER),
        ("reference/sql-server-settings.md", "migration_tables", &columns),
        ("reference/full-loads.md", "Schedules", keys::SCHEDULE),
        ("reference/handler-settings.md", "An instance", keys::HANDLER),
        ("reference/handler-settings.md", "Limits", keys::LIMITS),
        ("reference/outputs.md", "Settings", keys::OUTPUT),
        ("reference/clickhouse.md", "Settings", keys::CLICKHOUSE),
        ("reference/kafka.md", "Settings", keys::KAFKA),
    ] {
        let mut undocumented: HashMap<_, _> = group.iter().map(|key| (key.name, key)).collect();
        for row in manual_table(page, heading) {
            for name in row.get("Key").or(row.get("Column")).unwrap().split(", ") {
                let name = name.replace("[handler.settings]", "settings").replace("_json", "");
                let key = undocumented.remove(&*name).unwrap_or_else(|| panic!("{page}: unknown key {name}"));
                assert!(row.get("Variable").is_none_or(|cell| cell == key.variable), "{page}: {name}");
                // The defaults of a column are the database's, and are not declared.
                if let Some(cell) = row.get("Default").filter(|_| row.contains_key("Key")) {
                    let declared =
                        key.help.split_once(" [default: ").and_then(|(_, end)| end.strip_suffix(']'));
                    let documented = Some(cell.as_str()).filter(|cell| !["none", "required"].contains(cell));
                    assert_eq!(documented, declared, "{page}: {name}");
                }
            }
        }
        assert!(undocumented.is_empty(), "{page} does not list {:?}", undocumented.keys());
    }
}

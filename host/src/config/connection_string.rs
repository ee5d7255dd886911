//! The address of SQL Server: an ADO.NET or ODBC string, or SQLAlchemy's URL. The
//! client's own parser refuses letters outside ASCII. No error here repeats a value.

use std::collections::HashMap;
use std::str::FromStr;
use std::time::Duration;

use super::proxy::decode;

const FORM: &str = "write Server=host,1433;Database=name;User Id=login;Password=secret, \
                    or mssql://login:secret@host:1433/name with @ : / # ? in the password percent-encoded";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encryption {
    /// TLS from the first byte, as in TDS 8.
    Strict,
    Required,
    /// Unless the server requires more.
    LoginOnly,
    None,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Address {
    pub host: String,
    pub port: Option<u16>,
    pub instance: Option<String>,
    pub database: Option<String>,
    pub user: String,
    pub password: String,
    /// By NTLM.
    pub is_windows_login: bool,
    pub encryption: Encryption,
    pub trusts_any_certificate: bool,
    pub name_in_certificate: Option<String>,
    pub read_only: bool,
    pub connect_timeout: Duration,
}

/// By keyword, in lower case and without spaces.
type Keywords = HashMap<String, String>;

impl Address {
    /// Holds no secret.
    pub fn label(&self) -> String {
        let server = match (self.port, &self.instance) {
            (None, Some(instance)) => format!("{}\\{instance}", self.host),
            (port, _) => format!("{}:{}", self.host, port.unwrap_or(1433)),
        };
        format!("{server}/{}", self.database.as_deref().unwrap_or_default())
    }

    fn from_options(options: &Keywords) -> Result<Self, String> {
        let get =
            |names: &[&str]| names.iter().find_map(|name| options.get(*name)).filter(|text| !text.is_empty());
        let word = |names: &[&str]| get(names).map(|text| text.to_lowercase());
        let switch = |names: &[&str]| match word(names).as_deref() {
            None | Some("false" | "no") => Ok(false),
            Some("true" | "yes" | "sspi") => Ok(true),
            Some(_) => Err(format!("{} must be true or false", names[0])),
        };
        if word(&["authentication"]).is_some_and(|method| keyword(&method) != "sqlpassword") {
            return Err("Entra logins are not supported: use a SQL Server login or a Windows login".into());
        }
        let is_integrated = switch(&["integratedsecurity", "trustedconnection"])?;
        let (user, password) = (get(&["userid", "uid", "user", "username"]), get(&["password", "pwd"]));
        if is_integrated && (user.is_none() || password.is_none()) {
            return Err(
                "a Windows login needs its name and password: add User Id=DOMAIN\\name and Password".into()
            );
        }
        let server = get(&["server", "datasource", "address", "addr", "networkaddress"]);
        let (host, instance, port) = split_server(server.ok_or("the connection string has no server")?)?;
        let port = port.or(get(&["port"]).map(String::as_str));
        let encryption = match word(&["encrypt"]).as_deref() {
            None | Some("true" | "yes" | "mandatory") => Encryption::Required,
            Some("false" | "no" | "optional") => Encryption::LoginOnly,
            Some("strict") => Encryption::Strict,
            Some("danger_plaintext") => Encryption::None,
            Some(_) => return Err("Encrypt must be true, false, strict or DANGER_PLAINTEXT".to_owned()),
        };
        let seconds = get(&["connecttimeout", "connectiontimeout", "logintimeout", "timeout"]);
        let seconds: Option<u16> =
            seconds.map(|text| text.parse()).transpose().map_err(|_| "the timeout is not a number")?;
        Ok(Self {
            host,
            port: port.map(|port| port.trim().parse()).transpose().map_err(|_| "the port is not a number")?,
            instance,
            database: get(&["database", "initialcatalog"]).cloned(),
            user: user.ok_or("the connection string has no login")?.clone(),
            password: password.cloned().unwrap_or_default(),
            // The name of a SQL Server login cannot hold a backslash.
            is_windows_login: is_integrated || user.is_some_and(|user| user.contains('\\')),
            encryption,
            trusts_any_certificate: switch(&["trustservercertificate"])?,
            name_in_certificate: get(&["hostnameincertificate"]).cloned(),
            read_only: word(&["applicationintent"]).is_some_and(|intent| intent == "readonly"),
            connect_timeout: Duration::from_secs(seconds.filter(|seconds| *seconds > 0).unwrap_or(30).into()),
        })
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let options = match text.split_once("://").filter(|(scheme, _)| !scheme.contains('=')) {
            Some((scheme, rest)) if scheme.to_lowercase().split('+').next() == Some("mssql") => {
                url_options(rest)
            }
            Some(_) => Err("not a SQL Server URL".to_owned()),
            None => pairs(text),
        };
        options.and_then(|options| Self::from_options(&options)).map_err(|reason| format!("{reason}; {FORM}"))
    }
}

fn keyword(text: &str) -> String {
    text.to_lowercase().replace(|letter: char| letter.is_whitespace() || letter == '_', "")
}

/// `tcp:host\instance,port`, or `host:port` as a URL has it.
fn split_server(server: &str) -> Result<(String, Option<String>, Option<&str>), String> {
    let server = match server.split_once(':') {
        Some((protocol, rest)) if protocol.eq_ignore_ascii_case("tcp") => rest,
        Some(("np" | "lpc", _)) => return Err("only TCP is supported".to_owned()),
        _ => server,
    };
    let by_colon = server.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']'));
    let (server, port) =
        server.split_once(',').or(by_colon).map_or((server, None), |(host, port)| (host, Some(port)));
    let (host, instance) =
        server.split_once('\\').map_or((server, None), |(host, name)| (host, Some(name.to_owned())));
    match host.trim().trim_matches(['[', ']']) {
        "" => Err("the connection string has no server".to_owned()),
        "." | "(local)" => Ok(("localhost".to_owned(), instance, port)),
        host => Ok((host.to_owned(), instance, port)),
    }
}

/// A value may stand in quotes or braces, inside which the closing sign is doubled.
fn pairs(text: &str) -> Result<Keywords, String> {
    let (mut options, mut rest) = (Keywords::new(), text);
    loop {
        rest = rest.trim_start_matches(|letter: char| letter == ';' || letter.is_whitespace());
        if rest.is_empty() {
            return Ok(options);
        }
        let pair = rest.split_once('=').filter(|(key, _)| !key.contains(';'));
        let (key, after) = pair.ok_or("a part has no `=`: put a value that holds `;` in quotes")?;
        let after = after.trim_start();
        let closer =
            [('"', '"'), ('\'', '\''), ('{', '}')].into_iter().find(|(opener, _)| after.starts_with(*opener));
        let value;
        (value, rest) = match closer {
            Some((_, closer)) => quoted(&after[1..], closer).ok_or("a quote or a brace is not closed")?,
            None => {
                let (value, rest) = after.split_once(';').unwrap_or((after, ""));
                (value.trim_end().to_owned(), rest)
            }
        };
        options.insert(keyword(key), value);
    }
}

fn quoted(mut text: &str, closer: char) -> Option<(String, &str)> {
    let mut value = String::new();
    loop {
        let (part, rest) = text.split_once(closer)?;
        value.push_str(part);
        let Some(rest) = rest.strip_prefix(closer) else { return Some((value, rest)) };
        value.push(closer);
        text = rest;
    }
}

fn url_options(rest: &str) -> Result<Keywords, String> {
    let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
    let mut options = Keywords::new();
    for (key, value) in url::form_urlencoded::parse(query.as_bytes()) {
        match keyword(&key).as_str() {
            "odbcconnect" => return pairs(&value),
            key => options.insert(key.to_owned(), value.into_owned()),
        };
    }
    let (login, place) = place.rsplit_once('@').ok_or("the connection string has no login")?;
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (server, database) = place.split_once('/').unwrap_or((place, ""));
    for (key, part) in [("userid", user), ("password", password), ("server", server), ("database", database)]
    {
        if !part.is_empty() {
            options.insert(key.to_owned(), decode(part));
        }
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_forms_that_people_have_give_one_address() {
        for text in [
            "Server=tcp:mis,1444;Initial Catalog=Поликлиника;User ID=etl;Password=\"п;а}'\"\"@\";TrustServerCertificate=True;",
            " data source = mis, 1444 ; Database=Поликлиника; uid=etl; pwd='п;а}''\"@'; Trust Server Certificate=yes; Pooling=false",
            "Driver={ODBC Driver 18 for SQL Server};Server=mis;Port=1444;Database=Поликлиника;UID=etl;PWD={п;а}}'\"@};TrustServerCertificate=yes",
            "mssql+pyodbc://etl:п%3Bа}'\"%40@mis:1444/Поликлиника?driver=ODBC+Driver+18+for+SQL+Server&TrustServerCertificate=yes",
            "mssql+pyodbc:///?odbc_connect=Server%3Dmis%2C1444%3BDatabase%3DПоликлиника%3BUID%3Detl%3BPWD%3D{п%3Bа}}'\"@}%3BTrustServerCertificate%3Dyes",
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!(address.label(), "mis:1444/Поликлиника", "{text}");
            assert_eq!((address.user.as_str(), address.password.as_str()), ("etl", "п;а}'\"@"), "{text}");
            assert!(address.trusts_any_certificate && address.encryption == Encryption::Required, "{text}");
        }
    }

    #[test]
    fn servers_are_named_in_many_ways() {
        for (server, label) in [
            (".", "localhost:1433/"),
            ("mis\\SQLEXPRESS", "mis\\SQLEXPRESS/"),
            ("mis\\SQLEXPRESS,50123", "mis:50123/"),
            ("::1,1444", "::1:1444/"),
            ("[::1]:1444", "::1:1444/"),
        ] {
            assert_eq!(format!("Server={server};User=etl").parse::<Address>().unwrap().label(), label);
        }
    }

    #[test]
    fn an_error_names_the_mistake_and_hides_the_password() {
        for (text, reason) in [
            ("Server=mis;User=etl;Password=a;hunter2", "has no `=`"),
            ("Server=mis;User=etl;Password='hunter2", "not closed"),
            ("Server=mis;Integrated Security=SSPI", "needs its name and password"),
            ("Server=mis;User=etl;Password=hunter2;Authentication=ActiveDirectoryPassword", "Entra"),
            ("User=etl;Password=hunter2", "no server"),
            ("Server=mis;User=etl;Password=hunter2;Encrypt=maybe", "Encrypt must be"),
            ("mssql://etl:hunter2?x@mis/db", "no login"),
            ("mssql://etl:hunter2@mis:port/db", "port"),
            ("postgresql://etl:hunter2@mis/db", "not a SQL Server URL"),
        ] {
            let message = text.parse::<Address>().err().unwrap();
            assert!(message.contains(reason) && !message.contains("hunter2"), "{message}");
        }
    }
}

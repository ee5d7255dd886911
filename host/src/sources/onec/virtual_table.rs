//! Reading a register's virtual table into the temporary table `pritok_reply`, with a JSON object for each row.
//! 1C cannot page these tables without losing rows, so one request reads all that it asks for.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufWriter, Read, Seek, Write};
use std::sync::Arc;

use chrono::{NaiveDateTime, TimeDelta};
use serde_json::{Map, Value as Json};
use sqlx::PgConnection;

use super::base::Base;
use super::client::Failure;
use super::parsed::ATTEMPTS;
use super::request::Request;
use super::xml::{self, Xml, XmlResult, refuse};
use crate::error::{Error, Result, Retry};
use crate::jobs::retry;
use crate::model::{TIME_FORMAT, copy, excerpt};
use crate::postgres::run;

/// A dimension or a sub-conto is far shorter.
const MAX_VALUE_BYTES: usize = 1 << 20;

/// `bounds` are the names of arguments with their moments.
pub fn request(register: &str, function: &str, bounds: &[(&str, NaiveDateTime)]) -> Request {
    let arguments =
        bounds.iter().map(|(name, time)| format!("{name}=datetime'{}'", time.format(TIME_FORMAT)));
    Request::get(register).below(&format!("{function}({})", Vec::from_iter(arguments).join(",")))
}

/// The balances before `at`, or all the turnovers before it.
pub async fn read_sums(
    base: &Base,
    conn: &mut PgConnection,
    register: &str,
    (is_balance, at): (bool, Option<NaiveDateTime>),
    properties: &[String],
) -> Result<u64> {
    let request = match is_balance {
        true => request(register, "Balance", &Vec::from_iter(at.map(|at| ("Period", at)))),
        false => request(
            register,
            "Turnovers",
            &Vec::from_iter(at.map(|at| ("EndPeriod", at - TimeDelta::seconds(1)))),
        ),
    };
    clear(conn).await?;
    Ok(append(base, conn, &request, &Arc::new(properties.iter().cloned().collect())).await??)
}

pub async fn clear(conn: &mut PgConnection) -> Result<()> {
    run(conn, "CREATE TEMP TABLE IF NOT EXISTS pritok_reply (data jsonb); TRUNCATE pritok_reply".to_owned())
        .await
        .map(drop)
}

/// Adds these properties of each row, as far as they are not empty, and counts the rows. The inner error is of the request.
pub async fn append(
    base: &Base,
    conn: &mut PgConnection,
    request: &Request,
    properties: &Arc<HashSet<String>>,
) -> Result<Result<u64, Failure>> {
    let should_retry =
        |failure: &Failure| failure.error.kind().policy().retry == Retry::Soon && !failure.may_be_too_heavy();
    let reply =
        match retry(ATTEMPTS, base.retry_interval, should_retry, async || base.client.fetch(request).await)
            .await
        {
            Ok(reply) => reply,
            Err(failure) => return Ok(Err(failure)),
        };
    let (mut file, properties) =
        (tempfile::tempfile_in(&base.client.settings.spool_dir).map_err(Error::spool)?, properties.clone());
    let parse = move || -> Result<File> {
        write_rows(reply.reader(), &properties, &mut file).map_err(|error| reply.explain(error))?;
        file.rewind().map(|()| file).map_err(Error::spool)
    };
    let file = tokio::task::spawn_blocking(parse).await?.map_err(|error| base.client.redact(error))?;
    let mut rows = conn.copy_in_raw("COPY pritok_reply FROM STDIN (FORMAT binary)").await?;
    rows.read_from(tokio::fs::File::from_std(file)).await?;
    Ok(Ok(rows.finish().await?))
}

fn write_rows(input: impl Read, properties: &HashSet<String>, out: impl Write) -> XmlResult<()> {
    let (mut xml, mut out, mut encoded) = (Xml::new(input)?, BufWriter::new(out), copy::HEADER.to_vec());
    let root = xml.root(|tag| excerpt(xml::name(tag), 60))?;
    if root != "Result" {
        return refuse(format!("has the root <{root}>, not <Result>"));
    }
    while let Some(is_row) = xml.child(|tag| xml::name(tag) == "element")? {
        if !is_row {
            return refuse("holds something other than rows");
        }
        let mut row = Map::new();
        while let Some(wanted) = xml.child(|tag| properties.get(xml::name(tag)))? {
            let Some(name) = wanted else {
                xml.skip()?;
                continue;
            };
            let mut text = Vec::new();
            match xml.text(&mut text, MAX_VALUE_BYTES)?.ok().and_then(|()| String::from_utf8(text).ok()) {
                Some(text) if text.is_empty() => {}
                Some(text) if !text.contains('\0') => drop(row.insert(name.clone(), text.into())),
                _ => return refuse(format!("has a value of {name} that is not plain text")),
            }
        }
        copy::row(&mut encoded, 1);
        copy::jsonb(&mut encoded, &Json::Object(row).to_string());
        out.write_all(&std::mem::take(&mut encoded))?;
    }
    xml.finish()?;
    out.write_all(&[&encoded, copy::TRAILER].concat())?;
    Ok(out.flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_result_is_read() {
        let read = |reply: &str| {
            let mut out = Vec::new();
            write_rows(reply.as_bytes(), &HashSet::from(["A".to_owned(), "B".to_owned()]), &mut out)
                .map_err(|error| error.to_string())?;
            Ok::<_, String>(String::from_utf8_lossy(&out).into_owned())
        };
        let row = r#"<d:element><d:A>1 &amp; 2</d:A><d:B m:null="true"/><d:C><d:D>3</d:D></d:C></d:element>"#;
        assert!(read(&format!("<d:Result>{row}</d:Result>")).unwrap().contains(r#"{"A":"1 & 2"}"#));
        for (reply, cause) in [
            (format!("<d:Result>{row}"), "cut off"),
            ("<feed/>".to_owned(), "not <Result>"),
            ("<Result><error/></Result>".to_owned(), "other than rows"),
            ("<Result><element><A><B/></A></element></Result>".to_owned(), "not plain text"),
        ] {
            assert!(read(&reply).unwrap_err().contains(cause), "{reply}");
        }
    }
}

//! Comparing the sums of a register with those that 1C itself gives, for `verify --totals`.
//!
//! A sum can differ only because a change has not arrived yet. So the sums that differ are compared again after the
//! replication has caught up. A difference is confirmed when 1C gives the same sum three times in a row.

use chrono::NaiveDateTime;
use sqlx::{AssertSqlSafe, PgConnection};

use super::catalog::Catalog;
use super::fields::{self, Expr, Field, FieldKind, TIMESTAMP};
use super::plan;
use super::register::Register;
use super::sums::{self, Moments, Sum, Totals};
use crate::config::ViewSettings;
use crate::error::{Error, Result};
use crate::model::quote::{NO_GUID, literal};
use crate::model::{NameList, TIME_FORMAT, hint, odata_name};
use crate::postgres::{Database, run};
use crate::warehouse::compare::{Certainty, Differences, Verified};

const ROUNDS: usize = 4;
const SAMPLES: usize = 5;
/// The kind of the sums that 1C changed between every two requests. They are not known to differ.
pub const CHANGING: &str = "changing";

/// The other side of the comparison.
pub trait SourceSums {
    /// Fills the temporary table `pritok_reply (data jsonb)` with these properties of the register's balances before
    /// `at`, or of its turnovers.
    async fn read(&self, conn: &mut PgConnection, request: &SumsRequest<'_>) -> Result<u64>;
    /// Waits until all that the source has now is replicated. Returns the reason if that does not happen.
    async fn catch_up(&self, conn: &mut PgConnection) -> Result<Option<&'static str>>;
}

pub struct SumsRequest<'a> {
    pub register: &'a str,
    pub is_balance: bool,
    pub at: Option<NaiveDateTime>,
    pub properties: Vec<String>,
}

pub struct ComparedRegister {
    /// Without sub-conto, which arrive later than their entries.
    register: Register,
    /// With the name of its monthly totals, if it has them.
    with_totals: Option<(Register, String)>,
}

/// The registers that `typed` names, or all that the warehouse has.
pub async fn select(
    db: &Database,
    conn: &mut PgConnection,
    settings: &ViewSettings,
    typed: &[String],
) -> Result<Vec<ComparedRegister>> {
    let (catalog, listed) = (Catalog::read(db, conn).await?, NameList::new(typed.iter().map(String::as_str)));
    let all = catalog.shown().filter_map(|(table, meaning)| {
        let register = Register::of(table, meaning, &fields::of_table(table, meaning, &[]), None)?;
        let shown = plan::register(&catalog, table, meaning, settings)?;
        let with_totals =
            Some(shown.totals_name()).filter(|name| catalog.totals.contains(name)).map(|name| (shown, name));
        Some(ComparedRegister { register, with_totals })
    });
    let mut all: Vec<_> = all.collect();
    let names = || all.iter().map(|one| (one.name(), one.register.table.as_str()));
    if let Some(typed) = listed.unmatched(names()).first() {
        let hint = hint(&odata_name(typed), names().map(|(origin, _)| origin));
        return Err(Error::settings(format!(
            "the warehouse has no accumulation or accounting register {typed:?}{hint}"
        )));
    }
    all.retain(|one| typed.is_empty() || listed.has(one.name(), &one.register.table));
    Ok(all)
}

/// SQL for a dimension as a text that is the same on both sides. `parts` are as in [`Field::parts`].
fn key_text(field: &Field, parts: &[String]) -> String {
    let (value, ty) = (&parts[0], field.parts[0].ty.as_str());
    match field.kind {
        FieldKind::Composite => format!(
            "CASE WHEN coalesce({0}, 'Undefined') = 'Undefined' THEN ''
                  ELSE concat(regexp_replace({0}, '^(StandardODATA|Edm)\\.', ''), ' ', nullif(coalesce({value}::text, {1}), {NO_GUID})) END",
            format_args!("nullif({}, 'StandardODATA.Undefined')", parts[1]),
            parts[2]
        ),
        _ if field.parts[0].is_text() || ty == "jsonb" => format!("coalesce({value}::text, '')"),
        _ if ty == "uuid" => format!("coalesce(nullif({value}::uuid, {NO_GUID})::text, '')"),
        _ if ty == TIMESTAMP => format!("coalesce(nullif({value}::timestamp, '0001-01-01')::text, '')"),
        _ if ty == "boolean" => format!("coalesce({value}::boolean, false)::text"),
        _ => format!("trim_scale(coalesce({value}::numeric, 0))::text"),
    }
}

impl ComparedRegister {
    pub fn name(&self) -> &str {
        &self.register.origin
    }

    fn sum(&self) -> Sum {
        if self.register.has_balance { Sum::Balance } else { Sum::Turnovers }
    }

    fn query(&self, register: &Register, at: Option<NaiveDateTime>, totals: Option<Totals<'_>>) -> String {
        let at = at.map(|at| format!("'{}'::timestamp", at.format(TIME_FORMAT)));
        let last = at
            .as_ref()
            .map_or("'infinity'::timestamp".to_owned(), |at| format!("({at} - interval '1 second')"));
        sums::query(
            register,
            self.sum(),
            Moments { first: at.as_deref().filter(|_| register.has_balance), last: &last },
            totals,
        )
    }

    /// A query for `key`, `resource` and `amount`, over the rows `g` of `from`.
    fn by_key(
        &self,
        from: &str,
        parts: impl Fn(&Field) -> Vec<String>,
        amount: impl Fn(usize, &str) -> String,
    ) -> String {
        let keys =
            Vec::from_iter(self.register.dimensions.iter().map(|field| key_text(field, &parts(field))));
        let amounts = self
            .register
            .resources
            .iter()
            .enumerate()
            .map(|(at, name)| format!("({}, {})", literal(name), amount(at, name)));
        format!(
            "SELECT ARRAY[{}]::text[] AS key, resource, sum(amount) AS amount FROM {from} g,
                 LATERAL (VALUES {}) amounts (resource, amount) GROUP BY 1, 2",
            keys.join(", "),
            Vec::from_iter(amounts).join(", ")
        )
    }

    /// Fills `pritok_round` with the sums that differ now. Ours are read first: 1C then has every change that they have.
    async fn compare_once(
        &self,
        conn: &mut PgConnection,
        source: &impl SourceSums,
        at: Option<NaiveDateTime>,
    ) -> Result<u64> {
        let Register { dimensions, resources, has_balance, .. } = &self.register;
        let own_parts = |field: &Field| field.parts.iter().map(|Expr { sql, .. }| sql.clone()).collect();
        let ours = self.by_key(&format!("({})", self.query(&self.register, at, None)), own_parts, |at, _| {
            format!("a{at}_0")
        });
        run(conn, format!("DROP TABLE IF EXISTS pg_temp.pritok_ours, pg_temp.pritok_round; CREATE TEMP TABLE pritok_ours AS {ours}")).await?;

        let properties_of = |Field { origin, kind, .. }: &Field| match kind {
            FieldKind::Plain => vec![origin.clone()],
            FieldKind::Reference(_) => vec![format!("{origin}_Key")],
            FieldKind::Composite => vec![origin.clone(), format!("{origin}_Type"), origin.clone()],
        };
        let total =
            |resource: &str| format!("{resource}{}", if *has_balance { "Balance" } else { "Turnover" });
        let properties = dimensions
            .iter()
            .flat_map(properties_of)
            .chain(resources.iter().map(|name| total(name)))
            .collect();
        let rows = source
            .read(conn, &SumsRequest { register: self.name(), is_balance: *has_balance, at, properties })
            .await?;
        let sent = |property: &str| format!("(data ->> {})", literal(property));
        let their_parts =
            |field: &Field| properties_of(field).iter().map(|property| sent(property)).collect();
        let theirs =
            self.by_key("pritok_reply", their_parts, |_, name| format!("{}::numeric", sent(&total(name))));
        let differing = format!(
            "CREATE TEMP TABLE pritok_round AS
             SELECT key, resource, coalesce(t.amount, 0) AS theirs, coalesce(o.amount, 0) AS ours, 1 AS times
             FROM ({theirs}) t FULL JOIN pritok_ours o USING (key, resource) WHERE coalesce(t.amount, 0) <> coalesce(o.amount, 0)"
        );
        run(conn, differing).await.map(|_| rows)
    }

    /// Also returns why the replication did not catch up, if it did not.
    pub async fn compare(
        &self,
        db: &Database,
        conn: &mut PgConnection,
        source: &impl SourceSums,
        at: Option<NaiveDateTime>,
    ) -> Result<(Verified, Option<&'static str>)> {
        let entries = self.compare_once(conn, source, at).await?;
        run(conn, "DROP TABLE IF EXISTS pg_temp.pritok_differing; ALTER TABLE pritok_round RENAME TO pritok_differing".to_owned()).await?;
        let mut unconfirmed_because = None;
        for _ in 0..ROUNDS {
            if run(conn, "SELECT FROM pritok_differing WHERE times < 3 LIMIT 1".to_owned()).await? == 0 {
                break;
            }
            unconfirmed_because = source.catch_up(conn).await?;
            if unconfirmed_because.is_some() {
                break;
            }
            self.compare_once(conn, source, at).await?;
            // A sum that has reached what 1C had before was right.
            let again = "WITH earlier AS (DELETE FROM pritok_differing WHERE times < 3 RETURNING *)
                         INSERT INTO pritok_differing
                         SELECT key, resource, r.theirs, r.ours, CASE WHEN r.theirs = e.theirs THEN e.times + 1 ELSE 1 END
                         FROM pritok_round r JOIN earlier e USING (key, resource) WHERE r.ours <> e.theirs";
            run(conn, again.to_owned()).await?;
        }
        let unconfirmed = if unconfirmed_because.is_some() { "different" } else { CHANGING };
        let mut findings = Vec::from_iter(self.findings(conn, "different", Certainty::Confirmed).await?);
        findings.extend(self.findings(conn, unconfirmed, Certainty::Unconfirmed).await?);
        findings.extend(self.compare_totals(db, conn, at).await?);
        Ok((Verified { object: self.name().to_owned(), entries, findings }, unconfirmed_because))
    }

    async fn findings(
        &self,
        conn: &mut PgConnection,
        kind: &str,
        certainty: Certainty,
    ) -> Result<Option<Differences>> {
        // The key of a reference ends with its GUID.
        let found = sqlx::query_as(
            "SELECT count, concat_ws(', ', (
                 SELECT string_agg(field || ' = ' || coalesce((
                     SELECT name || ' (' || ref || ')' FROM pritok_reference_names
                     WHERE ref = substring(value FROM '[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$')::uuid LIMIT 1), value), ', ')
                 FROM unnest($1::text[], key) AS parts (field, value) WHERE value <> ''),
                 format('%s is %s in 1C and %s here', resource, trim_scale(theirs), trim_scale(ours)))
             FROM (SELECT *, count(*) OVER () FROM pritok_differing WHERE (times >= 3) = $2
                   ORDER BY abs(theirs - ours) DESC, key, resource LIMIT $3) largest",
        );
        let names = Vec::from_iter(self.register.dimensions.iter().map(|field| &field.name));
        let found =
            found.bind(names).bind(certainty == Certainty::Confirmed).bind(SAMPLES as i64).persistent(false);
        let found: Vec<(i64, String)> = found.fetch_all(conn).await?;
        let (counts, samples): (Vec<_>, Vec<_>) = found.into_iter().unzip();
        Ok(counts.first().map(|&rows| Differences {
            table: self.register.table.clone(),
            kind: kind.to_owned(),
            certainty,
            rows,
            samples,
        }))
    }

    /// The monthly totals against the movements, in one snapshot. Only an edit by hand can make them differ.
    async fn compare_totals(
        &self,
        db: &Database,
        conn: &mut PgConnection,
        at: Option<NaiveDateTime>,
    ) -> Result<Option<Differences>> {
        let Some((register, name)) = &self.with_totals else { return Ok(None) };
        let (table, until) =
            (&db.relation(name), &format!("(SELECT pritok_totals_until({}))", literal(name)));
        let count = format!(
            "WITH summed AS ({}), kept AS ({}) SELECT count(*) FROM ((TABLE summed EXCEPT TABLE kept) UNION ALL (TABLE kept EXCEPT TABLE summed)) differing",
            self.query(register, at, None),
            self.query(register, at, Some(Totals { table, until }))
        );
        let rows: i64 = sqlx::query_scalar(AssertSqlSafe(count)).persistent(false).fetch_one(conn).await?;
        let remedy = format!(
            "the monthly totals differ from the movements. To have them made again, run TRUNCATE {table}"
        );
        Ok((rows > 0).then(|| Differences {
            table: name.clone(),
            kind: "different".to_owned(),
            certainty: Certainty::Confirmed,
            rows,
            samples: vec![remedy],
        }))
    }
}

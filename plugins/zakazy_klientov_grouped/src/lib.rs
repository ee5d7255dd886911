//! A mart with a key of its own: orders summed by document number, year and article.
//!
//! When a document is renumbered or a product gets another article, the sources no longer say which
//! group a row was in. So a second table remembers each row's group, and the sums are taken from it.

use pritok_sdk::{Context, Description, Handler, Merge, RebuildMode, Result, Settings, sql};

const MART: &str = "ZakazyKlientovGrouped";
const LINES: &str = "ZakazyKlientovGrouped_lines";
const REGISTER: &str = "AccumulationRegister_ZakazyKlientov";
const ORDERS: &str = "Document_ZakazKlienta";

/// A group as one value. Arrays are equal even where they hold NULLs, and can be indexed and hashed.
const GROUP: &str = r#"(ARRAY["Number", "Year"::text, "Artikul"])"#;

const SOURCE: &str = r#"
    SELECT r."Recorder", r."Recorder_Type", r."LineNumber",
           d."Number", extract(year FROM d."Date")::integer AS "Year", date_trunc('month', d."Date")::date AS "Month",
           coalesce(nullif(n."Artikul", ''), n."Code") AS "Artikul",
           CASE WHEN r.is_deleted_or_empty THEN 0
                WHEN r."RecordType" = 'Expense' THEN -r."Zakazano"
                ELSE r."Zakazano" END AS "Zakazano"
    FROM {schema}."AccumulationRegister_ZakazyKlientov" r
    LEFT JOIN {schema}."Document_ZakazKlienta" d ON d."Ref_Key" = r."ZakazKlienta_Guid"
    LEFT JOIN {schema}."Catalog_Nomenklatura" n ON n."Ref_Key" = r."Nomenklatura_Key""#;

/// The block of the rows whose document has no date, or has not arrived.
const UNDATED: &str = "0000-00";

const NEXT_MONTH: &str = r#"
    SELECT to_char(least(
        (SELECT min("Date") FROM {schema}."Document_ZakazKlienta" WHERE "Date" >= start),
        (SELECT min("Month") FROM {target_schema}."ZakazyKlientovGrouped_lines" WHERE "Month" >= start),
        (SELECT min("Month") FROM {target_schema}."ZakazyKlientovGrouped" WHERE "Month" >= start)), 'YYYY-MM')
    FROM coalesce(to_date(:after, 'YYYY-MM') + interval '1 month', '-infinity') AS start"#;

struct Grouped;

impl Handler for Grouped {
    fn describe(_: &Settings) -> Result<Description> {
        Ok(Description::new(MART, env!("CARGO_PKG_VERSION"))
            .summary(env!("CARGO_PKG_DESCRIPTION"))
            .on([REGISTER, ORDERS, "Catalog_Nomenklatura"])
            .index(REGISTER, ["Nomenklatura_Key"])
            .index(REGISTER, ["ZakazKlienta_Guid"])
            .index(ORDERS, ["Date"])
            .writes([MART, LINES])
            .rebuild(RebuildMode::Blocks))
    }

    fn setup(context: &Context) -> Result<()> {
        let columns = r#""Number" text, "Year" integer, "Artikul" text, "Month" date, "Zakazano" numeric"#;
        context.execute(format!(
            r#"CREATE TABLE IF NOT EXISTS "{MART}" ({columns}, UNIQUE ("Number", "Year", "Artikul"));
               CREATE TABLE IF NOT EXISTS "{LINES}" (
                   "Recorder" uuid, "Recorder_Type" text, "LineNumber" bigint, {columns},
                   PRIMARY KEY ("Recorder", "Recorder_Type", "LineNumber"))"#
        ))?;
        for table in [MART, LINES] {
            context.execute(format!(
                r#"CREATE INDEX IF NOT EXISTS "{table}_group" ON "{table}" ({GROUP});
                   CREATE INDEX IF NOT EXISTS "{table}_month" ON "{table}" ("Month")"#
            ))?;
        }
        Ok(())
    }

    fn handle(context: &Context) -> Result<()> {
        let branches = ["r", "d", "n"].map(|table| format!("{SOURCE} WHERE {table}.merged_on > :since"));
        let changed = format!("SELECT DISTINCT * FROM ({}) changed", branches.join(" UNION ALL "));
        refresh(context, &changed, "false", None)
    }

    fn rebuild(context: &Context, after: Option<&str>) -> Result<Option<String>> {
        let Some(after) = after else {
            refresh(context, &format!(r#"{SOURCE} WHERE d."Date" IS NULL"#), r#""Month" IS NULL"#, None)?;
            return Ok(Some(UNDATED.to_owned()));
        };
        let after = Some(after).filter(|after| *after != UNDATED);
        let month: Option<String> = context.value(sql(NEXT_MONTH).bind("after", after))?;
        if let Some(month) = &month {
            let dated = r#"d."Date" >= :first::date AND d."Date" < :first::date + interval '1 month'"#;
            let first = format!("{month}-01");
            refresh(context, &format!("{SOURCE} WHERE {dated}"), r#""Month" = :first::date"#, Some(&first))?;
        }
        Ok(month)
    }
}

/// Stores the `fresh` lines in place of those that are `replaced`, and sums every group that either is in.
fn refresh(context: &Context, fresh: &str, replaced: &str, first: Option<&str>) -> Result<()> {
    // The sources are read once, so that a change committed meanwhile cannot come between the steps.
    let find_groups = format!(
        r#"CREATE TEMP TABLE fresh AS {fresh};
           ANALYZE fresh;
           CREATE TEMP TABLE touched AS
               SELECT {GROUP} AS id FROM fresh
               UNION SELECT {GROUP} FROM "{LINES}" WHERE ("Recorder", "Recorder_Type", "LineNumber") IN (
                   SELECT "Recorder", "Recorder_Type", "LineNumber" FROM fresh)
               UNION SELECT {GROUP} FROM "{LINES}" WHERE {replaced}
               UNION SELECT {GROUP} FROM "{MART}" WHERE {replaced};
           ANALYZE touched"#
    );
    context.execute(sql(find_groups).bind("first", first))?;

    let lines = Merge::new(LINES, ["Recorder", "Recorder_Type", "LineNumber"], "TABLE fresh");
    context.merge(lines.scope(replaced).bind("first", first))?;

    let touched = format!("{GROUP} IN (TABLE touched)");
    let sums = format!(
        r#"SELECT "Number", "Year", "Artikul", min("Month") AS "Month", sum("Zakazano") AS "Zakazano"
           FROM "{LINES}" WHERE {touched} AND NOT is_deleted_or_empty GROUP BY 1, 2, 3"#
    );
    context
        .merge(Merge::new(MART, ["Number", "Year", "Artikul"], sums).scope(touched).clear(["Zakazano"]))?;
    context.execute("DROP TABLE fresh, touched")?;
    Ok(())
}

pritok_sdk::export!(Grouped);

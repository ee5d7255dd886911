//! A mart that keeps its source's key: the register's rows, with an article from the catalog.

use pritok_sdk::{Context, Description, Handler, Merge, RebuildMode, Result, Settings, sql};

const MART: &str = "ZakazyKlientov";
const REGISTER: &str = "AccumulationRegister_ZakazyKlientov";
const KEY: [&str; 3] = ["Recorder", "Recorder_Type", "LineNumber"];

/// A flagged row stays, with a zero: that is how the mart learns of an order that was unposted.
const ROWS: &str = r#"
    SELECT r."Recorder", r."Recorder_Type", r."LineNumber", r."Period", r."Nomenklatura_Key",
           coalesce(nullif(n."Artikul", ''), n."Code") AS "Artikul",
           CASE WHEN r.is_deleted_or_empty THEN 0
                WHEN r."RecordType" = 'Expense' THEN -r."Zakazano"
                ELSE r."Zakazano" END AS "Zakazano",
           r.is_deleted_or_empty
    FROM {schema}."AccumulationRegister_ZakazyKlientov" r
    LEFT JOIN {schema}."Catalog_Nomenklatura" n ON n."Ref_Key" = r."Nomenklatura_Key""#;

/// The block of the rows that have no period: the placeholders of empty record sets.
const UNDATED: &str = "0000-00";

/// In the mart too, or a month that has left the register would never be cleared.
const NEXT_MONTH: &str = r#"
    SELECT to_char(least(
        (SELECT min("Period") FROM {schema}."AccumulationRegister_ZakazyKlientov" WHERE "Period" >= start),
        (SELECT min("Period") FROM {target_schema}."ZakazyKlientov" WHERE "Period" >= start)), 'YYYY-MM')
    FROM coalesce(to_date(:after, 'YYYY-MM') + interval '1 month', '-infinity') AS start"#;

struct ZakazyKlientov;

impl Handler for ZakazyKlientov {
    fn describe(_: &Settings) -> Result<Description> {
        Ok(Description::new(MART, env!("CARGO_PKG_VERSION"))
            .summary(env!("CARGO_PKG_DESCRIPTION"))
            .on([REGISTER, "Catalog_Nomenklatura"])
            .index(REGISTER, ["Nomenklatura_Key"])
            .index(REGISTER, ["Period"])
            .writes([MART])
            .rebuild(RebuildMode::Blocks))
    }

    fn setup(context: &Context) -> Result<()> {
        context.execute(
            r#"CREATE TABLE IF NOT EXISTS {target_schema}."ZakazyKlientov" (
                   "Recorder" uuid, "Recorder_Type" text, "LineNumber" bigint, "Period" timestamp,
                   "Nomenklatura_Key" uuid, "Artikul" text, "Zakazano" numeric,
                   PRIMARY KEY ("Recorder", "Recorder_Type", "LineNumber"));
               CREATE INDEX IF NOT EXISTS "ZakazyKlientov_Period" ON {target_schema}."ZakazyKlientov" ("Period")"#,
        )?;
        Ok(())
    }

    fn handle(context: &Context) -> Result<()> {
        // A branch for each table. With OR, PostgreSQL would join the whole of both first.
        let changed = format!(
            "{ROWS} WHERE r.merged_on > :since
             UNION ALL
             {ROWS} WHERE n.merged_on > :since AND r.merged_on <= :since"
        );
        context.merge(Merge::new(MART, KEY, changed))?;
        Ok(())
    }

    fn rebuild(context: &Context, after: Option<&str>) -> Result<Option<String>> {
        let (month, period) = match after {
            None => (Some(UNDATED.to_owned()), r#""Period" IS NULL"#),
            Some(after) => (
                context
                    .value(sql(NEXT_MONTH).bind("after", Some(after).filter(|after| *after != UNDATED)))?,
                r#""Period" >= :first::timestamp AND "Period" < :first::timestamp + interval '1 month'"#,
            ),
        };
        if let Some(month) = &month {
            let block = Merge::new(MART, KEY, format!("{ROWS} WHERE {period}"));
            context.merge(block.scope(period).clear(["Zakazano"]).bind("first", format!("{month}-01")))?;
        }
        Ok(month)
    }
}

pritok_sdk::export!(ZakazyKlientov);

use pritok_sdk::{Context, Description, Handler, Merge, Result, Settings};

struct Mart;

impl Handler for Mart {
    fn describe(_: &Settings) -> Result<Description> {
        let description = Description::new("PluginName", env!("CARGO_PKG_VERSION"));
        Ok(description.on(["Catalog_Nomenklatura"]).writes(["PluginName"]))
    }

    fn setup(context: &Context) -> Result<()> {
        context.execute(r#"CREATE TABLE IF NOT EXISTS {target_schema}."PluginName" (id uuid PRIMARY KEY, name text)"#)?;
        Ok(())
    }

    fn handle(context: &Context) -> Result<()> {
        let changed = r#"
            SELECT "Ref_Key" AS id, "Description" AS name, is_deleted_or_empty
            FROM {schema}."Catalog_Nomenklatura" WHERE merged_on > :since"#;
        context.merge(Merge::new("PluginName", ["id"], changed))?;
        Ok(())
    }
}

pritok_sdk::export!(Mart);

import pritok


class Mart(pritok.Handler):
    def describe(self, settings: pritok.Settings) -> pritok.Description:
        return pritok.Description("PluginName", "0.1.0", on=["Catalog_Nomenklatura"], writes=["PluginName"])

    def setup(self, context: pritok.Context) -> None:
        context.execute('CREATE TABLE IF NOT EXISTS {target_schema}."PluginName" (id uuid PRIMARY KEY, name text)')

    def handle(self, context: pritok.Context) -> None:
        changed = """
            SELECT "Ref_Key" AS id, "Description" AS name, is_deleted_or_empty
            FROM {schema}."Catalog_Nomenklatura" WHERE merged_on > :since"""
        context.merge("PluginName", ["id"], changed)


Handler = pritok.export(Mart)

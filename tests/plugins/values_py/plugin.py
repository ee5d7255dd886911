"""For the tests of the Python layer: copies `samples` to `echo` through Python's own values."""

import pritok


class Values(pritok.Handler):
    def describe(self, settings: pritok.Settings) -> pritok.Description:
        return pritok.Description("Values", "1", on=["samples"], writes=["marks"], rebuild="blocks")

    def setup(self, context: pritok.Context) -> None:
        context.execute("CREATE TABLE IF NOT EXISTS marks (id int)")

    def handle(self, context: pritok.Context) -> None:
        context.query("SELECT 1 / 0")

    def rebuild(self, context: pritok.Context, after: str | None) -> str | None:
        if after:
            return None
        for row in context.query("TABLE samples"):
            print(*(type(value).__name__ for value in row.values()))
            context.execute(f"INSERT INTO echo VALUES (:{', :'.join(row)})", row)
        for mark in range(20):
            next(context.batches("TABLE samples"))
            context.merge("marks", "id", "SELECT :mark AS id", {"mark": mark})
        try:
            context.query("SELECT 1 AS a, 2 AS a")
        except ValueError as error:
            print(error)
        return "only"


Handler = pritok.export(Values)

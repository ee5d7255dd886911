//! The view with all versions of a table's rows, and the function for one moment.

use super::{HISTORY, Planner, ShownTable};
use crate::model::quote::{ident, idents, literal, relation};
use crate::model::{MERGED_ON, sha256};
use crate::views::catalog::SourceTable;
use crate::views::fields::Expr;
use crate::views::object::{ObjectKind, ViewColumn, ViewObject};

const MOMENT: &str = "timestamp with time zone";
const BOUNDS: [&str; 2] = ["valid_from", "valid_to"];

impl Planner<'_> {
    pub(super) fn history(&self, shown: &ShownTable<'_>) -> Vec<ViewObject> {
        let rows = format!("{}{}", self.versions(shown.table), shown.joins);
        self.with_function(shown.table, self.view_of(shown, HISTORY, &rows, "true"))
    }

    /// A table of SQL Server keeps its names as they are.
    pub(super) fn history_of_copy(&self, table: &SourceTable) -> Vec<ViewObject> {
        let columns = table.columns.iter().map(|column| ViewColumn {
            name: column.name.clone(),
            full_name: None,
            value: Expr::new(format!("t.{}", ident(&column.name)), &column.ty),
        });
        let view = ViewObject {
            schema: self.schema(HISTORY),
            name: table.name.clone(),
            title: table.origin.clone(),
            columns: columns.collect(),
            from: format!("FROM {}", self.versions(table)),
            ..ViewObject::default()
        };
        self.with_function(table, view)
    }

    /// The current rows and the earlier versions, as `t`.
    fn versions(&self, table: &SourceTable) -> String {
        let names = || table.columns.iter().map(|column| &column.name);
        let types = Vec::from_iter(
            table.columns.iter().map(|column| format!("{} {}", ident(&column.name), column.ty)),
        );
        format!(
            "(SELECT {}, t.{MERGED_ON} AS pritok_valid_from, NULL::timestamptz AS pritok_valid_to FROM {} t{} WHERE {}
UNION ALL SELECT {}, v.valid_from, v.valid_to FROM {} v, jsonb_to_record(v.data) r ({}) WHERE v.table_name = {}) t",
            idents("t.", names()),
            table.relation,
            table.live.join,
            table.live.condition,
            idents("r.", names()),
            self.catalog.relation("pritok_versions"),
            types.join(", "),
            literal(&table.name)
        )
    }

    fn with_function(&self, table: &SourceTable, mut view: ViewObject) -> Vec<ViewObject> {
        // The source can have columns of these names too.
        for column in view.columns.iter_mut().filter(|column| BOUNDS.contains(&column.name.as_str())) {
            column.full_name = Some(column.name.clone());
            column.name.insert_str(0, "source_");
        }
        view.title = format!("The versions of {}", view.title);
        let from = format!(
            "FROM {} t WHERE {}({}, $1) AND t.valid_from <= coalesce($1, 'infinity') AND (t.valid_to IS NULL OR t.valid_to > $1)",
            view.relation(),
            relation(&view.schema, &self.check_name()),
            literal(&table.name)
        );
        let function = view.function_over(MOMENT, from);
        view.columns.extend(BOUNDS.map(|name| ViewColumn {
            name: name.to_owned(),
            full_name: None,
            value: Expr::new(format!("t.pritok_{name}"), MOMENT),
        }));
        vec![self.moment_check(), view, function]
    }

    /// Several warehouses can have their histories in one schema.
    fn check_name(&self) -> String {
        format!("pritok_check_moment_{}", &sha256(&self.catalog.schema)[..8])
    }

    /// Refuses a moment for which versions can be missing.
    fn moment_check(&self) -> ViewObject {
        let body = format!(
            "DECLARE since timestamptz := (SELECT kept_since FROM {} WHERE table_name = $1);
BEGIN
    IF since IS NULL THEN
        RAISE 'the history of % is not being kept. Add it to the setting `history`', $1;
    ELSIF $2 < since THEN
        RAISE 'the history of % is complete only since %. Ask for a later moment', $1, since;
    END IF;
    RETURN true;
END",
            self.catalog.relation("pritok_histories")
        );
        ViewObject {
            schema: self.schema(HISTORY),
            name: self.check_name(),
            arguments: vec!["text", MOMENT],
            kind: ObjectKind::Check { body },
            title: "The other functions call it".to_owned(),
            ..ViewObject::default()
        }
    }
}

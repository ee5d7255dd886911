//! One view or function, and the statements that make it. No I/O.

use super::fields::Expr;
use crate::model::quote::{ident, literal, relation};
use crate::model::sha256;

/// With the warehouse's schema, it ends the comment of each object. `pritok_view_objects` knows it too.
const MARK: &str = "Pritok keeps this current from the schema";

#[derive(Debug, Clone)]
pub struct ViewColumn {
    pub name: String,
    /// The name in 1C, if it differs in more than the case of Latin letters.
    pub full_name: Option<String>,
    pub value: Expr,
}

#[derive(Debug, Clone, Default)]
pub enum ObjectKind {
    #[default]
    View,
    /// PostgreSQL plans it together with the query that calls it. It needs the right to read the view `over`.
    Inlined { over: String },
    /// It reads tables with Pritok's rights, as a view does. `variables` declares those that its query uses.
    Definer { variables: String },
    /// It checks its arguments for the other functions, and anyone may call it.
    Check { body: String },
}

#[derive(Debug, Clone, Default)]
pub struct ViewObject {
    pub schema: String,
    pub name: String,
    /// The types of a function's arguments.
    pub arguments: Vec<&'static str>,
    pub kind: ObjectKind,
    /// What it shows, for its comment.
    pub title: String,
    pub columns: Vec<ViewColumn>,
    /// All of the query after its columns.
    pub from: String,
    /// The name of a view in the warehouse's schema that has the same rows, and that marts can follow.
    pub same_as: Option<String>,
    /// For such a view: the quoted view whose columns it must have.
    pub stands_for: Option<String>,
}

/// The schema, the name and the arguments, as `pritok_views` has them.
pub type ObjectKey = (String, String, String);

impl ViewObject {
    /// A function of the same name with this view's columns, which it takes from the rows `t`.
    pub fn function_over(&self, argument: &'static str, from: String) -> Self {
        let from_view = |column: &ViewColumn| ViewColumn {
            value: Expr::new(format!("t.{}", ident(&column.name)), &column.value.ty),
            ..column.clone()
        };
        let (kind, columns) =
            (ObjectKind::Inlined { over: self.relation() }, self.columns.iter().map(from_view).collect());
        Self { arguments: vec![argument], kind, columns, from, ..self.clone() }
    }

    pub fn is_view(&self) -> bool {
        matches!(self.kind, ObjectKind::View)
    }

    pub fn key(&self) -> ObjectKey {
        let arguments =
            if self.is_view() { String::new() } else { format!("({})", self.arguments.join(", ")) };
        (self.schema.clone(), self.name.clone(), arguments)
    }

    pub fn relation(&self) -> String {
        relation(&self.schema, &self.name)
    }

    /// As `DROP` and `COMMENT ON` name it.
    pub fn signature(&self) -> String {
        signature(&self.key())
    }

    pub fn digest(&self, role: Option<&str>) -> String {
        sha256(
            [self.create(&[]), self.comments(""), self.grant(role), self.same_as.clone().unwrap_or_default()]
                .join("\n"),
        )
    }

    /// The `existing` columns keep their places, because other views can depend on them. One that is gone gives NULL.
    fn ordered(&self, existing: &[(String, String)]) -> Vec<(String, Expr)> {
        let kept = existing.iter().map(|(name, ty)| {
            let wanted = self.columns.iter().find(|column| column.name == *name);
            (
                ident(name),
                wanted.map_or_else(|| Expr::new(format!("NULL::{ty}"), ty), |column| column.value.clone()),
            )
        });
        let new = self.columns.iter().filter(|column| existing.iter().all(|(name, _)| *name != column.name));
        kept.chain(new.map(|column| (ident(&column.name), column.value.clone()))).collect()
    }

    pub fn query(&self, existing: &[(String, String)]) -> String {
        let column = |(name, Expr { sql, ty })| match self.is_view() {
            true => format!("{sql} AS {name}"),
            false => format!("({sql})::{ty}"),
        };
        format!(
            "SELECT {}\n{}",
            Vec::from_iter(self.ordered(existing).into_iter().map(column)).join(",\n    "),
            self.from
        )
    }

    pub fn create(&self, existing: &[(String, String)]) -> String {
        let (name, query) = (self.relation(), self.query(existing));
        let results = Vec::from_iter(
            self.ordered(existing).into_iter().map(|(name, value)| format!("{name} {}", value.ty)),
        );
        let table = format!("TABLE ({}) STABLE PARALLEL SAFE", results.join(", "));
        let protected = "SECURITY DEFINER SET search_path = pg_catalog, pg_temp LANGUAGE plpgsql";
        let (returns, body) = match &self.kind {
            ObjectKind::View => return format!("CREATE OR REPLACE VIEW {name} AS {query}"),
            ObjectKind::Inlined { .. } => (format!("{table} LANGUAGE sql"), query),
            // With the real dates in its plan, PostgreSQL knows how few rows it needs.
            ObjectKind::Definer { variables } => (
                format!("{table} SET plan_cache_mode = force_custom_plan SET jit = off {protected}"),
                format!(
                    "#variable_conflict use_column\nDECLARE {variables}\nBEGIN RETURN QUERY {query}; END"
                ),
            ),
            ObjectKind::Check { body } => (format!("boolean STABLE PARALLEL SAFE {protected}"), body.clone()),
        };
        let arguments =
            Vec::from_iter(self.arguments.iter().map(|ty| format!("{ty} DEFAULT NULL"))).join(", ");
        format!("CREATE OR REPLACE FUNCTION {name}({arguments}) RETURNS {returns} AS {}", literal(&body))
    }

    pub fn comments(&self, warehouse: &str) -> String {
        let mut statements = vec![format!(
            "COMMENT ON {} IS {}",
            self.signature(),
            literal(&format!("{}. {MARK} {warehouse}.", self.title))
        )];
        for ViewColumn { name, full_name, .. } in self.columns.iter().filter(|_| self.is_view()) {
            let comment =
                |text| format!("COMMENT ON COLUMN {}.{} IS {}", self.relation(), ident(name), literal(text));
            statements.extend(full_name.as_deref().map(comment));
        }
        statements.join(";\n")
    }

    /// Empty if there is nothing to grant.
    pub fn grant(&self, role: Option<&str>) -> String {
        match (&self.kind, role.filter(|_| self.stands_for.is_none()).map(ident)) {
            (ObjectKind::Check { .. } | ObjectKind::Inlined { .. }, _) => {
                format!("GRANT EXECUTE ON {} TO PUBLIC", self.signature())
            }
            (ObjectKind::View, Some(role)) => format!("GRANT SELECT ON {} TO {role}", self.relation()),
            (ObjectKind::Definer { .. }, Some(role)) => {
                format!("GRANT EXECUTE ON {} TO {role}", self.signature())
            }
            (_, None) => String::new(),
        }
    }
}

pub fn signature((schema, name, arguments): &ObjectKey) -> String {
    format!(
        "{} {}{arguments}",
        if arguments.is_empty() { "VIEW" } else { "FUNCTION" },
        relation(schema, name)
    )
}

/// As people type it.
pub fn label((schema, name, arguments): &ObjectKey) -> String {
    let arguments = match arguments.matches("timestamp").count() {
        _ if arguments.is_empty() => "",
        1 => "(moment)",
        _ => "(from, to)",
    };
    format!("{schema}.{name}{arguments}")
}

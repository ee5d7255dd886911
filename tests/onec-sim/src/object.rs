//! Objects of a configuration: a class, fields and table parts.

use crate::field::{Field, Kind, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Catalogs and the three charts.
    Catalog,
    /// Documents, business processes and tasks.
    Document,
    Journal,
    Constant,
    Independent,
    Subordinate,
    Balances,
    Turnovers,
    Accounting,
    Calculation,
}

/// One catalog, document, register and so on.
///
/// Constructors take the short name and supply the class's standard fields, which can then be removed
/// or retyped like any other. A register with one recorder type has `Recorder_Key`; with several,
/// `Recorder` and `Recorder_Type`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    pub(crate) name: String,
    pub(crate) class: Class,
    pub(crate) fields: Vec<Field>,
    pub(crate) parts: Vec<(String, Vec<Field>)>,
    /// A register's recorders, or the documents that a journal lists.
    pub(crate) documents: Vec<String>,
    pub(crate) recorder_in_key: bool,
    pub(crate) published: bool,
}

impl Object {
    fn new(prefix: &str, name: &str, class: Class, documents: &[&str]) -> Self {
        Self {
            name: format!("{prefix}_{name}"),
            class,
            fields: Vec::new(),
            parts: Vec::new(),
            documents: documents.iter().map(|&name| name.into()).collect(),
            recorder_in_key: true,
            published: true,
        }
    }

    fn catalog_like(prefix: &str, name: &str) -> Self {
        Self::new(prefix, name, Class::Catalog, &[])
            .field("Predefined", Kind::Boolean)
            .field("PredefinedDataName", Kind::String)
            .field("DataVersion", Kind::String)
            .field("Description", Kind::String)
            .field("Code", Kind::String)
            .field("DeletionMark", Kind::Boolean)
    }

    fn document_like(prefix: &str, name: &str) -> Self {
        Self::new(prefix, name, Class::Document, &[])
            .field("DataVersion", Kind::String)
            .field("DeletionMark", Kind::Boolean)
            .field("Number", Kind::String)
            .field("Date", Kind::Date)
    }

    fn register(prefix: &str, name: &str, class: Class, recorders: &[&str]) -> Self {
        Self::new(prefix, name, class, recorders)
            .field("LineNumber", Kind::Int64)
            .field("Active", Kind::Boolean)
    }

    /// A flat catalog.
    pub fn catalog(name: &str) -> Self {
        Self::catalog_like("Catalog", name)
    }

    /// A document.
    pub fn document(name: &str) -> Self {
        Self::document_like("Document", name).field("Posted", Kind::Boolean)
    }

    /// A chart of characteristic types, with its `ValueType`.
    pub fn chart_of_characteristic_types(name: &str) -> Self {
        Self::catalog_like("ChartOfCharacteristicTypes", name).field("ValueType", Kind::TypeDescription)
    }

    /// A chart of accounts whose sub-conto kinds come from the chart `characteristics`.
    pub fn chart_of_accounts(name: &str, characteristics: &str) -> Self {
        let ext_dimension = [
            ("ExtDimensionType", Kind::reference(characteristics)),
            ("Predefined", Kind::Boolean),
            ("TurnoversOnly", Kind::Boolean),
        ];
        Self::catalog_like("ChartOfAccounts", name)
            .field("Order", Kind::String)
            .field("Type", Kind::Enumeration)
            .field("OffBalance", Kind::Boolean)
            .part("ExtDimensionTypes", ext_dimension)
    }

    /// A chart of calculation types, with its three standard parts.
    pub fn chart_of_calculation_types(name: &str) -> Self {
        let chart =
            Self::catalog_like("ChartOfCalculationTypes", name).field("ActionPeriodIsBasic", Kind::Boolean);
        let row = [("CalculationType", Kind::reference(&chart.name)), ("Predefined", Kind::Boolean)];
        chart
            .part("LeadingCalculationTypes", row.clone())
            .part("DisplacingCalculationTypes", row.clone())
            .part("BaseCalculationTypes", row)
    }

    /// A business process that gives out tasks of the object `task`.
    pub fn business_process(name: &str, task: &str) -> Self {
        Self::document_like("BusinessProcess", name)
            .field("Started", Kind::Boolean)
            .field("Completed", Kind::Boolean)
            .field("HeadTask", Kind::reference(task))
    }

    /// A task.
    pub fn task(name: &str) -> Self {
        Self::document_like("Task", name)
            .field("Description", Kind::String)
            .field("Executed", Kind::Boolean)
            .field("BusinessProcess", Kind::Composite)
            .field("RoutePoint", Kind::Composite)
    }

    /// A constant: one entry, with the field `Value`.
    pub fn constant(name: &str, kind: Kind) -> Self {
        Self::new("Constant", name, Class::Constant, &[]).field("Value", kind)
    }

    /// A journal. It follows writes to `documents` by itself and never takes part in an exchange.
    pub fn journal(name: &str, documents: &[&str]) -> Self {
        Self::new("DocumentJournal", name, Class::Journal, documents)
            .dimension("Ref", Kind::Composite)
            .field("Date", Kind::Date)
            .field("Number", Kind::String)
            .field("DeletionMark", Kind::Boolean)
            .field("Posted", Kind::Boolean)
    }

    /// An independent information register; keyed by `SurrogateKey` until it has a period or a dimension.
    pub fn information_register(name: &str) -> Self {
        Self::new("InformationRegister", name, Class::Independent, &[])
    }

    /// An information register written by `recorders`; not periodic unless made so.
    pub fn subordinate_register(name: &str, recorders: &[&str]) -> Self {
        Self::register("InformationRegister", name, Class::Subordinate, recorders)
    }

    /// An accumulation register of balances.
    pub fn balance_register(name: &str, recorders: &[&str]) -> Self {
        Self::register("AccumulationRegister", name, Class::Balances, recorders)
            .periodic()
            .field("RecordType", Kind::Enumeration)
    }

    /// An accumulation register of turnovers only.
    pub fn turnover_register(name: &str, recorders: &[&str]) -> Self {
        Self::register("AccumulationRegister", name, Class::Turnovers, recorders).periodic()
    }

    /// An accounting register with a debit and a credit account from `chart` in each row.
    pub fn accounting_register(name: &str, chart: &str, recorders: &[&str]) -> Self {
        Self::register("AccountingRegister", name, Class::Accounting, recorders)
            .periodic()
            .dimension("Account", Kind::reference(chart))
            .split("Account")
    }

    /// An accounting register with one account and a `RecordType` in each row.
    pub fn one_sided_accounting_register(name: &str, chart: &str, recorders: &[&str]) -> Self {
        Self::register("AccountingRegister", name, Class::Accounting, recorders)
            .periodic()
            .field("RecordType", Kind::Enumeration)
            .dimension("Account", Kind::reference(chart))
    }

    /// A calculation register over the calculation types of `chart`.
    pub fn calculation_register(name: &str, chart: &str, recorders: &[&str]) -> Self {
        let dates = [
            "RegistrationPeriod",
            "ActionPeriod",
            "BegOfActionPeriod",
            "EndOfActionPeriod",
            "BegOfBasePeriod",
            "EndOfBasePeriod",
        ];
        let register = Self::register("CalculationRegister", name, Class::Calculation, recorders)
            .field("CalculationType", Kind::reference(chart))
            .field("ReversingEntry", Kind::Boolean);
        dates.into_iter().fold(register, |register, date| register.field(date, Kind::Date))
    }

    /// Adds an attribute.
    pub fn field(mut self, name: &str, kind: Kind) -> Self {
        self.fields.push(Field::attribute(name, kind));
        self
    }

    /// Adds a dimension to a register.
    pub fn dimension(mut self, name: &str, kind: Kind) -> Self {
        self.fields.push(Field::new(name, kind, Role::Dimension));
        self
    }

    /// Adds a resource to a register.
    pub fn resource(mut self, name: &str, kind: Kind) -> Self {
        self.fields.push(Field::new(name, kind, Role::Resource));
        self
    }

    /// Makes the field `F` of an accounting register a non-balance one, sent as `FDr` and `FCr`.
    pub fn split(mut self, name: &str) -> Self {
        let (fields, at) = self.locate(name);
        fields[at].split = true;
        self
    }

    /// Adds a table part, or more fields to an existing one.
    pub fn part<'a>(mut self, name: &str, fields: impl IntoIterator<Item = (&'a str, Kind)>) -> Self {
        let fields = fields.into_iter().map(|(name, kind)| Field::attribute(name, kind));
        match self.parts.iter_mut().find(|(part, _)| part == name) {
            Some((_, existing)) => existing.extend(fields),
            None => self.parts.push((name.into(), fields.collect())),
        }
        self
    }

    /// Removes a field; `Part.Field` names one in a table part.
    pub fn without(mut self, name: &str) -> Self {
        let (fields, at) = self.locate(name);
        fields.remove(at);
        self
    }

    /// Changes a field's type; `Part.Field` names one in a table part. Stored text stays as it is.
    pub fn retype(mut self, name: &str, kind: Kind) -> Self {
        let (fields, at) = self.locate(name);
        fields[at].kind = kind;
        self
    }

    /// Adds `Parent_Key` and `IsFolder`.
    pub fn hierarchical(self) -> Self {
        let parent = Kind::reference(&self.name);
        self.field("Parent", parent).field("IsFolder", Kind::Boolean)
    }

    /// Adds `Period` to an information register.
    pub fn periodic(mut self) -> Self {
        self.fields.insert(0, Field::attribute("Period", Kind::Date));
        self
    }

    /// Keys the rows of a subordinate information register by period and dimensions alone.
    pub fn key_without_recorder(mut self) -> Self {
        self.recorder_in_key = false;
        self
    }

    /// Lets one more document type write to a register.
    pub fn recorder(mut self, document: &str) -> Self {
        self.documents.push(document.into());
        self
    }

    /// Shows the object in OData or hides it. A hidden object's changes are still registered.
    pub fn published(mut self, published: bool) -> Self {
        self.published = published;
        self
    }

    /// The full name, such as `Catalog_Номенклатура`.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn is_reference(&self) -> bool {
        matches!(self.class, Class::Catalog | Class::Document)
    }

    pub(crate) fn has_recorder(&self) -> bool {
        !self.is_reference() && !matches!(self.class, Class::Journal | Class::Constant | Class::Independent)
    }

    fn locate(&mut self, path: &str) -> (&mut Vec<Field>, usize) {
        let (fields, name) = match path.split_once('.') {
            Some((part, name)) => (self.parts.iter_mut().find(|(p, _)| p == part).map(|(_, f)| f), name),
            None => (Some(&mut self.fields), path),
        };
        fields
            .and_then(|fields| fields.iter().position(|field| field.name == name).map(|at| (fields, at)))
            .unwrap_or_else(|| panic!("{} has no field {path}", self.name))
    }
}

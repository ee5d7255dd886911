//! Writes `$metadata` and the service document.

use crate::atom::DATA_SERVICES;
use crate::behaviour::Behaviour;
use crate::config::Config;
use crate::exchange::plan_layout;
use crate::field::{Field, Kind, Role};
use crate::layout::{Layout, RECORD_SET, recorder_kind};
use crate::object::{Class, Object};
use crate::reading::SLOTS;

const PERIODS: [&str; 11] =
    ["", "Second", "Minute", "Hour", "Day", "Week", "TenDays", "Month", "Quarter", "HalfYear", "Year"];

const LENGTH: &[(&str, &str)] = &[("AllowedLength", "Edm.String"), ("Length", "Edm.Int64")];
const PLATFORM_TYPES: [(&str, &[(&str, &str)]); 5] = [
    (
        "TypeDescription",
        &[
            ("Types", "Collection(Edm.String)"),
            ("NumberQualifiers", "StandardODATA.NumberQualifiers"),
            ("StringQualifiers", "StandardODATA.StringQualifiers"),
            ("DateQualifiers", "StandardODATA.DateQualifiers"),
            ("BinaryDataQualifiers", "StandardODATA.BinaryDataQualifiers"),
        ],
    ),
    (
        "NumberQualifiers",
        &[("AllowedSign", "Edm.String"), ("Digits", "Edm.Int16"), ("FractionDigits", "Edm.Int16")],
    ),
    ("StringQualifiers", LENGTH),
    ("DateQualifiers", &[("DateFractions", "Edm.String")]),
    ("BinaryDataQualifiers", LENGTH),
];

/// The sections of a schema, which are filled side by side.
#[derive(Default)]
struct Schema {
    entities: String,
    complex: String,
    associations: String,
    sets: String,
    functions: String,
}

pub(crate) fn metadata(config: &Config, behaviour: &Behaviour) -> String {
    let mut schema = Schema::default();
    if let Some(recorded) = &config.recorded {
        config.plans.iter().for_each(|plan| schema.entity_type(&plan_layout(&plan.name, behaviour), config));
        let with_types = recorded.replacen("<EntityType ", &(schema.entities + "<EntityType "), 1);
        return with_types.replacen("<EntitySet ", &(schema.sets + "<EntitySet "), 1);
    }
    for (name, properties) in PLATFORM_TYPES {
        schema.complex_type(name, properties.iter().map(|(name, edm)| property(name, edm, false)).collect());
    }
    for object in config.objects.values().filter(|object| object.published) {
        let layout = Layout::of(object);
        schema.entity_type(&layout, config);
        for collection in &layout.collections {
            schema.entity_type(&collection.rows, config);
            schema.complex_type(&collection.row_type, properties(&collection.rows));
        }
        for (suffix, function, fields) in virtual_tables(object) {
            schema.virtual_table(&object.name, suffix, function, &fields);
        }
    }
    for plan in &config.plans {
        schema.entity_type(&plan_layout(&plan.name, behaviour), config);
    }
    // The platform really declares this enumeration twice.
    let enums = "\t\t\t<EnumType Name=\"AllowedLength\" UnderlyingType=\"Edm.Int32\">\
                 <Member Name=\"Fixed\"/><Member Name=\"Variable\"/></EnumType>\r\n"
        .repeat(2);
    let Schema { entities, complex, associations, sets, functions } = schema;
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\r\n\
         <edmx:Edmx xmlns:edmx=\"http://schemas.microsoft.com/ado/2007/06/edmx\" Version=\"1.0\">\r\n\
         \t<edmx:DataServices xmlns:m=\"{DATA_SERVICES}/metadata\" m:DataServiceVersion=\"3.0\" \
         m:MaxDataServiceVersion=\"3.0\">\r\n\
         \t\t<Schema xmlns=\"http://schemas.microsoft.com/ado/2009/11/edm\" Namespace=\"StandardODATA\">\r\n\
         {entities}{complex}{enums}{associations}\
         \t\t\t<EntityContainer Name=\"EnterpriseV8\" m:IsDefaultEntityContainer=\"true\">\r\n\
         {sets}{functions}\t\t\t</EntityContainer>\r\n\t\t</Schema>\r\n\t</edmx:DataServices>\r\n</edmx:Edmx>"
    )
}

pub(crate) fn service_document(config: &Config, root: &str) -> String {
    let mut sets: Vec<String> =
        config.plans.iter().map(|plan| format!("ExchangePlan_{}", plan.name)).collect();
    for layout in config.objects.values().filter(|object| object.published).map(Layout::of) {
        sets.push(layout.name);
        sets.extend(layout.collections.into_iter().map(|collection| collection.rows.name));
    }
    let collection =
        |set| format!("<collection href=\"{set}\"><atom:title>{set}</atom:title></collection>\r\n");
    format!(
        "<service xmlns=\"http://www.w3.org/2007/app\" xmlns:atom=\"http://www.w3.org/2005/Atom\" \
         xml:base=\"{root}/\"><workspace><atom:title>Default</atom:title>\r\n{}</workspace></service>",
        sets.iter().map(collection).collect::<String>()
    )
}

impl Schema {
    fn entity_type(&mut self, layout: &Layout, config: &Config) {
        let name = &layout.name;
        let is_part = layout.properties.iter().any(|key| key.inherited && key.name == "Ref_Key");
        let open = if is_part || name.starts_with("ExchangePlan_") { "" } else { " OpenType=\"true\"" };
        let key: String = layout.keys().map(|key| format!("<PropertyRef Name=\"{}\"/>", key.name)).collect();
        self.entities += &format!("\t\t\t<EntityType Name=\"{name}\"{open}>\r\n\t\t\t\t<Key>{key}</Key>\r\n");
        self.entities += &properties(layout);
        for reference in layout.properties.iter().filter(|property| property.name != "Ref_Key") {
            if let Some(target) = reference.target.as_deref().and_then(|target| config.published(target)) {
                self.navigation(name, reference.name.trim_end_matches("_Key"), &target.name);
            }
        }
        self.entities += "\t\t\t</EntityType>\r\n";
        self.sets += &format!("\t\t\t\t<EntitySet Name=\"{name}\" EntityType=\"StandardODATA.{name}\"/>\r\n");
    }

    fn navigation(&mut self, entity: &str, field: &str, target: &str) {
        self.entities += &format!(
            "\t\t\t\t<NavigationProperty Name=\"{field}\" Relationship=\"StandardODATA.{entity}_{field}\" \
             FromRole=\"Begin\" ToRole=\"End\"/>\r\n"
        );
        self.associations += &format!(
            "\t\t\t<Association Name=\"{entity}_{field}\">\
             <End Role=\"Begin\" Type=\"StandardODATA.{entity}\" Multiplicity=\"*\"/>\
             <End Role=\"End\" Type=\"StandardODATA.{target}\" Multiplicity=\"0..1\"/></Association>\r\n"
        );
    }

    fn complex_type(&mut self, name: &str, properties: String) {
        self.complex +=
            &format!("\t\t\t<ComplexType Name=\"{name}\">\r\n{properties}\t\t\t</ComplexType>\r\n");
    }

    fn virtual_table(&mut self, register: &str, suffix: &str, function: &str, fields: &[Field]) {
        let table =
            Layout::flat(format!("{register}_{suffix}"), fields.iter().flat_map(Field::properties).collect());
        self.complex_type(&table.name, properties(&table));
        self.functions += &format!(
            "\t\t\t\t<FunctionImport Name=\"{function}\" IsBindable=\"true\" IsSideEffecting=\"false\" \
             ReturnType=\"Collection(StandardODATA.{})\">\
             <Parameter Name=\"bindingParameter\" Type=\"StandardODATA.{register}\"/>\
             <Parameter Name=\"Condition\" Type=\"Edm.String\"/></FunctionImport>\r\n",
            table.name
        );
    }
}

fn property(name: &str, edm: &str, nullable: bool) -> String {
    format!(
        "\t\t\t\t<Property Name=\"{name}\"\r\n\t\t\t\t\t\tType=\"{edm}\"\r\n\t\t\t\t\t\tNullable=\"{nullable}\"/>\r\n"
    )
}

fn properties(layout: &Layout) -> String {
    let mut lines: Vec<String> =
        layout.properties.iter().map(|p| property(&p.name, &p.edm, !p.key)).collect();
    let types = layout.properties.iter().rev().take_while(|p| p.name.ends_with("_Type")).count();
    let collections = layout.collections.iter().map(|collection| {
        let edm = format!("Collection(StandardODATA.{})", collection.row_type);
        property(&collection.name, &edm, collection.name != RECORD_SET)
    });
    let before_types = lines.len() - types;
    lines.splice(before_types..before_types, collections);
    lines.concat()
}

/// Type suffix, function name and fields of each of a register's virtual tables.
fn virtual_tables(register: &Object) -> Vec<(&'static str, &'static str, Vec<Field>)> {
    let of_role = |role| register.fields.iter().filter(move |field| field.role == role);
    let dimensions: Vec<Field> = of_role(Role::Dimension).map(|field| field.suffixed("")).collect();
    let totals = |suffixes: &[&str]| -> Vec<Field> {
        of_role(Role::Resource)
            .flat_map(|field| suffixes.iter().map(|suffix| field.suffixed(suffix)))
            .collect()
    };
    let mut periods = PERIODS.map(|unit| Field::attribute(&format!("{unit}Period"), Kind::Date)).to_vec();
    periods.push(Field::attribute("Recorder", recorder_kind(register)));
    periods.push(Field::attribute("LineNumber", Kind::Int64));
    let balance = |suffixes| ("Balance", "Balance", [dimensions.clone(), totals(suffixes)].concat());
    let over_time = |suffixes| [dimensions.clone(), periods.clone(), totals(suffixes)].concat();
    match register.class {
        Class::Turnovers => vec![("Turnover", "Turnovers", over_time(&["Turnover"]))],
        Class::Balances => {
            let all = ["OpeningBalance", "Turnover", "Receipt", "Expense", "ClosingBalance"];
            vec![
                balance(&["Balance"]),
                ("Turnover", "Turnovers", over_time(&all[1..4])),
                ("BalanceAndTurnover", "BalanceAndTurnovers", over_time(&all)),
            ]
        }
        Class::Accounting => {
            let slots =
                (1..=SLOTS).map(|slot| Field::attribute(&format!("ExtDimension{slot}"), Kind::Composite));
            let mut balance = balance(&["Balance", "BalanceDr", "BalanceCr"]);
            balance.2.extend(slots);
            let mut tables = vec![
                balance,
                ("Turnover", "Turnovers", over_time(&["Turnover", "TurnoverDr", "TurnoverCr"])),
            ];
            if register.fields.iter().any(|field| field.split) {
                let ext_dimensions = ["Dr1", "Dr2", "Dr3", "Cr1", "Cr2", "Cr3"]
                    .map(|slot| Field::attribute(&format!("ExtDimension{slot}"), Kind::Composite));
                let totals =
                    of_role(Role::Resource).map(|f| Field { split: f.split, ..f.suffixed("Turnover") });
                let fields =
                    of_role(Role::Dimension).cloned().chain(ext_dimensions).chain(periods).chain(totals);
                tables.push(("DrCrTurnover", "DrCrTurnovers", fields.collect()));
            }
            tables
        }
        _ => Vec::new(),
    }
}

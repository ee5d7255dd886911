//! The names of 1C's objects as people type them, and patterns of names.

use wildmatch::WildMatch;

use super::names::database_name;

/// Each class in OData, and in 1C's own language in the singular and the plural.
pub const CLASSES: [(&str, &str, &str); 14] = [
    ("Catalog", "Справочник", "Справочники"),
    ("Document", "Документ", "Документы"),
    ("DocumentJournal", "ЖурналДокументов", "ЖурналыДокументов"),
    ("Constant", "Константа", "Константы"),
    ("ExchangePlan", "ПланОбмена", "ПланыОбмена"),
    ("ChartOfAccounts", "ПланСчетов", "ПланыСчетов"),
    ("ChartOfCalculationTypes", "ПланВидовРасчета", "ПланыВидовРасчета"),
    ("ChartOfCharacteristicTypes", "ПланВидовХарактеристик", "ПланыВидовХарактеристик"),
    ("InformationRegister", "РегистрСведений", "РегистрыСведений"),
    ("AccumulationRegister", "РегистрНакопления", "РегистрыНакопления"),
    ("CalculationRegister", "РегистрРасчета", "РегистрыРасчета"),
    ("AccountingRegister", "РегистрБухгалтерии", "РегистрыБухгалтерии"),
    ("BusinessProcess", "БизнесПроцесс", "БизнесПроцессы"),
    ("Task", "Задача", "Задачи"),
];

/// `Справочник.Номенклатура` as `Catalog_Номенклатура`. A name in OData's form stays as it is.
pub fn odata_name(typed: &str) -> String {
    let typed = typed.trim().trim_matches('"');
    let Some((class, rest)) = typed.split_once(['.', '_']) else { return typed.to_owned() };
    let russian = class.to_lowercase().replace('ё', "е");
    let known =
        CLASSES.iter().find(|(_, one, many)| russian == one.to_lowercase() || russian == many.to_lowercase());
    format!("{}_{}", known.map_or(class, |(class, ..)| class), rest.replace('.', "_"))
}

pub fn is_pattern(typed: &str) -> bool {
    typed.contains(['*', '?'])
}

/// `*` stands for any text and `?` for one letter. Case does not matter.
#[derive(Debug, Clone)]
pub struct Pattern(WildMatch);

impl Pattern {
    pub fn new(typed: &str) -> Self {
        Self(WildMatch::new(&typed.to_lowercase()))
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.matches(&name.to_lowercase())
    }

    /// A name from 1C, or the name that it gets in the warehouse.
    pub fn matches_origin(&self, origin: &str) -> bool {
        self.matches(origin) || self.matches(&database_name(origin))
    }
}

/// A setting that lists objects or tables, by names or by patterns.
#[derive(Debug, Clone, Default)]
pub struct NameList(Vec<(String, Pattern)>);

impl NameList {
    pub fn new<'a>(typed: impl IntoIterator<Item = &'a str>) -> Self {
        Self(typed.into_iter().map(|name| (name.to_owned(), Pattern::new(&odata_name(name)))).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `origin` is the name in the source, and `table` the name in the warehouse.
    pub fn has(&self, origin: &str, table: &str) -> bool {
        self.0.iter().any(|(_, pattern)| Self::matches(pattern, origin, table))
    }

    /// The items that match none of these pairs of names.
    pub fn unmatched<'a>(&self, names: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> Vec<&str> {
        let is_used = |pattern| names.clone().any(|(origin, table)| Self::matches(pattern, origin, table));
        self.0.iter().filter(|(_, pattern)| !is_used(pattern)).map(|(typed, _)| typed.as_str()).collect()
    }

    fn matches(pattern: &Pattern, origin: &str, table: &str) -> bool {
        // A table of SQL Server is written as `dbo.Orders`, and the pattern has no dots.
        pattern.matches(&origin.replace('.', "_")) || pattern.matches(table)
    }
}

impl PartialEq for NameList {
    fn eq(&self, other: &Self) -> bool {
        self.0.iter().map(|(typed, _)| typed).eq(other.0.iter().map(|(typed, _)| typed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_may_be_typed_as_1c_writes_it() {
        for (typed, name) in [
            ("Справочник.Номенклатура", "Catalog_Номенклатура"),
            (" \"справочники.Номенклатура\"", "Catalog_Номенклатура"),
            ("Документ.Заказ.Товары", "Document_Заказ_Товары"),
            ("РегистрРасчёта.Начисления_Старые", "CalculationRegister_Начисления_Старые"),
            ("Catalog.Items", "Catalog_Items"),
            ("Catalog_Nomenklatura", "Catalog_Nomenklatura"),
            ("РегистрСведений.*", "InformationRegister_*"),
            ("Номенклатура", "Номенклатура"),
        ] {
            assert_eq!(odata_name(typed), name);
        }
    }
}

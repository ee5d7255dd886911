//! The names that 1C's own language has for what OData names in English.

use crate::model::CLASSES;

type Words = &'static [(&'static str, &'static str)];

const OF_REFERENCES: Words =
    &[("Ref", "Ссылка"), ("DataVersion", "ВерсияДанных"), ("DeletionMark", "ПометкаУдаления")];
const OF_LISTS: Words = &[
    ("Code", "Код"),
    ("Description", "Наименование"),
    ("Parent", "Родитель"),
    ("Owner", "Владелец"),
    ("IsFolder", "ЭтоГруппа"),
    ("Predefined", "Предопределенный"),
    ("PredefinedDataName", "ИмяПредопределенныхДанных"),
];
const OF_DOCUMENTS: Words = &[("Number", "Номер"), ("Date", "Дата"), ("Posted", "Проведен")];
const OF_REGISTERS: Words = &[
    ("Period", "Период"),
    ("Recorder", "Регистратор"),
    ("LineNumber", "НомерСтроки"),
    ("Active", "Активность"),
    ("RecordType", "ВидДвижения"),
];
const OF_PARTS: Words = &[("Ref", "Ссылка"), ("LineNumber", "НомерСтроки")];
/// The standard table parts of charts, and their fields.
const OF_CHART_PARTS: Words = &[
    ("ExtDimensionTypes", "ВидыСубконто"),
    ("LeadingCalculationTypes", "ВедущиеВидыРасчета"),
    ("DisplacingCalculationTypes", "ВытесняющиеВидыРасчета"),
    ("BaseCalculationTypes", "БазовыеВидыРасчета"),
    ("ExtDimensionType", "ВидСубконто"),
    ("TurnoversOnly", "ТолькоОбороты"),
    ("CalculationType", "ВидРасчета"),
    ("Predefined", "Предопределенный"),
];

/// A configuration in English can have its own field with a name that is standard in another class.
fn standard_fields(class: &str, is_part: bool) -> &'static [Words] {
    match class {
        _ if is_part && class.starts_with("ChartOf") => &[OF_PARTS, OF_CHART_PARTS],
        _ if is_part => &[OF_PARTS],
        "Catalog" => &[OF_REFERENCES, OF_LISTS],
        "Document" => &[OF_REFERENCES, OF_DOCUMENTS],
        "DocumentJournal" => &[OF_REFERENCES, OF_DOCUMENTS, &[("Type", "Тип")]],
        "Constant" => &[&[("Value", "Значение")]],
        "ExchangePlan" => {
            &[OF_REFERENCES, OF_LISTS, &[("SentNo", "НомерОтправленного"), ("ReceivedNo", "НомерПринятого")]]
        }
        "ChartOfAccounts" => &[
            OF_REFERENCES,
            OF_LISTS,
            &[("Order", "Порядок"), ("Type", "Вид"), ("OffBalance", "Забалансовый")],
        ],
        "ChartOfCharacteristicTypes" => &[OF_REFERENCES, OF_LISTS, &[("ValueType", "ТипЗначения")]],
        "ChartOfCalculationTypes" => {
            &[OF_REFERENCES, OF_LISTS, &[("ActionPeriodIsBasic", "ПериодДействияБазовый")]]
        }
        "BusinessProcess" => &[
            OF_REFERENCES,
            OF_DOCUMENTS,
            &[("Started", "Стартован"), ("Completed", "Завершен"), ("HeadTask", "ВедущаяЗадача")],
        ],
        "Task" => &[
            OF_REFERENCES,
            OF_DOCUMENTS,
            &[
                ("Description", "Наименование"),
                ("Executed", "Выполнена"),
                ("BusinessProcess", "БизнесПроцесс"),
                ("RoutePoint", "ТочкаМаршрута"),
            ],
        ],
        "AccountingRegister" => {
            &[OF_REGISTERS, &[("Account", "Счет"), ("PeriodAdjustment", "УточнениеПериода")]]
        }
        "CalculationRegister" => &[
            OF_REGISTERS,
            &[
                ("CalculationType", "ВидРасчета"),
                ("ReversingEntry", "Сторно"),
                ("RegistrationPeriod", "ПериодРегистрации"),
                ("ActionPeriod", "ПериодДействия"),
                ("BegOfActionPeriod", "ПериодДействияНачало"),
                ("EndOfActionPeriod", "ПериодДействияКонец"),
                ("BegOfBasePeriod", "БазовыйПериодНачало"),
                ("EndOfBasePeriod", "БазовыйПериодКонец"),
            ],
        ],
        _ => &[OF_REGISTERS],
    }
}

/// The two sides of an accounting entry: in OData's fields, in `RecordType`, and in 1C's language.
pub const SIDES: [(&str, &str, &str); 2] = [("Dr", "Debit", "Дт"), ("Cr", "Credit", "Кт")];

fn translate<'a>(lists: &[Words], word: &'a str) -> &'a str {
    lists.iter().copied().flatten().find(|(english, _)| *english == word).map_or(word, |(_, russian)| russian)
}

pub fn field(class: &str, is_part: bool, field: &str) -> String {
    let sided = SIDES.iter().find_map(|(side, _, russian)| Some((field.strip_suffix(side)?, *russian)));
    let (field, side) = sided.filter(|_| class == "AccountingRegister").unwrap_or((field, ""));
    format!("{}{side}", translate(standard_fields(class, is_part), field))
}

/// The members of a standard field that is an enumeration of the platform.
pub fn members(class: &str, field: &str) -> Words {
    match (class, field) {
        ("AccumulationRegister", "RecordType") => &[("Receipt", "Приход"), ("Expense", "Расход")],
        ("AccountingRegister", "RecordType") => &[("Debit", "Дебет"), ("Credit", "Кредит")],
        ("ChartOfAccounts", "Type") => {
            &[("Active", "Активный"), ("Passive", "Пассивный"), ("ActivePassive", "АктивноПассивный")]
        }
        _ => &[],
    }
}

/// The class in OData, and the rest of the name.
pub fn split(origin: &str) -> (&str, &str) {
    origin.split_once('_').unwrap_or((origin, origin))
}

pub fn class(class: &str) -> &str {
    CLASSES.iter().find(|(odata, ..)| *odata == class).map_or(class, |(_, russian, _)| russian)
}

/// The name of a table without its class, with `separator` before the name of a table part.
pub fn table(origin: &str, object: &str, separator: char) -> String {
    let name = split(object).1;
    match origin.strip_prefix(object).and_then(|rest| rest.strip_prefix('_')) {
        Some(part) if object.starts_with("ChartOf") => {
            format!("{name}{separator}{}", translate(&[OF_CHART_PARTS], part))
        }
        Some(part) => format!("{name}{separator}{part}"),
        None => name.to_owned(),
    }
}

/// As in a query of 1C: `Документ.Заказ.Товары`.
pub fn title(origin: &str, object: &str) -> String {
    format!("{}.{}", class(split(origin).0), table(origin, object, '.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_standard_only_in_its_own_class() {
        for (class, is_part, english, russian) in [
            ("Document", false, "Date", "Дата"),
            ("Catalog", false, "Date", "Date"),
            ("Document", true, "Date", "Date"),
            ("AccountingRegister", false, "AccountDr", "СчетДт"),
            ("AccountingRegister", false, "СуммаНУCr", "СуммаНУКт"),
            ("AccumulationRegister", false, "Addr", "Addr"),
            ("InformationRegister", false, "SumDr", "SumDr"),
        ] {
            assert_eq!(field(class, is_part, english), russian);
        }
        assert_eq!(
            title("ChartOfAccounts_Х_ExtDimensionTypes", "ChartOfAccounts_Х"),
            "ПланСчетов.Х.ВидыСубконто"
        );
    }
}

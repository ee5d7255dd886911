//! A configuration with every class of object and every type of field.

use super::PLAN;
use crate::{Config, Kind, Object, Plan, Record, guid};

const ITEMS: &str = "Catalog_Items";
const SALE: &str = "Document_Sale";
const REFUND: &str = "Document_Refund";
const PROPERTIES: &str = "ChartOfCharacteristicTypes_Properties";
const ACCOUNTS: &str = "ChartOfAccounts_Main";
const ACCRUALS: &str = "ChartOfCalculationTypes_Accruals";
const APPROVAL: &str = "BusinessProcess_Approval";
const ERRAND: &str = "Task_Errand";
const DATE: &str = "2025-04-17T11:30:05";

/// One object or more of each class, and each form of key. `Catalog_Items` has every type of field.
pub fn every_class() -> Config {
    let item = || Kind::reference(ITEMS);
    let objects = [
        Object::catalog("Items")
            .hierarchical()
            .field("Note", Kind::String)
            .field("InStock", Kind::Boolean)
            .field("Since", Kind::Date)
            .field("Shelf", Kind::Int16)
            .field("Batch", Kind::Int32)
            .field("Serial", Kind::Int64)
            .field("Weight", Kind::Double)
            .field("Analog", item())
            .field("ExternalId", Kind::Uuid)
            .field("Grade", Kind::Enumeration)
            .field("Origin", Kind::Composite)
            .field("Photo", Kind::ValueStorage)
            .field("Allowed", Kind::TypeDescription)
            .field("Place", Kind::Edm("Edm.GeographyPoint".into()))
            .part("Barcodes", [("Barcode", Kind::String)]),
        Object::document("Sale")
            .field("Basis", Kind::Composite)
            .part("Goods", [("Item", item()), ("Quantity", Kind::Double), ("Sum", Kind::Double)]),
        Object::document("Refund").retype("Number", Kind::Int64),
        Object::journal("Sales", &[SALE, REFUND]),
        Object::chart_of_characteristic_types("Properties"),
        Object::chart_of_accounts("Main", PROPERTIES),
        Object::chart_of_calculation_types("Accruals"),
        Object::business_process("Approval", ERRAND),
        Object::task("Errand"),
        Object::constant("CompanyName", Kind::String),
        Object::balance_register("Stock", &[SALE, REFUND])
            .dimension("Item", item())
            .resource("Quantity", Kind::Double)
            .field("Rate", Kind::Double),
        Object::turnover_register("Revenue", &[SALE]).dimension("Item", item()).resource("Sum", Kind::Double),
        Object::accounting_register("Ledger", ACCOUNTS, &[SALE, REFUND])
            .dimension("Item", item())
            .split("Item")
            .resource("Sum", Kind::Double)
            .resource("Quantity", Kind::Double)
            .split("Quantity")
            .field("Content", Kind::String),
        Object::one_sided_accounting_register("Budget", ACCOUNTS, &[SALE]).resource("Sum", Kind::Double),
        Object::calculation_register("Payroll", ACCRUALS, &[SALE, REFUND])
            .dimension("Employee", Kind::String)
            .resource("Result", Kind::Double),
        Object::subordinate_register("SalePrices", &[SALE, REFUND])
            .periodic()
            .dimension("Item", item())
            .resource("Price", Kind::Double),
        Object::subordinate_register("Statuses", &[SALE, REFUND])
            .periodic()
            .key_without_recorder()
            .dimension("Item", item())
            .resource("Status", Kind::Enumeration),
        Object::information_register("Prices")
            .periodic()
            .dimension("Item", item())
            .resource("Price", Kind::Double),
        Object::information_register("Tags")
            .dimension("Subject", Kind::Composite)
            .dimension("Tag", Kind::String)
            .resource("Weight", Kind::Int32),
        Object::information_register("Settings").resource("Limit", Kind::Int64),
    ];
    objects.into_iter().fold(Config::new().plan(Plan::new(PLAN)), Config::object)
}

/// One entry for each object of [`every_class`] but the journal, ready for
/// [`Simulator::write_all`](crate::Simulator::write_all).
pub fn every_class_samples() -> Vec<(&'static str, Record)> {
    let [item, sale, refund, property, account, accrual, approval, errand] =
        [1, 2, 3, 4, 5, 6, 7, 8].map(guid);
    let named = |guid: &str, name: &str| Record::object(guid).set("Code", "001").set("Description", name);
    let dated = |guid: &str| Record::object(guid).set("Number", "17").set("Date", DATE);
    let of_item = || Record::new().set("Item_Key", &item);
    let movement = || of_item().set("Period", DATE);
    let posted = |row: Record| Record::record_set(SALE, &sale, [row]);
    let full_item = named(&item, "Чайник «Ока»")
        .set("Note", "две строки:\n<a> & 'b'")
        .set("InStock", true)
        .set("Since", DATE)
        .set("Shelf", -12)
        .set("Batch", 70_000)
        .set("Serial", 9_007_199_254_740_993_i64)
        .set("Weight", "12345678901234567890.123456789")
        .set("Analog_Key", &item)
        .set("ExternalId", guid(9))
        .set("Grade", "Высший")
        .composite("Origin", "Edm.Double", "2.5")
        .set("Photo_Base64Data", "AAEC/w==")
        .set("Photo_Type", "application/octet-stream")
        .set("Allowed", "Edm.String,Edm.Boolean")
        .set("Place", "POINT(37.6 55.7)")
        .part("Barcodes", ["4600000000015", "4600000000022"].map(|code| Record::new().set("Barcode", code)));
    let entry = Record::new()
        .set("Period", DATE)
        .set("AccountDr_Key", &account)
        .set("AccountCr_Key", &account)
        .set("ItemCr_Key", &item)
        .set("Sum", "250.5")
        .null("QuantityDr")
        .set("QuantityCr", 2)
        .set("Content", "Продажа");
    let budgeted = Record::new()
        .set("Period", DATE)
        .set("RecordType", "Debit")
        .set("Account_Key", &account)
        .set("Sum", 9);
    let wage = Record::new()
        .set("RegistrationPeriod", "2025-04-01T00:00:00")
        .set("CalculationType_Key", &accrual)
        .set("Employee", "Речкина")
        .set("Result", "1000.01");
    let goods = [of_item().set("Quantity", 2).set("Sum", "250.5"), of_item().set("Quantity", "0.125")];
    let ext_dimension = Record::new().set("ExtDimensionType_Key", &property);
    let base_type = Record::new().set("CalculationType_Key", &accrual);
    let expense = movement().set("RecordType", "Expense").set("Quantity", 2).set("Rate", "1.5");
    let tag = Record::new().reference("Subject", ITEMS, &item).set("Tag", "d'or").set("Weight", 3);
    vec![
        (ITEMS, full_item),
        (SALE, dated(&sale).set("Posted", true).part("Goods", goods)),
        (REFUND, dated(&refund)),
        (PROPERTIES, named(&property, "Товар").set("ValueType", "StandardODATA.Catalog_Items")),
        (
            ACCOUNTS,
            named(&account, "Товары").set("Type", "Active").part("ExtDimensionTypes", [ext_dimension]),
        ),
        (ACCRUALS, named(&accrual, "Премия").part("BaseCalculationTypes", [base_type])),
        (APPROVAL, dated(&approval).set("Started", true)),
        (
            ERRAND,
            dated(&errand).set("Description", "Проверить").reference("BusinessProcess", APPROVAL, &approval),
        ),
        ("Constant_CompanyName", Record::new().set("Value", "ООО «Пристань»")),
        ("AccumulationRegister_Stock", posted(expense)),
        ("AccumulationRegister_Revenue", posted(movement().set("Sum", "250.5"))),
        ("AccountingRegister_Ledger", posted(entry)),
        ("AccountingRegister_Budget", posted(budgeted)),
        ("CalculationRegister_Payroll", posted(wage)),
        ("InformationRegister_SalePrices", posted(movement().set("Price", "125.25"))),
        ("InformationRegister_Statuses", posted(movement().set("Status", "Продан"))),
        ("InformationRegister_Prices", movement().set("Price", "130")),
        ("InformationRegister_Tags", tag),
        ("InformationRegister_Settings", Record::new().set("Limit", 500)),
    ]
}

//! A small part of a trading configuration.

use chrono::{NaiveDate, TimeDelta};

use super::PLAN;
use crate::{Config, Kind, Object, Plan, Record, guid};

/// The catalog of products.
pub const PRODUCTS: &str = "Catalog_Номенклатура";
/// The catalog of customers.
pub const COUNTERPARTIES: &str = "Catalog_Контрагенты";
/// A customer's order, with the part `Товары`.
pub const ORDER: &str = "Document_ЗаказКлиента";
/// The balance register that orders post to.
pub const ORDERED: &str = "AccumulationRegister_ЗаказыКлиентов";

/// Products, customers, orders and the register of what is ordered.
pub fn trade() -> Config {
    let goods = [
        ("Номенклатура", Kind::reference(PRODUCTS)),
        ("Количество", Kind::Double),
        ("Цена", Kind::Double),
        ("Сумма", Kind::Double),
        ("КодСтроки", Kind::Int64),
    ];
    let products = Object::catalog("Номенклатура")
        .hierarchical()
        .field("Артикул", Kind::String)
        .field("НаименованиеПолное", Kind::String)
        .field("ТипНоменклатуры", Kind::Enumeration);
    let order = Object::document("ЗаказКлиента")
        .field("Контрагент", Kind::reference(COUNTERPARTIES))
        .field("СуммаДокумента", Kind::Double)
        .field("Статус", Kind::Enumeration)
        .field("Комментарий", Kind::String)
        .field("ДокументОснование", Kind::Composite)
        .part("Товары", goods);
    let ordered = Object::balance_register("ЗаказыКлиентов", &[ORDER, "Document_РеализацияТоваровУслуг"])
        .dimension("ЗаказКлиента", Kind::Composite)
        .dimension("Номенклатура", Kind::reference(PRODUCTS))
        .dimension("КодСтроки", Kind::Int64)
        .resource("Заказано", Kind::Double)
        .resource("Сумма", Kind::Double)
        .field("Сторно", Kind::Boolean);
    Config::new()
        .object(products)
        .object(Object::catalog("Контрагенты").field("ИНН", Kind::String))
        .object(order)
        .object(ordered)
        .plan(Plan::new(PLAN))
}

/// One line of an order.
#[derive(Clone, Debug)]
pub struct OrderLine {
    /// The product's guid.
    pub product: String,
    /// How many pieces.
    pub quantity: u64,
    /// The price of one, in kopecks.
    pub price: u64,
}

impl OrderLine {
    /// `quantity` pieces of `product` at `price` kopecks each.
    pub fn new(product: &str, quantity: u64, price: u64) -> Self {
        Self { product: product.into(), quantity, price }
    }

    fn row(&self, code: u64) -> Record {
        let row = Record::new().set("Номенклатура_Key", &self.product).set("КодСтроки", code);
        row.set("Сумма", roubles(self.quantity * self.price))
    }
}

/// An entry for [`PRODUCTS`].
pub fn product(guid: &str, code: &str, name: &str, article: &str) -> Record {
    Record::object(guid).set("Code", code).set("Description", name).set("Артикул", article)
}

/// A posted entry for [`ORDER`].
pub fn order(guid: &str, number: &str, date: &str, lines: &[OrderLine]) -> Record {
    let row = |(line, code): (&OrderLine, u64)| {
        line.row(code).set("Количество", line.quantity).set("Цена", roubles(line.price))
    };
    Record::object(guid)
        .set("Number", number)
        .set("Date", date)
        .set("Posted", true)
        .set("СуммаДокумента", roubles(lines.iter().map(|line| line.quantity * line.price).sum()))
        .part("Товары", lines.iter().zip(1..).map(row))
}

/// The order's record set for [`ORDERED`]. With no lines it unposts the order.
pub fn order_movements(guid: &str, date: &str, lines: &[OrderLine]) -> Record {
    let row = |(line, code): (&OrderLine, u64)| {
        line.row(code)
            .set("Period", date)
            .set("RecordType", "Receipt")
            .reference("ЗаказКлиента", ORDER, guid)
            .set("Заказано", line.quantity)
    };
    Record::record_set(ORDER, guid, lines.iter().zip(1..).map(row))
}

/// `count` posted orders of `lines` lines each, one every ten minutes from 2020 on: the entry for
/// [`ORDER`] and the one for [`ORDERED`]. Order `n`, counted from 0, has `guid(n)`.
pub fn order_history(count: u64, lines: u64) -> impl Iterator<Item = (Record, Record)> {
    let start = NaiveDate::from_ymd_opt(2020, 1, 1).and_then(|day| day.and_hms_opt(0, 0, 0));
    let start = start.expect("the date exists");
    (0..count).map(move |n| {
        let date = (start + TimeDelta::minutes(10 * n as i64)).format("%Y-%m-%dT%H:%M:%S").to_string();
        let line = |line| OrderLine::new(&guid(u64::MAX / 2 + (n + line) % 1000), line + 1, 1050 + n % 977);
        let lines: Vec<_> = (0..lines).map(line).collect();
        (order(&guid(n), &format!("{n:09}"), &date, &lines), order_movements(&guid(n), &date, &lines))
    })
}

/// 1C sends no trailing zeros.
fn roubles(kopecks: u64) -> String {
    let text = format!("{}.{:02}", kopecks / 100, kopecks % 100);
    text.trim_end_matches('0').trim_end_matches('.').into()
}

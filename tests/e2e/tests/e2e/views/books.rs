//! A base with every kind of register, and random postings to it.

use fastrand::Rng;
use onec_sim::presets::PLAN;
use onec_sim::{Config, EMPTY_GUID, Kind, Object, Plan, Record, Simulator, guid};

pub const ITEMS: &str = "Catalog_Товары";
pub const DOCUMENTS: [&str; 2] = ["Document_Операция", "Document_Возврат"];
pub const STOCK: &str = "AccumulationRegister_Склад";
pub const SALES: &str = "AccumulationRegister_Продажи";
pub const LEDGER: &str = "AccountingRegister_Хозрасчетный";
pub const BUDGET: &str = "AccountingRegister_Бюджет";
pub const PRICES: &str = "InformationRegister_Цены";
pub const RATES: &str = "InformationRegister_Курсы";
const CHART: &str = "ChartOfAccounts_Хозрасчетный";
const KINDS: &str = "ChartOfCharacteristicTypes_ВидыСубконтоХозрасчетные";
pub const OF_ITEMS: &str = "StandardODATA.Catalog_Товары";

/// Around the ends of months, so that many movements are exactly on a bound.
pub const MOMENTS: [&str; 10] = [
    "2025-11-30T23:59:59",
    "2025-12-01T00:00:00",
    "2025-12-20T12:00:00",
    "2025-12-31T23:59:59",
    "2026-01-01T00:00:00",
    "2026-01-01T00:00:01",
    "2026-01-10T09:30:00",
    "2026-03-01T00:00:00",
    "2026-03-31T23:59:59",
    "2026-04-16T00:00:00",
];
/// The number of the GUID, the code, the type, and whether its second sub-conto is only for turnovers.
const ACCOUNTS: [(u64, &str, &str, bool); 3] =
    [(41, "41", "Active", false), (60, "60", "ActivePassive", true), (80, "80", "Passive", false)];

pub fn config() -> Config {
    add_to(Config::new().plan(Plan::new(PLAN)))
}

pub fn add_to(config: Config) -> Config {
    let item = || Kind::reference(ITEMS);
    let objects = [
        Object::catalog("Товары"),
        Object::document("Операция"),
        Object::document("Возврат"),
        Object::chart_of_characteristic_types("ВидыСубконтоХозрасчетные"),
        Object::chart_of_accounts("Хозрасчетный", KINDS),
        Object::balance_register("Склад", &DOCUMENTS)
            .dimension("Товар", item())
            .dimension("Партия", Kind::Composite)
            .resource("Количество", Kind::Double)
            .resource("Мест", Kind::Int64)
            .field("Цена", Kind::Double),
        Object::turnover_register("Продажи", &DOCUMENTS[..1])
            .dimension("Товар", item())
            .resource("Сумма", Kind::Double),
        Object::accounting_register("Хозрасчетный", CHART, &DOCUMENTS)
            .dimension("Товар", item())
            .split("Товар")
            .resource("Сумма", Kind::Double)
            .resource("Количество", Kind::Double)
            .split("Количество"),
        Object::one_sided_accounting_register("Бюджет", CHART, &DOCUMENTS[..1])
            .resource("Сумма", Kind::Double),
        Object::subordinate_register("Цены", &DOCUMENTS)
            .periodic()
            .dimension("Товар", item())
            .resource("Цена", Kind::Double),
        Object::information_register("Курсы")
            .periodic()
            .dimension("Товар", Kind::Composite)
            .resource("Курс", Kind::Double),
    ];
    objects.into_iter().fold(config, Config::object)
}

/// The items have the GUIDs 1 to 3, and the kinds of sub-conto 21 and 22.
pub fn write_catalogs(onec: &Simulator) {
    for (number, name) in [(1, "чай"), (2, "кофе"), (3, "сахар")] {
        onec.write(ITEMS, Record::object(&guid(number)).set("Description", name));
    }
    for (number, name) in [(21, "Номенклатура"), (22, "Статьи")] {
        onec.write(KINDS, Record::object(&guid(number)).set("Description", name));
    }
    for (number, code, ty, is_for_turnovers) in ACCOUNTS {
        let kind = |number| Record::new().set("ExtDimensionType_Key", guid(number));
        let kinds = [kind(21), kind(22).set("TurnoversOnly", is_for_turnovers)];
        onec.write(
            CHART,
            Record::object(&guid(number)).set("Code", code).set("Type", ty).part("ExtDimensionTypes", kinds),
        );
    }
}

/// An entry from the account 60 to 41, with an item as the first sub-conto of its debit.
pub fn entry(moment: &str, sum: u64, item: u64) -> Record {
    let entry =
        Record::new().set("Period", moment).set("AccountDr_Key", guid(41)).set("AccountCr_Key", guid(60));
    entry.set("Сумма", sum).ext_dimension("Dr1", &guid(21), OF_ITEMS, &guid(item))
}

pub fn receipt(moment: &str, item: u64, quantity: u64) -> Record {
    Record::new()
        .set("Period", moment)
        .set("RecordType", "Receipt")
        .set("Товар_Key", guid(item))
        .set("Количество", quantity)
}

pub fn post(onec: &Simulator, register: &str, document: u64, rows: impl IntoIterator<Item = Record>) {
    onec.write(register, Record::record_set(DOCUMENTS[0], &guid(document), rows));
}

pub struct Postings(pub Rng);

impl Postings {
    pub fn moment(&mut self) -> &'static str {
        MOMENTS[self.0.usize(..MOMENTS.len())]
    }

    fn amount(&mut self) -> String {
        ["1", "2", "-1", "0.5", "10.25", "0", "1000000000000.001"][self.0.usize(..7)].to_owned()
    }

    fn item(&mut self) -> String {
        if self.0.u8(..8) == 0 { EMPTY_GUID.to_owned() } else { guid(self.0.u64(1..=3)) }
    }

    fn composite(&mut self, row: Record, field: &str) -> Record {
        match self.0.u8(..4) {
            0 => row,
            1 => row.composite(field, "Edm.String", ["а", "б"][self.0.usize(..2)]),
            _ => row.reference(field, ITEMS, &guid(self.0.u64(1..=2))),
        }
    }

    fn side(&mut self, row: Record, side: &str) -> Record {
        let row = row.set(&format!("Account{side}_Key"), guid(ACCOUNTS[self.0.usize(..3)].0));
        let row = row.ext_dimension(&format!("{side}1"), &guid(21), OF_ITEMS, &guid(self.0.u64(1..=2)));
        let article = ["Аренда", "Связь"][self.0.usize(..2)];
        if self.0.bool() {
            row.ext_dimension(&format!("{side}2"), &guid(22), "StandardODATA.Статьи", article)
        } else {
            row
        }
    }

    fn row(&mut self, register: &str, moment: &str) -> Record {
        let moment = if self.0.u8(..4) == 0 { self.moment() } else { moment };
        let row = Record::new()
            .set("Period", moment)
            .set("Active", self.0.u8(..10) > 0)
            .set("Сумма", self.amount());
        let is_first = self.0.bool();
        match register {
            STOCK => {
                let row = row
                    .set("RecordType", if is_first { "Receipt" } else { "Expense" })
                    .set("Товар_Key", self.item());
                self.composite(row, "Партия")
                    .set("Количество", self.amount())
                    .set("Мест", self.0.u8(..3))
                    .set("Цена", 7)
            }
            SALES => row.set("Товар_Key", self.item()),
            BUDGET => self.side(row.set("RecordType", if is_first { "Debit" } else { "Credit" }), ""),
            _ => {
                let row =
                    self.side(row, "Dr").set("ТоварDr_Key", self.item()).set("КоличествоDr", self.amount());
                // An entry outside the balance sheet has one side.
                let row = row.null("ТоварCr_Key").null("КоличествоCr");
                if self.0.u8(..6) == 0 { row.null("AccountCr_Key") } else { self.side(row, "Cr") }
            }
        }
    }

    /// Posts one of a few documents again at a random date, or unposts it.
    pub fn post(&mut self, onec: &Simulator) {
        let (number, moment) = (self.0.u64(100..112), self.moment());
        let (document, id) = (DOCUMENTS[usize::from(number >= 109)], guid(number));
        let mut entries = vec![(document, Record::object(&id).set("Number", number).set("Date", moment))];
        for register in [STOCK, LEDGER, SALES, BUDGET].into_iter().take(if number >= 109 { 2 } else { 4 }) {
            let rows: Vec<_> = (0..self.0.u8(..5)).map(|_| self.row(register, moment)).collect();
            entries.push((register, Record::record_set(document, &id, rows)));
        }
        // Nobody knows which of two rows of one second 1C takes, so each document has its own item or moments.
        let price = Record::new()
            .set("Period", MOMENTS[(number % 4 * 2) as usize + self.0.usize(..2)])
            .set("Цена", self.amount());
        let price = price.set("Товар_Key", guid(1 + number % 3)).set("Active", self.0.u8(..6) > 0);
        entries.push((PRICES, Record::record_set(document, &id, (self.0.u8(..4) > 0).then_some(price))));
        onec.write_all(entries);
        let rate = self.composite(Record::new().set("Period", moment), "Товар").set("Курс", self.amount());
        if self.0.u8(..4) == 0 { onec.delete(RATES, &rate) } else { onec.write(RATES, rate) }
    }
}

//! The tables of a trading base, as replication would make them, with the columns that the examples read.

use super::Depot;

pub const REGISTER: &str = "AccumulationRegister_ZakazyKlientov";
pub const PRODUCTS: &str = "Catalog_Nomenklatura";
const ORDERS: &str = "Document_ZakazKlienta";
pub const STAMP: &str = "(SELECT issued FROM pritok_clock)";

const SERVICE: &str = "is_deleted_or_empty boolean DEFAULT false, exchange_message_no bigint DEFAULT 1,
                       merged_on timestamptz, inserted_on timestamptz";

pub fn guid(number: u32) -> String {
    format!("'00000000-0000-4000-8000-{number:012}'")
}

impl Depot {
    pub async fn create_register(&self) {
        let table = format!(
            r#"CREATE TABLE "{REGISTER}" (
                   "Recorder" uuid, "Recorder_Type" text, "LineNumber" bigint, "Period" timestamp, "RecordType" text,
                   "ZakazKlienta_Guid" uuid, "Nomenklatura_Key" uuid, "Zakazano" numeric, "Summa" numeric, {SERVICE},
                   PRIMARY KEY ("Recorder", "Recorder_Type", "LineNumber"))"#
        );
        self.db.execute(&table).await;
    }

    pub async fn create_products(&self) {
        let columns = r#""Ref_Key" uuid PRIMARY KEY, "Code" text, "Artikul" text, "Description" text"#;
        self.db.execute(&format!(r#"CREATE TABLE "{PRODUCTS}" ({columns}, {SERVICE})"#)).await;
    }

    pub async fn create_orders(&self) {
        let columns = r#""Ref_Key" uuid PRIMARY KEY, "Number" text, "Date" timestamp"#;
        self.db.execute(&format!(r#"CREATE TABLE "{ORDERS}" ({columns}, {SERVICE})"#)).await;
    }

    pub async fn order(&self, order: u32, number: &str, day: &str) {
        let order = guid(order);
        let replace = format!(
            r#"DELETE FROM "{ORDERS}" WHERE "Ref_Key" = {order};
               INSERT INTO "{ORDERS}" VALUES ({order}, '{number}', '{day}', false, 1, {STAMP})"#
        );
        self.write(ORDERS, &replace).await;
    }

    /// `article` is SQL.
    pub async fn product(&self, number: u32, article: &str) {
        let upsert = format!(
            r#"INSERT INTO "{PRODUCTS}" ("Ref_Key", "Code", "Artikul", merged_on)
               VALUES ({}, 'code-{number}', {article}, {STAMP})
               ON CONFLICT ("Ref_Key") DO UPDATE SET "Artikul" = excluded."Artikul", merged_on = excluded.merged_on"#,
            guid(number)
        );
        self.write(PRODUCTS, &upsert).await;
    }

    /// Posts an order of one line. A negative quantity is an expense.
    pub async fn post(&self, order: u32, day: &str, product: u32, quantity: i32) {
        let (order, kind) = (guid(order), if quantity < 0 { "Expense" } else { "Receipt" });
        let replace = format!(
            r#"DELETE FROM "{REGISTER}" WHERE "Recorder" = {order};
               INSERT INTO "{REGISTER}" VALUES ({order}, 'Order', 1, '{day}', '{kind}', {order}, {}, {}, 0, false, 1, {STAMP})"#,
            guid(product),
            quantity.abs()
        );
        self.write(REGISTER, &replace).await;
    }

    pub async fn unpost(&self, order: u32) {
        let flag = format!(
            r#"UPDATE "{REGISTER}" SET is_deleted_or_empty = true, "Zakazano" = NULL, merged_on = {STAMP}
               WHERE "Recorder" = {}"#,
            guid(order)
        );
        self.write(REGISTER, &flag).await;
    }
}

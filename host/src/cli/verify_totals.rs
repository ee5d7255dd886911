//! `pritok verify --totals`: the sums of the warehouse against those of 1C itself.

use std::time::Duration;

use chrono::NaiveDateTime;
use sqlx::PgConnection;

use crate::config::Settings;
use crate::daemon::open_warehouse_to_report;
use crate::error::{Error, Result};
use crate::sources::onec::verify::Verifier;
use crate::sources::onec::{Base, virtual_table};
use crate::views::compare::{self, SourceSums, SumsRequest};
use crate::warehouse::compare::{Verification, connect, wait_for_catch_up};

struct BaseSums<'a> {
    base: &'a Base,
    verifier: Verifier<'a>,
    timeout: Duration,
}

impl SourceSums for BaseSums<'_> {
    async fn read(&self, conn: &mut PgConnection, request: &SumsRequest<'_>) -> Result<u64> {
        virtual_table::read_sums(
            self.base,
            conn,
            request.register,
            (request.is_balance, request.at),
            &request.properties,
        )
        .await
    }

    async fn catch_up(&self, conn: &mut PgConnection) -> Result<Option<&'static str>> {
        wait_for_catch_up(conn, &self.verifier, self.timeout).await
    }
}

/// If one of several registers fails, the others are still compared.
pub async fn verify(
    settings: &Settings,
    typed: &[String],
    at: Option<NaiveDateTime>,
    timeout: Duration,
) -> Result<Verification> {
    let schema = &settings.database.schema;
    let exchange = settings.exchange_into(schema)?;
    let (base, db) = (&Base::new(exchange)?, open_warehouse_to_report(&exchange.database).await?.db);
    let source = BaseSums { base, verifier: Verifier::new(base, &db, settings.nodes_of(schema)), timeout };
    let (mut conn, mut verification) = (connect(&db).await?, Verification::default());
    let registers = compare::select(&db, &mut conn, &exchange.database.views, typed).await?;
    if registers.is_empty() {
        return Err(Error::settings(
            "the warehouse has no accumulation or accounting register to compare: load one",
        ));
    }
    for register in &registers {
        let compared = register.compare(&db, &mut conn, &source, at).await;
        match compared.map_err(|error| error.during(format!("verifying the totals of {}", register.name()))) {
            Ok((verified, unconfirmed_because)) => verification.add(Verification {
                objects: vec![verified],
                failed: Vec::new(),
                unconfirmed_because,
            }),
            Err(error) if registers.len() == 1 || base.is_down().await => return Err(error),
            Err(error) => {
                tracing::error!("{}", error.explain());
                verification.failed.push(register.name().to_owned());
            }
        }
    }
    Ok(verification)
}

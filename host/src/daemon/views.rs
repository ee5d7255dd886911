//! The jobs that work from the replicated tables for analysts: sub-conto, monthly totals and views.

use tokio_util::sync::CancellationToken;

use crate::config::{DatabaseSettings, Mode};
use crate::error::{ErrorKind, Result};
use crate::jobs::{self, JobContext};
use crate::sources::onec::Base;
use crate::sources::onec::ext_dimensions::ExtDimensionsJob;
use crate::views::{TotalsJob, ViewsJob};
use crate::warehouse::Warehouse;

#[derive(Debug, Clone, Copy)]
pub enum ViewsPart {
    ExtDimensions,
    Totals,
    Views,
}

impl ViewsPart {
    /// Each uses what the one before it has written.
    pub const ALL: [Self; 3] = [Self::ExtDimensions, Self::Totals, Self::Views];

    /// Returns at once if the settings have turned it off.
    pub async fn run(
        self,
        Warehouse { db, leases }: &Warehouse,
        (settings, base): (&DatabaseSettings, Option<&Base>),
        mode: Mode,
        stop: &CancellationToken,
    ) -> Result<()> {
        let (context, views) = (JobContext::new(leases, mode, stop), &settings.views);
        let result = match (self, base) {
            (Self::ExtDimensions, Some(base)) => {
                jobs::run(&mut ExtDimensionsJob::new(base, db, &views.ext_dimensions), context).await
            }
            (Self::Totals, _) if !views.totals.is_empty() => {
                jobs::run(&mut TotalsJob::new(db, views), context).await
            }
            (Self::Views, _) if settings.has_views() => {
                jobs::run(&mut ViewsJob::new(db, settings), context).await
            }
            _ => Ok(()),
        };
        match result {
            // A daemon does this work by itself.
            Err(error) if error.kind() == ErrorKind::LeaseHeld => Ok(()),
            result => result,
        }
    }
}

/// For a command. A part that fails does not stop the next.
pub async fn update_views(
    warehouse: &Warehouse,
    settings: &DatabaseSettings,
    base: Option<&Base>,
    stop: &CancellationToken,
) -> Result<()> {
    let mut result = Ok(());
    for part in ViewsPart::ALL {
        // A command that is run without the daemon's settings must not turn off what the daemon reads.
        let base = base.filter(|_| !settings.views.ext_dimensions.is_empty());
        result = result.and(part.run(warehouse, (settings, base), Mode::Once, stop).await);
    }
    result
}

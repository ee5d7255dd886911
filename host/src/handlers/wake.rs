//! Waking a warehouse's runners when a writer signals. They poll as well, so a lost wake-up is only a delay.

use std::time::Duration;

use sqlx::ConnectOptions;
use sqlx::postgres::{PgListener, PgPoolOptions};
use tokio::sync::watch;

use crate::coordination::signals::CHANNEL;
use crate::database::Database;

const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

/// Listens until the last receiver is dropped.
pub fn listen(db: &Database) -> watch::Receiver<()> {
    let (sender, receiver) = watch::channel(());
    let db = db.clone();
    tokio::spawn(async move {
        let keep_listening = async {
            loop {
                if let Err(error) = relay(&db, &sender).await {
                    // The runners meet the same fault and report it.
                    tracing::debug!("cannot listen for signals: {error}");
                }
                tokio::time::sleep(RECONNECT_PAUSE).await;
            }
        };
        tokio::select! {
            () = sender.closed() => {}
            () = keep_listening => {}
        }
    });
    receiver
}

async fn relay(db: &Database, sender: &watch::Sender<()>) -> sqlx::Result<()> {
    let options =
        db.settings().options.clone().application_name("pritok signals").disable_statement_logging();
    let pool = PgPoolOptions::new().max_connections(1).connect_lazy_with(options);
    let mut listener = PgListener::connect_with(&pool).await?;
    listener.listen(CHANNEL).await?;
    loop {
        if listener.recv().await?.payload() == db.schema() {
            sender.send_replace(());
        }
    }
}

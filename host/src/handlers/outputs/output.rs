//! One `[[output]]` with the client of its receiver.

use super::clickhouse::ClickHouse;
use super::kafka::Kafka;
use super::receiver::Receiver;
use crate::config::{HandlerOptions, OutputSettings, ReceiverSettings, Settings};
use crate::error::Result;
use crate::handlers::failure;

pub struct Output {
    pub settings: OutputSettings,
    pub options: HandlerOptions,
    pub(super) receiver: Box<dyn Receiver>,
}

impl Output {
    /// It connects to nothing.
    pub fn new(settings: &OutputSettings, all: &Settings) -> Result<Self> {
        let receiver: Box<dyn Receiver> = match &settings.receiver {
            ReceiverSettings::ClickHouse(own) => {
                Box::new(ClickHouse::new(own, settings, all.handlers.ca_file.as_deref())?)
            }
            ReceiverSettings::Kafka(own) => Box::new(Kafka::new(own, settings.timeout, all.database.lease)),
        };
        Ok(Self { settings: settings.clone(), options: all.handlers.options_of(settings), receiver })
    }

    /// Says what it has reached. It changes nothing there.
    pub async fn check(&self) -> Result<String> {
        self.receiver.check().await.map_err(|error| failure(self.options.secrets.mask(&error.to_string())))
    }
}

//! Writes a model to a folder in a bucket or on a disk.
//!
//! The block manifest is the commit record. A writer replaces it by an unfinished one that bears its id, changes the
//! files, and replaces its own record by the complete one. Each of those writes is conditional. Readers refuse a
//! folder whose record is unfinished.
//!
//! Where there is a model that loads, every byte is uploaded out of sight before the record is taken, so that a failure
//! leaves that model as it was. Elsewhere each file is placed as soon as it is whole, so that an upload can resume.

mod client;
mod journal;
mod names;
mod plan;
mod recovery;
mod survey;
mod transaction;

use std::pin::pin;
use std::sync::Arc;

use async_trait::async_trait;
use client::FolderClient;
use plan::Plan;
use survey::Survey;
use transaction::Transaction;

use super::Destination;
use super::content::OutputFile;
use super::job::{CLEAN_UP_TIMEOUT, Job};
use super::options::{PublishOptions, Published};
use super::sources::SourcePlaces;
use crate::base::error::{Error, Result};
use crate::store;
use crate::store::source::Source;

pub(super) struct Folder {
    client: Arc<FolderClient>,
    sources: SourcePlaces,
}

impl Folder {
    pub(super) async fn connect(destination: &Source, options: &PublishOptions, job: &Arc<Job>) -> Result<Self> {
        let folder = store::destination::connect(destination, &options.storage_options).await?;
        Ok(Self { client: FolderClient::new(folder, job), sources: options.sources.clone() })
    }

    /// Fails if the folder holds a file of the source. An upload could replace that, and a failed one would leave the
    /// source unfinished, so that it could not be pushed again.
    async fn refuse_source(&self, survey: &Survey) -> Result<()> {
        let Some(file) = self.sources.find(self.client.store(), survey.contents.files.values()).await? else {
            return Ok(());
        };
        let message = format!("{} holds the source itself, in {file}", self.client.url(""));
        Err(Error::invalid(message, "write to another folder"))
    }

    async fn write_locked(&self, files: Vec<OutputFile>, job: &Job) -> Result<Published> {
        let planning = async {
            let survey = Survey::take(&self.client, &files).await?;
            self.refuse_source(&survey).await?;
            Ok((Plan::make(&self.client, &survey, files).await?, survey))
        };
        let (plan, survey) = job.unless_cancelled(planning).await?;
        let transaction = Transaction::new(Arc::clone(&self.client), survey, plan)?;
        let outcome = run_unless_cancelled(&transaction, job).await;
        if outcome.is_err() {
            recovery::clean_up(&transaction).await;
        }
        outcome
    }
}

/// Once the old model has begun to go, stopping would leave neither. So the swap gets a few seconds to end.
async fn run_unless_cancelled(transaction: &Transaction, job: &Job) -> Result<Published> {
    let mut run = pin!(transaction.run());
    // The outer error is the cancellation.
    match job.unless_cancelled(async { Ok((&mut run).await) }).await {
        Err(stop) if transaction.is_swapping() => {
            tokio::time::timeout(CLEAN_UP_TIMEOUT / 2, run).await.unwrap_or(Err(stop))
        }
        outcome => outcome?,
    }
}

#[async_trait]
impl Destination for Folder {
    async fn write(&self, files: Vec<OutputFile>, job: &Arc<Job>) -> Result<Published> {
        self.client.writer.lock().await?;
        let outcome = self.write_locked(files, job).await;
        self.client.writer.unlock();
        outcome
    }
}

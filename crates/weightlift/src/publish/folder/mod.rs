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

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use client::FolderClient;
use plan::Plan;
use survey::Survey;
use transaction::Transaction;

use super::Destination;
use super::content::OutputFile;
use super::job::Job;
use super::options::Published;
use crate::base::error::Result;
use crate::store;
use crate::store::source::Source;

pub(super) struct Folder(Arc<FolderClient>);

impl Folder {
    pub(super) async fn connect(
        destination: &Source,
        storage_options: &BTreeMap<String, String>,
        job: &Arc<Job>,
    ) -> Result<Self> {
        Ok(Self(FolderClient::new(store::destination::connect(destination, storage_options).await?, job)))
    }

    async fn write_locked(&self, files: Vec<OutputFile>, job: &Job) -> Result<Published> {
        let planning = async {
            let survey = Survey::take(&self.0, &files).await?;
            Ok((Plan::make(&self.0, &survey, files).await?, survey))
        };
        let (plan, survey) = job.unless_cancelled(planning).await?;
        let transaction = Transaction::new(Arc::clone(&self.0), survey, plan)?;
        let outcome = job.unless_cancelled(transaction.run()).await;
        if outcome.is_err() {
            recovery::clean_up(&transaction).await;
        }
        outcome
    }
}

#[async_trait]
impl Destination for Folder {
    async fn write(&self, files: Vec<OutputFile>, job: &Arc<Job>) -> Result<Published> {
        self.0.writer.lock().await?;
        let outcome = self.write_locked(files, job).await;
        self.0.writer.unlock();
        outcome
    }
}

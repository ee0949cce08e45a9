//! Leaves a folder in order after an upload has failed or was stopped. What it cannot do is left to the next writer.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::journal;
use super::survey::Survey;
use super::transaction::Transaction;
use crate::base::error::Result;
use crate::base::memory::lock;
use crate::discover::resolve::is_loaded_by_default;
use crate::fetch::verify::blocks::{self, BlockManifest};
use crate::fetch::verify::sums;
use crate::publish::job::CLEAN_UP_TIMEOUT;
use crate::store::write::Condition;

/// How long the changes that are in flight get to end.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn clean_up(transaction: &Transaction) {
    let client = &transaction.client;
    let work = async {
        client.changes.close();
        let is_settled = timeout(SETTLE_TIMEOUT, client.changes.wait()).await.is_ok();
        let uploads = client.open_uploads();
        let aborts = join_all(uploads.iter().map(|upload| client.abort(upload)).collect::<Vec<_>>());
        let (aborts, record) = tokio::join!(aborts, settle_record(transaction));
        // A part that is an object of its own may still arrive after the others have been removed.
        let may_have_parts = !is_settled || (client.writer.keeps_parts() && !uploads.is_empty());
        settle_journal(transaction, may_have_parts || aborts.iter().any(Result::is_err)).await?;
        aborts.into_iter().collect::<Result<()>>().and(record)
    };
    match timeout(CLEAN_UP_TIMEOUT, work).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => tracing::info!("cannot clean up after the upload: {}", error.message()),
        Err(_) => tracing::info!("cleaning up after the upload took too long"),
    }
}

/// Gives the record back if no file has changed. Otherwise it sees to it that the record does not vouch for a mixture.
async fn settle_record(transaction: &Transaction) -> Result<()> {
    let Transaction { client, survey, .. } = transaction;
    let touched = lock(&transaction.touched).clone();
    if touched.is_empty() {
        let found = client.stat(blocks::NAME).await?;
        if client.read(found.as_ref()).await?.as_deref() == Some(transaction.own_record.as_bytes()) {
            restore(transaction, blocks::NAME, &survey.record_bytes, Condition::unchanged(found.as_deref())).await?;
        }
        return Ok(());
    }
    // A change that was on its way when another writer took over may have landed in that writer's finished model.
    let _ = remove_strays(transaction, &touched).await;
    let now = Survey::take(client, &[]).await?;
    let Some(BlockManifest::Complete(listed)) = &now.record else { return Ok(()) };
    let intact = now.current_checksums();
    let is_damaged = |name: &String| match listed.contains_key(name) {
        true => !intact.contains_key(name),
        false => now.file(name).is_some() && is_loaded_by_default(name),
    };
    if touched.iter().any(is_damaged) {
        let condition = Condition::unchanged(now.file(blocks::NAME).map(AsRef::as_ref));
        client.put(blocks::NAME, BlockManifest::unfinished_text("").into(), condition).await?;
    }
    Ok(())
}

/// Removes the files that this writer has added to another's finished model, which is then whole again.
async fn remove_strays(Transaction { client, .. }: &Transaction, touched: &BTreeSet<String>) -> Result<()> {
    let contents = client.list(touched).await?;
    let record = client.read(contents.files.get(blocks::NAME)).await?;
    let Some(Ok(BlockManifest::Complete(listed))) = record.map(|bytes| BlockManifest::parse(&bytes, "")) else {
        return Ok(());
    };
    let unlisted = touched.iter().filter(|name| !listed.contains_key(*name) && *name != sums::NAME);
    let strays =
        unlisted.filter_map(|name| Some((name, contents.files.get(name).filter(|it| client.has_written(it))?)));
    // One that stays is found by the check that follows.
    join_all(strays.map(|(name, file)| client.remove(name, Condition::unchanged(Some(file)))).collect::<Vec<_>>())
        .await;
    Ok(())
}

/// Puts the earlier journal back if this writer has left nothing, and otherwise notes what it has left.
async fn settle_journal(transaction: &Transaction, may_have_parts: bool) -> Result<()> {
    let Some(tag) = lock(&transaction.journal_tag).clone() else { return Ok(()) };
    if lock(&transaction.touched).is_empty() && !may_have_parts {
        return restore(transaction, journal::NAME, &transaction.survey.journal_bytes, Condition::Is(tag)).await;
    }
    let text = lock(&transaction.journal).text();
    transaction.client.put(journal::NAME, text.into(), Condition::Is(tag)).await.map(drop)
}

async fn restore(transaction: &Transaction, name: &str, bytes: &Option<Vec<u8>>, condition: Condition) -> Result<()> {
    match bytes {
        Some(bytes) => transaction.client.put(name, bytes.clone().into(), condition).await.map(drop),
        None => transaction.client.remove(name, condition).await,
    }
}

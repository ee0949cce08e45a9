//! Reads into the caller's own memory.

use std::collections::{HashMap, HashSet};

use super::{Load, Purpose};
use crate::base::error::{Error, ErrorCode, Result};
use crate::base::memory::{Barrier, Loan, Window};
use crate::base::text::{rows, shown};
use crate::load::plan::WantedTensor;
use crate::request::tensor::TensorInfo;

/// Fills each buffer with the tensor of the same name. The buffers are back in `buffers` even if the reads have failed.
///
/// No buffer is written after this has returned, failed or been cancelled.
pub(crate) async fn fill<B>(load: Load, tensors: &[TensorInfo], buffers: &mut Vec<(String, B)>) -> Result<()>
where
    B: AsMut<[u8]> + Send + 'static,
{
    check_buffers(tensors, buffers.iter_mut().map(|(name, buffer)| (name.as_str(), buffer.as_mut().len() as u64)))?;
    let (names, lent): (Vec<String>, Vec<B>) = std::mem::take(buffers).into_iter().unzip();
    let (loans, windows): (Vec<_>, Vec<_>) = lent.into_iter().map(Loan::new).unzip();
    let outcome = fill_windows(load, tensors, names.iter().map(String::as_str).zip(windows).collect()).await;
    for (name, loan) in names.into_iter().zip(loans) {
        buffers.push((name, loan.reclaim()?));
    }
    outcome
}

/// However it ends, every window has been dropped by then.
async fn fill_windows(load: Load, tensors: &[TensorInfo], windows: Vec<(&str, Window)>) -> Result<()> {
    // The order of these locals matters, since they are dropped last to first: the pipeline stops the reads, the
    // barrier waits for them to end, and only then are their threads released.
    let _threads = std::sync::Arc::clone(&load.threads);
    let (_barrier, windows) = Barrier::track(windows);
    let mut by_name: HashMap<_, _> = windows.into_iter().map(|(name, window)| (name, Loan::new(window).1)).collect();
    let wanted =
        |info: &TensorInfo| Some(WantedTensor { info: info.clone(), destination: Some(by_name.remove(info.name())?) });
    let wanted = tensors.iter().filter_map(wanted).collect();

    let mut pipeline = load.start(wanted, Purpose::Fill)?;
    while pipeline.next().await?.is_some() {}
    Ok(())
}

/// Checks that each buffer, given by its name and length, names a different tensor and has that tensor's size.
pub(crate) fn check_buffers<'a>(tensors: &[TensorInfo], buffers: impl Iterator<Item = (&'a str, u64)>) -> Result<()> {
    let sizes: HashMap<_, _> = tensors.iter().map(|info| (info.name(), info.nbytes())).collect();
    let mut seen = HashSet::new();
    let mut problems = Vec::new();
    for (name, len) in buffers {
        if !seen.insert(name) {
            return Err(Error::invalid(
                format!("two buffers are named `{}`", shown(name)),
                "give each tensor one buffer",
            ));
        }
        match sizes.get(name) {
            Some(&size) if size == len => {}
            Some(size) => problems.push(format!("`{}` has {size} bytes, and its buffer {len}", shown(name))),
            None => problems.push(format!("`{}` is not in the checkpoint", shown(name))),
        }
    }
    if problems.is_empty() {
        return Ok(());
    }
    problems.sort();
    let message = format!("the buffers do not match the checkpoint{}", rows(problems));
    Err(Error::new(ErrorCode::Mismatch, message, "size each buffer from its tensor's `nbytes`"))
}

//! Reads local weights into the page cache while the engine starts.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tokio_util::sync::CancellationToken;

/// Each of `files` is a path and a size. A file that cannot be read is left for the engine to report.
///
/// The bytes that have been asked for are counted in `done`.
pub(super) async fn fill_page_cache(files: Vec<(PathBuf, u64)>, done: Arc<AtomicU64>) {
    let size: u64 = files.iter().map(|(_, size)| size).sum();
    // If the page cache cannot keep all the files, the engine would have to read them from the disk again.
    if weightlift::internal::memory().is_none_or(|(free, _)| size > free / 2) {
        return;
    }
    let abandoned = CancellationToken::new();
    let _abandon_on_drop = abandoned.clone().drop_guard();
    let read = move || files.iter().for_each(|(path, size)| _ = read_ahead(path, *size, &done, &abandoned));
    let _ = tokio::task::spawn_blocking(read).await;
}

#[cfg(target_os = "linux")]
fn read_ahead(
    path: &std::path::Path,
    size: u64,
    done: &AtomicU64,
    abandoned: &CancellationToken,
) -> std::io::Result<()> {
    /// The kernel shortens each request to the device's read-ahead size, which is seldom less than this.
    const STEP: u64 = 128 << 10;
    let file = std::fs::File::open(path)?;
    for offset in (0..size).step_by(STEP as usize).take_while(|_| !abandoned.is_cancelled()) {
        rustix::fs::fadvise(&file, offset, std::num::NonZero::new(STEP), rustix::fs::Advice::WillNeed)?;
        done.fetch_add(STEP.min(size - offset), std::sync::atomic::Ordering::Relaxed);
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn read_ahead(_: &std::path::Path, _: u64, _: &AtomicU64, _: &CancellationToken) -> std::io::Result<()> {
    Ok(())
}

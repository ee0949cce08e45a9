//! Asks the kernel to back the caller's memory with huge pages.
#![allow(unsafe_code)]

use std::ops::Range;

use super::pages::HUGE_PAGE;

/// Requests huge pages for ranges that are about to be filled. It changes no contents, and ignores unmapped addresses.
///
/// Memory that was allocated and never written has no pages yet. Faulting them in 4 KiB at a time takes several times
/// as long as the copy itself.
pub fn prefer_huge_pages(ranges: Vec<Range<usize>>) {
    #[cfg(target_os = "linux")]
    for range in whole_pages_within(ranges) {
        let start = std::ptr::without_provenance_mut(range.start);
        // SAFETY: this advice neither reads nor changes memory, so any address is sound.
        let _ = unsafe { rustix::mm::madvise(start, range.len(), rustix::mm::Advice::LinuxHugepage) };
    }
}

/// The ranges of huge pages that lie entirely within `ranges`.
///
/// Adjacent ranges are joined first, since a parameter is often filled from many tensors that are each smaller than a
/// page.
fn whole_pages_within(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_unstable_by_key(|range| range.start);
    let mut joined: Vec<Range<usize>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => joined.push(range),
        }
    }
    let within =
        |range: Range<usize>| Some(range.start.checked_next_multiple_of(HUGE_PAGE)?..range.end / HUGE_PAGE * HUGE_PAGE);
    joined.into_iter().filter_map(within).filter(|range| !range.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pages_that_will_be_filled_whole_are_chosen() {
        let ranges = vec![
            2 * HUGE_PAGE..3 * HUGE_PAGE + 5,
            HUGE_PAGE - 1..2 * HUGE_PAGE,
            4 * HUGE_PAGE + 1..6 * HUGE_PAGE - 1,
            7 * HUGE_PAGE..8 * HUGE_PAGE,
        ];
        assert_eq!(whole_pages_within(ranges), [HUGE_PAGE..3 * HUGE_PAGE, 7 * HUGE_PAGE..8 * HUGE_PAGE]);
    }
}

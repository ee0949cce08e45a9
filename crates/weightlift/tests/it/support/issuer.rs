//! The tokens that a stand-in token service has handed out, and that a stand-in store accepts.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use super::web::{Request, header};

#[derive(Clone, Default)]
pub(crate) struct Issuer(Arc<Counts>);

#[derive(Default)]
struct Counts {
    issued: AtomicUsize,
    revoked: AtomicUsize,
    refusals: AtomicUsize,
}

impl Issuer {
    pub(crate) fn issue(&self) -> String {
        format!("token-{}", self.0.issued.fetch_add(1, SeqCst))
    }

    pub(crate) fn issued(&self) -> usize {
        self.0.issued.load(SeqCst)
    }

    pub(crate) fn revoke_all(&self) {
        self.0.revoked.store(self.issued(), SeqCst);
    }

    pub(crate) fn accepts(&self, request: &Request) -> bool {
        let number = header(request, "authorization").strip_prefix("Bearer token-").and_then(|text| text.parse().ok());
        let valid = number.is_some_and(|number| (self.0.revoked.load(SeqCst)..self.issued()).contains(&number));
        self.0.refusals.fetch_add(usize::from(!valid), SeqCst);
        valid
    }

    pub(crate) fn refusals(&self) -> usize {
        self.0.refusals.load(SeqCst)
    }
}

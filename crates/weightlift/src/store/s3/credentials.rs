//! Lets AWS credentials be renewed.

use std::time::SystemTime;

use aws_credential_types::Credentials;

use super::Providers;
use crate::base::error::Result;
use crate::store::renewal::{Expiring, Provider};

/// The providers are `None` when the user asked for anonymous requests.
impl Provider for Option<Providers> {
    type Credentials = Credentials;

    async fn provide(&self) -> Result<Option<Credentials>> {
        let Some(providers) = self else { return Ok(None) };
        providers.provide().await
    }
}

impl Expiring for Credentials {
    fn expiry(&self) -> Option<SystemTime> {
        Self::expiry(self)
    }

    fn same_as(&self, other: &Self) -> bool {
        (self.access_key_id(), self.session_token()) == (other.access_key_id(), other.session_token())
    }
}

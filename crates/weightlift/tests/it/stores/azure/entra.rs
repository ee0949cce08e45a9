//! Each way to get a token from Microsoft Entra, against stand-ins. Azurite takes tokens only over HTTPS.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use serde_json::json;
use weightlift::{Checkpoint, ErrorCode, LoadOptions, Result};

use crate::conformance::WRONG_SECRET;
use crate::support::issuer::Issuer;
use crate::support::model::Model;
use crate::support::process::{Sandbox, isolated};
use crate::support::web::{Request, Server, field, header, json, path, ranged, reply};
use crate::support::{assert_hides, fails, options};

/// An account whose every blob is `Model::new(1)`. Only its container `public` needs no token.
struct Account {
    issuer: Issuer,
    server: Server,
}

impl Account {
    fn start(sandbox: &Sandbox) -> Self {
        // The user's own Azure CLI must not run.
        sandbox.set("PATH", &sandbox.home);
        let (issuer, file) = (Issuer::default(), Bytes::from(Model::new(1).file()));
        let judge = issuer.clone();
        let server = Server::start(move |request| match header(request, "authorization") {
            "" if path(request).starts_with("/public/") => ranged(request, &file, &[("etag", "\"1\"")]),
            "" => reply(404, &[("x-ms-error-code", "ResourceNotFound")], ""),
            _ if header(request, "x-ms-version") < "2017-11-09" || !judge.accepts(request) => {
                reply(401, &[("x-ms-error-code", "InvalidAuthenticationInfo")], "")
            }
            _ => ranged(request, &file, &[("etag", "\"1\"")]),
        });
        Self { issuer, server }
    }

    fn open(&self, container: &str, more: &[(&str, &str)]) -> Result<Checkpoint> {
        let options = options(&[&[("endpoint_url", self.server.url().as_str())], more].concat());
        Checkpoint::open(format!("az://{container}/model.safetensors"), &options)
    }

    #[track_caller]
    fn assert_loads(&self, container: &str, more: &[(&str, &str)]) {
        Model::new(1).assert_is(&self.open(container, more).unwrap().load(&LoadOptions::default()).unwrap());
    }

    /// Grants tokens to the client `app` of the tenant `tenant`, if its form's `proof` is `right`.
    fn authority(&self, sandbox: &Sandbox, proof: &'static str) -> Server {
        let issuer = self.issuer.clone();
        let server = Server::start(move |request| {
            let sent = [path(request), field(request, "client_id"), field(request, "scope"), field(request, proof)];
            if sent == ["/tenant/oauth2/v2.0/token", "app", "https://storage.azure.com/.default", "right"] {
                json(200, json!({"access_token": issuer.issue(), "expires_in": 3599}))
            } else {
                json(401, json!({"error": "invalid_client", "error_codes": [7000215], "error_description": sent}))
            }
        });
        sandbox.set("AZURE_AUTHORITY_HOST", format!("{}/", server.url()));
        server
    }

    /// Grants tokens to the requests that `is_right`, as the services of managed identities do.
    fn identity_service(&self, is_right: impl Fn(&Request) -> bool + Send + Sync + 'static) -> Server {
        let issuer = self.issuer.clone();
        Server::start(move |request| {
            if field(request, "resource") == "https://storage.azure.com/" && is_right(request) {
                json(200, json!({"access_token": issuer.issue(), "expires_on": "32472144000"}))
            } else {
                json(400, json!({"error": "invalid_request"}))
            }
        })
    }
}

#[test]
fn client_secret_gets_a_token() {
    isolated(|sandbox| {
        let account = Account::start(sandbox);
        let _authority = account.authority(sandbox, "client_secret");
        sandbox.set("AZURE_STORAGE_SAS_TOKEN", "sig=loses-to-the-options");
        account.assert_loads("private", &[("tenant_id", "tenant"), ("client_id", "app"), ("client_secret", "right")]);
        account.assert_loads("private", &[("token", &account.issuer.issue())]);
        sandbox.set("AZURE_STORAGE_SAS_TOKEN", "");

        sandbox.set("AZURE_TENANT_ID", "tenant");
        sandbox.set("AZURE_CLIENT_ID", "app");
        sandbox.set("AZURE_CLIENT_SECRET", "right");
        account.assert_loads("private", &[]);
        sandbox.set("AZURE_CLIENT_SECRET", WRONG_SECRET);
        let error = fails(account.open("private", &[]), ErrorCode::AccessDenied, "invalid_client AADSTS7000215");
        assert_hides(&error, WRONG_SECRET);
    });
}

#[test]
fn workload_identity_reads_its_file_again_to_renew() {
    isolated(|sandbox| {
        let (account, file) = (Account::start(sandbox), sandbox.home.join("token"));
        let _authority = account.authority(sandbox, "client_assertion");
        sandbox.set("AZURE_TENANT_ID", "tenant");
        sandbox.set("AZURE_CLIENT_ID", "app");
        sandbox.set("AZURE_FEDERATED_TOKEN_FILE", &file);
        fails(account.open("private", &[]), ErrorCode::AccessDenied, "absent or empty");

        fs::write(&file, "right\n").unwrap();
        let checkpoint = account.open("private", &[]).unwrap();
        account.issuer.revoke_all();
        Model::new(1).assert_is(&checkpoint.load(&LoadOptions::default()).unwrap());
        assert_eq!(account.issuer.issued(), 2);

        fs::write(&file, "lapsed").unwrap();
        account.issuer.revoke_all();
        fails(checkpoint.load(&LoadOptions::default()), ErrorCode::AccessDenied, "the workload identity");
    });
}

#[test]
fn virtual_machine_uses_its_managed_identity() {
    isolated(|sandbox| {
        let account = Account::start(sandbox);
        let service = account.identity_service(|request| {
            (path(request).as_str(), header(request, "metadata")) == ("/metadata/identity/oauth2/token", "true")
                && field(request, "client_id") == "assigned"
        });
        sandbox.set("AZURE_POD_IDENTITY_AUTHORITY_HOST", service.url());
        account.assert_loads("public", &[]);
        account.assert_loads("private", &[("client_id", "assigned")]);
        fails(account.open("private", &[("client_id", "other")]), ErrorCode::AccessDenied, "the managed identity");
    });
}

#[test]
fn busy_metadata_service_is_asked_again() {
    isolated(|sandbox| {
        let account = Account::start(sandbox);
        let (issuer, asked) = (account.issuer.clone(), AtomicUsize::new(0));
        let service = Server::start(move |request| match (asked.fetch_add(1, SeqCst), header(request, "metadata")) {
            (nth @ ..4, _) => reply([410, 410, 429, 429][nth], &[], ""),
            (_, "true") => json(200, json!({"access_token": issuer.issue(), "expires_in": "3599"})),
            _ => reply(400, &[], ""),
        });
        sandbox.set("AZURE_POD_IDENTITY_AUTHORITY_HOST", service.url());
        account.assert_loads("private", &[]);
    });
}

#[test]
fn hosted_app_uses_its_managed_identity() {
    isolated(|sandbox| {
        let account = Account::start(sandbox);
        for (endpoint, secret, name, version) in [
            ("MSI_ENDPOINT", "MSI_SECRET", "secret", "2017-09-01"),
            ("IDENTITY_ENDPOINT", "IDENTITY_HEADER", "x-identity-header", "2019-08-01"),
        ] {
            let service = account.identity_service(move |request| {
                header(request, name) == "right" && field(request, "api-version") == version
            });
            sandbox.set(endpoint, format!("{}/msi/token", service.url()));
            sandbox.set(secret, "right");
            account.assert_loads("private", &[]);
        }
    });
}

#[test]
fn azure_cli_gives_a_token_once_logged_in() {
    isolated(|sandbox| {
        let (account, program) = (Account::start(sandbox), sandbox.home.join("az"));
        fs::write(&program, "#!/bin/sh\nexit 1\n").unwrap();
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
        account.assert_loads("public", &[]);
        fails(account.open("private", &[]), ErrorCode::AccessDenied, "`az login`");

        let token = json!({"accessToken": account.issuer.issue(), "expires_on": 32472144000u64, "tokenType": "Bearer"});
        fs::write(&program, format!("#!/bin/sh\n[ \"$2\" = get-access-token ] && echo '{token}'\n")).unwrap();
        account.assert_loads("private", &[]);
    });
}

#[test]
fn public_container_loads_when_the_metadata_address_is_silent() {
    isolated(|sandbox| {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        sandbox.set("AZURE_POD_IDENTITY_AUTHORITY_HOST", format!("http://{}", silent.local_addr().unwrap()));
        Account::start(sandbox).assert_loads("public", &[]);
    });
}

//! Each way to get a Google token, against stand-ins for the services that give them.

use std::fs;
use std::net::TcpListener;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use reqsign_core::hash::base64_decode;
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, RsaKeyPair, UnparsedPublicKey};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use weightlift::{ErrorCode, LoadOptions};

use super::StandIn;
use crate::conformance::WRONG_SECRET;
use crate::support::issuer::Issuer;
use crate::support::model::Model;
use crate::support::process::{Sandbox, find, isolated};
use crate::support::web::{Reply, Request, Server, field, header, json, path, reply};
use crate::support::{assert_hides, fails};

fn grant(issuer: &Issuer, seconds: u64) -> Reply {
    json(200, json!({"access_token": issuer.issue(), "expires_in": seconds, "token_type": "Bearer"}))
}

/// Grants tokens to the requests that `is_right`. Its refusals repeat the request.
fn token_service(gcs: &StandIn, seconds: u64, is_right: impl Fn(&Request) -> bool + Send + Sync + 'static) -> Server {
    let issuer = gcs.issuer.clone();
    Server::start(move |request| {
        let refusal = json!({"error": "invalid_grant", "error_description": String::from_utf8_lossy(request.body())});
        if is_right(request) { grant(&issuer, seconds) } else { json(400, refusal) }
    })
}

fn refresh_service(gcs: &StandIn, seconds: u64) -> Server {
    token_service(gcs, seconds, |request| {
        serde_json::from_slice::<Value>(request.body()).unwrap()["refresh_token"] == "right"
    })
}

fn user(service: &Server, refresh_token: &str) -> String {
    json!({
        "type": "authorized_user", "client_id": "id", "client_secret": "s", "refresh_token": refresh_token,
        "token_uri": service.url(),
    })
    .to_string()
}

fn metadata_server(sandbox: &Sandbox, token: impl Fn() -> Reply + Send + Sync + 'static) -> Server {
    let server = Server::start(move |request| match (path(request).as_str(), header(request, "metadata-flavor")) {
        ("/computeMetadata/v1/instance/service-accounts/default/token", "Google") => token(),
        ("/", "Google") => reply(200, &[("metadata-flavor", "Google")], "computeMetadata/"),
        _ => reply(403, &[], ""),
    });
    sandbox.set("GCE_METADATA_HOST", server.address.to_string());
    server
}

#[test]
fn service_account_key_signs_for_a_token() {
    let Some(openssl) = find("openssl") else { return };
    isolated(|sandbox| {
        let key = Command::new(openssl).args(["genpkey", "-algorithm", "RSA"]).output().unwrap().stdout;
        let pair =
            RsaKeyPair::from_pkcs8(PrivatePkcs8KeyDer::from_pem_slice(&key).unwrap().secret_pkcs8_der()).unwrap();
        let gcs = StandIn::start();
        let service = token_service(&gcs, 3600, move |request| {
            let decode = |text: &str| {
                let padded = format!("{text}{}", "=".repeat(text.len().next_multiple_of(4) - text.len()));
                base64_decode(&padded.replace('-', "+").replace('_', "/")).unwrap()
            };
            let assertion = field(request, "assertion");
            let (signed, signature) = assertion.rsplit_once('.').unwrap();
            let claims: Value = serde_json::from_slice(&decode(signed.split_once('.').unwrap().1)).unwrap();
            let public = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, pair.public());
            public.verify(signed.as_bytes(), &decode(signature)).is_ok()
                && claims["iss"] == "loader@example.test"
                && claims["scope"] == "https://www.googleapis.com/auth/devstorage.read_only"
        });
        let account = json!({
            "type": "service_account", "client_email": "loader@example.test", "token_uri": service.url(),
            "private_key": String::from_utf8(key).unwrap(),
        })
        .to_string();
        let file = sandbox.home.join("key.json");
        fs::write(&file, format!("\u{feff}{account}")).unwrap();

        gcs.assert_loads("models", &[("credentials", &account)]);
        gcs.assert_loads("models", &[("credentials", "~/key.json")]);
        sandbox.set("GOOGLE_APPLICATION_CREDENTIALS", &file);
        gcs.assert_loads("models", &[]);
        sandbox.set("GOOGLE_APPLICATION_CREDENTIALS", "/absent");
        sandbox.set("RUNAI_STREAMER_GCS_CREDENTIAL_FILE", &file);
        gcs.assert_loads("models", &[]);
        assert_eq!(gcs.issuer.issued(), 4, "each load needs just one token");
    });
}

#[test]
fn gcloud_login_is_used_and_its_lapse_is_explained() {
    isolated(|sandbox| {
        let gcs = StandIn::start();
        let service = refresh_service(&gcs, 3600);
        let file = sandbox.home.join(".config/gcloud/application_default_credentials.json");
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, user(&service, "right")).unwrap();
        gcs.assert_loads("models", &[]);

        fs::write(&file, user(&service, WRONG_SECRET)).unwrap();
        assert_hides(&fails(gcs.open("models", &[]), ErrorCode::AccessDenied, "invalid_grant"), WRONG_SECRET);
        gcs.assert_loads("public", &[("anonymous", "true")]);
        sandbox.set("CLOUDSDK_AUTH_ACCESS_TOKEN", gcs.issuer.issue());
        gcs.assert_loads("models", &[]);
    });
}

#[test]
fn workforce_login_is_refreshed_and_stays_in_its_own_universe() {
    isolated(|_| {
        let gcs = StandIn::start();
        let service = token_service(&gcs, 3600, |request| {
            header(request, "authorization") == "Basic aWQ6cw==" && field(request, "refresh_token") == "a+b"
        });
        let login = json!({
            "type": "external_account_authorized_user", "client_id": "id", "client_secret": "s", "refresh_token": "a+b",
            "token_url": service.url(),
        });
        gcs.assert_loads("models", &[("credentials", &login.to_string())]);

        let foreign = json!({"type": "service_account", "universe_domain": "sovereign.example"}).to_string();
        let opened =
            weightlift::Checkpoint::open("gs://models/model", &crate::support::options(&[("credentials", &foreign)]));
        fails(opened, ErrorCode::AccessDenied, "it is for sovereign.example");
    });
}

#[test]
fn external_account_trades_its_token_and_impersonates() {
    isolated(|sandbox| {
        let gcs = StandIn::start();
        let issuer = gcs.issuer.clone();
        let service = Server::start(move |request| match path(request).as_str() {
            "/sts" if field(request, "subject_token") == "from-kubernetes" => {
                json(200, json!({"access_token": "federated", "expires_in": 3600}))
            }
            _ if header(request, "authorization") == "Bearer federated" => {
                json(200, json!({"accessToken": issuer.issue(), "expireTime": "2999-01-01T00:00:00Z"}))
            }
            _ => json(400, json!({"error": "invalid_grant"})),
        });
        let (subject, url) = (sandbox.home.join("subject"), service.url());
        let account = json!({
            "type": "external_account", "audience": "pool", "token_url": format!("{url}/sts"),
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt", "credential_source": {"file": subject},
            "service_account_impersonation_url": format!("{url}/v1/projects/-/serviceAccounts/a@example.test:generateAccessToken"),
        })
        .to_string();
        fails(gcs.open("models", &[("credentials", &account)]), ErrorCode::AccessDenied, "subject: No such file");
        fs::write(&subject, "from-kubernetes").unwrap();
        gcs.assert_loads("models", &[("credentials", &account)]);
    });
}

#[test]
fn metadata_server_that_fails_at_first_is_asked_again() {
    isolated(|sandbox| {
        let gcs = StandIn::start();
        let (issuer, asked) = (gcs.issuer.clone(), AtomicUsize::new(0));
        let _server = metadata_server(sandbox, move || {
            if asked.fetch_add(1, SeqCst) < 2 { reply(503, &[], "") } else { grant(&issuer, 3600) }
        });
        gcs.assert_loads("models", &[]);
        sandbox.set("NO_GCE_CHECK", "true");
        fails(gcs.open("models", &[]), ErrorCode::AccessDenied, "no credentials");
    });
}

#[test]
fn public_bucket_loads_whatever_is_at_the_metadata_address() {
    isolated(|sandbox| {
        let gcs = StandIn::start();
        gcs.assert_loads("public", &[]);
        let _without_an_account = metadata_server(sandbox, || reply(404, &[], ""));
        gcs.assert_loads("public", &[]);
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        sandbox.set("GCE_METADATA_HOST", silent.local_addr().unwrap().to_string());
        gcs.assert_loads("public", &[]);
    });
}

#[test]
fn token_is_renewed_before_it_expires() {
    isolated(|_| {
        let gcs = StandIn::start();
        let service = refresh_service(&gcs, 2);
        let checkpoint = gcs.open("models", &[("credentials", &user(&service, "right"))]).unwrap();
        std::thread::sleep(Duration::from_millis(1100));
        gcs.issuer.revoke_all();
        Model::new(1).assert_is(&checkpoint.load(&LoadOptions::default()).unwrap());
        assert_eq!(gcs.issuer.refusals(), 0);
    });
}

#[test]
fn token_that_the_server_refuses_is_renewed_once() {
    isolated(|_| {
        let gcs = StandIn::start();
        let service = refresh_service(&gcs, 3600);
        let checkpoint = gcs.open("models", &[("credentials", &user(&service, "right"))]).unwrap();
        gcs.issuer.revoke_all();
        Model::new(1).assert_is(&checkpoint.load(&LoadOptions::default()).unwrap());
        assert_eq!(gcs.issuer.issued(), 2);
    });
}

#[test]
fn broken_credentials_are_explained_and_not_shown() {
    isolated(|_| {
        let gcs = StandIn::start();
        let account = |key: Value| json!({"type": "service_account", "client_email": "a", "private_key": key, "token_uri": gcs.server.url()});
        for (credentials, words) in [
            ("/absent/key.json".into(), "cannot read /absent/key.json"),
            (format!("'{}'", account(WRONG_SECRET.into())), "cannot read its file"),
            (format!("{{\"private_key\": \"{WRONG_SECRET}"), "not valid JSON"),
            (json!({"type": WRONG_SECRET}).to_string(), "`type` is not"),
            (account(json!([WRONG_SECRET])).to_string(), "lacks client_email or private_key"),
            (account(WRONG_SECRET.into()).to_string(), "not an RSA key"),
        ] {
            let error = fails(gcs.open("public", &[("credentials", &credentials)]), ErrorCode::AccessDenied, words);
            assert_hides(&error, WRONG_SECRET);
        }
    });
}

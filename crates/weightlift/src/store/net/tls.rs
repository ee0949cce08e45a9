//! Configures TLS, verifies servers' certificates, and explains failed handshakes.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::base::error::{Error, ErrorCode, Result};
use crate::base::text::{causes, shown};

const CA_HINT: &str =
    "give the server's CA as a PEM file in SSL_CERT_FILE, AWS_CA_BUNDLE or the storage option `ca_bundle`";

pub(super) fn config(ca_bundle: Option<PathBuf>) -> Result<ClientConfig> {
    #[allow(deprecated, reason = "ring lacks only post-quantum key exchange, and builds minutes sooner than aws-lc")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = Arc::new(CertificateVerifier { ca_bundle, provider: Arc::clone(&provider), trust: OnceLock::new() });
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| Error::new(ErrorCode::Io, format!("cannot set up TLS: {error}"), CA_HINT))?;
    Ok(builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth())
}

/// The error for a handshake that failed for a reason that no retry would fix, or `None` for any other failure.
pub(super) fn explain(server: &str, error: &(dyn std::error::Error + 'static)) -> Option<Error> {
    // `io::Error::source` skips the wrapped error and returns that error's source, so it is unwrapped by hand.
    let mut chain = std::iter::successors(Some(error), |error| match error.downcast_ref::<std::io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|payload| payload as _),
        None => error.source(),
    });
    let (message, hint) = match chain.find_map(|error| error.downcast_ref::<rustls::Error>())? {
        rustls::Error::General(problem) => (format!("cannot check the certificate of {server}: {problem}"), CA_HINT),
        rustls::Error::InvalidCertificate(why) => {
            let (why, hint) = match why {
                CertificateError::NotValidForNameContext { .. } => {
                    (why.to_string(), "use a name that the certificate lists, or issue one that lists this name")
                }
                CertificateError::ExpiredContext { .. } | CertificateError::NotValidYetContext { .. } => {
                    (why.to_string(), "check this machine's clock, or renew the certificate")
                }
                CertificateError::UnknownIssuer => ("its issuer is unknown".into(), CA_HINT),
                _ if is_ca(why) => ("it is self-signed".into(), CA_HINT),
                _ => (why.to_string(), CA_HINT),
            };
            (format!("the certificate of {server} is not trusted: {why}"), hint)
        }
        rustls::Error::InvalidMessage(_) => (format!("{server} does not speak TLS"), "write http:// if it has none"),
        _ => return None,
    };
    Some(Error::new(ErrorCode::Io, message, hint))
}

/// Whether a server's certificate was refused for being marked as a CA. rustls has no variant for that.
fn is_ca(why: &CertificateError) -> bool {
    matches!(why, CertificateError::Other(why) if format!("{why:?}").contains("CaUsedAsEndEntity"))
}

/// Verifies certificates with webpki. The roots are loaded at the first handshake, since that takes milliseconds and
/// plain HTTP needs none.
#[derive(Debug)]
struct CertificateVerifier {
    ca_bundle: Option<PathBuf>,
    provider: Arc<CryptoProvider>,
    trust: OnceLock<Result<TrustRoots, String>>,
}

/// The trusted certificates, and a verifier of the chains that end in them.
#[derive(Debug)]
struct TrustRoots {
    certificates: Vec<CertificateDer<'static>>,
    chains: Arc<WebPkiServerVerifier>,
}

impl CertificateVerifier {
    fn load_roots(&self) -> Result<TrustRoots, String> {
        let mut certificates = Vec::new();
        if let Some(path) = &self.ca_bundle {
            let name = shown(&path.to_string_lossy());
            let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
            certificates = read.map_err(|error| format!("cannot read the CA bundle {name}: {}", causes(&error)))?;
            if certificates.is_empty() {
                return Err(format!("the CA bundle {name} holds no PEM certificate"));
            }
        }
        let system = rustls_native_certs::load_native_certs();
        certificates.extend(system.certs);
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        match WebPkiServerVerifier::builder_with_provider(roots.into(), Arc::clone(&self.provider)).build() {
            Ok(chains) => Ok(TrustRoots { certificates, chains }),
            Err(_) => Err(system.errors.first().map_or("no root certificates are installed".into(), |e| e.to_string())),
        }
    }
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let trust =
            self.trust.get_or_init(|| self.load_roots()).as_ref().map_err(|why| rustls::Error::General(why.clone()))?;
        match trust.chains.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            // `openssl req -x509` marks a self-signed certificate as a CA, which webpki refuses from a server once it
            // has checked the dates. Other clients accept it if the user trusts that very certificate.
            Err(rustls::Error::InvalidCertificate(why)) if is_ca(&why) && trust.certificates.contains(certificate) => {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

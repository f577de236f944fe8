//! The verification of a registry's TLS certificate.

use std::sync::Arc;

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

/// Returns a configuration that trusts the system's roots, Mozilla's roots and `ca_certificates`.
/// Mozilla's roots are built in, because the committer's image may have none.
pub(super) fn config(ca_certificates: &[CertificateDer<'static>]) -> Result<ClientConfig, Error> {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but it is what the controllers use"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let roots = webpki_root_certs::TLS_SERVER_ROOT_CERTS
        .iter()
        .chain(ca_certificates)
        .cloned();
    let standard = rustls_platform_verifier::Verifier::new_with_extra_roots(roots, provider)?;
    let verifier = Verifier {
        standard,
        ca_certificates: ca_certificates.to_vec(),
    };
    Ok(builder
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth())
}

/// A verifier that also accepts a server certificate that is itself a trusted CA, as Go and
/// containerd do. `openssl req -x509` marks a self-signed certificate as a CA, and webpki rejects a
/// CA as a server certificate.
#[derive(Debug)]
struct Verifier {
    standard: rustls_platform_verifier::Verifier,
    ca_certificates: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self
            .standard
            .verify_server_cert(certificate, intermediates, name, ocsp, now)
        {
            // webpki returns this error only for a certificate that is within its validity period.
            Err(Error::InvalidCertificate(CertificateError::Other(other)))
                if matches!(
                    other.0.downcast_ref(),
                    Some(webpki::Error::CaUsedAsEndEntity)
                ) && self
                    .ca_certificates
                    .iter()
                    .any(|trusted| trusted == certificate) =>
            {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard
            .verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard
            .verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}

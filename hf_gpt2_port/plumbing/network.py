"""What in the environment's proxy and certificate settings could be why a request failed."""

import os
import ssl
from pathlib import Path

from hf_gpt2_port.errors import causes

CERTIFICATE_FILES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
PROXIES = ("https_proxy", "http_proxy", "all_proxy")


def local_cause(error: BaseException) -> str | None:
    """Name the setting to check, if any. Never a proxy's URL, which may hold a password."""
    chain = list(causes(error))
    if any(isinstance(each, ssl.SSLCertVerificationError) for each in chain):
        return (
            "its certificate is not trusted. If your network inspects traffic, set SSL_CERT_FILE "
            "to the file of its certificates."
        )
    for name in CERTIFICATE_FILES:
        if (file := os.environ.get(name)) and not _holds_certificates(file):
            return f"{name} names {file}, which is no file of certificates. Correct or unset it."
    if proxies := " and ".join(n for n, v in os.environ.items() if v and n.lower() in PROXIES):
        if any(isinstance(each, ImportError) or "SOCKS support" in str(each) for each in chain):
            return f"the SOCKS proxy in {proxies} needs a package. Run: pip install socksio PySocks"
        return (
            f"there is no connection through the proxy in {proxies}. Check that it runs, and that "
            "it starts with http://, https://, socks5:// or socks5h://."
        )
    return None


def _holds_certificates(file: str) -> bool:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(file)
    except OSError:
        return Path(file).is_dir()
    return True

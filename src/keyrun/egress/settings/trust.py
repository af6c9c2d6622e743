"""The certificate authorities that this machine's clients trust."""

import os
import ssl
from collections.abc import Callable
from contextlib import suppress

from keyrun.egress.messages import BadSetting
from keyrun.egress.settings.cargo import cargo_file
from keyrun.egress.settings.npm import npm_options
from keyrun.egress.settings.python import pip_options

_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "CARGO_HTTP_CAINFO", "GIT_SSL_CAINFO")
_SETTINGS: tuple[Callable[[], str | None], ...] = (
    lambda: pip_options().get("cert"),
    lambda: npm_options().get("cafile"),
    lambda: cargo_file("config").get("http", {}).get("cainfo"),
)


def upstream_context() -> ssl.SSLContext:
    context = ssl.create_default_context()  # the system's, or SSL_CERT_FILE and SSL_CERT_DIR
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the clients accept companies' untidy authorities
    system = ssl.get_default_verify_paths()
    paths = {os.environ.get(variable) for variable in _VARIABLES}
    for setting in _SETTINGS:
        with suppress(BadSetting):  # it is reported when that client's registry is needed
            paths.add(setting())
    for path in paths - {system.cafile}:
        with suppress(OSError):
            if path:
                context.load_verify_locations(os.path.expanduser(path))
    if not system.cafile and not system.capath:
        import certifi

        context.load_verify_locations(certifi.where())
    return context

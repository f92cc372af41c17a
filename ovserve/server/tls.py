"""The server's certificate."""

import ssl

from ovserve.server.options import ServerOptions
from ovserve.types import LoadError


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    """gRPC calls it too, as the check: of a bad certificate it says only that it cannot bind."""
    if not options.tls_certificate:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.tls_certificate, options.tls_key)
    except OSError as error:
        raise LoadError(f"Cannot use the TLS certificate and key: {error}") from error
    return context

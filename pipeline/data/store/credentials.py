"""Take the credentials out of URLs, before they reach a manifest, a log or a tracking server."""

from __future__ import annotations

import re
from urllib.parse import unquote

_MASK = "***"
# A secret may hold a slash. Outside S3, whose buckets have no port, digits between a colon and a slash are one.
_PASSWORD = r"(?:(?<=s3://)[^/@:\s]*:|[^/@:\s]*:(?!\d+/))[^@\s]*"
_TOKEN = r"(?<!abfs://)(?<!abfss://)[^/@:\s]+"  # on Azure, a name alone is that of a container or an account
_LOGIN = re.compile(rf"(?<=://)(?:{_PASSWORD}|{_TOKEN})(?:@[^/@\s]*)*(?=@)")
_URL = re.compile(r"[a-z][a-z0-9+.-]*://\S+", re.IGNORECASE)
_OPTION = re.compile(r"(?<=[?&])(?!(?:endpoint_override|scheme|region|credential_kind|enable_tls)=)([\w.-]+=)([^&\s]+)")


def redact(text: str) -> str:
    """The text with the login of each URL in it masked, and every query value that could be a secret."""
    return _URL.sub(lambda url: _OPTION.sub(rf"\1{_MASK}", _LOGIN.sub(_MASK, url[0])), text)


def redact_from(message: str, url: str) -> str:
    """Redact a library's message about a URL, which may quote the URL's secrets on their own."""
    found = [part for login in _LOGIN.findall(url) for part in login.split(":", 1)]
    found += [value for _, value in _OPTION.findall(url)]
    for secret in sorted({form for part in found for form in (part, unquote(part))}, key=len, reverse=True):
        if len(secret) >= 6:  # masking a shorter one would garble the message, and give it away
            message = message.replace(secret, _MASK)
    return redact(message)

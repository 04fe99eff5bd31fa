"""Requests to the Hub, and what its refusals mean."""

import os
from contextlib import AbstractContextManager

import httpx2
import huggingface_hub
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from strata_cli.base.errors import StrataError

_LONGEST_WAIT = 310  # the Hub counts requests in windows of five minutes
_TIMEOUT = httpx2.Timeout(60, connect=10)


class TransientError(Exception):
    """A failure that may pass."""

    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait


def endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


def session() -> httpx2.Client:
    """The shared HTTP client. It is made on first use, from the environment's proxies and certificates."""
    try:
        return huggingface_hub.get_session()
    except (ValueError, httpx2.InvalidURL):  # not quoted, since the address may hold a password
        raise StrataError(
            "The proxy's address in ALL_PROXY, HTTPS_PROXY or HTTP_PROXY, or a host in NO_PROXY, can't be used.\n"
            "Start the address with http://, https:// or socks5://, or unset it."
        ) from None
    except OSError as error:
        raise StrataError(
            f"Can't load the certificates that SSL_CERT_FILE or SSL_CERT_DIR names: {error.strerror or error}.\n"
            "Correct the path, or unset the variable."
        ) from None


def stream(url: str, headers: dict[str, str]) -> AbstractContextManager[httpx2.Response]:
    headers = {**headers, "Accept-Encoding": "identity"}
    if url.startswith(f"{endpoint()}/") and (token := huggingface_hub.get_token()):
        headers["Authorization"] = f"Bearer {token}"  # httpx drops it on a redirect to another origin
    return session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT)


def _seconds_to_wait(response: httpx2.Response) -> int:
    # RateLimit comes with other answers too, where it only says when the quota is renewed.
    limit = parse_ratelimit_headers(response.headers) if response.status_code == 429 else None
    after = response.headers.get("Retry-After", "")
    return min(max(limit.reset_in_seconds + 1 if limit else 0, int(after) if after.isdecimal() else 0), _LONGEST_WAIT)


def status_error(repository: str, response: httpx2.Response) -> Exception:
    status, code = response.status_code, response.headers.get("X-Error-Code")
    if status == 429:
        reason = "HTTP 429, too many requests (an HF_TOKEN raises the limit)"
        return TransientError(reason, _seconds_to_wait(response))
    if status == 408 or status >= 500:
        return TransientError(f"HTTP {status}", _seconds_to_wait(response))
    if code == "GatedRepo":
        return StrataError(
            f"{repository} is gated: its authors must grant you access.\n"
            f"Accept their terms at {endpoint()}/{repository}, then set HF_TOKEN to a token of that account."
        )
    if code == "RevisionNotFound":
        return StrataError(f"{repository} has no such branch or commit. Pass just {repository} for the newest.")
    if status == 402:
        return StrataError(
            f"The Hub asks for payment before it sends {repository} (HTTP 402): an account is past a quota.\n"
            f"Check yours at {endpoint()}/settings/billing. If it is in order, the limit is the publisher's."
        )
    if status == 403:
        return StrataError(
            f"Access to {repository} is forbidden (HTTP 403).\n"
            "Check that HF_TOKEN may read this repository, and that no proxy or firewall blocks the Hub's downloads."
        )
    if status not in (401, 404):  # the Hub gives both for a repository that is missing or private
        return StrataError(f"The Hub refused a request for {repository} (HTTP {status}).\nSee its page there.")
    return StrataError(
        f"The Hub has no repository {repository} that you can read (HTTP {status}).\n"
        "Check the spelling. If it is private, set HF_TOKEN."
    )

"""Whose a cached prefix is.

A prefix belongs to the last request that ran in it. A request keeps nothing of another's prefix but the tokens that its
own prompt starts with, so what one owner has shared with another says nothing more about the first.
"""

from dataclasses import dataclass

from strata_cli.engine.kv.folder import tag_of
from strata_cli.engine.types.request import CacheScope


@dataclass(frozen=True)
class Owner:
    """A `CacheScope`, with tags for its names. The defaults are those of a request that gives no scope."""

    namespace: str = tag_of("", "")  # of the account and the salt. A prefix is reused only within its namespace.
    chat: str = tag_of("")
    on_disk: bool = True


def owner_of(scope: CacheScope) -> Owner:
    return Owner(tag_of(scope.account, scope.salt), tag_of(scope.chat), scope.on_disk)

"""Tells which account of the operating system is at the other end of a connection.

On a server with no key, anyone on the machine can call it. If they shared a prefix cache, the count of cached tokens
would tell one of them how much of a guess matches another's conversation.
"""

import ipaddress
import os
import secrets
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from strata_cli.server.log_output import log

Address = tuple[str, int]  # host and port

OWNER = ""  # the account that runs the server, and anyone who has its key
UNKNOWN = "unknown"

_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_TABLE_READS = 3  # a line can be missed while other sockets open and close


@dataclass
class Peer:
    """The other end of one connection. Its account is looked up at its first request."""

    account: str | None = None


def _plain(host: str) -> str:
    """An IPv6 socket shows an IPv4 address as ::ffff:127.0.0.1."""
    address = ipaddress.ip_address(host.partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address)


def _table_address(field: str) -> Address:
    """From `0100007F:1F90`: 32-bit words in this machine's byte order, and then the port."""
    digits, _, port = field.partition(":")
    packed = b"".join(struct.pack("=I", int(digits[at : at + 8], 16)) for at in range(0, len(digits), 8))
    return _plain(str(ipaddress.ip_address(packed))), int(port, 16)


def _table_lines() -> Iterator[str]:
    for table in _SOCKET_TABLES * _TABLE_READS:
        with suppress(OSError), table.open(encoding="ascii") as lines:
            yield from lines


def account_by_socket_table(client: Address, server: Address, own_uid: int) -> str:
    """Linux lists every socket with its user."""
    port = f":{client[1]:04X} "
    for line in _table_lines():
        if port not in line:
            continue
        _, local, remote, _, _, _, _, uid, _, inode, *_ = line.split()
        # A socket that has been closed has no inode, and is listed as root's.
        if inode != "0" and (_table_address(local), _table_address(remote)) == (client, server):
            return OWNER if int(uid) == own_uid else f"uid:{uid}"
    return UNKNOWN


def _is_between(local: Address | tuple[()], remote: Address | tuple[()], client: Address, server: Address) -> bool:
    if not local or not remote or (local[1], remote[1]) != (client[1], server[1]):
        return False
    return (_plain(local[0]), _plain(remote[0])) == (client[0], server[0])


def _account_of_its_own() -> str:
    return f"connection:{secrets.token_hex(16)}"


def _account_of_process(pid: int) -> str:
    process = psutil.Process(pid)
    try:
        user = process.username()
    except psutil.AccessDenied:  # on Windows, another account's or an elevated one
        return f"process:{pid}:{process.create_time()}"
    return OWNER if user == psutil.Process().username() else f"user:{user}"


def _account_among_visible_processes(client: Address, server: Address) -> str:
    """macOS shows a user only the sockets of their own processes. Any other's connection is an account to itself."""
    newest_first = sorted(psutil.pids(), reverse=True)
    for pid in newest_first:
        with suppress(psutil.Error, OSError):
            sockets = psutil.Process(pid).net_connections("tcp")
            if any(_is_between(each.laddr, each.raddr, client, server) for each in sockets):
                return _account_of_process(pid)
    return _account_of_its_own()


def account_by_process(client: Address, server: Address) -> str:
    """Windows and macOS say which process has a socket."""
    try:
        sockets = psutil.net_connections("tcp")
    except psutil.AccessDenied:
        return _account_among_visible_processes(client, server)
    for each in sockets:
        if each.pid and _is_between(each.laddr, each.raddr, client, server):
            with suppress(psutil.Error):
                return _account_of_process(each.pid)
    return UNKNOWN


@cache
def _warn_once() -> None:
    log.warning(
        "The system doesn't say which account a client belongs to, so its cached conversations serve only that one "
        "connection. With --api-key, all clients that have the key share the cache."
    )


def account_of(client: Address, server: Address) -> str:
    """Another machine is one account."""
    client, server = (_plain(client[0]), client[1]), (_plain(server[0]), server[1])
    if client[0] != server[0] and not ipaddress.ip_address(client[0]).is_loopback:
        return f"address:{client[0]}"
    if sys.platform == "linux":
        account = account_by_socket_table(client, server, os.geteuid())
    else:
        account = account_by_process(client, server)
    if account == UNKNOWN:
        _warn_once()
        return _account_of_its_own()
    return account

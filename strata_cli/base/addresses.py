"""Network addresses."""

import ipaddress
import socket


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rpartition(".")[2] == "localhost"


def urls_from_elsewhere(host: str, port: int) -> dict[str, str]:
    """For a server that listens on all addresses, the URLs that other machines can use, each with its interface."""
    import psutil  # here, since every command imports this module

    family = {"0.0.0.0": socket.AF_INET, "::": socket.AF_INET6}.get(host)
    states, urls = psutil.net_if_stats(), {}
    for interface, entries in psutil.net_if_addrs().items():
        if interface not in states or not states[interface].isup:
            continue
        for address in (ipaddress.ip_address(entry.address) for entry in entries if entry.family == family):
            if not (address.is_loopback or address.is_link_local):
                urls[f"http://[{address}]:{port}" if address.version == 6 else f"http://{address}:{port}"] = interface
    return urls

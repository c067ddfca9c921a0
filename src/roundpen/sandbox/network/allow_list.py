"""Which hosts a sandbox may reach."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from roundpen.core.addresses import is_public
from roundpen.core.errors import SetupError

Address = IPv4Address | IPv6Address
Block = IPv4Network | IPv6Network

MAX_NAME = 253
# The last label starts with a letter, or resolvers would read "0x7f.1" and its like as addresses.
_NAME = re.compile(r"([a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}")


class AllowList:
    """Names, `*.suffix` patterns, addresses and CIDR blocks. A name stands only for its public addresses."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._suffixes: tuple[str, ...] = ()
        self._blocks: list[Block] = []
        for entry in entries:
            self._add(entry)

    def lists(self, host: str) -> bool:
        """Whether a host is worth resolving. Looking up any other name would be a way to send data out."""
        if address := as_address(host):
            return any(_covers(block, address) for block in self._blocks)
        name = as_name(host)
        return name is not None and (name in self._names or name.endswith(self._suffixes))

    def admits(self, host: str, address: Address) -> bool:
        """Whether a listed host may be reached at an address that it resolved to."""
        is_localhost = as_name(host) == "localhost" and address.is_loopback
        return is_public(address) or is_localhost or self.lists(str(address))

    def _add(self, entry: object) -> None:
        text = entry.strip() if isinstance(entry, str) else ""
        if text in ("none", "open", "*"):
            advice = "network='none'" if text == "none" else "network='open'"
            raise SetupError(f"network cannot allow {entry!r} as a host. Pass {advice} instead of a list.")
        if name := as_name(text):
            self._names.add(name)
            return
        if text.startswith("*.") and (name := as_name(text[2:])):
            self._suffixes += (f".{name}",)
            return
        try:
            block = ip_network(as_address(text) or text, strict=False)
        except ValueError:
            raise SetupError(
                f"network cannot allow {entry!r}. Give one host name, *.domain, address or CIDR block "
                "in each entry, with no scheme, port or path."
            ) from None
        self._blocks.append(block)


def as_name(host: str) -> str | None:
    """A host's name in the one spelling that is compared and resolved, or None if it is no name."""
    if len(host) > MAX_NAME + 1:
        return None
    try:
        name = host.encode("idna").decode().lower().removesuffix(".")
    except UnicodeError:
        return None
    return name if _NAME.fullmatch(name) else None


def as_address(host: str) -> Address | None:
    try:
        address = ip_address(host[1:-1] if host.startswith("[") and host.endswith("]") else host)
    except ValueError:
        return None
    if isinstance(address, IPv6Address):
        return None if address.scope_id else address.ipv4_mapped or address
    return address


def _covers(block: Block, address: Address) -> bool:
    """A private address takes a block that is private itself: 0.0.0.0/0 is the internet and no more."""
    is_private = block.prefixlen >= 7 and not (is_public(block[0]) or is_public(block[-1]))
    return address in block and (is_private or is_public(address))

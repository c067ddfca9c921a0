"""Which IP addresses belong to the open internet."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

# What `is_global` lets through, in some versions of Python or in all.
_NOT_PUBLIC = tuple(
    ip_network(block)
    for block in (
        "192.0.0.0/24",  # protocol assignments
        "192.88.99.0/24",  # 6to4 relays
        "168.63.129.16/32",  # Azure's host agent, which answers inside each of its machines
        "2001::/23",  # protocol assignments, Teredo among them
        "2002::/16",  # 6to4: a tunnel to any IPv4 address
        "3fff::/20",  # documentation
    )
)
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_ISATAP = (b"\x00\x00\x5e\xfe", b"\x02\x00\x5e\xfe")


def is_public(ip: str | IPv4Address | IPv6Address) -> bool:
    """Whether `ip` is one host on the internet, not this machine, its network or its cloud's services.

    An IPv6 address that stands for an IPv4 address is judged as that. Text that is no address is not public.
    """
    try:
        address = ip_address(ip)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        embedded = IPv4Address(address.packed[12:])
        if address.ipv4_mapped is not None or address in _NAT64:
            return is_public(embedded)
        if address not in _GLOBAL_UNICAST or (address.packed[8:12] in _ISATAP and not is_public(embedded)):
            return False
    return address.is_global and not address.is_multicast and not any(address in b for b in _NOT_PUBLIC)

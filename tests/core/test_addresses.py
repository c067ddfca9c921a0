"""Addresses are only classified here. Nothing connects to them."""

import pytest

from roundpen.core.addresses import is_public

PUBLIC = "8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::8.8.8.8"
IPV4 = "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 192.0.0.100 198.18.0.1"
GROUPS = "224.0.0.1 255.255.255.255 ff02::1 ff0e::1"
IPV6 = ":: ::1 fe80::1 fe80::1%eth0 fd00::1 fec0::1 2001:db8::1"
EMBEDDED = """::ffff:127.0.0.1 ::ffff:100.64.0.1 ::127.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1
2002:7f00:1:: 2001:0:808:808::80ff:fffe 2606:4700::5efe:10.0.0.1"""
NO_ADDRESS = "localhost 0x7f.1 2130706433 127.1"


@pytest.mark.parametrize("ip", PUBLIC.split())
def test_a_host_on_the_internet_is_public(ip):
    assert is_public(ip)


@pytest.mark.parametrize("ip", f"{IPV4} {GROUPS} {IPV6} {EMBEDDED} {NO_ADDRESS}".split())
def test_nothing_else_is(ip):
    assert not is_public(ip)

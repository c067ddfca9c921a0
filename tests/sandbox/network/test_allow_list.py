"""The rules of an allow-list. Nothing here opens a socket."""

from ipaddress import ip_address

import pytest

from roundpen import LocalCodeExecToolProvider, SetupError
from roundpen.sandbox.network.allow_list import AllowList
from roundpen.sandbox.refusals import MAX_REPORTED, Refusal, Refusals

PUBLIC = "93.184.216.34"


@pytest.mark.parametrize(
    ("entry", "listed", "unlisted"),
    [
        ("a.test", ["a.test", "A.Test."], ["b.a.test", "aa.test", "a.test.b.test", "test", "", "a.test\0"]),
        (" A.Test.\r\n", ["a.test"], []),
        ("*.a.test", ["b.a.test", "c.b.a.test"], ["a.test", "ba.test", ".a.test", "*.a.test", "b/.a.test"]),
        ("bücher.test", ["xn--bcher-kva.test", "BÜCHER.test"], ["bucher.test"]),
        ("127.0.0.1", ["127.0.0.1", "::ffff:127.0.0.1"], ["127.1", "2130706433", "0x7f.0.0.1", "localhost"]),
        ("10.1.2.3/16", ["10.1.255.255"], ["10.2.0.0"]),
        ("[::1]", ["::1", "0::1"], ["::2", "127.0.0.1", "::1%lo"]),
        ("fc00::/7", ["fd00::1"], ["fe80::1"]),
        ("0.0.0.0/0", [PUBLIC], ["127.0.0.1", "10.0.0.1", "0.0.0.0", "a.test"]),
        ("::/0", ["2606:2800::1"], ["::1", "fd00::1", "::ffff:10.0.0.1"]),
        ("192.0.0.0/8", ["192.1.0.1"], ["192.168.0.1"]),
    ],
)
def test_an_entry_lists_its_hosts_and_no_others(entry, listed, unlisted):
    assert [host for host in listed + unlisted if AllowList([entry]).lists(host)] == listed


@pytest.mark.parametrize(
    ("entries", "admitted"),
    [
        (["a.test"], [PUBLIC]),
        (["a.test", "0.0.0.0/0"], [PUBLIC]),
        (["a.test", "10.0.0.0/8"], [PUBLIC, "10.0.0.1"]),
        (["a.test", "localhost"], [PUBLIC]),
        (["localhost"], [PUBLIC, "127.0.0.1", "::1"]),
    ],
)
def test_a_name_reaches_a_private_address_only_if_that_is_listed(entries, admitted):
    addresses = [PUBLIC, "10.0.0.1", "127.0.0.1", "::1", "100.64.0.1", "0.0.0.0"]
    assert [each for each in addresses if AllowList(entries).admits(entries[0], ip_address(each))] == admitted


@pytest.mark.parametrize(
    "entry",
    ["", "https://a.test", "a.test:443", "a.test/x", "a.test,b.test", "a b", "a.*.test", "*a.test", "*.",
     "10.0.0.0/33", "10.0.0.256", "*.0.0.1", "a..test", "a." * 200 + "test", 443, None],
)  # fmt: skip
def test_a_malformed_entry_is_refused_by_name(entry):
    with pytest.raises(SetupError, match="no scheme, port or path") as error:
        LocalCodeExecToolProvider(network=["fine.test", entry])
    assert repr(entry) in str(error.value)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (["*"], "network='open'"),
        (["none"], "network='none'"),
        ("a.test", "list of hosts"),
        (True, "list of hosts"),
    ],
)
def test_a_setting_that_was_meant_otherwise_gets_advice(network, message):
    with pytest.raises(SetupError, match=message):
        LocalCodeExecToolProvider(network=network)


def test_endless_refusals_stop_being_recorded_and_still_reach_the_model():
    refusals, heard = Refusals(), []
    refusals.listener = heard.append
    for port in range(2 * MAX_REPORTED):
        refusals.add(Refusal("a.test", port, "no"))
    assert len(heard) == MAX_REPORTED
    assert heard[-1].reason == "no; later refusals are not recorded"
    assert [refusal.port for refusal in refusals.since(refusals.count - 1)] == [2 * MAX_REPORTED - 1]
    assert refusals.since(refusals.count) == []

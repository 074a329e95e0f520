"""Policy decisions with a stub resolver. These tests open no connection."""

import pytest

from evalfleet.network.hosts import Host, parse_host
from evalfleet.network.mirrors import read_mirror_variables
from evalfleet.network.policy import NetworkPolicy
from tests.support.cli import write_files

PUBLIC, LOCAL = "93.184.215.14", "93.184.215.99"
INTERNAL = (
    "127.0.0.1 127.8.9.1 0.0.0.0 ::1 :: ::ffff:127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 100.64.0.1 169.254.169.254 "
    "fe80::1 fd00:ec2::254 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:7f00:1:: 224.0.0.1 255.255.255.255 198.18.0.1"
).split()


def make_policy(addresses, *allowed_hosts, **options):
    return NetworkPolicy(
        [parse_host(host) for host in allowed_hosts],
        resolver=lambda name: addresses,
        local_addresses={LOCAL},
        **options,
    )


@pytest.mark.parametrize("address", [*INTERNAL, LOCAL])
def test_the_public_internet_never_includes_an_internal_address(address):
    assert not make_policy([address], allow_public=True).check_host(Host("example.com", 443)).allowed
    assert not make_policy([address], "*.example.com").check_host(Host("a.example.com", 443)).allowed


def test_only_the_public_addresses_of_a_name_are_used():
    assert make_policy(["127.0.0.1", PUBLIC], allow_public=True).check_host(Host("example.com", 443)).addresses == [
        PUBLIC
    ]


def test_a_denied_host_is_not_resolved():
    policy = NetworkPolicy([Host("example.com")], resolver=lambda name: pytest.fail(name))
    assert not policy.check_host(Host("secret.example.net", 443)).allowed


@pytest.mark.parametrize(
    ("grant", "host", "address", "allowed"),
    [
        ("example.com", "example.com:8443", PUBLIC, True),
        ("https://Example.COM./v1", "example.com:443", PUBLIC, True),
        ("https://example.com/v1", "example.com:22", PUBLIC, False),
        ("example.com", "a.example.com:443", PUBLIC, False),
        ("*.example.com", "a.b.example.com:443", PUBLIC, True),
        ("*.example.com", "badexample.com:443", PUBLIC, False),
        ("gateway.corp", "gateway.corp:443", "10.0.0.1", True),
        ("gateway.corp", "gateway.corp:80", "169.254.169.254", False),
        ("localhost:11434", "127.0.0.1:11434", "127.0.0.1", True),
        ("localhost:11434", "127.0.0.1:6379", "127.0.0.1", False),
        ("localhost", "localhost:6379", "127.0.0.1", False),
    ],
)
def test_a_grant_allows_only_matching_hosts_ports_and_zones(grant, host, address, allowed):
    assert make_policy([address], grant).check_host(parse_host(host)).allowed == allowed


def test_a_registry_may_resolve_to_a_private_address_only_if_allowed():
    setup_policy = make_policy(["10.0.0.1"], allow_public=True, allow_private_registries=True)
    assert setup_policy.check_host(Host("pypi.org", 443)).allowed
    assert not setup_policy.check_host(Host("pypi.org", 6379)).allowed
    assert not setup_policy.check_host(Host("db.corp", 443)).allowed
    assert not make_policy(["10.0.0.1"], allow_public=True).check_host(Host("pypi.org", 443)).allowed


@pytest.mark.parametrize("text", ["", "*", "a b", "a..b", "a.*.b", "example.com:http", "example.com:99999", "a,b"])
def test_parse_host_rejects_invalid_text(text):
    with pytest.raises(ValueError, match="is not a host"):
        parse_host(text)


def test_mirror_variables_are_read_from_config_files_without_tokens(tmp_path, monkeypatch):
    files = {
        ".npmrc": "registry = https://npm.corp/\r\n//npm.corp/:_authToken=publishing-token\r\n",
        ".config/pip/pip.conf": "[global]\nindex-url = https://pip.corp/%20\nextra-index-url = file:///wheels",
    }
    monkeypatch.setattr("os.environ", {"HOME": str(write_files(tmp_path, files)), "GOPROXY": "https://go.corp,direct"})
    variables = read_mirror_variables()
    assert variables["npm_config_registry"] == "https://npm.corp/"
    assert (variables["PIP_INDEX_URL"], variables["GOPROXY"]) == ("https://pip.corp/%20", "https://go.corp,direct")
    assert "PIP_EXTRA_INDEX_URL" not in variables and "publishing-token" not in str(variables)

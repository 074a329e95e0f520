from evalfleet.network.trust import find_trust_paths
from tests.support.cli import write_files


def test_the_system_bundle_is_the_default_only_if_an_authority_was_added(tmp_path, monkeypatch):
    write_files(tmp_path, {"bundle.pem": "", "own.pem": ""})
    (added := tmp_path / "added").mkdir()
    stores = {str(added): str(tmp_path / "bundle.pem")}
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    assert "SSL_CERT_FILE" not in find_trust_paths(stores)
    (added / "proxy.crt").touch()
    assert find_trust_paths(stores)["SSL_CERT_FILE"] == tmp_path / "bundle.pem"
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "own.pem"))
    assert find_trust_paths(stores)["SSL_CERT_FILE"] == tmp_path / "own.pem"

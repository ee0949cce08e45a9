import socket

import environment
import pytest

environment.clean()  # Before any library reads it on import.
pytest.register_assert_rewrite("support", "manual", "serve.managed")
pytest_plugins = ["servers", "destinations", "layouts", "big", "registries"]


@pytest.fixture(scope="session")
def deaf_url():
    """An address that refuses every connection, and that nothing else can take."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{deaf.getsockname()[1]}"


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, tmp_path_factory, deaf_url):
    """No test sees the user's credentials or caches, or reaches a metadata service or, unmarked, the Hub."""
    home = tmp_path_factory.mktemp("home")
    if not request.node.get_closest_marker("network"):
        for name in environment.network_settings():
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", deaf_url)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("AZURE_POD_IDENTITY_AUTHORITY_HOST", deaf_url)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    # By default a load leaves blocks out of the cache if the disk stalls for a second, as a busy one may.
    monkeypatch.setenv("_WEIGHTLIFT_DISK_WAIT", "60s")
    return home

import os
import socket

import pytest

pytest.register_assert_rewrite("support", "manual", "serve.managed")
pytest_plugins = ["servers", "destinations", "layouts", "big", "registries"]

CLOUD_PREFIXES = (
    *("AWS_", "AZURE_", "IDENTITY_", "MSI_", "RUNAI_", "WEIGHTLIFT_"),
    *("GOOGLE_", "GCE_", "CLOUDSDK_", "CLOUD_STORAGE_", "STORAGE_EMULATOR_"),
    *("DOCKER_", "REGISTRY_", "XDG_RUNTIME_DIR"),
)


@pytest.fixture(scope="session")
def deaf_url():
    """An address that refuses every connection, and that nothing else can take."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{deaf.getsockname()[1]}"


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory, deaf_url):
    """No test sees the user's credentials or caches, or reaches a metadata service."""
    home = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if name.startswith(CLOUD_PREFIXES) or name in ("HF_TOKEN", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("AZURE_POD_IDENTITY_AUTHORITY_HOST", deaf_url)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    # By default a load leaves blocks out of the cache if the disk stalls for a second, as a busy one may.
    monkeypatch.setenv("_WEIGHTLIFT_DISK_WAIT", "60s")
    return home

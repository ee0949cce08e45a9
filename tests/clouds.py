"""Azurite and the GCS emulator, filled through their makers' clients."""

import base64
import contextlib
import os
import socket
import subprocess

from servers import free_port, program
from support import eventually


@contextlib.contextmanager
def _listening(*words, **variables):
    """The port is the command's last argument."""

    def accepts():
        assert process.poll() is None
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    port = free_port()
    with subprocess.Popen([*words, str(port)], env=os.environ | variables) as process:
        try:
            eventually(accepts)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@contextlib.contextmanager
def gcs(monkeypatch, folder, bucket):
    """Puts the folder's files at gs://BUCKET/FOLDER."""
    from google.auth.credentials import AnonymousCredentials
    from google.cloud.storage import Client

    emulator = program("gcp-storage-emulator", "PyPI's gcp-storage-emulator")
    with _listening(
        emulator, "start", "--in-memory", f"--default-bucket={bucket}", "--host=127.0.0.1", "--port"
    ) as url:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
        client = Client("test", AnonymousCredentials())
        for path in folder.iterdir():
            client.bucket(bucket).blob(f"{folder.name}/{path.name}").upload_from_string(path.read_bytes())
        yield


@contextlib.contextmanager
def azure(monkeypatch, folder, account, container):
    """Puts the folder's files at az://CONTAINER@ACCOUNT/FOLDER, and yields a SAS for them."""
    from azure.storage.blob import ContainerClient, generate_container_sas

    key = base64.b64encode(b"a test key").decode()
    flags = "--disableTelemetry --inMemoryPersistence --silent --skipApiVersionCheck --blobHost 127.0.0.1 --blobPort"
    with _listening(
        program("azurite-blob", "npm's azurite"), *flags.split(), AZURITE_ACCOUNTS=f"{account}:{key}"
    ) as url:
        client = ContainerClient(f"{url}/{account}", container, {"account_name": account, "account_key": key})
        client.create_container()
        for path in folder.iterdir():
            client.upload_blob(f"{folder.name}/{path.name}", path.read_bytes())
        for name, value in {
            "ACCOUNT_NAME": account,
            "ACCOUNT_KEY": key,
            "SERVICE_ENDPOINT": f"{url}/{account}",
        }.items():
            monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
        yield generate_container_sas(account, container, account_key=key, permission="rl", expiry="2999-01-01")

"""What the tests take from the caller's environment. Every other variable is dropped, so that none changes a result."""

import os
import re

# For cargo and pip, which need the caller's home and settings.
ORIGINAL = dict(os.environ)

_THE_MACHINE = (
    r"PATH|HOME|USER|LOGNAME|LANG|TMPDIR|LD_LIBRARY_PATH|VIRTUAL_ENV|PYTHON(PATH|HOME|SAFEPATH)?"
    r"|CUDA_VISIBLE_DEVICES|OMP_\w+|PYTEST_\w+|WEIGHTLIFT_TEST_\w+"
)
# Only tests that are marked `network` see these.
_THE_WAY_OUT = r"(?i:\w+_proxy)|SSL_CERT_\w+|(REQUESTS|CURL)_CA_BUNDLE|HF_ENDPOINT|HF_HUB_(\w+_TIMEOUT|DISABLE_XET)"


def clean():
    for name in ORIGINAL:
        if not re.fullmatch(f"{_THE_MACHINE}|{_THE_WAY_OUT}", name):
            del os.environ[name]


def network_settings():
    return [name for name in os.environ if re.fullmatch(_THE_WAY_OUT, name)]

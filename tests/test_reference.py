"""docs/reference.md, and the other tables of names in the manual, against the code."""

import re

import interface
from manual import PAGES, ROOT

from weightlift._options import Options


def source(*patterns):
    paths = (path for pattern in patterns for path in ROOT.glob(pattern))
    return "\n".join(path.read_text().partition("#[cfg(test)]\nmod tests")[0] for path in paths)


def listed(heading, column=0, page="reference.md"):
    """The names in one column of the first table after a heading, or of the table that starts so."""
    rows = re.search(r"^\|---.*\n((?:\|.*\n)+)", (ROOT / "docs" / page).read_text().partition(heading)[2], re.MULTILINE)
    return {name for row in rows[1].splitlines() for name in re.findall(r"`([\w-]+)`", row.split("|")[column + 1])}


CODE = source("crates/*/src/**/*.rs", "python/**/*.py")


def test_options():
    assert listed("## Options") == Options.__optional_keys__


def test_flags():
    flags = next(flags for usage, flags in interface.commands("load"))
    assert listed("## Options", 1) == {re.search(r"--[\w-]+", flag)[0] for flag in flags} - {
        "--help",
        "--json",
        "--verbose",
    }


def test_own_variables():
    assert listed("## Options", 2) | listed("## Other variables") == set(
        re.findall(r"\bWEIGHTLIFT_[A-Z_]*[A-Z]\b", CODE)
    )


def test_every_variable_that_the_library_reads_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    read = re.findall(r"^    ([A-Z_0-9]+),$", source("crates/weightlift/src/base/env.rs"), re.MULTILINE)
    assert read and [name for name in read if not re.search(rf"`\$?{name}\b", manual)] == []


def test_error_codes():
    in_rust = re.findall(r'^    \w+ = "(\w+)",$', source("crates/weightlift/src/base/error.rs"), re.MULTILINE)
    assert listed("## Error codes") == {*in_rust, *re.findall(r'make_error\(\s*"(\w+)"', CODE)}


def test_warning_codes():
    raised = re.findall(r'(?:Warning::\w+\(\s*|warn\(\[\(|=> (?="cache_))"(\w+)"', CODE)
    assert listed("## Warning codes") == set(raised)


def test_metrics():
    served = re.findall(r'out\.\w+\(\s*"(\w+)"', source("crates/weightlift-serve/src/http/metrics.rs"))
    tables = ("## Metrics", "| Server metric")
    assert {name for table in tables for name in listed(table, page="monitoring.md")} == set(served)


def test_config_keys():
    for heading, file in (("| `[server]`", "mod"), ("| `[models.NAME]`", "models")):
        keys = re.findall(r'^    "(\w+)",$', source(f"crates/weightlift-serve/src/config/{file}.rs"), re.MULTILINE)
        assert listed(heading, page="serve.md") == set(keys)

"""The library's hints name options as Python does. The command and the manager must reword each for their users."""

import re

import torch
from manual import ROOT
from safetensors.torch import save_file
from support import command

from weightlift._options import Options, SaveOptions

LIBRARY, COMMAND, MANAGER = (ROOT / "crates" / f"weightlift{name}" / "src" for name in ("", "-cli", "-serve"))
OPTIONS = {*Options.__optional_keys__, *SaveOptions.__optional_keys__, "stream", "dims", "strict"}
# The library's code that only Python's own calls can reach.
NOT_IN_THE_COMMAND = r"tests|fuzz|api/save/mod|api/checkpoint/choose|request/shard"
# The library's code that only other commands, or a load to a GPU by Python's own calls, can reach.
NOT_SERVED = (
    r"doctor|tests|fuzz|cuda/|report/|request/(cut|shard)|api/checkpoint/choose|pull/(ownership|target)|trainers"
    r"|^publish/|api/(save|convert)/|/write|oci/upload"
)
# This is shown only in the list of a checkpoint's files.
NOT_A_HINT = "an extra, which `extras` would load"
# These are another program's flags, and the end of a bucket's name.
FOREIGN_FLAGS = {"--gzip-local", "--gzip-local-all", "--revision", "--sparse", "--model-loader-extra-config", "--x-s3"}


def literals(path):
    code = re.sub(r"(?m)^\s*//.*$", "", path.read_text().partition("#[cfg(test)]\nmod tests")[0])
    code = re.sub(r"b?'(\\.|[^'\\])'", "", code)
    return [re.sub(r"\\\n\s*", "", text) for text in re.findall(r'"((?:[^"\\]|\\.)*)"', code, re.DOTALL)]


def reworded_texts(crate, unreachable):
    """The library's string literals, after the crate's `REWORDINGS`. Each of those must apply to one at least."""
    table = (crate / "hints.rs").read_text().partition("const REWORDINGS")[2].partition("];")[0]
    rewordings = dict(re.findall(r'\(\s*"(.*?)",\s*"(.*?)",?\s*\)', table))
    paths = (path for path in LIBRARY.rglob("*.rs") if not re.search(unreachable, str(path.relative_to(LIBRARY))))
    texts = {text for path in paths for text in literals(path)}
    assert len(texts) > 500 and rewordings
    for phrase, reworded in rewordings.items():
        assert any(phrase in text for text in texts), f"the library no longer says: {phrase}"
        texts = {text.replace(phrase, reworded) for text in texts}
    return sorted(texts)


def options_in(text):
    return set(re.findall(r"`(\w+)[`=]", text)) & OPTIONS


def test_every_option_that_the_library_names_is_a_flag_of_the_command_or_is_reworded():
    table = (COMMAND / "hints.rs").read_text().partition("const OPTIONS")[2].partition("];")[0]
    flags = set(re.findall(r'"(\w+)"', table))
    texts = reworded_texts(COMMAND, NOT_IN_THE_COMMAND)
    assert [text for text in texts if options_in(text) - flags] == []
    assert flags <= set().union(*map(options_in, texts))


def test_every_option_that_the_library_names_is_a_key_of_the_manager_or_is_reworded():
    config = (MANAGER / "config/mod.rs").read_text() + (MANAGER / "config/models.rs").read_text()
    keys = set(re.findall(r'(?m)^    "(\w+)",$', config))
    without_config = set(re.findall(r'\("(\w+)", (?:Some|None)', (MANAGER / "hints.rs").read_text()))
    for text in reworded_texts(MANAGER, NOT_SERVED):
        if text != NOT_A_HINT:
            assert options_in(text) <= keys & without_config, text
        # A whole command can be run by anyone, with its flags.
        flags = re.findall(r"(?<![\w-])--[a-z][a-z0-9-]+", re.sub("`weightlift [^`]*`", "", text))
        assert set(flags) <= FOREIGN_FLAGS or " " not in text, text


def test_the_command_keeps_a_tensor_with_the_name_of_an_option_in_its_warning(tmp_path):
    (tmp_path / "model").mkdir()
    save_file({"format": torch.tensor([1e30])}, tmp_path / "model/model.safetensors")
    done = command("push", tmp_path / "model", tmp_path / "half", "--dtype", "f16")
    assert done.returncode == 0 and "warning[overflow]: values in `format`," in done.stderr, done.stderr

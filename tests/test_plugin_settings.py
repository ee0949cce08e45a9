"""Which of the engines' `--model-loader-extra-config` reaches a draft, a tokenizer or an adapter."""

import json
import re

import pytest
from manual import ROOT

from weightlift._plugin import settings
from weightlift._plugin.settings import FOLDERS, Origin, Settings

OPTIONS = {"revision": "v1", "subfolder": "large", "timeout": 5, "storage_options": {"token": "hush"}}


def serving(model, other):
    folders = {"/model": Origin(model, model, None), "/other": Origin(other, other, "v2")}
    return Settings.read(json.dumps({**OPTIONS, FOLDERS: folders}), None)


@pytest.mark.parametrize(
    ("model", "other", "is_shared"),
    [
        ("https://a.example/model", "https://a.example:443/draft", True),
        ("https://a.example/model", "https://b.example/draft", False),
        ("https://a.example/model", "http://a.example/draft", False),
        ("org/model", "hf://org/draft", True),
        ("org/model", "https://a.example/draft", False),
        ("s3://one/model", "s3a://two/draft", True),
        ("gs://one/model", "gcs://two/draft", True),
        ("az://one/model", "az://two/draft", True),
        ("az://one@first/model", "az://one@second/draft", False),
        ("oci://a.example/model", "oci://b.example/draft", False),
        ("/models/llama", "s3://two/draft", True),
    ],
)
def test_another_source_gets_storage_options_only_in_the_models_store_and_no_choice_of_files(model, other, is_shared):
    found = serving(model, other)
    expected = {"timeout": 5} | ({"storage_options": {"token": "hush"}} if is_shared else {})
    assert found.source_of("/other") == (other, expected)
    assert found.for_folder(found.folders["/other"]).options == expected
    assert found.source_of("/model") == (model, OPTIONS)
    assert found.for_folder(found.folders["/model"]).options == OPTIONS


def test_the_runpod_worker_passes_on_each_of_the_plugins_own_options():
    code = (ROOT / "crates/weightlift-serve/src/compat/runpod/model.rs").read_text()
    passed = set(re.findall(r"\w+", re.search(r'PLUGIN_OPTIONS: &str = "([^"]*)"', code)[1]))
    assert settings._PLUGIN_OPTIONS - {"source"} <= passed <= settings._PLUGIN_OPTIONS | settings._OPEN_OPTIONS

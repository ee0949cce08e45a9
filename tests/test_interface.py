"""The public interfaces, which only ever grow. `--snapshot-update` records an addition."""

import json
import subprocess
import sys
from unittest.mock import MagicMock

import environment
import interface
from manual import ROOT
from servers import save_model
from support import command

import weightlift


def test_rust(snapshot):
    words = ["cargo", "doc", "--quiet", "--locked", "--no-deps", "--no-default-features", "--package", "weightlift"]
    subprocess.run(words, cwd=ROOT, env=environment.ORIGINAL | {"RUSTDOCFLAGS": "--deny warnings"}, check=True)
    pages = ROOT / environment.ORIGINAL.get("CARGO_TARGET_DIR", "target") / "doc/weightlift"
    assert "\n".join(interface.rust(pages)) == snapshot


def test_python(snapshot, monkeypatch, tmp_path):
    # It is installed only with the engines.
    stand_in = MagicMock(AutoModelForCausalLM="AutoModelForCausalLM", AutoTokenizer="AutoTokenizer")
    monkeypatch.setitem(sys.modules, "transformers", stand_in)
    modules = [weightlift, weightlift.distributed, weightlift.transformers]
    del sys.modules["weightlift.transformers"], weightlift.transformers
    values = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    name, *_ = save_model(tmp_path)
    values["checkpoint[name]"] = type(weightlift.open(tmp_path)[name])
    assert "\n".join(line for name, value in values.items() for line in interface.python(name, value)) == snapshot
    public = {path.stem for path in (ROOT / "python/weightlift").glob("[!_]*") if path.name != "py.typed"}
    assert public == {"distributed", "transformers"}


def test_flags(snapshot):
    assert "\n".join("\n    ".join([usage, *flags]) for usage, flags in interface.commands()) == snapshot


def test_json(snapshot, tmp_path, files):
    save_model(model := tmp_path / "model")
    (model / "config.json").write_text("{}")
    cache = ["--cache-dir", tmp_path / "cache"]
    runs = {
        "load": [model],
        "inspect": [model],
        "pull": [model, tmp_path / "copy"],
        "check": [tmp_path / "copy"],
        "cache fill": [f"{files.url}/model", *cache],
        "cache list": cache,
        "cache prune": [*cache, "--all"],
        "doctor": [],
        "load absent": [],
    }
    printed = {name: command(*name.split(), *words, "--json", cwd=tmp_path).stdout for name, words in runs.items()}
    lines = (
        f"{name} {field}" for name, text in printed.items() for field in sorted(interface.fields(json.loads(text)))
    )
    assert "\n".join(lines) == snapshot


def test_completions_know_the_commands_and_their_flags():
    script = command("completions", "bash", check=True).stdout
    ask = (
        'COMP_WORDS=(weightlift load --veri); COMP_CWORD=2; _weightlift weightlift --veri load; echo "${COMPREPLY[@]}"'
    )
    assert subprocess.check_output(["bash"], input=script + ask, text=True) == "--verify\n"
    for shell in ("zsh", "fish"):
        assert "memory-limit" in command("completions", shell, check=True).stdout

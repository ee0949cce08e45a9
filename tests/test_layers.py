"""The source has the layers that docs/architecture.md draws, and no modules that depend on each other."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LIBRARY, MANAGER = (ROOT / "crates" / name / "src" for name in ("weightlift", "weightlift-serve"))
PAGE = (ROOT / "docs/architecture.md").read_text()


def paths_in(text):
    """Every path that starts with `crate::` or `super::`, with `a::{b, c}` expanded to `a::b` and `a::c`."""
    code = re.sub(r"(?m)//.*$", "", text.partition("#[cfg(test)]\nmod tests {")[0])
    for prefix, braced in re.findall(r"\b((?:crate|super)(?:::\w+)*)(?:::\{([^}]*)\})?", code):
        for name in braced.split(",") if braced else [""]:
            yield [*prefix.split("::"), *name.strip().split(" ")[0].split("::")]


def dependencies(crate, *group):
    """For each module directly inside `group`, the others there that it names."""
    folder, depth = crate.joinpath(*group), len(group)
    modules = {path.stem for path in folder.iterdir()} - {"lib", "mod", "fuzz", "tests"}
    found = defaultdict(set)
    for file in folder.rglob("*.rs"):
        own = [part for part in file.relative_to(crate).with_suffix("").parts if part != "mod"]
        if len(own) <= depth or own[depth] not in modules or "tests" in own:
            continue
        for path in paths_in(file.read_text()):
            ups = path.count("super")
            full = own[:-ups] + path[ups:] if ups else path[1:]
            if tuple(full[:depth]) == group and len(full) > depth and full[depth] in modules:
                found[own[depth]].add(full[depth])
    return {module: found[module] - {module} for module in modules}


def layers_on_the_page():
    """From the lowest up."""
    return re.findall(r"(?m)^\| \d \| `(\w+)` ", PAGE)[::-1]


def test_the_page_names_the_librarys_folders():
    assert sorted(layers_on_the_page()) == sorted(path.name for path in LIBRARY.iterdir() if path.is_dir())


def test_each_layer_uses_only_those_below_it():
    layers, used = layers_on_the_page(), dependencies(LIBRARY)
    assert used["api"] >= {"load", "base"}
    assert [(layer, other) for at, layer in enumerate(layers) for other in used[layer] - set(layers[:at])] == []


def test_no_module_of_the_library_reaches_another_through_the_crates_root():
    layers = set(layers_on_the_page())
    through_root = [
        f"{file.relative_to(LIBRARY)}: {'::'.join(path)}"
        for file in LIBRARY.glob("*/**/*.rs")
        for path in paths_in(file.read_text())
        if path[0] == "crate" and path[1] not in {*layers, "", "seeded"}
    ]
    assert through_root == []


@pytest.mark.parametrize("layer", layers_on_the_page())
def test_the_modules_of_a_layer_have_no_cycle(layer):
    graphlib.TopologicalSorter(dependencies(LIBRARY, layer)).prepare()


@pytest.mark.parametrize("folder", sorted(str(path.parent.relative_to(MANAGER)) for path in MANAGER.rglob("mod.rs")))
def test_the_files_in_a_folder_of_the_manager_have_no_cycle(folder):
    graphlib.TopologicalSorter(dependencies(MANAGER, *folder.split("/"))).prepare()


def test_the_managers_modules_have_no_cycle_and_are_all_on_the_page():
    used = dependencies(MANAGER)
    assert "process" in used["run"]
    graphlib.TopologicalSorter(used).prepare()
    assert [module for module in used if f"`{module}`" not in PAGE.partition("## The model manager")[2]] == []

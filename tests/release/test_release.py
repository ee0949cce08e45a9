"""What scripts/package built, and the README's ways to install and to try the product."""

import json
import subprocess
import sys

import environment
import manual
import pytest
from manual import ROOT
from servers import save_model

pytestmark = [pytest.mark.timeout(1800), pytest.mark.network]
# Tests run with a home of their own, in which cargo has no toolchain. One build folder spares several builds.
BUILDING = {"CARGO_TARGET_DIR": str(ROOT / "target"), **environment.ORIGINAL}
BUILDING.pop("VIRTUAL_ENV", None)


@pytest.fixture
def fresh(tmp_path):
    """The programs of an empty virtual environment."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    return tmp_path / "env/bin"


def assert_works(programs, source, count, framework=None):
    assert json.loads(subprocess.check_output([programs / "weightlift", "load", source, "--json"]))["tensors"] == count
    if framework:
        code = f"import weightlift; print(len(weightlift.load({str(source)!r}, framework={framework!r})))"
        assert int(subprocess.check_output([programs / "python", "-I", "-c", code])) == count


@pytest.mark.parametrize("pattern", ["*-cp310-abi3-*manylinux_2_17_*.whl", "*.tar.gz"])
def test_a_package_installs_and_loads_from_a_store(pattern, fresh, tmp_path, files):
    (package,) = (ROOT / "dist").glob(pattern)
    # In the shared folder, cargo would take the checkout's build for the sdist's, whose files have an old date.
    alone = BUILDING | {"CARGO_TARGET_DIR": str(tmp_path / "target")}
    subprocess.run([fresh / "pip", "install", "--quiet", "--no-cache-dir", package], env=alone, check=True)
    count = len(save_model(tmp_path / "model"))
    assert_works(fresh, f"{files.url}/model", count, "numpy")


@manual.each("release")
def test_an_example_runs(example, fresh, tmp_path):
    if example.text == "scripts/test":
        pytest.skip("it is what runs the other tests")
    count = len(save_model(tmp_path / "model"))
    small = f"scripts/bench --gib 0.1 --runs 1 --dir {tmp_path}"
    places = {"pip install": f"{fresh}/pip install", "scripts/bench": small, "docs/chart.svg": tmp_path / "chart.svg"}
    printed = example.at(places).run(cwd=ROOT, env=BUILDING | {"CARGO_INSTALL_ROOT": str(fresh.parent)})
    if " install " in example.text:
        assert_works(fresh, tmp_path / "model", count, "torch" if "[torch]" in example.text else None)
    else:
        assert ("loaded and verified 272 tensors" if " load " in example.text else "| weightlift |") in printed
        assert "| failed |" not in printed

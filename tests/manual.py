"""The examples in the README and in docs/, each with the kind of test that runs it."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import weightlift

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# The first that matches decides.
KINDS = {
    "release": r"^(pip|cargo) install |^scripts/",
    "deploy": r"^(docker|helm) ",
    "values": r"^# values\.yaml",
    "vllm": r"^vllm ",
    "sglang": r"^sglang ",
    "transformers": r"weightlift\.transformers",
    "libraries": r"\bfrom diffusers ",
    "serve": r"^(\w+=\S+ )*weightlift (serve|ovms|runpod)\b",
    "operate": r"\bweightlift (ps|logs|start|stop|reload|chat)\b",
    "request": r"^curl ",
    "config": r"^\[",
    "cuda": r"cuda:",
    "plain": r"",
}


@dataclass(frozen=True)
class Example:
    """A block of Python, TOML or the chart's values, or one command with the `export` lines before it."""

    language: str
    text: str
    exports: str = ""

    def at(self, places):
        """With a test's own paths and addresses for the page's."""
        pattern = "|".join(rf"(?<![\w/:]){re.escape(place)}" for place in places)
        moved = (re.sub(pattern, lambda found: str(places[found[0]]), text) for text in (self.text, self.exports))
        return Example(self.language, *moved)

    def shell(self):
        """The words that run it in this environment, where the command takes the shell's place."""
        command = re.sub(r"^((?:\w+=\S+ )*)", r"\1exec ", self.text)
        return ["bash", "-ec", f'PATH="{Path(sys.executable).parent}:$PATH"\n{self.exports}{command}']

    def run(self, names=(), **options):
        """Returns the names that Python code leaves, or what a command prints."""
        if self.language == "python":
            exec(self.text, names := {"weightlift": weightlift, **dict(names)})
            return names
        done = subprocess.run(self.shell(), capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def _split(language, block):
    if language != "sh":
        assert language in ("python", "toml") or re.match(KINDS["values"], block), f"no test runs {language}"
        yield Example(language, block)
        return
    exports = ""
    for line in re.sub(r"\\\n\s*", "", block).splitlines():
        if line.startswith("export "):
            exports += line + "\n"
        else:
            yield Example(language, re.sub(r"\s+# .*", "", line), exports)


def found(kind):
    """Each distinct example of this kind, with its page. A block with no language is a picture, or output."""
    pages = {}
    for page in PAGES:
        for language, block in re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL):
            for example in _split(language, block) if language else ():
                if kind == next(name for name, pattern in KINDS.items() if re.search(pattern, example.text)):
                    pages.setdefault(example, page.name)
    assert pages
    return pages


def each(kind):
    """Gives a test the parameter `example`."""
    pages = found(kind)
    return pytest.mark.parametrize("example", pages, ids=[f"{page}: {it.text[:50]}" for it, page in pages.items()])

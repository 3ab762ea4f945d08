"""The manual's example of a status is what edged prints, and the manual points at things that exist."""

import ast
import re
import shlex
from pathlib import Path

import pytest

from edged.cli.render.wording import time_text
from tests.docs.reader import GUIDES
from tests.support.daemon import edgectl
from tools.demo import write_example

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def words(text):
    """Without what differs from run to run, or with what is installed."""
    text = re.sub(r"(?<=sha256 )[0-9a-f]{12}, loaded [\d: -]{19}", "", text)
    text = re.sub(r"(?<=Memory) +[\d.]+ \w+ \(weights .*", "", text)
    return re.sub(r"\([\d.]+ \w+, peak memory .*?\)|(?<=there is no CUDA device).*", "", text).split()


@pytest.mark.parametrize("seconds", [0.9, 1.7, 600])
def test_the_speed_of_the_machine_does_not_decide_whether_the_example_matches(seconds):
    assert words(f"done ({time_text(seconds)}, peak memory 251 MiB)") == ["done"]


def test_the_example_of_a_status(daemon, tmp_path):
    write_example(tmp_path / "model.onnx")
    (session,) = re.findall(r"```console\n(.*?)```", (ROOT / "docs/commands.md").read_text(), re.DOTALL)
    for step in session.split("$ edgectl ")[1:]:
        command, _, shown = step.partition("\n")
        done = edgectl(*shlex.split(command), env={"EDGED_SOCKET": str(daemon.socket)}, cwd=tmp_path)
        assert words(done.stdout) == words(shown)


@pytest.mark.parametrize(("index", "folder"), [("README.md", GUIDES), ("docs/README.md", ROOT / "docs")])
def test_every_page_is_in_its_index(index, folder):
    linked = {target for target, _ in links(ROOT / index)} | {ROOT / index}
    assert set(folder.glob("*.md")) - linked == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    assert [target for target, _ in links(page) if not target.exists()] == []
    assert [(target.name, anchor) for target, anchor in links(page) if anchor and anchor not in anchors(target)] == []
    targets = (ROOT / "Makefile").read_text().split(".PHONY:")[1].split("\n\n")[0].split()
    assert set(re.findall(r"(?:`|^)make ([\w-]+)", text, re.MULTILINE)) <= set(targets)


def test_each_message_in_troubleshooting_is_one_that_edged_gives():
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("edged/**/*.py")]
    source = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quoted = [message for cell in cells for message in re.findall("`(.*?)`", cell)]
    assert len(quoted) > 30
    assert [message for message in quoted if message not in source] == []

import re
import subprocess
import sys

import click
import pytest

from lifemem_local import Study
from lifemem_local.cli.main import COMMANDS
from tests.usage.manual import PAGES, ROOT


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_option_is_documented(name):
    command = COMMANDS[name]
    assert f"`lifemem {name}" in (ROOT / "docs/commands.md").read_text()
    assert f"lifemem {name}" in command.help.partition("Example")[2]
    manual = "".join(page.read_text() for page in PAGES)
    options = [option.opts[0] for option in command.params if isinstance(option, click.Option)]
    assert [option for option in options if not re.search(rf"{option}\b", manual)] == []


def test_every_method_of_study_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    public = [name for name in dir(Study) if name[0] != "_" and callable(getattr(Study, name))]
    assert [name for name in public if f"{name}(" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_help_imports_no_heavy_library():
    timed = [sys.executable, "-X", "importtime", "-m", "lifemem_local.cli", "--help"]
    done = subprocess.run(timed, capture_output=True, text=True, check=True)
    assert "forget" in done.stdout and " click\n" in done.stderr
    assert not re.search(r" (numpy|pandas|torch|rich)\n", done.stderr)

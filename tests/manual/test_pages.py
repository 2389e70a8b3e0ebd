"""What the pages show can be copied: their files are valid, and their commands and links exist."""

import re
import shlex

import click
import pytest

from dunscaith.cli.main import dunscaith
from tests.manual.pages import CHECKOUT, DOCS, PAGES, README, TASKS, blocks, name, prose, session
from tests.spec.reading import SMALLEST

# Hydra reads the file on this page, and tests/hydra_launcher has its like.
HYDRA = DOCS / "reference/hydra.md"
EXAMPLES = sorted(map(str, CHECKOUT.glob("examples/*/*.yaml")))
LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
# The code's own words, and "pass" as a noun.
JARGON = r"\b(shims?|watchers?|leases?|grade[ds]?|widen\w*|heirs?|(a|each|any|next) pass)\b"


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=name)


@each_of([page for page in PAGES if blocks(page, "yaml") and page != HYDRA])
def test_every_file_on_a_page_is_valid_and_draws_no_warning(run, tmp_path, page):
    (settings := tmp_path / ".config/dunscaith/config.yaml").parent.mkdir(parents=True)
    (tmp_path / ".env.secrets").touch()
    for block in blocks(page, "yaml"):
        if block.is_settings:
            settings.write_text(block.text)
        checked = run("check", "-", input=SMALLEST if block.is_settings else block.text)
        assert (checked.returncode, checked.stderr) == (0, "")


def test_the_examples_are_valid(run):
    assert run("check", *EXAMPLES).stdout.count(": ok\n") == len(EXAMPLES) > 0


def test_a_script_is_imported_as_its_page_shows(run, tmp_path):
    page = DOCS / "reference/import.md"
    script, job, *notes = (block.text for block in blocks(page, "bash", "yaml", "text"))
    (tmp_path / "job.sbatch").write_text(script)
    done = run("import", "job.sbatch")
    assert done.stdout == job
    assert notes in ([], [done.stderr])


@each_of(TASKS)
def test_a_task_page_has_a_job_file_and_is_short(page):
    assert [block for block in blocks(page, "yaml") if not block.is_settings]
    assert len(prose(page).split()) < 400


def command_lines(page):
    lines = [
        line
        for block in blocks(page, "sh", "crontab")
        for line in block.text.replace("\\\n", "").splitlines()
    ]
    lines += [command for block in blocks(page, "console") for command, _ in session(block)]
    lines += re.findall(r"`([^`]+)`", prose(page))
    call = r"(?:^|[( ]|bin/)dunscaith ((?:[a-z]|--)(?:\"[^\"]*\"|[^|)<>&#])*)"
    return [shlex.split(found) for line in lines for found in re.findall(call, line)]


@each_of(PAGES)
def test_every_command_on_a_page_exists_with_its_flags(page):
    for words in command_lines(page):
        command = dunscaith
        while isinstance(command, click.Group) and words and words[0].isalpha():
            command = command.get_command(None, word := words.pop(0))
            assert command, word
        flags = {"--help", *(flag for each in command.params for flag in each.opts)}
        given = words[: words.index("--")] if "--" in words else words
        assert {word.partition("=")[0] for word in given if re.match("--?[a-z]", word)} <= flags


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@each_of(PAGES)
def test_every_link_leads_somewhere(page):
    for path, anchor in LINK.findall(prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert {CHECKOUT / path for path, _ in LINK.findall(prose(README))} >= set(PAGES) - {README}


@each_of([page for page in PAGES if page.name not in ("contributing.md", "testing.md")])
def test_a_user_needs_none_of_the_codes_own_words(page):
    text = re.sub(r"`[^`]+`", "", prose(page))
    assert not re.search(JARGON, text, re.IGNORECASE)
    assert page.parent.name == "reference" or page.stem == "benchmarks" or "supervisor" not in text


def test_the_contributors_page_has_every_package_and_names_real_modules():
    named = set(re.findall(r"`([a-z_/]+)`", prose(DOCS / "contributing.md")))
    source = CHECKOUT / "dunscaith"
    assert {path.parent.name for path in source.glob("*/__init__.py")} <= named
    modules = [each for each in named if "/" in each and not each.endswith("/")]
    assert modules
    assert [each for each in modules if not (source / f"{each}.py").exists()] == []

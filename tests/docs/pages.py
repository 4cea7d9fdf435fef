"""The manual's pages, their code blocks, and the commands that they are about."""

import functools
import re
import shlex
from pathlib import Path

import typer.main
from markdown_it import MarkdownIt

from acclimate.cli import app

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
SHELLS = ("bash", "sh")


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def inline(page):
    """The pieces of all the running text: links, code spans and the rest."""
    return [child for token in tokens(page) if token.type == "inline" for child in token.children]


def blocks(page, *languages):
    return [token for token in tokens(page) if token.type == "fence" and token.info in languages]


def lines(block):
    """Each command of a shell block."""
    found = (line.strip() for line in re.split(r"\n|&&", block.content.replace("\\\n", " ")))
    return [line for line in found if shlex.split(line, comments=True)]


def commands(group=None, path=()):
    """Every command of the real program, by its words."""
    group = group or typer.main.get_command(app)
    if not hasattr(group, "commands"):
        return {path: group}
    return {
        words: command
        for name, each in group.commands.items()
        for words, command in commands(each, (*path, name)).items()
        if not command.hidden
    }


COMMANDS = commands()


def named(words):
    """The command that `words` begin with, if any, and the words that are left."""
    path = next((path for path in COMMANDS if tuple(words[: len(path)]) == path), ())
    return COMMANDS.get(path), words[len(path) :]


def options(command):
    return [each for each in command.params if each.param_type_name == "option" and not each.hidden]


def spellings(option):
    return {*option.opts, *option.secondary_opts}

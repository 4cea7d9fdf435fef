"""Runs the manual's shell commands: `acclimate` in this process, and its server in one of its own."""

import json
import re
import runpy
import shlex
import subprocess
import sys

# Programs that only touch the scratch folder. Any other is a failure, not a skip.
LOCAL = {"cat", "cp", "echo", "head", "ls", "mkdir", "mv"}
EXAMPLE_URL = "http://127.0.0.1:8000"


def bash(line):
    return subprocess.run(["bash", "-ec", line], check=True, stdout=subprocess.PIPE, text=True).stdout


def expand(line):
    """The words of one plain command, with variables and patterns filled in."""
    lexer = shlex.shlex(re.sub(r"\$\(openssl rand -hex \d+\)", "", line), punctuation_chars=True)
    assert not any(set(word) <= set("|&;<>()`") for word in lexer), f"Only plain commands are run: {line}"
    return bash(f"printf '%s\\0' {line}").split("\0")[:-1]


class Terminal:
    def __init__(self, cli, monkeypatch):
        self._cli, self._patch = cli, monkeypatch
        self._server = self._url = None

    def run(self, line):
        program, *words = expand(line)
        if re.fullmatch(r"\w+=.*", program):
            with self._patch.context() as patch:
                patch.setenv(*program.split("=", 1))
                self.run(shlex.join(words))
        elif program == "acclimate" and words[0] == "serve":
            self._serve(words)
        elif program == "acclimate":
            self._cli(*words)
        elif program == "curl":
            self._curl(words)
        elif program == "export":
            self._patch.setenv(*words[0].split("=", 1))
        elif program == "python" and words[0].startswith("examples/"):
            self._patch.setattr(sys, "argv", words)
            runpy.run_path(words[0], run_name="__main__")
        else:
            assert program in LOCAL, f"Teach terminal.py to run this, or give a reason in unrun.py: {line}"
            subprocess.run([program, *words], check=True)

    def _serve(self, words):
        """Whatever address the example gives, the server gets a free port on loopback."""
        self.close()
        command = [sys.executable, "-m", "acclimate", *words, "--host", "127.0.0.1", "--port", "0", "--json"]
        self._server = subprocess.Popen(command, stdout=subprocess.PIPE)
        self._url = json.loads(self._server.stdout.readline())["url"]

    def _curl(self, words):
        *options, url = words
        ours = (
            self._server and url.startswith(f"{EXAMPLE_URL}/") and not any("://" in each for each in options)
        )
        assert ours, f"curl must end in an address at {EXAMPLE_URL}, after the page has started a server"
        url = url.replace(EXAMPLE_URL, self._url)
        command = ["curl", "--disable", "--silent", "--show-error", "--fail", "--noproxy", "*", *options, url]
        answer = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        if url.endswith("/images"):
            assert answer and all(row["label"] for row in answer)

    def close(self):
        if server := self._server:
            self._server = None
            with server:
                server.terminate()
            assert server.returncode == 0

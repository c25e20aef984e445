"""Writing a page with a command, and reading it as a file or in Chromium."""

import json
import os
import re
import shlex
import shutil
import subprocess
from html import unescape

import pytest

from shardwise.cli import main

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")

JOB = "--device h100-sxm --devices 8 --seq-len 4096 --global-batch 16"
LOAD = "llama-3.1-8b --device h100-sxm --input-tokens 200 --output-tokens 16"
MOST_BYTES = 8_000_000


def write_page(folder, command, status=0):
    path = folder / "page.html"
    with pytest.raises(SystemExit) as stop:
        main([*shlex.split(command), "--html", str(path)])
    assert stop.value.code == status
    return Page(path)


class Page:
    def __init__(self, path):
        self.path, text = path, path.read_text()
        self.body, _, scripts = text.partition('<script type="application/json" id="figures">')
        self.figures = json.loads(scripts.partition("</script>")[0])
        self.answer = unescape(re.search("<h1>(.*)</h1>", self.body)[1])
        self.titles = [unescape(title) for title in re.findall("<h3>(.*?)</h3>", self.body)]

    def figure(self, title):
        """The last of that title."""
        return dict(zip(self.titles, self.figures, strict=True))[title]

    def pasted(self):
        """The arguments that bash makes of what the last Copy button gives."""
        code = unescape(re.sub("</?span>", "", re.findall("<pre>(.*?)</pre>", self.body, re.DOTALL)[-1]))
        command = ["bash", "-O", "failglob", "-c", f"printf '%s\\n' {code}"]
        done = subprocess.run(command, cwd=self.path.parent, capture_output=True, text=True, check=True)
        return done.stdout.splitlines()

    def drawn(self):
        """The body as Chromium built it, without scripts; and what its console said.

        The page's policy forbids every request, and Chromium reports each attempt in the console.
        """
        command = [
            CHROMIUM,
            *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
            *("--disable-background-networking", "--disable-component-update"),
            *("--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={self.path.parent / 'browser'}"),
            *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
            *("--enable-logging=stderr", "--dump-dom", self.path.as_uri()),
        ]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
        body = done.stdout.partition("<body>")[2].partition('<script type="application/json"')[0]
        return body, [line for line in done.stderr.splitlines() if ":CONSOLE" in line]

"""Follows a guide as its reader would: each block of code in turn, in the working folder."""

import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from string import Template

from prm_cli.main import main
from prm_serve.server import free_port

GUIDES = sorted((Path(__file__).parents[1] / "docs" / "guides").glob("*.md"))
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```\n", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^.*<<'END'\n(?s:.*?)^END$|^.+$", re.MULTILINE)


class Reader(ExitStack):
    """`smaller` gives the settings to add to a `prm` command. Only the ports differ from the page's."""

    def __init__(self, smaller=lambda words: []):
        super().__init__()
        self.smaller, self.variables, self.names, self.port = smaller, {}, {}, free_port()

    def run(self, language, code):
        """Gives what the block prints."""
        code = code.replace(":8000", f":{self.port}").replace("29500", str(free_port()))
        with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)) as printed:
            if language == "bash":
                for command in COMMAND.findall(code.replace("\\\n", " ")):
                    self._command(Template(command).safe_substitute(self.variables))
            elif named := re.match(r"# (\w+\.py)\n", code):
                Path(named[1]).write_text(code)
            else:
                exec(code, self.names)
        return printed.buffer.getvalue().decode()

    def _command(self, command):
        if assigned := re.fullmatch(r"(\w+)=(\S+)", command):
            self.variables[assigned[1]] = assigned[2]
        elif command.startswith("prm serve "):
            self._serve(shlex.split(command)[1:])
        elif command.startswith("prm "):  # in this process, which saves importing torch each time
            words = shlex.split(command)[1:]
            assert main([*words, *self.smaller(words)]) == 0, command
        else:
            environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
            shell = ["bash", "-o", "pipefail", "-c", command]
            print(subprocess.check_output(shell, env=environment, text=True, timeout=900), end="")

    def _serve(self, words):
        command = [sys.executable, "-m", "prm_cli", *words, "--port", str(self.port)]
        service = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.callback(service.terminate)
        assert service.stdout.readline() == f"Serving at http://127.0.0.1:{self.port}\n"

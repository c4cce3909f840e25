"""Runs the README's and the tutorial's commands, then all others, while watching sockets.

A program of its own, so that it can be started inside a network namespace.
"""

import io
import json
import runpy
import socket
import sys
from contextlib import suppress
from pathlib import Path

from manual import ROOT, blocks, shell_lines

import lifemem_local
from lifemem_local.agents.http_server import AgentServer
from lifemem_local.cli.main import lifemem

OTHERS = [
    "events study.toml",
    "reword study.toml",
    "sweep study.toml --set memory.top_k=1,2 --methods event-rag --respondents 5 --out sweep",
    "report results",
    "show results 13 --search work",
    "chat results 13 --save first",
    "serve results --port 0",
    "export results --format sqlite",
    "export results --respondent 13 --format peft",
    "prune results --yes",
    "forget agents nurse --yes",
    "models",
    "models download",
    "models pack packed",
    "models unpack packed",
    "doctor results --self-test",
    "completion zsh",
]
attempts = []


def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        attempts.append(f"{event} {arguments}")


def packets_with_no_route():
    """In a namespace with no network, the kernel counts every attempt by any process or library."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])


def seen(isolated):
    return {"attempts": list(attempts), "no_route": packets_with_no_route() if isolated else 0}


def main(isolated):
    sys.addaudithook(watch)
    sys.stdin = io.StringIO("How is work?\nWhy do you say that?\n")  # For `chat`.
    AgentServer.wait = lambda self: None  # `serve` starts and stops.
    Path("questions.csv").write_text(blocks("docs/tutorial.md", "csv")[0])
    documented = shell_lines("README.md") + shell_lines("docs/tutorial.md")
    lines = [words for words in documented if words[0] in ("lifemem", "python")]
    lines += [["lifemem", "demo"], *(["lifemem", *line.split()] for line in OTHERS)]
    for program, *arguments in [*lines, ["python", "examples/poll_agents.py"]]:
        if program == "python":
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        else:
            assert not lifemem(arguments, "lifemem", standalone_mode=False), arguments
    outcome = {"package": lifemem_local.__file__, "commands": [words[1] for words in lines]}
    outcome["product"] = seen(isolated)

    # One attempt of our own, to a socket of our own, shows that the watch can fire.
    with socket.socket() as listener, socket.socket() as caller, suppress(OSError):
        listener.bind(("", 0))
        caller.connect(("127.0.0.1", listener.getsockname()[1]))
    Path("outcome.json").write_text(json.dumps(outcome | {"control": seen(isolated)}))


if __name__ == "__main__":
    main(isolated=sys.argv[1] == "isolated")

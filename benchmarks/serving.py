"""`python -m benchmarks.serving DIR`: load-tests `lifemem serve`, and times it beside llama-server.

It works on a copy of the run directory DIR, over loopback.
"""

import argparse
import json
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from itertools import batched, cycle, islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import psutil

from benchmarks.llama_server import start_llama_server
from lifemem_local import Study
from lifemem_local.agents.http_server import AgentServer
from lifemem_local.agents.questions import build_question
from lifemem_local.core.progress import Progress
from lifemem_local.inference.server import Server
from lifemem_local.methods.registry import get_method
from lifemem_local.models.language_model import load_language_model
from lifemem_local.prompts import ChatTokenizer, format_choice_prompt, format_system_prompt

QUESTIONS = [
    f"Do you trust your {subject}?" for subject in ("employer", "neighbours", "doctor", "bank")
]
OPTIONS = ["Yes", "No", "It depends"]
CLIENT_COUNT = 50
MEMORY_SAMPLE_COUNT = 5


def request_probabilities(server: AgentServer, job: tuple[str, str]) -> dict[str, float]:
    question, respondent = job
    body = {
        "model": respondent,
        "messages": [{"role": "user", "content": question}],
        "structured_outputs": {"choice": OPTIONS},
    }
    headers = {"Authorization": f"Bearer {server.api_key}"}
    with closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        return json.loads(connection.getresponse().read())["lifemem"]["probabilities"]


def list_processes() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children()]


def measure_cpu_seconds() -> float:
    return sum(sum(process.cpu_times()[:2]) for process in list_processes())


def print_timing[T](name: str, function: Callable[[T], object], jobs: Sequence[T]) -> None:
    """Time `function` on each of `jobs` in turn. The CPU time includes the client's."""
    durations, start_cpu_seconds = [], measure_cpu_seconds()
    for job in jobs:
        start_time = time.perf_counter()
        function(job)
        durations.append(time.perf_counter() - start_time)
    cpu_seconds = (measure_cpu_seconds() - start_cpu_seconds) / len(jobs)
    print(
        f"{name}: {len(jobs) / sum(durations):.1f} requests/s, median "
        f"{1000 * statistics.median(durations):.1f} ms, CPU {1000 * cpu_seconds:.1f} ms each",
        flush=True,
    )


def time_llama_server(study: Study, respondents: Sequence[str], method: str | None) -> None:
    """Send llama-server each respondent's exported adapter and a ready-made prompt."""
    settings = study.settings.model
    model = load_language_model(settings.name, Progress())
    with closing(Server(model, settings, study.folder, Progress())) as converter:
        base_path = converter.ensure_base_file()
    tokenizer, jobs = ChatTokenizer(model), []
    paths = {name: study.export(respondent=name, method=method)[0] for name in respondents}
    for text, name in product(QUESTIONS, respondents):
        reply, system_prompt = study.ask(name, text, OPTIONS, method=method), format_system_prompt()
        if get_method(reply.method).uses_personal_adapters:
            memories = [f"({memory.wave}) {memory.statement}" for memory in reply.memories]
            system_prompt = format_system_prompt(study.show(name).profile, memories)
        question = format_choice_prompt(build_question(text, OPTIONS, False))
        jobs.append((tokenizer.encode_prompt(system_prompt, question), paths[name]))
    study.close()
    with start_llama_server(base_path, list(paths.values())) as predict_next_token:
        predict_next_token(*jobs[-1])
        print_timing("llama-server", lambda job: predict_next_token(*job), jobs)


def run_load_test(
    study: Study, respondents: Sequence[str], method: str | None, request_count: int
) -> None:
    jobs = list(product(QUESTIONS, respondents))
    with study.serve(0, method=method) as server, ThreadPoolExecutor(CLIENT_COUNT) as clients:
        request = partial(request_probabilities, server)
        for question in QUESTIONS:
            request((question, respondents[0]))
        print_timing("lifemem serve", request, [job for job in jobs if job[1] != respondents[0]])
        expected = {
            job: study.ask(job[1], job[0], OPTIONS, method=method).probabilities for job in jobs
        }
        print(f"Distinct answers: {len({row['Yes'] for row in expected.values()})} of {len(jobs)}")
        batch_size = max(1, request_count // MEMORY_SAMPLE_COUNT)
        for batch in batched(islice(cycle(jobs), request_count), batch_size, strict=False):
            start_time = time.perf_counter()
            difference = max(
                abs(probabilities[option] - expected[job][option])
                for job, probabilities in zip(batch, clients.map(request, batch), strict=True)
                for option in OPTIONS
            )
            rate = len(batch) / (time.perf_counter() - start_time)
            megabytes = sum(process.memory_info().rss for process in list_processes()) / 1e6
            print(
                f"{len(batch)} requests from {CLIENT_COUNT} clients: {rate:.1f} requests/s, "
                f"{megabytes:.0f} MB resident, largest difference from ask {difference:.1e}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving")
    parser.add_argument("run_directory", type=Path)
    parser.add_argument("--method")
    parser.add_argument("--requests", type=int, default=5000, help="the size of the load test")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        copy = shutil.copytree(arguments.run_directory, Path(directory, "run"))
        with Study.open(copy) as study:
            respondents = list(study.tables()["answers"]["respondent"].unique()[:20])
            run_load_test(study, respondents, arguments.method, arguments.requests)
            if shutil.which("llama-server"):
                time_llama_server(study, respondents, arguments.method)


if __name__ == "__main__":
    main()

"""Times the commands from start to exit, beside what Python takes to do nothing."""

import statistics
import subprocess
import sys
import tempfile
import time

LLMCONFORM = [sys.executable, "-m", "llmconform.cli"]
REPEATS = 5


def median_seconds(*command: str) -> float:
    seconds = []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)
            seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def main() -> None:
    serve = [*LLMCONFORM, "serve", "--provider", "scripted", "--port", "0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url = next(word for word in server.stdout.readline().split() if "://" in word)
            check = [*LLMCONFORM, "check", "--provider", url, "--model", "scripted"]
            commands = {
                "baseline: `python -c pass`": [sys.executable, "-c", "pass"],
                "`llmconform --help`": [*LLMCONFORM, "--help"],
                "`llmconform check --help`": [*LLMCONFORM, "check", "--help"],
                "`check --quick`, scripted provider over HTTP": [*check, "--quick"],
                "`check`, scripted provider over HTTP": check,
            }
            print(f"| command | seconds, median of {REPEATS} |\n|---|---|")
            for name, command in commands.items():
                print(f"| {name} | {median_seconds(*command):.2f} |", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()

"""Runs llama-server or Ollama on loopback with SmolLM2-135M, under the model name `smol`.

    python -m tests.servers.launch llama-server|ollama [PORT]

Programs that are not on PATH are installed from conda-forge into .servers/, beside the model.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).parent
STORE = HERE.parents[1] / ".servers"
MODEL = "smol"
CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKAGES = {
    "llama-server": ("llamacpp", "llama.cpp=9222=cpu*"),
    "ollama": ("ollama", "ollama=0.24.0=cpu*"),
}
STARTUP_SECONDS = 120
# conda-forge's llama-server converts 16-bit floats in software, which halves its speed.
QUICK_ATTENTION = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")


def program(name):
    folder, package = PACKAGES[name]
    installed = STORE / folder / "bin" / name
    if not installed.exists():
        if on_path := shutil.which(name):
            return on_path
        if not shutil.which("micromamba"):
            raise RuntimeError(f"Put {name} on PATH, or micromamba so that it can be installed.")
        install = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge"]
        subprocess.run([*install, "-p", STORE / folder, package], check=True)
    return installed


def weights():
    path = STORE / f"{MODEL}.gguf"
    if not path.exists():
        from huggingface_hub import hf_hub_download

        from tests.servers.to_gguf import convert

        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            source = Path(hf_hub_download(CHECKPOINT, name)).parent
        STORE.mkdir(exist_ok=True)
        unfinished = path.with_suffix(".part")
        convert(source, unfinished)
        unfinished.rename(path)
    return path


@contextmanager
def llama_server(port):
    command = [
        *(program("llama-server"), "--model", weights(), "--alias", MODEL),
        *("--host", "127.0.0.1", "--port", str(port), "--offline", "--no-ui"),
        *("--threads", "1", "--parallel", "8", "--ctx-size", "16384", *QUICK_ATTENTION),
        *("--chat-template-file", HERE / "smollm-tools.jinja"),
    ]
    with running(command, f"http://127.0.0.1:{port}/v1", os.environ) as url:
        yield url


@contextmanager
def ollama(port):
    executable = program("ollama")
    with TemporaryDirectory() as home:
        private = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_NO_CLOUD": "1"}
        environment = {**os.environ, **private, "OLLAMA_HOST": f"127.0.0.1:{port}"}
        shutil.copy(HERE / "Modelfile", home)
        Path(home, weights().name).symlink_to(weights())
        with running([executable, "serve"], f"http://127.0.0.1:{port}/v1", environment) as url:
            create = [executable, "create", MODEL]
            subprocess.run(create, cwd=home, env=environment, check=True, capture_output=True)
            yield url


SERVERS = {"llama-server": llama_server, "ollama": ollama}


@contextmanager
def running(command, url, environment, path="/models"):
    """Waits for the server to answer, and afterwards ends it and its children."""
    log = STORE / f"{Path(command[0]).name}.log"
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + STARTUP_SECONDS
        while not answers(url + path):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start: see {log}.")
            time.sleep(0.2)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def answers(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url, timeout=5):
            return True
    except OSError:
        return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def main(name, port=None):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), SERVERS[name](port or free_port()) as url:
        print(f"{url}#{MODEL}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])

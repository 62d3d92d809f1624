"""Runs an engine on loopback with SmolLM2-135M, under the model name `smol`.

    python -m tests.servers.launch vllm|sglang|mlx-lm|llama-server|ollama [PORT]

The engine and the model are installed first, if .servers/ does not have them.
"""

import argparse
import inspect
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.servers import install
from tests.servers.install import HERE, MODEL, STORE, TEMPLATE, VLLM_RELEASES, program, weights

STARTUP_SECONDS = 400
SHUTDOWN_SECONDS = 15
WINDOW = "8192"
# conda-forge's llama-server converts 16-bit floats in software, which halves its speed.
QUICK_ATTENTION = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32")
# Unless they are told their address, vLLM and SGLang learn it from a socket toward a public one.
LOOPBACK = dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP", "MASTER_ADDR"), "127.0.0.1") | {
    "GLOO_SOCKET_IFNAME": "lo"
}
OFFLINE = dict.fromkeys(
    ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"), "1"
)


@contextmanager
def vllm(port, parser="hermes", release=VLLM_RELEASES[0]):
    command = [
        *(install.vllm(release), "serve", install.checkpoint(), "--served-model-name", MODEL),
        *("--dtype", "bfloat16", "--max-model-len", WINDOW, "--chat-template", TEMPLATE),
        *("--enforce-eager", "--distributed-executor-backend", "uni"),
        *("--enable-auto-tool-choice", "--tool-call-parser", parser),
    ]
    cpu = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    with running_isolated(command, port, cpu) as url:
        yield url


@contextmanager
def sglang(port, parser="hermes"):
    command = [
        *(install.sglang(), "serve", "--model-path", install.checkpoint()),
        *("--served-model-name", MODEL, "--dtype", "bfloat16", "--context-length", WINDOW),
        *("--device", "cpu", "--attention-backend", "torch_native"),
        *("--sampling-backend", "pytorch", "--disable-overlap-schedule", "--sleep-on-idle"),
        *("--max-total-tokens", "32768", "--max-running-requests", "16", "--enable-metrics"),
        *("--tool-call-parser", parser, "--chat-template", TEMPLATE),
        *("--nccl-port", str(free_port())),  # or it tries ports on every interface
    ]
    with TemporaryDirectory() as folder:
        variables = {
            "SGLANG_USE_CPU_ENGINE": "1",
            # torch's store would otherwise listen on every interface, whatever the host is.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
        }
        with running_isolated(command, port, variables) as url:
            yield url


@contextmanager
def mlx_lm(port):
    # It loads whatever path a request names, so the model's name is its folder's.
    command = [install.mlx_lm(), "server", "--model", MODEL]
    with running_isolated(command, port, {}, cwd=install.mlx_weights().parent) as url:
        yield url


@contextmanager
def llama_server(port):
    command = [
        *(program("llama-server"), "--model", weights(), "--alias", MODEL),
        *("--host", "127.0.0.1", "--port", str(port), "--offline", "--no-ui"),
        *("--threads", "1", "--parallel", "8", "--ctx-size", "16384", *QUICK_ATTENTION),
        *("--chat-template-file", TEMPLATE),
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


SERVERS = {
    "vllm": vllm,
    "sglang": sglang,
    "mlx-lm": mlx_lm,
    "llama-server": llama_server,
    "ollama": ollama,
}


@contextmanager
def running_isolated(command, port, variables, cwd=None):
    """Runs a Python engine on one thread, without the caller's keys, proxies or Python path."""
    scripts = command[0].parent
    with TemporaryDirectory() as temporary:
        environment = {
            "PATH": f"{scripts}{os.pathsep}{os.defpath}",
            "HOME": str(scripts.parent),  # its caches shorten the next start
            "TMPDIR": temporary,
            "OMP_NUM_THREADS": "1",
            "TORCHDYNAMO_DISABLE": "1",
        }
        environment |= LOOPBACK | OFFLINE | variables
        command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        with running(command, f"http://127.0.0.1:{port}", environment, "/health", cwd) as origin:
            yield f"{origin}/v1"


@contextmanager
def running(command, url, environment, path="/models", cwd=None):
    """Waits for the server to answer, and afterwards ends it and its children."""
    log = STORE / f"{Path(command[0]).name}.log"
    with log.open("ab") as output:
        process = subprocess.Popen(
            command, env=environment, cwd=cwd, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + STARTUP_SECONDS
        while not answers(url + path):
            if process.poll() is not None or time.monotonic() > deadline:
                ending = log.read_text(errors="replace")[-3000:]
                raise RuntimeError(f"The server did not start. {log} ends:\n{ending}")
            time.sleep(0.2)
        yield url
    finally:
        process.terminate()  # which lets it free its shared memory
        with suppress(subprocess.TimeoutExpired):
            process.wait(SHUTDOWN_SECONDS)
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


def main():
    commands = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands.add_argument("engine", choices=SERVERS)
    commands.add_argument("port", type=int, nargs="?", default=free_port())
    commands.add_argument("--parser", help="the tool parser of vLLM or SGLang; hermes by default")
    commands.add_argument("--release", choices=VLLM_RELEASES, help="vLLM's; the first by default")
    options = {name: value for name, value in vars(commands.parse_args()).items() if value}
    engine = options.pop("engine")
    if unknown := options.keys() - inspect.signature(SERVERS[engine]).parameters.keys():
        commands.error(f"{engine} takes no --{min(unknown)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), SERVERS[engine](**options) as url:
        print(f"{url}#{MODEL}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()

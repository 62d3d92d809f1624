"""Runs an engine on loopback with SmolLM2-135M as `smol`, or with a puppet as `puppet`.

    python -m tests.servers.launch vllm|sglang|mlx-lm|llama-server|ollama [PORT] [--puppet DIR]

The engine and the model are installed first, if .servers/ does not have them.
"""

import argparse
import inspect
import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from llmconform.harness.puppet import serving
from tests.servers import install
from tests.servers.install import HERE, MODEL, STORE, TEMPLATE, VLLM_RELEASES, program, weights

STARTUP_SECONDS = 400
SHUTDOWN_SECONDS = 15
WINDOW = "8192"
PUPPET = "puppet"
HOST = ("--host", "127.0.0.1")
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
def vllm(port, parser="hermes", release=VLLM_RELEASES[0], puppet=None, stream_interval=1):
    if puppet:
        model = puppet_arguments("vllm", puppet)
    else:
        model = [
            *("serve", install.checkpoint(), "--served-model-name", MODEL, *HOST),
            *("--max-model-len", WINDOW, "--chat-template", TEMPLATE),
            *("--enable-auto-tool-choice", "--tool-call-parser", parser),
        ]
    command = [
        *(install.vllm(release), *model, "--dtype", "bfloat16"),
        *("--enforce-eager", "--distributed-executor-backend", "uni"),
        *("--stream-interval", str(stream_interval)),
    ]
    cpu = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    if puppet:
        cpu["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # or a third process imports it all again
    with running_isolated(command, port, cpu) as url:
        yield url


@contextmanager
def sglang(port, parser="hermes", puppet=None, stream_interval=1):
    if puppet:
        model = [*puppet_arguments("sglang", puppet), "--skip-server-warmup"]
    else:
        model = [
            *("serve", "--model-path", install.checkpoint(), "--served-model-name", MODEL, *HOST),
            *("--context-length", WINDOW, "--chat-template", TEMPLATE),
            *("--tool-call-parser", parser),
        ]
    command = [
        *(install.sglang(), *model, "--dtype", "bfloat16"),
        *("--device", "cpu", "--attention-backend", "torch_native"),
        *("--sampling-backend", "pytorch", "--disable-overlap-schedule", "--sleep-on-idle"),
        *("--max-total-tokens", "131072" if puppet else "32768"),
        *("--max-running-requests", "16", "--enable-metrics"),
        *("--stream-interval", str(stream_interval)),
        *("--nccl-port", str(free_port())),  # or it tries ports on every interface
    ]
    with TemporaryDirectory() as folder:
        variables = {
            "SGLANG_USE_CPU_ENGINE": "1",
            # torch's store would otherwise listen on every interface, whatever the host is.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
        }
        if puppet:
            variables["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(install.sglang_models() - {"llama"})
        if any("gpt_oss" in str(word) for word in command):  # or it downloads the vocabulary
            variables["TIKTOKEN_ENCODINGS_BASE"] = str(install.o200k().parent)
        with running_isolated(command, port, variables) as url:
            yield url


@contextmanager
def mlx_lm(port, puppet=None):
    # It loads whatever path a request names, so the model's name is its folder's.
    name, model = (PUPPET, puppet.absolute()) if puppet else (MODEL, install.mlx_weights())
    command = [install.mlx_lm(), "server", "--model", name, *HOST]
    with TemporaryDirectory() as folder:
        Path(folder, name).symlink_to(model)
        with running_isolated(command, port, {}, cwd=folder) as url:
            yield url


@contextmanager
def llama_server(port, puppet=None):
    if puppet:
        model = puppet_arguments("llama-server", puppet)
    else:
        model = [
            *("--model", weights(), "--alias", MODEL, *HOST, "--chat-template-file", TEMPLATE),
            *("--parallel", "8", "--ctx-size", "16384"),
        ]
    command = [
        *(program("llama-server"), *model, "--port", str(port), "--offline", "--no-ui"),
        *("--threads", "1", *QUICK_ATTENTION),
    ]
    with running(command, f"http://127.0.0.1:{port}/v1", os.environ) as url:
        yield url


@contextmanager
def ollama(port, puppet=None):
    executable = program("ollama")
    if puppet:
        name, gguf = PUPPET, puppet.absolute() / "model.gguf"
        recipe = serving.modelfile(template_of(puppet))
    else:
        name, gguf, recipe = MODEL, weights(), (HERE / "Modelfile").read_text()
    with TemporaryDirectory() as home:
        private = {"HOME": home, "OLLAMA_MODELS": f"{home}/models", "OLLAMA_NO_CLOUD": "1"}
        if puppet:  # it loses a slot for good whenever a parser fails in mid-reply
            private["OLLAMA_NUM_PARALLEL"] = "64"
        environment = {**os.environ, **private, "OLLAMA_HOST": f"127.0.0.1:{port}"}
        Path(home, "Modelfile").write_text(f"{recipe}PARAMETER num_thread 1\n")
        Path(home, gguf.name).symlink_to(gguf)
        with running([executable, "serve"], f"http://127.0.0.1:{port}/v1", environment) as url:
            create = [executable, "create", name]
            subprocess.run(create, cwd=home, env=environment, check=True, capture_output=True)
            yield url


SERVERS = {
    "vllm": vllm,
    "sglang": sglang,
    "mlx-lm": mlx_lm,
    "llama-server": llama_server,
    "ollama": ollama,
}


def template_of(puppet):
    return (puppet / "chat_template.jinja").read_text()


def puppet_arguments(engine, puppet):
    """Returns the arguments that `llmconform puppet` tells a user to give this engine."""
    template = template_of(puppet)
    if reason := (serving.parsers(engine, template) or {}).get("unable"):
        raise RuntimeError(f"{engine} cannot serve this puppet. {reason}")
    return serving.serve_commands(puppet, template)[engine][1:]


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
        command = [*command, "--port", str(port)]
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
    commands.add_argument("--puppet", type=Path, help="a folder that `llmconform puppet` wrote")
    commands.add_argument(
        "--stream-interval", type=int, help="tokens to a delta, in vLLM or SGLang"
    )
    options = {name: value for name, value in vars(commands.parse_args()).items() if value}
    engine = options.pop("engine")
    if unknown := options.keys() - inspect.signature(SERVERS[engine]).parameters.keys():
        commands.error(f"{engine} takes no --{min(unknown).replace('_', '-')}")
    if {"puppet", "parser"} <= options.keys():
        commands.error("a puppet's template chooses its parser")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), SERVERS[engine](**options) as url:
        print(f"{url}#{PUPPET if 'puppet' in options else MODEL}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()

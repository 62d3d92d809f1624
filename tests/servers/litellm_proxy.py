"""Runs LiteLLM's proxy on loopback, in front of an upstream that speaks API, or else Chat.

    python -m tests.servers.litellm_proxy UPSTREAM_URL [PORT [API]]

It serves the upstream's model `scripted` under that name, in all three APIs, to holders of KEY.
It is installed into a virtual environment of its own under .servers/.
"""

import json
import os
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.servers.install import LITELLM_RELEASE, built, pip_install
from tests.servers.launch import free_port, running

REQUIREMENT = f"litellm[proxy]=={LITELLM_RELEASE}"
KEY = "sk-dummy-master-key-0123456789"
BUNDLED = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)
OFFLINE = {f"LITELLM_LOCAL_{name}": "True" for name in BUNDLED}


def program():
    environment = built("litellm", REQUIREMENT, lambda folder: pip_install(folder, REQUIREMENT))
    return environment / "bin" / "litellm"


@contextmanager
def litellm(upstream, port, model="scripted", api="chat"):
    """Gives the base URL. `api` is the one in which it speaks to the upstream."""
    route = {"model": f"openai/{model}", "api_base": upstream, "api_key": "dummy"}
    if api == "messages":
        route |= {"model": f"anthropic/{model}", "api_base": upstream.removesuffix("/v1")}
    elif api == "chat":
        route["use_chat_completions_api"] = True
    settings = {
        "model_list": [{"model_name": model, "litellm_params": route}],
        "litellm_settings": {
            "telemetry": False,
            "use_chat_completions_url_for_anthropic_messages": api == "chat",
        },
    }
    environment = os.environ | OFFLINE | {"LITELLM_MASTER_KEY": KEY, "HF_HUB_OFFLINE": "1"}
    environment.pop("PYTHONPATH", None)
    with TemporaryDirectory() as folder:
        config = Path(folder, "config.yaml")
        config.write_text(json.dumps(settings))
        command = [program(), "--config", config, "--host", "127.0.0.1", "--port", str(port)]
        with running(command, f"http://127.0.0.1:{port}", environment, "/health/liveliness") as url:
            yield f"{url}/v1"


def main(upstream, port=None, api="chat"):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), litellm(upstream, port or free_port(), api=api) as url:
        print(f"{url}#scripted", flush=True)
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])

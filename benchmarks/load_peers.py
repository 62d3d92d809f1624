"""How to run guidellm, aiperf and vllm-rs on the same load as ours, and read what they report."""

import json
from pathlib import Path
from typing import NamedTuple

RAMP_SECONDS = 1  # about one reply's time, which spreads the streams evenly
QUIET = ["env", "DO_NOT_TRACK=1", "HF_HUB_DISABLE_TELEMETRY=1", "TOKENIZERS_PARALLELISM=false"]


class Reported(NamedTuple):
    ttft_p50: float
    ttft_p99: float
    tpot_p50: float


def guidellm(
    program: str, origin: str, tokenizer: str, out: Path, streams: int, requests: int, tokens: int
) -> list[str]:
    return [
        *(*QUIET, "GUIDELLM__MAX_WORKER_PROCESSES=1", program, "run", "--disable-progress"),
        *("--backend", f"kind=openai_http,target={origin},model=metronome"),
        *("--profile", f"kind=concurrent,streams={streams},rampup_duration={RAMP_SECONDS}"),
        *("--constraint", f"kind=max_requests,count={requests}"),
        *("--data", f"kind=synthetic_text,prompt_tokens=64,output_tokens={tokens}"),
        *("--tokenizer", f"kind=huggingface_auto,model={tokenizer}"),
        *("--output", f"kind=json,path={out / 'result.json'}"),
    ]


def guidellm_figures(out: Path) -> Reported:
    metrics = json.loads((out / "result.json").read_text())["benchmarks"][0]["metrics"]
    names = ("time_to_first_token_ms", "inter_token_latency_ms")
    ttft, tpot = (metrics[name]["successful"]["percentiles"] for name in names)
    return Reported(ttft["p50"], ttft["p99"], tpot["p50"])


def aiperf(
    program: str, origin: str, tokenizer: str, out: Path, streams: int, requests: int, tokens: int
) -> list[str]:
    return [
        *(*QUIET, program, "profile", "-m", "metronome", "--url", origin, "--ui", "none"),
        *("--endpoint-type", "chat", "--streaming", "--tokenizer", tokenizer),
        *("--concurrency", str(streams), "--concurrency-ramp-duration", str(RAMP_SECONDS)),
        *("--request-count", str(requests), "--isl", "64", "--osl", str(tokens)),
        *("--no-gpu-telemetry", "--no-server-metrics"),  # or it probes other local ports
        *("--artifact-dir", str(out)),
    ]


def aiperf_figures(out: Path) -> Reported:
    metrics = json.loads((out / "profile_export_aiperf.json").read_text())
    ttft, tpot = metrics["time_to_first_token"], metrics["inter_token_latency"]
    return Reported(ttft["p50"], ttft["p99"], tpot["p50"])


def vllm_rs(
    program: str, origin: str, tokenizer: str, out: Path, streams: int, requests: int, tokens: int
) -> list[str]:
    return [
        *(*QUIET, "VLLM_NO_USAGE_STATS=1", "HF_HUB_OFFLINE=1", program, "bench", "serve"),
        *("--backend", "openai-chat", "--base-url", origin, "--endpoint", "/v1/chat/completions"),
        *("--model", "metronome", "--tokenizer", tokenizer, "--dataset-name", "random"),
        *("--input-len", "64", "--output-len", str(tokens), "--ignore-eos"),
        *("--num-prompts", str(requests), "--max-concurrency", str(streams)),
        *("--save-result", "--result-dir", str(out)),
    ]


PEERS = {"guidellm": (guidellm, guidellm_figures), "aiperf": (aiperf, aiperf_figures)}

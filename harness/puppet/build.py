"""Builds a puppet's folder from its source."""

import hashlib
import json
import multiprocessing
import sys
from pathlib import Path

from llmconform.harness.files import reporting_os_errors
from llmconform.harness.puppet.family import TEXT, Family, Turn
from llmconform.harness.puppet.folder import DESCRIPTION, FORMAT, TEMPLATE, Puppet
from llmconform.harness.puppet.markers import CONTROL_IN_REPLIES, markers_in
from llmconform.harness.puppet.model_files import write_model
from llmconform.harness.puppet.serving import modelfile
from llmconform.harness.puppet.source import Source
from llmconform.harness.puppet.template import UnwritableError
from llmconform.harness.puppet.vocabulary import Vocabulary, extended, learn_tokens
from llmconform.harness.puppet.weights import MOST_TOKENS
from llmconform.providers.core.errors import SetupError
from llmconform.providers.core.jsonvalues import Json, as_dict, as_list

RENDER_SECONDS = 20
RENDER_BYTES = 4 * 2**30  # of address space
LONGEST_SAMPLE = 2**20  # characters
OWN_TOKENS = 1024  # ids that are kept free for the cues and for markers


def build(source: Source, folder: Path) -> Puppet:
    """Writes the puppet into a new folder, or over an earlier puppet."""
    with reporting_os_errors(f"write {folder}"):
        if folder.exists() and any(folder.iterdir()) and not (folder / DESCRIPTION).exists():
            raise SetupError(f"{folder} holds other files. Name a new folder with --out.")
        samples = _samples_within_limits(source)
        family = Family(source.template, source.bos, source.eos)
        vocabulary = _vocabulary(source, family, samples)
        folder.mkdir(parents=True, exist_ok=True)
        described = {"format": FORMAT, "name": source.name, "bos": source.bos, "eos": source.eos}
        described |= {"markers": vocabulary.markers, "greeting": vocabulary.greeting}
        (folder / DESCRIPTION).write_text(json.dumps(described, indent=2))
        (folder / TEMPLATE).write_bytes(source.template.encode())
        (folder / "Modelfile").write_bytes(modelfile(source.template).encode())
        write_model(folder, family, vocabulary)
    return Puppet(source.name, family, vocabulary)


def keeps_tokens(source: Source) -> bool:
    """Returns whether a puppet can use the source's own tokens, which must be byte-level BPE."""
    model = as_dict(source.tokenizer.get("model"))
    size = len(as_dict(model.get("vocab"))) + len(_added_tokens(source))
    is_byte_level = "ByteLevel" in json.dumps(source.tokenizer.get("decoder"))
    return is_byte_level and "merges" in model and size <= MOST_TOKENS - OWN_TOKENS


def _samples_within_limits(source: Source) -> list[str]:
    """Tries the template in a process of its own, since the sandbox limits no time or memory."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        trial = pool.apply_async(_samples, (source.template, source.bos, source.eos))
        try:
            return trial.get(RENDER_SECONDS)
        except multiprocessing.TimeoutError:
            cause = f"it did not finish within {RENDER_SECONDS} seconds"
        except UnwritableError as error:
            cause = str(error).rstrip(".")
    raise SetupError(f"The template of {source.name} cannot be used: {cause}.")


def _samples(template: str, bos: str, eos: str) -> list[str]:
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (RENDER_BYTES, RENDER_BYTES))
    samples = list(Family(template, bos, eos).samples())
    if any(len(sample) > LONGEST_SAMPLE for sample in samples):
        raise UnwritableError(f"it writes over {LONGEST_SAMPLE:,} characters for one short turn")
    return samples


def _added_tokens(source: Source) -> list[Json]:
    return [as_dict(one) for one in as_list(source.tokenizer.get("added_tokens"))]


def _vocabulary(source: Source, family: Family, samples: list[str]) -> Vocabulary:
    seen = "\n".join([source.template, *samples])
    needed = dict.fromkeys([family.bos, family.eos, *family.ends], True)
    guessed = markers_in(seen)
    if added := _added_tokens(source):
        kinds = needed | {one["content"]: bool(one.get("special")) for one in added}
        spoken = [token for token in kinds if token in seen or token in guessed or token in needed]
    else:
        in_replies = family.opener + family.closer + "".join(family.call_tags)
        kinds = {marker: _is_control(marker, in_replies) for marker in guessed} | needed
        spoken = list(kinds)
    if keeps_tokens(source):
        model = source.tokenizer["model"]
        model = model | {"vocab": model["vocab"] | {one["content"]: one["id"] for one in added}}
    else:
        model, kinds = learn_tokens(samples)["model"], {token: kinds[token] for token in spoken}
    digest = hashlib.sha256(json.dumps([FORMAT, source.template, model, kinds]).encode())
    # Some parsers drop any text that comes before the header of a channel.
    header = family.answer(Turn(TEXT)).partition(TEXT)[0]
    return extended(model, kinds, spoken, f"{header}Puppet {digest.hexdigest()[:8]} is ready.")


def _is_control(marker: str, in_replies: str) -> bool:
    if CONTROL_IN_REPLIES.fullmatch(marker):
        return True
    return marker.startswith(("<|", "<｜")) and marker not in in_replies

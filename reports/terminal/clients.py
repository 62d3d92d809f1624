"""The verdict for each client, in the terminal."""

from collections.abc import Iterator

from llmconform.harness.config.client_profiles import Effect
from llmconform.harness.verdict.summary import Summary
from llmconform.reports.model.clients import STANDINGS, basis
from llmconform.reports.terminal.screen import BOLD, COLOURS, DIM, paint
from llmconform.reports.text.escaping import one_line

TONES = {"good": COLOURS["passed"], "bad": COLOURS["failed"]}


def client_lines(summary: Summary) -> Iterator[str]:
    for target in summary.targets:
        for client in target.clients:
            word, tone = STANDINGS[client.status]
            title = paint(f"{client.profile.title} with {one_line(target.info.name)}", BOLD)
            verdict = paint(word.upper(), TONES.get(tone, COLOURS["incomplete"]))
            yield f"{title}: {verdict}  {paint(f'({basis(client)})', DIM)}"
            if client.blocker:
                yield f"  {client.blocker}"
            for harm in client.issues:
                lead = "Broken by" if harm.effect is Effect.BREAKS else "Degraded by"
                yield f"  {lead} {paint(harm.finding.rule, BOLD)}, in {harm.case}. {harm.how}"
                yield f"    {one_line(harm.finding.message)}"
            yield from (f"  {one_line(str(doubt))}" for doubt in client.unknowns)

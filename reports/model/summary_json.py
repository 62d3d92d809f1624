"""A run's verdict as `summary.json`, for scripts."""

import json

from llmconform.harness.store.run import FORMAT, Run
from llmconform.harness.verdict.reasons import UNPROVEN, Reason, ReasonKind
from llmconform.harness.verdict.summary import TargetSummary
from llmconform.providers.core.jsonvalues import Json


def summary_json(run: Run, targets: list[Json]) -> str:
    return json.dumps({"format": FORMAT, "partial": run.partial, "targets": targets}, indent=2)


def reasons_json(reasons: list[Reason]) -> list[Json]:
    return [{"kind": one.kind, "verdict": one.verdict, "text": one.sentence} for one in reasons]


def target_json(target: TargetSummary) -> Json:
    def subjects(kind: ReasonKind) -> list[str]:
        return [reason.subject for reason in target.reasons_of(kind)]

    def sentences(*kinds: ReasonKind) -> list[str]:
        return [reason.sentence for reason in target.reasons_of(*kinds)]

    return {
        "name": target.info.name,
        "model": target.info.model,
        "verdict": target.verdict,
        "reasons": reasons_json(target.reasons),
        "cases": target.cases,
        "findings": [
            {
                "rule": broken.rule,
                "level": broken.level,
                "count": broken.count,
                "message": broken.example.message,
                "waived": broken.waived,
                **({"fields": broken.fields} if broken.fields else {}),
            }
            for broken in target.broken
        ],
        "clients": [client.as_json() for client in target.clients],
        "missing_features": subjects(ReasonKind.FEATURE_MISSING),
        "throttled": target.throttled,
        "shortfalls": sentences(*UNPROVEN, ReasonKind.TARGETS_IN_DOUBT),
        "missed_targets": sentences(ReasonKind.TARGETS_MISSED),
        "baseline_status": target.baseline.status if target.baseline else None,
        "stale_waivers": subjects(ReasonKind.WAIVER_STALE),
        "stages": [{k: v for k, v in stage.items() if k != "target"} for stage in target.stages],
    }

"""One document of several, each on one model and one stack."""

from collections.abc import Sequence
from typing import Any

from doctor.reports import Document
from doctor.wording import count, listed


def _environment(documents: Sequence[Document]) -> dict[str, Any]:
    """Each run describes only the backends that it looked at."""
    backends = {name: info for one in documents for name, info in one["environment"]["backends"].items()}
    return {**documents[0]["environment"], "backends": backends}


def _on_stack(stack: str, item: dict[str, Any]) -> dict[str, Any]:
    return {**item, "stack": stack} if stack else item


def _verdict(models: Sequence[dict[str, Any]], stacks: int) -> str:
    if len(models) == 1:
        return str(models[0]["verdict"])
    names = count(len({model["name"] for model in models}), "model") + (f" on {stacks} stacks" if stacks > 1 else "")
    failed = [f"{one['name']} on {one['stack']}" if stacks > 1 else one["name"] for one in models if not one["ok"]]
    return f"{names}: {listed(failed)} failed" if failed else f"{names}: all passed"


def of_models(by_stack: Sequence[tuple[str, Document]]) -> Document:
    """The stack's name is empty in a run on one."""
    stacks = {name: [one for stack, one in by_stack if stack == name] for name in sorted(dict(by_stack))}
    environments = {name: _environment(documents) for name, documents in stacks.items()}
    models, paths = (
        [_on_stack(stack, item) for stack, one in by_stack for item in one[field]] for field in ("models", "paths")
    )
    findings = {
        (stack, finding["title"]): {**finding, "title": f"{stack}: {finding['title']}" if stack else finding["title"]}
        for stack, one in by_stack
        for finding in one["findings"]
    }
    notes = [f"{one['stack']}: {one['verdict']}." if "stack" in one else f"{one['verdict']}." for one in models]
    return {
        **by_stack[0][1],
        "ok": all(model["ok"] for model in models),
        "verdict": _verdict(models, len(stacks)),
        "environment": environments.pop("", None),
        "findings": list(findings.values()),
        "paths": paths,
        "models": models,
        "notes": notes if models[1:] else [],
        **({"stacks": environments} if environments else {}),
    }

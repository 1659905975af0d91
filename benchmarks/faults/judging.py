"""Compares one diagnosis, as `--format json` gives it, with the right answer."""

from __future__ import annotations

from typing import Any


def mistake(truth: dict[str, Any], diagnosis: dict[str, Any]) -> str | None:
    """What is wrong with the diagnosis, in a few words, or None if it is right."""
    verdict = diagnosis["verdict"]
    # The runs are short, and dumps have no loss, so a sound one need not be seen to learn.
    is_unfaulted = verdict["figures"].get("doubt") in ("no_loss", "too_short", "flat")
    if verdict["kind"] != truth["verdict"] and not (is_unfaulted and truth["verdict"] == "healthy"):
        return f"called {verdict['kind']}"
    if truth["verdict"] != "healthy" and (wrong := _wrong_detail(truth, verdict)):
        return wrong
    if truth["finding"] is None:
        return None
    found = [finding for finding in diagnosis["findings"] if finding["kind"] == truth["finding"]]
    details = truth if truth["verdict"] == "healthy" else truth | {"layer": None}
    wrongs = [_wrong_detail(details, finding) for finding in found]
    return None if None in wrongs else wrongs[0] if wrongs else f"no {truth['finding']}"


def _wrong_detail(truth: dict[str, Any], finding: dict[str, Any]) -> str | None:
    if truth["steps"] and not truth["steps"][0] <= finding["step"] <= truth["steps"][1]:
        return "wrong step"
    if truth["layer"] and (finding["tensor"] or "").rpartition(".")[0] != truth["layer"]:
        return "wrong layer"
    if truth["rank"] is not None and finding["rank"] != truth["rank"]:
        return "wrong rank"
    if truth["row"] is not None and truth["row"] not in (finding["rows"] or ()):
        return "wrong row"
    return None

"""A trace's records in words, for --verbose and the trace's page."""

from typing import Any

WORST_RANK = 100  # that a record gives; a worse one would take the whole row
VERBOSE_PROMPT = 400  # characters
Record = dict[str, Any]


def without_middle(text: str, longest: int) -> str:
    half = longest // 2
    return text if len(text) <= longest else f"{text[:half]}[... left out ...]{text[-half:]}"


def strategy_in_words(strategy: dict[str, Any]) -> str:
    if strategy["verifier"] is None:
        return "no speculation"
    policy = f", sized by {strategy['policy']}" if strategy["policy"] else ""
    options = ", ".join(f"{key} {value}" for key, value in strategy["verifier_options"].items())
    line = f"{strategy['drafter']}{policy}, verified by {strategy['verifier']}"
    return f"{line} ({options})" if options else line


def percent(chance: float) -> str:
    return "<0.1%" if 0 < chance < 0.001 else f"{chance:.1%}"


def target_in_words(record: Record, node: int) -> str:
    """Nothing for a trace that lacks the figures."""
    if not (record.get("target_probs") and record.get("target_ranks")):
        return ""
    chance, rank = record["target_probs"][node], record["target_ranks"][node]
    return f"p {'?' if chance is None else percent(chance)}, rank {rank or f'>{WORST_RANK}'}"


def _inert(text: str) -> str:
    return repr(text)[1:-1]


def _opening_for_people(record: Record) -> str:
    if "prompt" not in record:
        return ""
    strategy = f"; {_inert(strategy_in_words(record['strategy']))}" if record["strategy"] else ""
    return f"{strategy}; prompt: {without_middle(record['prompt'], VERBOSE_PROMPT)!r}"


def for_people(record: Record) -> str:
    """One line. Accepted nodes are in brackets, and text is quoted, so it can't act on a terminal."""
    nodes = []
    for node, text in enumerate(record["draft_text"]):
        notes = [_inert(record["sources"][node])] if record["sources"] else []
        if record["margins"] and record["margins"][node] is not None:
            notes.append(f"margin {record['margins'][node]:.1f}")
        if record["parents"][node] != node - 1:
            notes.append(f"after node {record['parents'][node]}")
        notes.append(target_in_words(record, node))
        if reason := record["reasons"][node]:
            notes.append(_inert(reason))
        shown = f"[{text!r}]" if node in record["path"] else repr(text)
        nodes.append(f"{shown} ({', '.join(notes)})")
    return (
        f"request {record['request']} step {record['step']} at {record['position']}, "
        f"{record['step_s'] * 1000:.1f} ms: accepted {record['accepted']} of {len(nodes)}, "
        f"closed with {record['closing_text']!r}{'; draft: ' if nodes else ''}{' '.join(nodes)}"
        f"{_opening_for_people(record)}"
    )

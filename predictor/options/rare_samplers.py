"""The settings of llama.cpp's rarer samplers, under its names and with its defaults."""

from __future__ import annotations

from dataclasses import dataclass

from predictor.options.declaration import CheckedOptions, Group
from predictor.options.kinds import Integer, Number, Strings

RARE = Group("llama.cpp's other samplers", "answer")
_MOST = 2**31 - 1


@dataclass(kw_only=True)
class RareSamplers(CheckedOptions):
    dry_multiplier: float = RARE.option(
        0.0,
        Number(0, 1000),
        "DRY: taken off the logit of a token that would extend a repeat. 0 turns it off.",
    )
    dry_base: float = RARE.option(1.75, Number(1, 100), "DRY's penalty grows by this for each further token.")
    dry_allowed_length: int = RARE.option(2, Integer(1, 1024), "DRY lets a repeat of this many tokens be.")
    dry_penalty_last_n: int = RARE.option(
        64, Integer(-1, _MOST), "DRY looks at this many latest tokens, of the prompt too. -1 is all."
    )
    dry_sequence_breakers: tuple[str, ...] = RARE.option(
        ("\n", ":", '"', "*"),
        Strings(most=256, longest=64),
        "A token that holds one of these ends a repeat for DRY, and goes free. The flag may be repeated.",
    )
    top_n_sigma: float = RARE.option(
        -1.0,
        Number(-1, 1000),
        "Keep logits within this many standard deviations of the best. 0 or less is off.",
    )
    typical_p: float = RARE.option(
        1.0,
        Number(0, 1),
        "Keep the tokens whose surprise is nearest the entropy, up to this mass. 1 turns it off.",
    )
    xtc_probability: float = RARE.option(
        0.0,
        Number(0, 1),
        "XTC: the chance of dropping all likely tokens but the least likely. 0 turns it off.",
    )
    xtc_threshold: float = RARE.option(
        0.1, Number(0, 1), "The probability from which XTC counts a token as likely. Over 0.5 it is off."
    )
    min_keep: int = RARE.option(
        0, Integer(0, _MOST), "The fewest tokens that typical_p, top_p, min_p and XTC each leave."
    )
    dynatemp_range: float = RARE.option(
        0.0,
        Number(0, 1000),
        "The temperature moves this far either way, up with the entropy. 0 turns it off.",
    )
    dynatemp_exponent: float = RARE.option(
        1.0, Number(0, 100), "The power of the relative entropy by which that temperature moves."
    )
    mirostat: int = RARE.option(
        0,
        Integer(0, 2),
        "The version of Mirostat, which replaces the penalties and the filters. 0 turns it off.",
    )
    mirostat_tau: float = RARE.option(5.0, Number(0, 100), "The surprise that Mirostat aims for, in bits.")
    mirostat_eta: float = RARE.option(0.1, Number(0, 10), "How fast Mirostat learns.")

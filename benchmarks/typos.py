"""python -m benchmarks.typos: how many typos each verifier leaves in a text that is proofread."""

import re

from predictor import PredictorArgument
from predictor.evaluation.internals import SharedModels

# Each typo is in brackets.
TEXTS = [
    "The [libary] opens at nine, and [vistors] may [borow] up to five books at a time. Books that are "
    "[retruned] late cost ten cents for each [adittional] day.",
    "We [recieved] your order on Monday and will [delivr] it before the end of the week. Please make sure "
    "that [somone] is at home, [becuase] the driver needs a [signiture].",
    "The [goverment] has [anounced] a new plan to build more houses near the [raliway] station. Work will "
    "[begn] in the spring and should be [finsihed] within three years.",
    "To make the soup, cut the [onoins] into small [peices] and fry them in butter. Add the [tomatos] and "
    "let the [mixtrue] cook for twenty [minuets].",
    "Our team worked [togther] for six months on this [projcet]. The results were [definately] better than "
    "we had [expceted], and we are [greatful] for your help.",
]
PROMPTS = [
    f"Fix the typos in this text. Reply with the corrected text only.\n\n{re.sub('[][]', '', text)}"
    for text in TEXTS
]
SEEDS = 8
SIDES = {
    "no speculation": {"speculate_method": "none"},
    "exact": {"speculate_method": "inference_with_reference"},
    "topp_window": {
        "speculate_method": "inference_with_reference",
        "speculate_verify_strategy": "topp_window",
    },
}


def main():
    typos, models = [re.findall(r"\[(\w+)]", text) for text in TEXTS] * SEEDS, SharedModels()
    for name, options in SIDES.items():
        answers = models.fresh(PredictorArgument(**options, seed=0, max_length=64, batch_size=8)).predict(
            PROMPTS * SEEDS
        )
        left = [
            typo
            for own, answer in zip(typos, answers, strict=True)
            for typo in own
            if typo in re.findall(r"\w+", answer)
        ]
        print(f"{name}: {len(left)} of {sum(map(len, typos))} typos are left: {', '.join(sorted(set(left)))}")


if __name__ == "__main__":
    main()

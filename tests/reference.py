"""What transformers computes, in float32."""

import torch
from transformers import AutoModelForCausalLM


def load_reference(model):
    torch.set_num_threads(1)
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


def reference_logits(reference, prompt, answer):
    """[len(answer), vocabulary]: the logits from which each token of the answer is chosen."""
    with torch.no_grad():
        return reference(torch.tensor([[*prompt, *answer[:-1]]])).logits[0, len(prompt) - 1 :]


def reference_logprobs(logits, answer):
    return logits.log_softmax(-1)[range(len(answer)), answer].tolist()

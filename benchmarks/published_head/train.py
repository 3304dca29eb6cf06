"""Trains a small EAGLE-3 head with the model code of `speculators`, and notes what that code drafts.

    python -m benchmarks.published_head.train TRAINING.jsonl HELD_OUT.jsonl HEAD

Both files come from `answers`. It runs in the environment of tests/published_heads/record.py, and uses
nothing of predictor. Beside the head, it writes outside_drafts.json: for each held-out answer, how many
tokens of the chain after each of its tokens are right.
"""

import argparse
import copy
import json
import random
import time
from collections import Counter
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from speculators.losses import resolve_loss_config
from speculators.models import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch
from transformers import AutoModelForCausalLM, get_cosine_schedule_with_warmup

DEPTH = 3


def read_answers(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def new_head(target, folder, answers, vocabulary):
    counts = Counter(token for answer in answers for token in answer["answer_ids"])
    kept = torch.tensor(sorted(token for token, _ in counts.most_common(vocabulary)))
    layer = copy.deepcopy(target.config)
    layer.num_hidden_layers, layer.tie_word_embeddings = 1, False
    return Eagle3DraftModel.from_training_args(
        layer,
        t2d=torch.isin(torch.arange(layer.vocab_size), kept),
        d2t=kept - torch.arange(len(kept)),
        verifier_name_or_path=folder,
        draft_vocab_size=len(kept),
        draft_attn_impl="sdpa",
        ttt_steps=DEPTH,
        norm_before_residual=True,
        fc_norm=True,
    ).float()


@torch.no_grad()
def batch_of(target, head, answer):
    """One text as the head's forward takes it. The prompt's rows count too, as labels are distributions."""
    tokens, last = torch.tensor(answer["prompt_ids"] + answer["answer_ids"]), []
    with target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0][0])):
        hidden = target.model(tokens[None], output_hidden_states=True, use_cache=False).hidden_states
    batch = {
        "input_ids": tokens,
        "hidden_states": torch.cat([hidden[layer][0] for layer in head.target_layer_ids], -1),
        "verifier_last_hidden_states": last[0],
        "loss_mask": torch.ones_like(tokens, dtype=torch.bool),
        "position_ids": torch.arange(len(tokens)),
        "lengths": torch.tensor([len(tokens)]),
    }
    batch = {name: value[None] for name, value in shift_batch(batch).items() if name != "lengths"}
    return batch | {"document_ids": torch.zeros_like(batch["input_ids"])}


def train(head, batches, epochs):
    optimizer = torch.optim.AdamW(head.parameters(), 1e-3, (0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, 30, epochs * len(batches))
    loss_config = resolve_loss_config("kl_div", "eager")
    for epoch in range(epochs):
        total = 0.0
        for batch in random.Random(epoch).sample(batches, len(batches)):
            with torch.autocast("cpu", torch.bfloat16):
                _, loss, _ = head(**batch, ttt_steps=DEPTH, ttt_step_loss_decay=0.8, loss_config=loss_config)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            total += loss.item()
        print(f"epoch {epoch + 1}: loss {total / len(batches):.3f}, {time.process_time():.0f} s", flush=True)


@torch.no_grad()
def right_lengths(target, head, answer):
    """The forward feeds the text's own tokens, which are the chain's for as long as the chain is right."""
    drafts, _, _ = head(
        **batch_of(target, head, answer), ttt_steps=DEPTH, loss_config=resolve_loss_config("kl_div", "eager")
    )
    chains = torch.cat(drafts).T[len(answer["prompt_ids"]) - 1 :]  # row 0 holds the text's second token
    following = torch.tensor(answer["answer_ids"][1:] + [-1] * DEPTH).unfold(0, DEPTH, 1)
    return (chains + head.d2t[chains] == following).cumprod(1).sum(1).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("training", "held_out", "head"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vocabulary", type=int, default=4096)
    parser.add_argument("--epochs", type=int, default=4, help="with 0, it judges the head that is there")
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    torch.manual_seed(0)
    folder = given.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["config.json", "model*.safetensors*"])
    target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    if given.epochs:
        answers = read_answers(given.training)
        head = new_head(target, folder, answers, given.vocabulary)
        batches = [batch_of(target, head, answer) for answer in answers]
        rows = sum(batch["input_ids"].numel() for batch in batches)
        print(f"{rows} rows of features, {time.process_time():.0f} s", flush=True)
        train(head, batches, given.epochs)
        head.to(torch.bfloat16).save_pretrained(given.head)

    config = Eagle3DraftModel.config_class.from_pretrained(given.head)
    config.transformer_layer_config._attn_implementation = "sdpa"
    head = Eagle3DraftModel.from_pretrained(given.head, config=config).float().eval()
    target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    judged = [own | {"right": right_lengths(target, head, own)} for own in read_answers(given.held_out)]
    (given.head / "outside_drafts.json").write_text(json.dumps({"depth": DEPTH, "answers": judged}))
    print(f"done, {time.process_time():.0f} s")


if __name__ == "__main__":
    main()

"""Heads as `speculators`, `dflash` and transformers run them. Nothing here keeps a cache.

Each is called with the target's hidden states, the committed text (whose last token the target has not
read) and a path of drafted tokens. It gives the logits of the token after that path, over the draft
vocabulary, and any confidence logit.
"""

import copy
import re
from unittest import mock

import torch
from dflash import model as z_lab
from safetensors.torch import load_file
from speculators import SpeculatorModel, SpeculatorModelConfig, SpeculatorsConfig, VerifierConfig
from speculators.convert.mtp.converter import MTP_EXACT_REMAP, MTP_PREFIX_REMAP, MTPConverter
from speculators.models import MTPDraftModel, MTPSpeculatorConfig
from speculators.models.eagle3.data import shift_batch
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig
from transformers.models.ernie4_5_moe import modeling_ernie4_5_moe as ernie


def _ids(tokens):
    return torch.tensor([tokens])


def _padded(states, rows):
    """Rows that the target has not read are zeros, so that a head can't see ahead."""
    return torch.nn.functional.pad(states, (0, 0, 0, rows - states.shape[1]))


def _calls(module):
    """A list that gains the input and the output of each call."""
    calls = []
    module.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output)))
    return calls


class Speculator:
    @staticmethod
    def new(case):
        own = SpeculatorsConfig(
            algorithm=case.kind,
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=4)],
            default_proposal_method="greedy",
            verifier=VerifierConfig.from_pretrained(case.target),
        )
        config = SpeculatorModelConfig.registry[case.kind](
            transformer_layer_config=dict(case.layer), speculators_config=own, **case.settings
        )
        return SpeculatorModel.registry[case.kind](config)

    def __init__(self, folder, target):
        config = SpeculatorModelConfig.from_pretrained(folder)
        config.transformer_layer_config._attn_implementation = "eager"
        self.model = SpeculatorModel.from_pretrained(folder, config=config).eval()
        self.t2d = self.model.t2d

    def features(self, hidden, rows):
        return _padded(torch.cat([hidden[layer] for layer in self.model.target_layer_ids], -1), rows)


class Eagle3(Speculator):
    def __init__(self, folder, target):
        super().__init__(folder, target)
        if "embed_tokens.weight" not in load_file(f"{folder}/model.safetensors"):
            # It takes the target's by itself only if the memory that it left unset holds a NaN.
            self.model.embed_tokens.load_state_dict(target.get_input_embeddings().state_dict())
        self._outputs = _calls(self.model.lm_head)

    def __call__(self, hidden, text, path):
        tokens = torch.tensor(text + path)
        unused = dict.fromkeys(("verifier_last_hidden_states", "loss_mask", "lengths"), tokens)
        features, positions = self.features(hidden, len(tokens))[0], torch.arange(len(tokens))
        batch = shift_batch(
            {"input_ids": tokens, "hidden_states": features, "position_ids": positions} | unused
        )
        given = {name: value[None] for name, value in batch.items() if name not in unused}
        self.model(**given, document_ids=torch.zeros_like(given["input_ids"]), ttt_steps=len(path) + 1)
        return self._outputs[-1][1][0, len(text) - 2], None


class Block(Speculator):
    """DFlash and DSpark, whose forwards hand their logits to `compute_metrics`."""

    def __call__(self, hidden, text, path):
        config = self.model.config
        tokens = _ids(text + path + [0] * config.block_size)
        rows = tokens.shape[1]
        with mock.patch(f"{type(self.model).__module__}.compute_metrics", return_value=(0, {})) as metrics:
            self.model(
                hidden_states=self.features(hidden, rows),
                input_ids=tokens,
                loss_mask=torch.arange(rows)[None] == len(text) - 1,  # the one anchor
                verifier_last_hidden_states=_padded(hidden[-1], rows),
                document_ids=torch.zeros_like(tokens),
                max_anchors=1,
            )
        given, row = metrics.call_args.args, len(path) + (not config.sample_from_anchor)
        return given[0][0, row], given[2][0, row] if config.speculators_model_type == "dspark" else None


class ZLab:
    t2d = None

    @staticmethod
    def new(case):
        return z_lab.DFlashDraftModel(AutoConfig.for_model(**case.layer, **case.settings))

    def __init__(self, folder, target):
        self.model, self._target = z_lab.DFlashDraftModel.from_pretrained(folder).eval(), target

    def __call__(self, hidden, text, path):
        block = _ids(text[-1:] + [self.model.mask_token_id] * (self.model.block_size - 1))
        states = self.model(
            target_hidden=z_lab.extract_context_feature(hidden, self.model.target_layer_ids),
            noise_embedding=self._target.get_input_embeddings()(block),
            position_ids=torch.arange(len(text) - 1 + self.model.block_size)[None],
        )
        return self.model.compute_logits(states, self._target.lm_head)[0, 1 + len(path)], None


class Mtp:
    """Only the first step is the outside code's own. Deeper ones append the last output to the features, as
    vLLM and FastDeploy do when they serve; `speculators` trains them without the text's keys.
    """

    t2d = None

    def __call__(self, hidden, text, path):
        features = hidden[-1]  # transformers gives it after the last norm
        for depth in range(len(path) + 1):
            states, logits = self.step(features, text + path[:depth])
            features = torch.cat([features, states[:, -1:]], 1)
        return logits[0, -1], None


class QwenMtp(Mtp):
    @staticmethod
    def shapes(config):
        """With the names of Qwen's checkpoints, which hold each expert of this layer apart."""
        model = MTPDraftModel(MTPSpeculatorConfig(transformer_layer_config=copy.deepcopy(config)))
        shapes = {}
        for name, tensor in model.mtp_layers.state_dict(prefix="mtp_layers.").items():
            theirs, ours = next(
                pair for pair in (*MTP_EXACT_REMAP.items(), *MTP_PREFIX_REMAP) if name.startswith(pair[1])
            )
            name = name.replace(ours, theirs)
            if found := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name):
                parts, (count, outputs, inputs) = found[2].split("_"), tensor.shape
                names = [f"{found[1]}.{n}.{part}_proj.weight" for n in range(count) for part in parts]
                shapes |= dict.fromkeys(names, (outputs // len(parts), inputs))
            else:
                shapes[name] = tensor.shape
        return shapes

    def __init__(self, folder, target):
        self.model = MTPDraftModel.from_training_args(
            copy.deepcopy(target.config), num_speculative_steps=1, verifier_name_or_path=folder
        ).eval()
        layer = self.model.mtp_layers.state_dict(prefix="mtp_layers.")
        assert layer.keys() == MTPConverter().convert_to_state_dict(folder).keys()
        self._outputs = _calls(self.model.lm_head)

    def step(self, features, tokens):
        self.model(input_ids=_ids([*tokens, 0]), hidden_states=features)  # it wants a label for the last row
        return self._outputs[-1]


class ErnieMtp(Mtp):
    """transformers' ERNIE layers, joined as in FastDeploy."""

    @staticmethod
    def parts(config):
        size, eps = config.hidden_size, config.rms_norm_eps
        parts = {
            "mtp_emb_norm": ernie.Ernie4_5_MoeRMSNorm(size, eps),
            "mtp_hidden_norm": ernie.Ernie4_5_MoeRMSNorm(size, eps),
            "mtp_linear_proj": torch.nn.Linear(2 * size, size, bias=False),
            "mtp_block": ernie.Ernie4_5_MoeDecoderLayer(config, 0),  # the first layer is dense
        }
        return torch.nn.ModuleDict({name: torch.nn.ModuleList([part]) for name, part in parts.items()})

    @classmethod
    def shapes(cls, config):
        return {name: tensor.shape for name, tensor in cls.parts(config).state_dict(prefix="model.").items()}

    def __init__(self, folder, target):
        self._parts, self._target = self.parts(target.config).eval(), target
        stored = load_file(f"{folder}/model.safetensors")
        self._parts.load_state_dict({n.removeprefix("model."): t for n, t in stored.items() if ".mtp_" in n})

    def step(self, features, tokens):
        model, rows = self._target.model, features.shape[1]
        embedding_norm, hidden_norm, projection, layer = (part[0] for part in self._parts.values())
        embedded = embedding_norm(model.embed_tokens(_ids(tokens[1:])))
        states = projection(torch.cat([embedded, hidden_norm(features)], -1))
        states = layer(
            states,
            position_embeddings=model.rotary_emb(states, torch.arange(rows)[None]),
            attention_mask=torch.full((1, 1, rows, rows), -torch.inf).triu(1),
        )
        states = model.norm(states)
        return states, self._target.lm_head(states)


KINDS = {"eagle3": Eagle3, "dflash": Block, "dspark": Block, "z_lab": ZLab}
KINDS |= {"qwen_mtp": QwenMtp, "ernie_mtp": ErnieMtp}

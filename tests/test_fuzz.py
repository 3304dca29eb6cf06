"""Every kind of file that we parse, damaged at random, gives a result or a one-line error."""

import copy
import json
import mmap
import pickle
import shutil
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file

from predictor import ModelArgument, PredictorArgument, PredictorError
from predictor.checkpoints.gguf.header import read_header
from predictor.cli.finished import read_finished
from predictor.cli.flags import parse_flags
from predictor.cli.main import COMMANDS
from predictor.cli.output_lines import encode_line
from predictor.cli.resume import refuse_changed_run, resumed_arguments
from predictor.data.reading import read_data_file
from predictor.model_loader.families import record
from predictor.model_loader.loading import open_checkpoint
from predictor.options.declaration import options_of
from predictor.text.backend_parts import framer, sentencepiece_decoder
from tests.checkpoints.faults import refused
from tests.checkpoints.paddlenlp_files import change_config, write_paddlenlp_model
from tests.fuzzing import (
    VALUES,
    damage_bytes,
    damage_json,
    damage_json_lines,
    damage_safetensors,
    damage_value,
    fuzz,
)
from tests.gguf_model import write_file, write_gguf
from tests.models.adapters import CONFIG, WEIGHTS, save_adapter
from tests.models.saved import save_with_transformers
from tests.models.test_families import FIRSTS, IN_GGUF, MODELS
from tests.published_heads.cases import CASES
from tests.published_heads.folders import stored_files
from tests.published_heads.layouts import GgufEagle3, gguf_qwen
from tests.quantized.files import AWQ, FP8, GPTQ, compressed, write_pair
from tests.text.folders import tokenizer_in
from tests.text.older_tokenizers import write_merges, write_ranks, write_sentencepiece
from tests.tiny_model import write_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on damaged weights

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
GGUF_VALUES = [
    *(None, True, 0, 1, -1, 2, 3, 255, 2**24, 2**32 - 1, 0.5, 1e30, float("nan"), "", "a\nb"),
    *([0], [-1], [1, 2, 2**31 - 1], [0.5], ["a"], [[0]]),
]
CONVERSATION = [{"role": role, "content": "héllo 12"} for role in ("system", "user", "assistant", "user")]


@pytest.fixture(autouse=True)
def in_a_copy_of_the_samples(tmp_path, monkeypatch):
    samples = max((Path(__file__).parent / "promises" / "stored").iterdir())
    monkeypatch.chdir(shutil.copytree(samples, tmp_path / "samples"))


def answer(model, flags=""):
    words = f"--model_name_or_path {model} --prompt abab --max_length 3 --num_threads 1 --seed 0 {flags}"
    COMMANDS["predict"](["--speculate_method", "none", *words.split()])


def fuzz_gguf(path, use, count):
    """Changes a setting or a tensor, and leaves the file well formed. Most damage to bytes does not."""
    reader = gguf.GGUFReader(path)
    metadata = {key: own.contents() for key, own in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {own.name: np.array(own.data) for own in reader.tensors}
    keys = [key for key in metadata if not key.startswith(("general.", "tokenizer."))]

    def damage(_, rng):
        if rng.random() < 0.5:
            changed = metadata | {rng.choice(keys): rng.choice(GGUF_VALUES)}, tensors
        else:
            own = tensors[name := rng.choice(sorted(tensors))]
            shapes = [own.T.copy(), own.ravel(), own[None], own[:, None], own[:1], np.concatenate([own, own])]
            others = [None, -own, own.astype(np.int32), own.astype(np.float16)]
            changed = metadata, tensors | {name: rng.choice(shapes + others)}
        return write_file(Path("damaged.gguf"), *changed).read_bytes()

    fuzz(path, damage, use, count)


def test_a_data_file():
    with open("data.jsonl", "a") as file:
        file.write(json.dumps({"src": CONVERSATION, "reference": ["a", "b"], "seed": "7"}) + "\n")
        file.write(json.dumps({"src": ["a", "b"], "tgt": ["c", "d"]}) + "\n")
    fuzz(
        Path("data.jsonl"),
        damage_json_lines,
        lambda: [encode_line(example.record) for example in read_data_file("data.jsonl")],
        400,
    )


def parse(words):
    given = parse_flags(words, "predictor", "", PredictorArgument, ModelArgument)
    return given.build(PredictorArgument), given.build(ModelArgument)


def test_a_config():
    with open("config.yaml", "a") as file:
        file.write("speculate_verify_options:\n  a: {b: [1, 2020-01-01, 0x1f, 1:30, !!float 1, !!bool no]}\n")
    Path("tagged.yaml").write_text("logit_bias: {1: !!bool maybe}")
    with refused("line 1: a value is not of the type"):
        parse(["--config", "tagged.yaml"])
    fuzz(Path("config.yaml"), damage_bytes, lambda: parse(["--config", "config.yaml"]), 150)


def test_flags():
    flags = [f"--{name}" for name in options_of(PredictorArgument, ModelArgument)]

    def words(_, rng):
        values = [rng.choice([str, json.dumps])(value) for value in rng.choices(VALUES, k=3)]
        pairs = [f"{rng.choice(flags)}{rng.choice('=||')}{value}" for value in values[: rng.randint(1, 3)]]
        text = "|".join(pairs).encode(errors="replace")
        return damage_bytes(text, rng) if rng.random() < 0.3 else text

    path = Path("flags")
    path.write_text("--top_p|0.5")
    fuzz(path, words, lambda: parse(path.read_bytes().decode(errors="surrogateescape").split("|")), 400)


def test_a_resume_record_and_its_output():
    examples, record = read_data_file("data.jsonl"), Path("output.jsonl.resume")
    identity = json.loads(record.read_text())["identity"]
    fuzz(record, damage_json, lambda: refuse_changed_run("output.jsonl", identity), 200)
    given = parse_flags([], "predictor", "", PredictorArgument)
    fuzz(record, damage_json, lambda: resumed_arguments("output.jsonl", given), 200)
    fuzz(Path("output.jsonl"), damage_json_lines, lambda: read_finished("output.jsonl", examples), 200)


def test_a_trace():
    show = partial(COMMANDS["trace"], ["trace.jsonl", "--output_file", "/dev/null"])
    fuzz(Path("trace.jsonl"), damage_json_lines, show, 150)


def test_a_draft_memory():
    flags = "--speculate_method auto --draft_memory memory.safetensors"
    fuzz(Path("memory.safetensors"), damage_safetensors, lambda: answer("model", flags), 20)


@pytest.mark.parametrize(("name", "damage"), [("json", damage_json), ("safetensors", damage_safetensors)])
def test_a_draft_head(name, damage):
    flags = "--speculate_method draft_head --draft_model_name_or_path head --speculate_draft_policy fixed"
    fuzz(Path(f"head/draft_head.{name}"), damage, lambda: answer("model", flags), 25)


@pytest.mark.no_cover
@pytest.mark.parametrize("name", ["eagle3", "z_lab_sliding", "dspark"])
def test_a_published_head(name):
    target = stored_files(CASES[name].target).write_with_tokenizer(Path("target"))
    head = stored_files(name).write(Path("published"))
    flags = f"--speculate_method draft_head --draft_model_name_or_path {head} --speculate_draft_policy fixed"
    fuzz(head / "config.json", damage_json, lambda: answer(target, flags), 15)
    fuzz(head / "model.safetensors", damage_safetensors, lambda: answer(target, flags), 5)


def test_a_published_head_in_gguf():
    target = stored_files("llama").write_with_tokenizer(Path("target"))
    head = GgufEagle3(stored_files("eagle3"), stored_files("llama")).write(Path("eagle3"))
    flags = f"--speculate_method draft_head --draft_model_name_or_path {head} --speculate_draft_policy fixed"
    fuzz_gguf(head, lambda: answer(target, flags), 25)


def test_a_gguf_model_with_its_own_head():
    path = gguf_qwen(stored_files("qwen3_5"), Path("target"))
    fuzz_gguf(path, lambda: answer(path, "--speculate_method mtp --speculate_draft_policy fixed"), 15)


@pytest.mark.parametrize("target", ["qwen3_5", "ernie"])
def test_a_model_with_its_own_head(target):
    folder = stored_files(target).write_with_tokenizer(Path("target"))
    flags = "--speculate_method mtp --speculate_draft_policy fixed"
    fuzz(folder / "config.json", damage_json, lambda: answer(folder, flags), 15)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("config.json", damage_json),
        ("generation_config.json", damage_json),
        ("model.safetensors", damage_safetensors),
    ],
)
def test_a_model_s_files(name, damage):
    fuzz(Path("model", name), damage, lambda: answer("model"), 25)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4},
        {"type": "yarn", "factor": 4, "beta_fast": 32, "mscale": 1, "mscale_all_dim": 2, "truncate": True},
    ],
)
def test_a_config_with_every_setting(scaling):
    rotary = {"rope_scaling": scaling | {"original_max_position_embeddings": 64}, "rope_scaling_type": None}
    windows = {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention"] * 2}
    others = {"auto_map": {"AutoModelForCausalLM": "a.B"}, "quantization_config": {}, "paddlenlp_version": 3}
    change_config(Path("model"), model_type="qwen3", architectures=None, **rotary, **windows, **others)
    fuzz(Path("model/config.json"), damage_json, lambda: open_checkpoint("model", record), 150)


@pytest.mark.parametrize(
    ("config", "scheme"),
    [
        (AWQ | {"modules_to_not_convert": ["gate"]}, {"layout": "awq", "size": 128}),
        (GPTQ | {"dynamic": {"-:.*gate$": {}, ".*up": {"bits": 4}}}, {"layout": "gptq", "order": 0}),
        (compressed(symmetric=False), {"layout": "compressed"}),
        (FP8, {"layout": "fp8"}),
    ],
    ids=["awq", "gptq", "compressed", "fp8"],
)
def test_a_quantized_model(config, scheme):
    def damage(data, rng):
        whole = json.loads(data)
        return json.dumps(whole | {"quantization_config": damage_value(config, rng)}).encode()

    folder, _ = write_pair(Path(), config, {"proj": scheme}, num_hidden_layers=1)
    fuzz(folder / "config.json", damage, lambda: open_checkpoint(str(folder), record), 50)
    fuzz(folder / "model.safetensors", damage_safetensors, lambda: answer(folder), 12)


@pytest.mark.no_cover
@pytest.mark.parametrize("name", FIRSTS)
def test_each_family_s_settings(name):
    def damage_metadata(data, rng):
        """One byte of a value whose key begins with the architecture's name."""
        key = rng.choice([key for key in metadata if key.startswith(f"{metadata['general.architecture']}.")])
        at = data.index(key.encode()) + len(key) + 4 + rng.randrange(4)
        return data[:at] + bytes([rng.choice([0, 1, 3, 127, 255])]) + data[at + 1 :]

    kind, settings = MODELS[name]
    folder = save_with_transformers(Path("family"), kind, **copy.deepcopy(settings))
    if name in IN_GGUF:
        path = write_gguf(Path("family.gguf"), folder)
        metadata = read_header(path).metadata
        fuzz(path, damage_metadata, lambda: open_checkpoint(str(path), record), 15)
    fuzz(folder / "config.json", damage_json, lambda: open_checkpoint("family", record), 30)


def test_paddlenlp_s_weights_and_their_index():
    write_paddlenlp_model(Path("paddle"), shards=2, fused=True, **SIZES)
    for pattern, damage in [("*1-of*", damage_bytes), ("*.index.json", damage_json)]:
        fuzz(next(Path("paddle").glob(pattern)), damage, lambda: answer("paddle"), 15)
    fuzz(Path("paddle/config.json"), damage_json, lambda: answer("paddle"), 15)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle(protocol):
    write_paddlenlp_model(Path("paddle"), **SIZES)
    path, ones = Path("paddle/model_state.pdparams"), np.ones((2, 2), np.float32)
    split = {"llama.b": {"OriginShape": (2, 4), "slices": ["0", "1"]}}
    state = {
        "llama.a.qkv_proj.weight": ones.repeat(3, 1),
        "0": ones,
        "1": ones,
        "UnpackBigParamInfor@@": split,
    }
    path.write_bytes(pickle.dumps(state, protocol))

    def read():
        checkpoint = open_checkpoint("paddle")
        return checkpoint.weights.read("model.a.k_proj.weight"), checkpoint.weights.read("model.b")

    fuzz(path, damage_bytes, read, 200)


def test_a_gguf_file():
    path = write_gguf(Path("a.gguf"), write_tiny_model("source", **SIZES), "Q8_0")
    size = read_header(path).size

    def damage(data, rng):
        """The token list fills the middle of the header."""
        at = rng.choice([rng.randrange(700), size - rng.randrange(1200)])
        return data[:at] + bytes([rng.choice([0, 1, 2, 6, 8, 9, 255, rng.randrange(256)])]) + data[at + 1 :]

    fuzz(path, damage, lambda: answer(path), 50)


def use_tokenizer(folder, template=None):
    tokenizer = tokenizer_in(Path(folder), template)
    ids = tokenizer.encode_prompt("héllo 12 <|end|>" if template == "none" else CONVERSATION, 60).token_ids
    return tokenizer.decode(ids), tokenizer.fingerprint(), tokenizer.template_fingerprint()


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_tokenizer(name):
    fuzz(Path("model", name), damage_json, lambda: use_tokenizer("model"), 100)


def test_a_tokenizer_with_every_part():
    vocabulary = {text: token for token, text in enumerate(["<unk>", "<s>", "l", "ll", "<0x68>", "▁"])}
    model = tokenizers.models.BPE(vocabulary, [("l", "l")], unk_token="<unk>", byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.post_processor, backend.decoder = framer([1], []), sentencepiece_decoder(True)
    backend.add_special_tokens(["<s>"])
    backend.save("tokenizer.json")
    fuzz(Path("tokenizer.json"), damage_json, lambda: use_tokenizer(".", "none"), 300)


@pytest.mark.parametrize("kind", ["GPT2", "Llama3", "Llama"])
def test_an_older_tokenizer(kind):
    folder = Path("older")
    folder.mkdir()
    if kind == "Llama":
        pytest.importorskip("sentencepiece")
        write_sentencepiece(folder / "tokenizer.model")
    else:
        (write_merges if kind == "GPT2" else write_ranks)(folder)
    use = partial(use_tokenizer, folder, "none")
    settings = {"tokenizer_class": f"{kind}Tokenizer", "add_bos_token": True, "add_eos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    size, token = len(tokenizer_in(folder).vocabulary()), {"content": "<|end|>", "lstrip": False}
    settings |= {
        "added_tokens_decoder": {size: token},
        "eos_token": token,
        "additional_special_tokens": ["<a>"],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "added_tokens.json").write_text(json.dumps({"<|end|>": size, "<b>": size + 1}))
    for path in sorted(folder.iterdir()):
        fuzz(path, damage_json if path.suffix == ".json" else damage_bytes, use, 20)


def test_a_chat_template():
    jinja, fragments = Path("template.jinja"), Path("template.json")
    jinja.write_text(
        "{% for m in messages[1:] if m['role'] != 'x' %}{{ (m.content | trim + '\\n') * 1 }}"
        "{{ loop.index % 2 }}{% if not m.role %}{{ raise_exception('a') }}{% break %}{% endif %}"
        "{% endfor %}{{ 1.5 | tojson }}"
    )
    parts = {"system": "{{ system }}", "conversation": ["{{ user }}", "{{ bot }}"], "query": "{{ query }}"}
    fragments.write_text(json.dumps(parts))
    fuzz(jinja, damage_bytes, lambda: use_tokenizer("model", str(jinja)), 100)
    fuzz(fragments, damage_json, lambda: use_tokenizer("model", str(fragments)), 50)


@pytest.mark.parametrize("kind", ["peft", "paddlenlp", "gguf"])
def test_an_adapter(kind):
    folder, down = Path("adapter"), np.full((4, 32), 0.01, np.float32)
    folder.mkdir()
    settings, up = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]}, down.T.copy()
    modules = [f"layers.{layer}.self_attn.q_proj" for layer in range(2)]
    if kind == "peft":
        settings |= {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {"0.*": 2}, "use_rslora": True}
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        halves = {"A": down, "B": up}
        tensors = {f"model.{module}.lora_{x}.weight": halves[x] for module in modules for x in "AB"}
        save_file(tensors | {"model.norm.weight": down[0]}, folder / "adapter_model.safetensors")
    elif kind == "paddlenlp":
        (folder / "lora_config.json").write_text(json.dumps(settings))
        halves = {"A": up, "B": np.tile(down, 2)}
        tensors = {f"llama.{module}.lora_{x}": halves[x] for module in modules for x in "AB"}
        fused = {name.replace("q_proj", "qkv_proj"): array for name, array in tensors.items()}
        save_file(fused, folder / "peft_model.safetensors")
    else:
        metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 6.0}
        tensors = {"blk.0.attn_q.weight.lora_a": down, "blk.0.attn_q.weight.lora_b": up}
        write_file(folder / "a.gguf", metadata, tensors)
    damages = {
        ".json": damage_json,
        ".safetensors": damage_safetensors,
        ".gguf": partial(damage_bytes, within=320),
    }
    for path in sorted(folder.iterdir()):
        flags = f"--lora_path {path if kind == 'gguf' else folder}"
        fuzz(path, damages[path.suffix], partial(answer, "model", flags), 15)


def test_an_adapter_on_experts():
    stacks = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    base = save_with_transformers(Path("base"), "mixtral", num_hidden_layers=1)
    folder = save_adapter(Path("adapter"), base, **stacks)
    for name, damage in [(CONFIG, damage_json), (WEIGHTS, damage_safetensors)]:
        fuzz(folder / name, damage, lambda: answer(base, f"--lora_path {folder}"), 20)


def test_the_fuzzer_sees_memory_that_stays_under_an_earlier_peak(tmp_path, monkeypatch):
    def use():
        if path.read_bytes() == b"damaged":
            hold(40)
            raise PredictorError("refused, but only after the memory was taken")

    def hold(mib):
        with mmap.mmap(-1, mib << 20) as memory:
            memory[:: mmap.PAGESIZE] = b"x" * (len(memory) // mmap.PAGESIZE)

    monkeypatch.setattr("tests.fuzzing.MOST_MIB", 20)
    (path := tmp_path / "file").write_bytes(b"whole")
    hold(80)
    with pytest.raises(AssertionError, match="it takes over 20 MiB"):
        fuzz(path, lambda *_: b"damaged", use, 1)

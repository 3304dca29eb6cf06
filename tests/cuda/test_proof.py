"""The GPU proof under emulation, and that the emulation catches what would go wrong on a card."""

import json
import re

import pytest

from benchmarks.cuda.libraries import Libraries, sanitizer_environment
from benchmarks.cuda.parts import run_part
from custom_ops.compiling import SOURCE
from predictor.model_loader.families import all_families
from tests.cuda.builds import prove

pytestmark = pytest.mark.cuda


def names_in(record, part, path):
    return [own["name"] for own in record["results"] if (own["part"], own["path"]) == (part, path)]


@pytest.mark.timeout(900)
def test_the_whole_proof_passes_without_paddle(build_dir, tmp_path):
    run = prove(tmp_path, "--emulate", "--build_dir", build_dir, "--output_file", "proof.json")
    assert run.returncode == 0, run.stdout + run.stderr
    record = json.loads((tmp_path / "proof.json").read_text())
    assert (record["card"], record["finished"], record["failed"]) == ("emulated", True, 0)
    for path in ("hopper", "portable"):
        assert all(names_in(record, part, path) for part in ("start", "kernels", "bits"))
        assert {name.split()[0] for name in names_in(record, "families", path)} == {
            f.name for f in all_families()
        }
        assert {"n-grams verified by top1", "n-grams verified by topp_window"} < {
            *names_in(record, "generation", path)
        }
    figures = {own["name"]: own["figures"] for own in record["results"]}
    assert figures["n-grams verified by top1"]["tokens_per_step"] > 2
    assert figures["passes in int4"]["milliseconds"]["16 rows after 8"] > 0
    assert figures["answers in bfloat16"]["topp_window"]["tokens_per_s"] > 0
    assert all(names_in(record, part, "hopper") for part in ("heads", "sampling", "peers"))


@pytest.mark.timeout(900)
def test_the_kernels_pass_under_address_sanitizer_in_the_other_order(build_dir, tmp_path):
    run = prove(tmp_path, "--emulate", "--sanitize", "--build_dir", build_dir)
    assert run.returncode == 0, run.stdout + run.stderr
    record = json.loads((tmp_path / "gpu_proof.json").read_text())
    assert {own["part"] for own in record["results"]} == {"kernels"}
    assert "layers" in names_in(record, "kernels", "portable")


def test_a_failed_build_is_recorded_and_the_next_is_tried(tmp_path):
    run = prove(tmp_path, "--emulate", "--part", "bits", CXX="false")
    record = json.loads((tmp_path / "gpu_proof.json").read_text())
    assert (run.returncode, record["finished"], record["failed"]) == (1, True, 2)
    assert "Traceback" not in run.stderr


def test_without_a_gpu_it_says_so_in_one_line(tmp_path):
    run = prove(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert run.returncode == 1
    assert re.fullmatch(r"error: (torch sees no GPU|nvcc was not found); .*\n", run.stderr)


@pytest.fixture
def errors_with(build_dir, tmp_path):
    """Breaks one line of a kernel, and returns what the proof then says of these checks."""

    def run(name, good, bad, checks, path="hopper", is_sanitized=False):
        text = (SOURCE / "cuda" / name).read_text()
        assert text.count(good) == 1
        (tmp_path / name).write_text(text.replace(good, bad))
        library, results = Libraries(build_dir).emulated(is_sanitized, tmp_path / name), []
        setup = {"card": "emulated", "path": path, "is_emulated": True, "is_reversed": False, "only": checks}
        environment = sanitizer_environment() if is_sanitized else None
        run_part("kernels", setup | {"library": str(library)}, results.append, environment=environment)
        return [result.get("error") for result in results]

    return run


TILES, SHAPES, WRONG = "every_tile_of_rows", "attention_of_every_shape", "AssertionError"


@pytest.mark.parametrize(
    ("name", "good", "bad", "check", "symptom"),
    [
        ("product.cu", "AwaitEarlierKernels();  // the inputs", "//", TILES, WRONG),
        ("product.cu", "AwaitGroups<1>();", "AwaitGroups<2>();", TILES, "A changed before"),
        (
            "product.cu",
            "if (step == Own::kSteps - 1) release(stage);",
            "",
            "wide_matrices",
            "deadlock",
        ),
        (
            "product.cu",
            "Await(ring.Empty(stage), parity), ",
            "(void)parity, ",
            "wide_matrices",
            "emulation: ",
        ),
        ("kv_cache.cu", "AwaitEarlierKernels();  // the product", "//", "layers", WRONG),
        ("rows.cu", "AwaitEarlierKernels();\n  float squares", "float squares", "random_programs", WRONG),
        (
            "rows.cu",
            "AwaitEarlierKernels();\n  for (int i = blockIdx.y",
            "for (int i = blockIdx.y",
            "random_programs",
            WRONG,
        ),
        ("experts.cu", "AwaitEarlierKernels();  // the experts have", "//", "experts", WRONG),
        ("delta_rule.cu", "AwaitEarlierKernels();  // the inputs", "//", "steps_between_any_places", WRONG),
        ("top.cu", "AwaitEarlierKernels();  // the slices", "//", "drafting_without_a_wait", WRONG),
        ("attention.cu", "AwaitEarlierKernels();  // keys", "//", SHAPES, WRONG),
        (
            "attention.cu",
            "AwaitCopies<Own::kCount - 1>();",
            "AwaitCopies<Own::kCount>();",
            SHAPES,
            "copies in flight",
        ),
        ("attention.cu", "__syncthreads();  // the stage to be", "//", SHAPES, WRONG),
        (
            "attention_plan.cu",
            "!= SlotAt(b, position)) return false",
            "!= SlotAt(b, position)) break",
            SHAPES,
            WRONG,
        ),
    ],
)
def test_a_broken_kernel_is_caught(errors_with, name, good, bad, check, symptom):
    (error,) = errors_with(name, good, bad, [check])
    assert symptom in error


def test_a_missing_wait_for_a_stage_is_caught_on_the_portable_path(errors_with):
    good = "ArriveAfterCopies(ring.Full(stage));"
    (error,) = errors_with("product.cu", good, "Arrive(ring.Full(stage));", [TILES], "portable")
    assert WRONG in error


def test_an_overrun_is_caught(errors_with):
    (error,) = errors_with(
        "rows.cu",
        "i < job.width; i += kThreads",
        "i <= job.width; i += kThreads",
        ["rows_and_staging"],
        is_sanitized=True,
    )
    assert "heap-buffer-overflow" in error


def test_the_proof_goes_on_after_a_failed_check(errors_with):
    first, second = errors_with(
        "pack.cu", "? block.HalfField(0) :", "? 0 :", ["stored_blocks", "rows_and_staging"]
    )
    assert WRONG in first
    assert second is None

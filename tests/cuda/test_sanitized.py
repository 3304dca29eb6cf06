"""The GPU proof's checks under emulation, with AddressSanitizer and with all work put off until a wait."""

import sys

import pytest

from tests.cuda.builds import (
    EMULATION,
    KERNELS,
    PROOF,
    SANITIZE,
    SOURCE,
    compile_all,
    link,
    run,
    run_sanitized,
)

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def objects(emulation_tools, tmp_path_factory):
    sources = [*KERNELS, PROOF / "probe.cu", EMULATION / "runtime.cc"]
    return compile_all(sources, tmp_path_factory.mktemp("sanitized"), SANITIZE)


@pytest.mark.parametrize("is_reversed", [False, True])
def test_kernels_match_their_references(objects, tmp_path, is_reversed):
    result = run_sanitized(link(objects, tmp_path / "probe.so", SANITIZE), [], is_reversed)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split()[1::2] == [
        "pack_and_embed",
        "gguf_blocks",
        "adapter_and_bias",
        "linear",
        "attention",
        "windows_and_head_norms",
        "attention_in_turns",
        "sample",
        "rows_and_staging",
    ]


@pytest.mark.parametrize(
    ("name", "check", "good", "bad", "symptom"),
    [
        ("attention.cu", "attention", "__syncthreads();  // every slice", "//", "AssertionError"),
        ("attention.cu", "attention", "? position :", "? position + 1 :", "AssertionError"),
        ("decoder.cu", "rows_and_staging", "i < job.width", "i <= job.width", "heap-buffer-overflow"),
    ],
)
def test_a_broken_kernel_is_caught(objects, tmp_path, name, check, good, bad, symptom):
    text = (SOURCE / "cuda" / name).read_text()
    assert text.count(good) == 1
    (tmp_path / name).write_text(text.replace(good, bad))
    broken = objects | compile_all([tmp_path / name], tmp_path, SANITIZE)
    result = run_sanitized(link(broken, tmp_path / "probe.so", SANITIZE), [check], is_reversed=False)
    assert result.returncode != 0
    assert symptom in result.stderr


def test_the_speed_report_runs(emulated_library, tmp_path):
    """Only its shape: the figures of an emulation mean nothing."""
    kernels = {path.name: path for path in emulated_library.parent.glob("*.o") if path.stem != "cuda_ops"}
    library = link(kernels | compile_all([PROOF / "probe.cu"], tmp_path, []), tmp_path / "probe.so", [])
    script = (
        "import sys, probe, speed; sys.modules['torch'] = None\n"
        f"speed.report_speed(probe.Probe({str(library)!r}), [(32, 128)], 64, 1)"
    )
    lines = run([sys.executable, "-c", script], cwd=PROOF).splitlines()
    assert [line.split()[0] for line in lines[2:9]] == [
        "float32",
        "bfloat16",
        "float16",
        "int8",
        "int6",
        "int4",
        "int1",
    ]
    assert all(len(line.split()) == 8 for line in lines[2:9])
    assert "H100 target" in lines[-1]

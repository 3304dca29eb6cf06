import gc
import weakref

from predictor.predictor import pipeline_of
from tests.scripted import load


def test_a_job_is_not_kept_for_the_sake_of_its_prompt(tiny_model):
    predictor, jobs = load(tiny_model, max_length=2, batch_size=1), []
    pipeline = pipeline_of(predictor)
    pipeline.share_preambles()
    pipeline.engine.listeners.append(lambda job, *_: jobs.append((weakref.ref(job), job.preamble)))
    predictor.generate(["Shared: a"])
    gc.collect()
    assert jobs[0][0]() is None
    predictor.generate(["Shared: b"])
    assert jobs[-1][1] == len("Shared: ")

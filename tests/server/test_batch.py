from predictor import PredictorArgument
from predictor.engine.pipeline import Pipeline
from predictor.grammar import compiler
from predictor.model_loader import opening
from predictor.server.batch import Batch


def test_a_batch_shares_the_engines_tokenizer_and_its_grammars_vocabulary(model, monkeypatch):
    calls = []

    def count(module, name):
        usual = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: calls.append(name) or usual(*given))

    count(opening, "load_tokenizer")
    count(compiler, "Vocabulary")
    batch = Batch(Pipeline(PredictorArgument(model_name_or_path=model, num_threads=1)))
    request = {"url": "/v1/completions", "body": {"prompt": "a", "regex": "bc"}}
    ((_, reply),) = batch.replies([(0, request)])
    assert reply.body["choices"][0]["text"] == "bc"
    assert calls == ["load_tokenizer", "Vocabulary"]

"""The metrics and traces of ``dynfusion inspect``, against per-sentence reference computations."""

import json
import math
import subprocess
import sys

import pytest
import torch
import toy
from cached_models import save_cached_model
from commands import run_command

from fairseq_dynfusion import InputError, Inspector, write_report
from fairseq_dynfusion.checkpoint.files import read_checkpoint
from fairseq_dynfusion.fusion import FUSIONS as FUSION_TABLE
from fairseq_dynfusion.fusion import Fusion

FUSIONS = ["none", "shallow", "deep", "cold", "dynamic", "gated"]


@pytest.fixture
def data(toy_data):
    return toy_data / "translation"


@torch.no_grad()
def run_sentence(inspector, source, target):
    """Return the decoder states, the attention, the LM log-probabilities and the target IDs."""
    model = inspector.ensemble.models[0]
    previous = torch.tensor([[2, *target]])
    encoded = model.encode(torch.tensor([[*source, 2]]))
    states, attention = model.decoder.translator(previous, encoded)
    lm, vocabulary = model.decoder.lm.network, model.decoder.dictionary.symbols
    order = torch.tensor([lm.index.get(token, lm.unk) for token in vocabulary])
    log_p = lm.logits(lm(order[previous])[0]).double().log_softmax(1)[:, order]
    return states[0].double(), attention[0], log_p, torch.tensor([*target, 2])


def load_weights(path):
    weights = read_checkpoint(path)["model"]
    return {key.removeprefix("decoder."): w.double() for key, w in weights.items()}


@pytest.mark.parametrize("fusion", FUSIONS)
def test_perplexity_matches_model_at_any_batch_size(data, fusion):
    path = save_cached_model(data, fusion)
    inspector = Inspector(path, data)
    pairs = zip(inspector.sources, inspector.references)
    sample = toy.collate(*zip(*([torch.tensor([*side, 2]) for side in pair] for pair in pairs)))
    log_probs = toy.compute_log_probs(inspector.ensemble.models[0], sample).transpose(1, 2)
    expected = torch.nn.functional.nll_loss(log_probs, sample["target"], ignore_index=1).exp()
    metrics = vars(inspector.figures())
    assert metrics["perplexity"] == pytest.approx(float(expected), rel=1e-5)
    for name, value in vars(Inspector(path, data, batch_size=1).figures()).items():
        assert value == metrics[name] or value == pytest.approx(metrics[name], rel=1e-4)
    assert (metrics["gate"] is not None) == (fusion in ("deep", "cold", "gated"))
    assert (metrics["norm_ratio"] is not None) == (fusion in ("deep", "cold", "dynamic"))
    assert (metrics["wrong_lm_perplexity"] is None) == (fusion == "none")


def test_gated_fusion_metrics_match_reference_computation(data):
    path = save_cached_model(data, "gated")
    inspector, w = Inspector(path, data), load_weights(path)
    sentences = [run_sentence(inspector, *p) for p in zip(inspector.sources, inspector.references)]
    rows = []
    for i, (states, _, log_p, tokens) in enumerate(sentences):
        mismatched_log_p = sentences[(i + 10) % 20][2]
        for t, (s, token) in enumerate(zip(states, tokens)):
            z = w["translator.output.weight"] @ s
            gate = (w["fusion.gate_layer.weight"] @ s + w["fusion.gate_layer.bias"]).sigmoid()
            fused, without_lm = (z + gate * log_p[t]).softmax(0), z.softmax(0)
            is_correct, was_correct = fused.argmax() == token, without_lm.argmax() == token
            row = {
                "perplexity": fused[token].log(),
                "wrong_lm_perplexity": (
                    z + gate * mismatched_log_p[t % len(mismatched_log_p)]
                ).log_softmax(0)[token],
                "without_lm_perplexity": without_lm[token].log(),
                "lm_perplexity": log_p[t, token],
                "lm_share": (fused - without_lm).clamp(min=0).sum(),
                "changed": fused.argmax() != without_lm.argmax(),
                "corrected": is_correct and not was_correct,
                "spoilt": was_correct and not is_correct,
                "gate": gate,
            }
            rows.append(row)
    metrics = inspector.figures()
    assert (metrics.sentences, metrics.tokens) == (20, len(rows)) and metrics.changed > 0
    for name in rows[0]:
        mean = sum(float(row[name]) for row in rows) / len(rows)
        expected = math.exp(-mean) if "perplexity" in name else mean
        assert getattr(metrics, name) == pytest.approx(expected, rel=1e-5), name


@pytest.mark.parametrize("fusion", ["dynamic", "cold", "deep"])
def test_norms_match_output_matrix_halves(data, fusion):
    path = save_cached_model(data, fusion)
    w, metrics = load_weights(path), Inspector(path, data).figures()
    halves = w["translator.output.weight"] + w.get("fusion.correction.weight", 0)
    translator, lm = (float(m.square().sum().sqrt()) for m in (halves, w["fusion.output.weight"]))
    actual = metrics.translator_norm, metrics.lm_norm, metrics.norm_ratio
    assert actual == pytest.approx((translator, lm, translator / lm), rel=1e-5)


@pytest.mark.parametrize("extra_tokens", [(), ("only-the-lm-knows",)])
def test_trace_word_attention_matches_thesis_equation(data, extra_tokens):
    path = save_cached_model(data, "dynamic", "--reverse-source", extra_tokens)
    inspector, w = Inspector(path, data), load_weights(path)
    decoder = inspector.ensemble.models[0].decoder
    table = w["fusion.table"] if extra_tokens else w["translator.embed_tokens.weight"].tanh()
    vocabulary = (decoder.lm.network if extra_tokens else decoder.dictionary).symbols
    for trace in inspector.traces([5, 2, 11], force=True):
        pair = inspector.sources[trace.line_number - 1], inspector.references[trace.line_number - 1]
        states, attention, log_p, _ = run_sentence(inspector, *pair)
        assert [step.token for step in trace.steps] == [*trace.reference.split(), "</s>"]
        assert trace.source_tokens == [*trace.source.split(), "</s>"]
        for step, s, row, lm in zip(trace.steps, states, attention, log_p.exp()):
            weights = (table @ (w["fusion.query.weight"] @ s if extra_tokens else s)).softmax(0)
            top = sorted(zip(vocabulary, weights.tolist()), key=lambda pair: -pair[1])[:5]
            assert dict(step.word_attention) == pytest.approx(dict(top), abs=1e-5)
            assert step.source_attention == pytest.approx(row.tolist(), abs=1e-5)
            if not extra_tokens:
                assert step.word_attention_mass == pytest.approx(float(weights @ lm), abs=1e-5)
                assert step.lm_top[0].token == vocabulary[lm.argmax()]


def test_traces_match_fairseq_generate(data):
    path = save_cached_model(data, "gated")
    output = run_command(
        "fairseq-generate", data, "--gen-subset valid --beam 2 --lenpen 0 --path", path
    )
    traces = Inspector(path, data).traces(beam=2, lenpen=0)
    assert [trace.translation for trace in traces] == output.hypotheses[:10]
    totals = [sum(math.log(step.probability) for step in trace.steps) for trace in traces]
    assert totals == pytest.approx(output.scores[:10], abs=1e-3)


def test_json_output_requires_neither_mecab_nor_matplotlib(data):
    path = save_cached_model(data, "gated")
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['MeCab', 'ipadic', 'matplotlib']))\n"
        "from fairseq_dynfusion.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "inspect", "--json", "--model", path, "--data", data]
    printed = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    metrics = Inspector(path, data).figures()
    assert printed.keys() == vars(metrics).keys()
    assert printed["wrong_lm_perplexity"] == pytest.approx(metrics.wrong_lm_perplexity)


def test_invalid_inputs_are_rejected(data):
    path = save_cached_model(data, "none")
    with pytest.raises(InputError, match="name a split"):
        Inspector(path, data, "dev")
    with pytest.raises(InputError, match="--lines 21 is out of range; use a value from 1 to 20"):
        Inspector(path, data).traces(range(1, 10**12))
    with pytest.raises(InputError, match="1 sources but 2 references"):
        Inspector(path, data, sources=["1"], references=["ki", "ka"])


class LearnedWeightFusion(Fusion):
    """The method of docs/extending.md, with attributes named like parts of the built-in ones."""

    reads = "log_probs"

    def __init__(self, setting):
        super().__init__(setting)
        self.weight = torch.nn.Parameter(torch.tensor(0.1))
        self.gate, self.output = torch.nn.Linear(3, 3), torch.nn.Identity()
        self.word_attention = self.table = 1

    def forward(self, inputs):
        return inputs.logits + self.weight * inputs.lm.log_probs


class InspectableWeightFusion(LearnedWeightFusion):
    def inspect_gate(self, inputs):
        return self.weight.expand(len(inputs.state), 1)


@pytest.mark.parametrize("method", [LearnedWeightFusion, InspectableWeightFusion])
def test_custom_fusion_reports_only_values_from_its_hooks(data, tmp_path, monkeypatch, method):
    monkeypatch.setitem(FUSION_TABLE, "shallow", method)
    path = save_cached_model.__wrapped__(data, "shallow")
    inspector, weight = Inspector(path, data), float(load_weights(path)["fusion.weight"])
    metrics, traces = inspector.figures(), inspector.traces([1], force=True)
    gate = pytest.approx(weight) if method is InspectableWeightFusion else None
    assert metrics.gate == gate and traces[0].steps[0].gate == gate
    assert metrics.lm_norm is metrics.word_attention_mass is None and metrics.lm_share > 0
    write_report(tmp_path / "report.html", metrics, traces)
    assert "Without LM" in (tmp_path / "report.html").read_text(encoding="utf-8")

"""Every kind of translator through every command that decodes, on a GPU and on the CPU."""

import contextlib
import json
from types import SimpleNamespace

import pytest
import tiny_arpa
import toy
from commands import CommandResult, build_override_arguments
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq_cli import generate, interactive
from prepared_toy import prepare_toy_data, read_raw_lines, save_untrained_model

from fairseq_dynfusion.cli import main

LAYERS = "--encoder-layers 1 --decoder-layers 1 --encoder-ffn-embed-dim 16"
CONVOLUTIONS = "--encoder-kernel-size-list [3] --decoder-kernel-size-list [3]"
MULTILINGUAL = (
    "--task translation_multi_simple_epoch --lang-pairs src-tgt,tgt-src --encoder-langtok src "
    "--decoder-langtok"
)
MODEL_KINDS = {
    "dynamic": "--arch dynamic_fusion_lstm --fusion-lm {lm}",
    "fusion_transformer": f"--arch fusion_transformer {LAYERS} --fusion gated --fusion-lm {{lm}}",
    "lstm": "--arch lstm --decoder-out-embed-dim 16 --encoder-bidirectional",
    "transformer": f"--arch transformer {LAYERS}",
    "fconv": "--arch fconv --encoder-layers [(16,3)] --decoder-layers [(16,3)]",
    "lightconv": f"--arch lightconv {LAYERS} {CONVOLUTIONS}",
    "multilingual": f"--arch transformer {LAYERS} {MULTILINGUAL}",
}
MAX_LENGTH = 4


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The data, LMs, a shortlist, and a stock LSTM as the channel."""
    root = tmp_path_factory.mktemp("model-kinds")
    data = prepare_toy_data(root)
    for lang in ("src", "tgt"):
        lines = read_raw_lines(data, f"test.{lang}")[:3]
        (root / f"dev.{lang}").write_text("\n".join(lines) + "\n")
    main(["shortlist", "--data", str(data), "--out", str(root / "shortlist.txt")])
    tiny_arpa.write_arpa(root / "lm.arpa", toy.WORDS)
    _, _, cfg = toy.build_model(data / "translation", f"{MODEL_KINDS['lstm']} {toy.TINY_FLAGS}")
    cfg.task.source_lang, cfg.task.target_lang = "tgt", "src"
    toy.save_checkpoint(toy.build_model_from_config(cfg)[0], cfg, root / "channel.pt")
    return SimpleNamespace(root=root, data=data, lm=toy.save_lm(root / "lm"))


@pytest.fixture(scope="module", params=MODEL_KINDS)
def model(request, files):
    flags = f"{MODEL_KINDS[request.param].format(lm=files.lm)} {toy.TINY_FLAGS}"
    return save_untrained_model(files.data, flags, files.root / f"{request.param}.pt")


@pytest.fixture
def run_on_both_devices(files, model, capsys):
    def run(command, flags):
        """Return the JSON that the command prints on the GPU, and that on the CPU."""
        outputs = []
        for device_flags in ([], ["--cpu"]):
            arguments = [command, "--model", str(model), "--data", str(files.data), *device_flags]
            arguments += ["--source-lang", "src", "--target-lang", "tgt", "--json", "--overwrite"]
            arguments += flags.format(name=f"{model.stem}{len(device_flags)}").split()
            with contextlib.chdir(files.root):
                exit_code, output = main(arguments), capsys.readouterr()
            assert exit_code == 0, output.err
            lines = output.out.splitlines() if command == "translate" else [output.out]
            outputs.append(list(map(json.loads, lines)))
        return outputs

    return run


def approximate(value):
    if isinstance(value, dict):
        return {key: approximate(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(approximate, value))
    return pytest.approx(value, rel=0.01, abs=0.01) if isinstance(value, float) else value


@pytest.mark.parametrize(
    "flags",
    [
        "--shallow-lm lm.arpa lm/lm.pt --ilm-weight 0.2 --channel-model channel.pt --replace-unk",
        "--shortlist shortlist.txt --early-stop --shallow-lm lm.arpa",
        "--beam-margin 1 --no-repeat-ngram-size 2 --shallow-lm lm.arpa --ilm-weight 0.2",
    ],
    ids=["channel", "shortlist", "margin"],
)
def test_translate(run_on_both_devices, flags):
    search = f"--input dev.src --beam 2 --max-length {MAX_LENGTH}"
    actual, expected = run_on_both_devices("translate", f"{search} {flags}")
    assert len(expected) == 3 and actual == approximate(expected)


def test_tune(run_on_both_devices):
    flags = f"--input dev.src --ref dev.tgt --beam 2 --max-length {MAX_LENGTH} --workers 1 "
    flags += "--shallow-lm lm.arpa --tune shallow --shallow-weights 0.3 --channel-model channel.pt"
    (actual,), (expected,) = run_on_both_devices("tune", flags)
    assert [actual["trials"], actual["lms"]] == approximate([expected["trials"], expected["lms"]])


def test_rerank(run_on_both_devices, files, model):
    candidates = (f"{i} ||| {word} ||| f= 0 ||| 0\n" for i in range(3) for word in ("ka", "ki ku"))
    (files.root / "dev.nbest").write_text("".join(candidates))
    flags = "--dev-nbest dev.nbest --dev-input dev.src --dev-ref dev.tgt --workers 1 --lm lm.arpa "
    flags += "--channel-model channel.pt"
    (actual,), (expected,) = run_on_both_devices("rerank", flags)
    assert actual == approximate(expected)


def test_inspect(run_on_both_devices):
    flags = f"--input dev.src --ref dev.tgt --beam 2 --max-length {MAX_LENGTH} "
    actual, expected = run_on_both_devices("inspect", flags + "--shallow-lm lm.arpa --out a.html")
    assert actual == approximate(expected)


def test_adapt(run_on_both_devices, files, model):
    flags = "--mono text/mono.tgt --channel-model channel.pt --beam 1 --workers 1 --out {name}"
    (actual,), (expected,) = run_on_both_devices("adapt", flags)
    assert actual["decoding"] == expected["decoding"]


@pytest.mark.parametrize("command", [generate, interactive], ids=["generate", "interactive"])
def test_fairseq_commands(files, model, command, capsys):
    overrides = {"shallow_lm": files.root / "lm.arpa", "channel_model": files.root / "channel.pt"}
    flags = f"{files.data}/translation --path {model} -s src -t tgt --beam 2 --num-workers 0 "
    flags += f"--max-len-b {MAX_LENGTH} {MULTILINGUAL * (model.stem == 'multilingual')}"
    arguments = [*flags.split(), *build_override_arguments(**overrides)]
    if command is interactive:
        arguments += ["--input", str(files.root / "dev.src")]
    results = []
    for device_flags in ([], ["--cpu"]):
        parser = options.get_generation_parser(interactive=command is interactive)
        args = options.parse_args_and_arch(parser, [*arguments, *device_flags])
        command.main(convert_namespace_to_omegaconf(args))
        results.append(CommandResult(0, capsys.readouterr().out, ""))
    actual, expected = results
    assert expected.hypotheses and actual.hypotheses == expected.hypotheses
    assert actual.scores == pytest.approx(expected.scores, abs=0.01)

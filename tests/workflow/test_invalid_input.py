"""Invalid input stops a command before its first update or sentence, with cause and remedy."""

import shutil

import pytest
import toy
from commands import build_override_arguments, get_error_message

from fairseq_dynfusion.errors import InputError

ARCH = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS}"
LM = "--arch fusion_lstm_lm --decoder-embed-dim 8"


@pytest.fixture(scope="module")
def files(tmp_path_factory, toy_lm):
    directory = toy.write_dictionaries(tmp_path_factory.mktemp("refusals"))
    model, _, cfg = toy.build_model(directory, f"{ARCH} --fusion none")
    (directory / "truncated.pt").write_bytes(toy_lm.read_bytes()[:-200])
    (directory / "gpt").mkdir()
    (directory / "gpt" / "config.json").write_text("{}")
    stock_lm = toy.save_lm(directory / "stock", flags="--arch lstm_lm --decoder-embed-dim 8")
    (stock_lm.parent / "dict.txt").unlink()
    return {
        "data": directory,
        "cfg": cfg,
        "lm": toy_lm,
        "translator": toy.save_checkpoint(model, cfg, directory / "translator.pt"),
        "bos": toy.save_lm(directory / "bos", flags=f"{LM} --add-bos-token"),
        "mismatched_lm": toy.save_lm(
            directory / "mismatched_lm", [f"w{i}" for i in range(9)] + toy.WORDS[:2]
        ),
        "stock": stock_lm,
    }


@pytest.mark.parametrize(
    "flags, message",
    [
        ("", "requires a language model: set --fusion-lm"),
        ("--fusion-lm {data}/absent.pt", "absent.pt does not exist"),
        ("--fusion-lm {data}", "is a directory"),
        ("--fusion-lm {data}/truncated.pt", "truncated.pt is truncated"),
        ("--fusion-lm {translator}", "not a language model.*--task language_modeling"),
        ("--fusion-lm {bos}", "--add-bos-token.*without that flag"),
        ("--fusion-lm {mismatched_lm}", "17%"),
        ("--fusion-lm {stock}", "--fusion-lm-dict"),
        ("--fusion-lm {lm} --fusion deep", "--init-from"),
        ("--fusion-lm {lm} --init-from {translator} --decoder-layers 2", "different translator"),
        ("--fusion-lm {lm} --left-pad-target", "remove --left-pad-target"),
    ],
)
def test_build_model_rejects_invalid_flags(files, flags, message):
    with pytest.raises(InputError, match=message):
        toy.build_model(files["data"], f"{ARCH} {flags.format(**files)}")


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"init_from": "{translator}", "reverse_source": True}, "remove --reverse-source"),
        ({"fusion": "gated", "fusion_lm": "org/gpt2"}, "does not exist.*hf:org/gpt2"),
        ({"fusion": "gated", "fusion_lm": "{data}/gpt"}, "Hugging Face directory: write it as hf:"),
        ({"decoder_embed_dim": 0}, "--decoder-embed-dim is 0; expected at least 1"),
        ({"dropout": 30.0}, r"--dropout is 30.0; .*\[0, 1\)"),
        ({"fusion_weight": float("nan")}, "fusion_weight is nan"),
    ],
)
def test_build_model_rejects_invalid_option_values(files, changes, message):
    changes = {k: v.format(**files) if isinstance(v, str) else v for k, v in changes.items()}
    with pytest.raises(InputError, match=message):
        toy.build_model_from_config(files["cfg"], **changes)


def test_architecture_rejects_mismatched_task(files):
    with pytest.raises(InputError, match="is a language model.*--task language_modeling"):
        toy.build_model(files["data"], LM)
    with pytest.raises(InputError, match="is a translator.*--task translation"):
        toy.build_model(files["data"], f"{ARCH} --fusion none --task language_modeling")


def test_ineffective_flags_log_warnings(files, toy_data, caplog):
    reordered_dictionary = str(
        toy_data / "translation" / "dict.tgt.txt"
    )  # the LM's words in another order
    lm = {"fusion_lm": str(files["lm"]), "fusion_lm_dict": reordered_dictionary}
    toy.build_model_from_config(files["cfg"], fusion="gated", fusion_weight=0.5, **lm)
    assert "--fusion-weight has no effect on --fusion gated" in caplog.text
    assert f"{reordered_dictionary} replaces the different dictionary" in caplog.text


def test_failed_training_writes_no_files(toy_data, tmp_path):
    flags = f"{ARCH} --optimizer adam --batch-size 9 --fusion-lm absent.pt --save-dir"
    assert "absent.pt" in get_error_message(
        "fairseq-train", toy_data / "translation", flags, tmp_path
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "change, remedy",
    [
        ("--fusion gated", "--fusion dynamic. Use another --save-dir"),
        ("--reverse-source", "remove --reverse-source"),
    ],
)
def test_resume_with_different_model_preserves_checkpoint(
    toy_data, toy_lm, toy_model, tmp_path, change, remedy
):
    checkpoint = shutil.copy(toy_model("dynamic"), tmp_path)
    flags = f"{ARCH} --optimizer adam --batch-size 9 {change} --fusion-lm {toy_lm} --save-dir"
    assert remedy in get_error_message("fairseq-train", toy_data / "translation", flags, tmp_path)
    with open(checkpoint, "rb") as checkpoint_file:
        assert checkpoint_file.read() == toy_model("dynamic").read_bytes()


@pytest.mark.parametrize("side", ["src", "tgt"])
def test_reordered_dictionary_is_rejected(toy_data, toy_model, tmp_path, side):
    data = shutil.copytree(toy_data / "translation", tmp_path / "data")
    first, second, *rest = (data / f"dict.{side}.txt").read_text().splitlines(keepends=True)
    (data / f"dict.{side}.txt").write_text("".join([second, first, *rest]))
    message = get_error_message("fairseq-generate", data, "--path", toy_model("none"))
    assert "another order" in message and "--srcdict" in message


@pytest.mark.parametrize(
    "flags, message",
    [
        (build_override_arguments(shalow_weight=0.3), "did you mean 'shallow_weight'"),
        (build_override_arguments(shallow_weight="0.3"), "expected a number"),
        (build_override_arguments(shallow_weight=0.3), "no language model"),
        (build_override_arguments(precision="int4"), "choose from fp32, bf16"),
        ("--lm-weight 0.3", "no language model"),
        ("--min-len 9 --max-len-b 5", "exceeds the maximum length"),
    ],
    ids=str,
)
def test_invalid_decoding_options_are_rejected(toy_data, toy_model, flags, message):
    arguments = (toy_data / "translation", "--path", toy_model("none"), flags)
    assert message in get_error_message("fairseq-generate", *arguments)


def test_lm_rejects_reordered_dictionary(toy_data, toy_lm, tmp_path):
    data = shutil.copytree(toy_data / "lm", tmp_path / "data")
    shutil.copy(toy_data / "translation" / "dict.tgt.txt", data / "dict.txt")
    flags = "--gen-subset valid --batch-size 9 --path"
    assert "another order" in get_error_message("fairseq-eval-lm", data, flags, toy_lm)

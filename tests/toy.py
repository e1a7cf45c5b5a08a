"""A toy language pair, and tiny untrained models built as fairseq builds them."""

import copy
import random

import quick_configs  # noqa: F401
import torch
from fairseq import options, tasks
from fairseq.data import Dictionary, data_utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

import fairseq_dynfusion  # noqa: F401

WORDS = ["ka", "ki", "ku", "kaki", "kiku", "saka", "sakura", "kura", "sa", "rasa", "kusa", "raku"]
TINY_FLAGS = "--encoder-embed-dim 16 --decoder-embed-dim 16"


def generate_pairs(count, seed, max_length=7):
    """Return `count` sentence pairs: word indices as the source, and those words as the target."""
    rng = random.Random(seed)
    index_rows = [rng.sample(range(len(WORDS)), k=rng.randint(1, max_length)) for _ in range(count)]
    return [(" ".join(map(str, row)), " ".join(WORDS[i] for i in row)) for row in index_rows]


def write_corpus(directory, sizes=(("train", 400), ("valid", 20), ("test", 12))):
    """Write SPLIT.src, SPLIT.tgt and monolingual mono.tgt. The test sentences are short."""
    directory.mkdir(parents=True, exist_ok=True)
    for seed, (split, count) in enumerate([*sizes, ("mono", 400)]):
        for side, lines in zip(
            ("src", "tgt"), zip(*generate_pairs(count, seed, 4 if split == "test" else 7))
        ):
            (directory / f"{split}.{side}").write_text("\n".join(lines) + "\n")


def build_dictionary(vocabulary):
    result = Dictionary()
    for token in vocabulary:
        result.add_symbol(token)
    return result


def write_dictionaries(directory, target=WORDS):
    """Write a data directory with only dictionaries, enough to build a translator or an LM."""
    directory.mkdir(parents=True, exist_ok=True)
    build_dictionary(map(str, range(len(WORDS)))).save(str(directory / "dict.src.txt"))
    for name in ("dict.tgt.txt", "dict.txt"):
        build_dictionary(target).save(str(directory / name))
    return directory


def build_model(data, flags, seed=1, init_std=0.4):
    """Return (model, task, cfg) for fairseq-train's `flags`.

    Unless `init_std` is 0, trainable weights are resampled with that standard deviation.
    """
    argv = [str(data), *flags.split(), "--save-dir", str(data / "unsaved")]
    if "language_modeling" not in flags:
        argv += ["--source-lang", "src", "--target-lang", "tgt"]
    cfg = convert_namespace_to_omegaconf(
        options.parse_args_and_arch(options.get_training_parser(), argv)
    )
    return build_model_from_config(cfg, seed, init_std)


def build_model_from_config(cfg, seed=1, init_std=0.4, **overrides):
    """Build a model from the parsed `cfg` with `overrides` to its options, without slow parsing."""
    if overrides:
        cfg = copy.deepcopy(cfg)
        for name, value in {**overrides, "stored": None}.items():
            setattr(cfg.model, name, value)
    task = tasks.setup_task(cfg.task)
    torch.manual_seed(seed)
    model = task.build_model(cfg.model)
    for parameter in model.parameters():
        if init_std and parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=init_std)
    return model.eval(), task, cfg


def vary_hypothesis_lengths(model, task):
    """Resample the output row of `</s>` until the hypotheses of `model` have varied lengths."""
    sample = build_batch(task, [(1 + i, 1) for i in range(7)])
    for _ in range(50):
        nbest_lists = build_generator(task, [model], beam=4).generate([model], sample)
        if (
            len({len(hypothesis["tokens"]) for sentence in nbest_lists for hypothesis in sentence})
            > 3
        ):
            return
        model.decoder.translator.output_weight.data[2].normal_(std=0.6)
    raise AssertionError("this model ends every hypothesis at the same length")


def save_checkpoint(model, cfg, path):
    """Save a checkpoint that fairseq's commands can load, and return `path`."""
    from omegaconf import OmegaConf

    history = {
        "criterion_name": "",
        "optimizer_name": "",
        "lr_scheduler_state": {},
        "num_updates": 0,
    }
    state = {
        "args": None,
        "cfg": OmegaConf.to_container(cfg, resolve=True, enum_to_str=True),
        "model": model.state_dict(),
        "optimizer_history": [history],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }
    torch.save(state, path)
    return path


def save_lm(
    directory, vocabulary=WORDS, flags="--arch fusion_lstm_lm --decoder-embed-dim 12", seed=2
):
    """Save an untrained LM over `vocabulary`, and return the checkpoint path."""
    data = write_dictionaries(directory, vocabulary)
    model, _, cfg = build_model(data, f"--task language_modeling {flags}", seed)
    return save_checkpoint(model, cfg, directory / "lm.pt")


def build_batch(task, lengths=((3, 5), (7, 2), (1, 6), (5, 4)), seed=0, left_pad=True):
    """Return a sample of random sentences with (source, target) `lengths`, excluding `</s>`."""
    rng = random.Random(seed)

    def sample_sentences(vocabulary, side):
        ids = range(vocabulary.nspecial, len(vocabulary))
        return [
            torch.tensor([*rng.choices(ids, k=pair_lengths[side]), vocabulary.eos()])
            for pair_lengths in lengths
        ]

    return collate(
        sample_sentences(task.source_dictionary, 0),
        sample_sentences(task.target_dictionary, 1),
        left_pad,
    )


def collate(sources, targets, left_pad=True):
    """Return a fairseq sample that keeps the order of `sources` and `targets`."""
    pad, eos = 1, 2
    return {
        "id": torch.arange(len(sources)),
        "ntokens": sum(map(len, targets)),
        "target": data_utils.collate_tokens(targets, pad),
        "net_input": {
            "src_tokens": data_utils.collate_tokens(sources, pad, left_pad=left_pad),
            "src_lengths": torch.tensor([len(source) for source in sources]),
            "prev_output_tokens": data_utils.collate_tokens(
                targets, pad, eos, move_eos_to_beginning=True
            ),
        },
    }


def compute_log_probs(model, sample):
    """Return the teacher-forced (B, T, V) log-probabilities of `sample`."""
    with torch.no_grad():
        return model.get_normalized_probs(model(**sample["net_input"]), log_probs=True)


def build_generator(task, models, overrides=(), **settings):
    """Return fairseq-generate's generator for the `GenerationConfig` fields in `settings`."""
    from fairseq.dataclass.configs import GenerationConfig

    task.decoding_overrides = dict(overrides)
    return task.build_generator(models, GenerationConfig(**{"max_len_b": 8, **settings}))


def build_search_model(model, task, **overrides):
    """Return ``model`` as the search runs it under the decoding ``overrides``."""
    return build_generator(task, [model], overrides).pipeline.models[0]

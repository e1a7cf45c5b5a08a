"""Tiny untrained checkpoints with the files and stored options of published models.

Each builder writes one download into ``root``, and returns the expected behavior, which comes from
fairseq's own task, dictionaries and generator.
"""

import copy
import io
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import sacremoses
import sentencepiece
import torch
from fairseq import models, options, tasks
from fairseq.sequence_generator import SequenceGenerator
from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe

SUBJECTS = [("The cat", "Die Katze", "猫", "बिल्ली"), ("A well-known dog", "Ein Hund", "犬", "कुत्ता")]
VERBS = [("sleeps", "schläft", "眠る", "सोता"), ("waits", "wartet", "待つ", "रुकता")]
PLACES = [
    ("at the cafe\u0301", "im Café", "喫茶店", "कैफ़े"),
    ("in the\u200b garden", "im Garten", "庭", "बगीचे"),
    ("at school", "vor der Schule", "学校", "स्कूल"),
]
TEMPLATES = {"en": "{} {} {}.", "de": "{} {} {}.", "ja": "{0}が{2}で{1}。", "hi": "{0} {2} में {1}"}
TEXT = {
    lang: [template.format(s[i], v[i], p[i]) for p in PLACES for s in SUBJECTS for v in VERBS]
    for i, (lang, template) in enumerate(TEMPLATES.items())
}
SHAPE = {"embed_dim": 16, "ffn_embed_dim": 16, "layers": 1, "attention_heads": 2}
PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"
TAGS = "--task translation_multi_simple_epoch --encoder-langtok src --decoder-langtok"
MAX_LENGTH = 6


@dataclass
class Reference:
    """One direction of a model, as fairseq runs it. ``encode_*`` map raw text to tokens."""

    models: list
    task: object
    encode_source: object
    encode_target: object

    def translate(self, line):
        """Return the best hypothesis's tokens and score, as fairseq-interactive computes them."""
        tokens, lengths = self.task.get_interactive_tokens_and_lengths([line], self.encode_source)
        dataset = self.task.build_dataset_for_inference(tokens, lengths)
        dictionary = self.task.target_dictionary
        members = copy.deepcopy(self.models)  # the generator sets a beam size on BART's layers
        search = SequenceGenerator(members, dictionary, beam_size=2, max_len_b=MAX_LENGTH)
        best = self.task.inference_step(search, members, dataset.collater([dataset[0]]))[0][0]
        return [dictionary[i] for i in best["tokens"][:-1]], float(best["score"])

    @torch.no_grad()
    def score(self, source, target):
        """Return ``log P(target | source)`` under the first model, target tag included."""
        tokens, lengths = self.task.get_interactive_tokens_and_lengths([source], self.encode_source)
        source_ids = self.task.build_dataset_for_inference(tokens, lengths)[0]["source"].long()
        text, args = self.encode_target(target), getattr(self.task, "args", None)
        text = f"__{args.target_lang}__ {text}" if hasattr(self.task, "langs") else text
        ids = self.task.target_dictionary.encode_line(text, add_if_not_exist=False).long()
        logits = self.models[0](source_ids[None], None, ids.roll(1)[None])[0][0]
        return float(logits.log_softmax(-1).gather(1, ids[:, None]).sum())


def train_sentencepiece(path, *languages):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for lang in languages for line in TEXT[lang]),
        model_writer=model,
        vocab_size=80,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        max_sentencepiece_length=2,
        num_threads=1,
        minloglevel=2,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return lambda line: " ".join(processor.encode(line, out_type=str))


def write_dictionary(path, lines, extra_tokens=()):
    counts = Counter(" ".join(lines).split())
    path.parent.mkdir(parents=True, exist_ok=True)
    entries = [*counts.most_common(), *((token, 1) for token in extra_tokens)]
    path.write_text("".join(f"{token} {count}\n" for token, count in entries))


def parse_flags(data, flags):
    shape = [
        f"--{s}coder-{k.replace('_', '-')}={v}" for s in ("en", "de") for k, v in SHAPE.items()
    ]
    argv = [str(data), *flags.split(), *shape]
    return options.parse_args_and_arch(options.get_training_parser(), argv)


def build_task(args, source, target, **changes):
    args = Namespace(**copy.deepcopy(vars(args)) | changes)
    args.source_lang, args.target_lang = source, target
    return tasks.setup_task(args)


def build_model(args, task, seed=1):
    torch.manual_seed(seed)
    model = models.build_model(copy.deepcopy(args), task)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model.eval()


def save_checkpoint(path, model, args, has_cfg=False, without=(), **changes):
    """Stored paths lead to the publisher's machine. Before fairseq 0.12 there was no ``cfg``."""
    stored = vars(args) | {"data": "/nonexistent/data-bin"} | changes
    args = Namespace(**{name: value for name, value in stored.items() if name not in without})
    state = {"args": args, "model": model.state_dict()}
    if has_cfg:
        task, model_options = (Namespace(**vars(args), _name=x) for x in (args.task, args.arch))
        state |= {"args": None, "cfg": {"task": task, "model": model_options}}
        state["cfg"] |= {"checkpoint": {}, "optimization": {}}
    history = {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}}
    state["optimizer_history"] = [history | {"num_updates": 0}]
    state["extra_state"] = {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path)


def build_both_directions(args, languages, encode, **changes):
    forward, backward = (build_task(args, *x, **changes) for x in (languages, languages[::-1]))
    model = build_model(args, forward)
    return model, [Reference([model], task, encode, encode) for task in (forward, backward)]


def build_m2m100(root):
    directory = root / "m2m100"
    encode = train_sentencepiece(directory / "spm.128k.model", "en", "ja")
    dictionary, lines = directory / "model_dict.128k.txt", [*map(encode, TEXT["en"] + TEXT["ja"])]
    padding = ["madeupwordforbt", "madeupword0000"]
    write_dictionary(dictionary, lines, ["__de__", "__en__", "__ja__", *padding])
    flags = f"--arch transformer_wmt_en_de_big {PRE_NORM} --share-all-embeddings {TAGS}"
    args = parse_flags(directory, f"{flags} --lang-pairs en-ja,ja-en --encoder-layerdrop 0.05")
    model, references = build_both_directions(
        args, ("en", "ja"), encode, fixed_dictionary=str(dictionary)
    )
    without = "fixed_dictionary", "lang_tok_style", "langtoks_specs"
    save_checkpoint(directory / "418M_last_checkpoint.pt", model, args, without=without)
    return references


def build_nllb200(root):
    directory, languages = root / "nllb200", ["deu_Latn", "eng_Latn", "jpn_Jpan"]
    encode = train_sentencepiece(directory / "flores200_sacrebleu_tokenizer_spm.model", "en", "ja")
    write_dictionary(directory / "dictionary.txt", map(encode, TEXT["en"] + TEXT["ja"]))
    flags = f"--arch transformer {PRE_NORM} --share-all-embeddings {TAGS}"
    args = parse_flags(directory, f"{flags} --lang-pairs eng_Latn-jpn_Jpan")
    model, references = build_both_directions(
        args,
        languages[1:],
        encode,
        fixed_dictionary=str(directory / "dictionary.txt"),
        langs=[*languages, "mined", "mmt_bt", "smt_bt"],  # the usual workaround in plain fairseq
    )
    fork_options = {"add_data_source_prefix_tags": True, "moe_freq": 0, "encoder_moe_freq": 0}
    save_checkpoint(directory / "checkpoint.pt", model, args, True, langs=languages, **fork_options)
    return references


def build_mbart50(root):
    directory, languages = root / "mbart50.ft.nn", ["ja_XX", "de_DE", "en_XX"]
    encode = train_sentencepiece(directory / "sentence.bpe.model", "en", "ja")
    for lang in languages:
        write_dictionary(directory / f"dict.{lang}.txt", map(encode, TEXT["en"] + TEXT["ja"]))
    (language_list := directory / "ML50_langs.txt").write_text("\n".join(languages) + "\n")
    flags = f"--arch mbart_large {PRE_NORM} --layernorm-embedding {TAGS}"
    args = parse_flags(directory, f"{flags} --lang-pairs en_XX-ja_XX --lang-dict {language_list}")
    model, references = build_both_directions(args, ("en_XX", "ja_XX"), encode)
    save_checkpoint(directory / "model.pt", model, args, lang_dict="/nonexistent/lang_list.txt")
    return references


def build_indictrans2(root):
    flags = f"--arch transformer {PRE_NORM} --layernorm-embedding --activation-fn gelu"
    args, names, references = parse_flags(root, flags), {"en": "eng_Latn", "hi": "hin_Deva"}, []
    for name, source, target in (("en-indic", "en", "hi"), ("indic-en", "hi", "en")):
        data, tags = root / name / "final_bin", f"{names[source]} {names[target]}"
        encode = train_sentencepiece(root / name / "vocab" / "model.SRC", source)
        encode_target = train_sentencepiece(root / name / "vocab" / "model.TGT", target)

        def encode_source(line, tags=tags, encode=encode):
            return f"{tags} {encode(line)}"

        write_dictionary(data / "dict.SRC.txt", map(encode_source, TEXT[source]), ["tam_Taml"])
        write_dictionary(data / "dict.TGT.txt", map(encode_target, TEXT[target]))
        task = build_task(args, "SRC", "TGT", data=str(data))
        model, path = build_model(args, task), root / name / "model" / "checkpoint_best.pt"
        stored = {"arch": "transformer_18_18", "user_dir": "model_configs"}
        save_checkpoint(path, model, args, True, source_lang="SRC", target_lang="TGT", **stored)
        references.append(Reference([model], task, encode_source, encode_target))
    return references


def build_jparacrawl(root):
    path = root / "enja_spm_models" / "spm.{}.nopretok.model"
    encoders = {x: train_sentencepiece(Path(str(path).format(x)), x) for x in ("en", "ja")}
    args, references = parse_flags(root, "--arch transformer"), []
    for source, target in (("en", "ja"), ("ja", "en")):
        data = root / f"pretrained_model_{source}{target}"
        for lang, encode in encoders.items():
            lines = TEXT[lang][:: 1 if source == "en" else -1]  # each model has its own token ids
            write_dictionary(data / f"dict.{lang}.txt", [*map(encode, lines), *"".join(lines)])
        task = build_task(args, source, target, data=str(data))
        model = build_model(args, task)
        save_checkpoint(
            data / "base.pretrain.pt", model, args, source_lang=source, target_lang=target
        )
        references.append(Reference([model], task, encoders[source], encoders[target]))
    return references


def build_wmt19(root):
    def tokenize(line, lang):
        return sacremoses.MosesTokenizer(lang).tokenize(line, True, return_str=True)

    codes, references = io.StringIO(), []
    text = "\n".join(tokenize(line, lang) for lang in ("en", "de") for line in TEXT[lang])
    learn_bpe(io.StringIO(text), codes, 20)
    segment = BPE(codes).process_line
    encoders = {x: lambda line, x=x: segment(tokenize(line, x)) for x in ("en", "de")}
    args = parse_flags(root, "--arch transformer_wmt_en_de_big --share-all-embeddings")
    for source, target in (("en", "de"), ("de", "en")):
        data = root / f"wmt19.{source}-{target}.joined-dict.ensemble"
        for lang in encoders:
            write_dictionary(data / f"dict.{lang}.txt", map(segment, text.splitlines()))
        merges = codes.getvalue().splitlines()[1:]
        (data / "bpecodes").write_text("".join(f"{merge} 9\n" for merge in merges))
        task = build_task(args, source, target, data=str(data))
        members = [build_model(args, task, seed) for seed in (1, 2)]
        stored = {"data": ["/nonexistent/a", "/nonexistent/b"], "extra_data": ""}
        stored |= {"source_lang": source, "target_lang": target}
        for number, model in enumerate(members, 1):
            save_checkpoint(data / f"model{number}.pt", model, args, **stored)
        references.append(Reference(members, task, encoders[source], encoders[target]))
    return references

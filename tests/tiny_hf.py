"""A tiny random Hugging Face LM with its own byte-level tokenizer, for `hf:DIRECTORY`."""

import torch
import toy

END_OF_TEXT = "<|endoftext|>"


def save_model(directory, model_type="gpt2", init_std=0.5, **config_overrides):
    """Write the model to `directory`, and return its `--fusion-lm` value.

    Short toy words are one token, and long ones several. `config_overrides` update its config.
    """
    import tokenizers
    import transformers

    backend = tokenizers.ByteLevelBPETokenizer()
    text = [target for _, target in toy.generate_pairs(100, seed=0)]
    backend.train_from_iterator(
        text, vocab_size=268, special_tokens=[END_OF_TEXT], show_progress=False
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        bos_token=END_OF_TEXT,
        eos_token=END_OF_TEXT,
    ).save_pretrained(directory)

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": backend.get_vocab_size(), "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **{**sizes, **ids, **config_overrides})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=init_std)
    model.save_pretrained(directory)
    return f"hf:{directory}"


def read_vocabulary(directory):
    """Return the target vocabulary of a translator that uses the tokenizer in `directory`."""
    import tokenizers

    vocabulary = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json")).get_vocab()
    return sorted(set(vocabulary) - {END_OF_TEXT})


@torch.no_grad()
def score_texts(source, texts, start=END_OF_TEXT, end=END_OF_TEXT, **load_options):
    """Return the log-probability of each text by plain transformers, one text at a time."""
    import transformers

    name, options = source.removeprefix("hf:"), {"dtype": torch.float32, **load_options}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="eager", **options
    )
    tokenizer, scores = transformers.AutoTokenizer.from_pretrained(name), []
    for text in texts:
        text = start + text + end * (not text.endswith((".", "?", "!")))
        ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False))
        log_probs = model(ids[None, :-1], use_cache=False).logits[0].float().log_softmax(1)
        scores.append(log_probs.gather(1, ids[1:, None]).sum().item())
    return scores

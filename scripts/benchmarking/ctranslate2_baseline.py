"""The optional CTranslate2 baseline: pip install ctranslate2."""

import importlib.util

import torch

IS_INSTALLED = importlib.util.find_spec("ctranslate2") is not None


def convert_checkpoint(checkpoint, data, output_directory):
    """Convert a trusted stock Transformer `checkpoint`, whose dictionaries are in `data`."""
    from ctranslate2.converters import FairseqConverter

    converter = FairseqConverter(str(checkpoint), str(data), unsafe_deserialization=True)
    converter.convert(str(output_directory))


def load_translator(model):
    """Load `model` on the CPU in int8, with the same thread count as torch."""
    from ctranslate2 import Translator

    return Translator(str(model), compute_type="int8", intra_threads=torch.get_num_threads())

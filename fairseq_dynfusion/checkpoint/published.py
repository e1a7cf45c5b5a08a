"""What published checkpoints store that fairseq 0.12.2 does not know."""

from argparse import Namespace
from typing import Any

# The fork that trained NLLB-200 appends these to the dictionary, after the language tags.
DATA_SOURCE_TAGS = ("<MINED_DATA>", "<MMT_BT_DATA>", "<SMT_BT_DATA>")

# IndicTrans2's --user-dir registers these as presets of fairseq's Transformer. An arbitrary
# unknown name is not treated so: its class could compute another function of the same weights.
_TRANSFORMER_PRESETS = (
    *("transformer_18_18", "transformer_base18L", "transformer_24_24"),
    *("transformer_2x", "transformer_4x", "transformer_9x", "transformer_12e12d_9xeq"),
)


def resolve_architecture_preset(state: dict[str, Any]) -> None:
    """Rename an unregistered preset in ``state`` to ``transformer``; its values are stored."""
    from fairseq.models import ARCH_MODEL_REGISTRY

    for section in (state.get("args"), *(state.get("cfg") or {}).values()):
        options: Any = vars(section) if isinstance(section, Namespace) else section
        for key in ("arch", "_name") if isinstance(options, dict) else ():
            if options.get(key) in _TRANSFORMER_PRESETS and options[key] not in ARCH_MODEL_REGISTRY:
                options[key] = "transformer"


def add_data_source_tags(task: Any) -> None:
    """Append NLLB-200's ``DATA_SOURCE_TAGS`` to both dictionaries of ``task``."""
    for dictionary in (task.source_dictionary, task.target_dictionary):
        for tag in DATA_SOURCE_TAGS:
            dictionary.add_symbol(tag)

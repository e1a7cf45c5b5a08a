"""Changes what fairseq prints, for which it has no option.

Its commands log their whole configuration, including ``stored``, the serialized LM. With a GPU,
its convolution layers print an ``ImportError`` to standard output, among the translations.
"""

import logging
from typing import Any

from fairseq.modules import dynamic_convolution, lightweight_convolution
from omegaconf.nodes import ValueNode

MAX_REPR_LENGTH = 100  # characters

_omegaconf_repr = ValueNode.__repr__


def _format_node(node: Any) -> str:
    text = _omegaconf_repr(node)
    if len(text) > MAX_REPR_LENGTH and node._key() == "stored":
        return repr(f"({len(text) - 2:,} characters)")
    return text


ValueNode.__repr__ = _format_node  # type: ignore[method-assign, assignment]
dynamic_convolution.print = lightweight_convolution.print = logging.getLogger(__name__).debug

"""Speeds up the parsing of fairseq's flags, which otherwise dominates the time of most tests.

Each parse makes hydra copy thousands of omegaconf nodes, and run its grammar on 250 overrides.
"""

import copy
import functools
from collections import defaultdict

import fairseq  # noqa: F401  (hydra needs the patches that this import applies)
from hydra._internal import config_loader_impl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, ListConfig, OmegaConf, nodes

parse_rule = functools.cache(OverridesParser.create().parse_rule)


def copy_node(node, memo):
    """Deep-copy `node`, sharing its parent as omegaconf 2.1 does; 2.0 copies the whole tree."""
    result, metadata = object.__new__(type(node)), object.__new__(type(node._metadata))
    vars(metadata).update(vars(node._metadata))
    metadata.flags, metadata.resolver_cache = dict(metadata.flags), defaultdict(dict)
    fields = vars(result)
    fields.update(vars(node), _metadata=metadata)
    if isinstance(node, nodes.ValueNode):
        fields["_val"] = copy.deepcopy(fields["_val"], memo)
        return result
    content = fields["_content"] = copy.deepcopy(fields["_content"], memo)
    if isinstance(content, dict | list):  # not None, a missing value or an interpolation
        for child in content.values() if isinstance(content, dict) else content:
            if child is not None:
                vars(child)["_parent"] = result
    return result


class InPlaceOmegaConf(OmegaConf):
    """For hydra's loader, which merges into its own copy of each config."""

    @staticmethod
    def merge(target, other):
        if not isinstance(target, DictConfig) or OmegaConf.is_readonly(target):
            return OmegaConf.merge(target, other)
        target.merge_with(other)
        return target


config_loader_impl.OmegaConf = InPlaceOmegaConf
for node_class in (DictConfig, ListConfig, *nodes.ValueNode.__subclasses__()):
    node_class.__deepcopy__ = copy_node
OverridesParser.parse_rule = lambda _, text, rule_name: copy.copy(parse_rule(text, rule_name))

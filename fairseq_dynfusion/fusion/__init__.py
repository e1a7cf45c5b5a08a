"""Fusion methods, each of which combines the translator's state and the LM output into logits."""

from .base import Fusion, FusionConfig
from .cold import ColdFusion
from .deep import DeepFusion
from .dynamic import DynamicFusion
from .gated import GatedFusion
from .shallow import ShallowFusion, SimpleFusion

__all__ = ["FUSIONS", "Fusion", "FusionConfig"]

FUSIONS: dict[str, type[Fusion]] = {
    "shallow": ShallowFusion,
    "deep": DeepFusion,
    "cold": ColdFusion,
    "prenorm": SimpleFusion,
    "postnorm": SimpleFusion,
    "dynamic": DynamicFusion,
    "gated": GatedFusion,
}
